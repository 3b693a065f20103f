"""Calls in the default layout, made through the other layouts, and a NumPy `norm_rope`."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused

HEADS = ("query", "key", "value")
LAYOUTS = ("heads_first", "projection", "grouped")


def joined(query, key, value, grouped, xp=jnp):
    """One projection `[..., N + 2K, H]`."""
    if not grouped:
        return xp.concatenate([query, key, value], -2)
    *leading, groups, size = key.shape
    parts = [x.reshape(*leading, groups, -1, size) for x in (query, key, value)]
    return xp.concatenate(parts, -2).reshape(*leading, -1, size)


def attend_in(layout, query, key, value, **options):
    if layout != "heads_first":
        qkv = joined(query, key, value, layout == "grouped")
        return jax_fused.qkv_attention(qkv, key.shape[-2], grouped=layout == "grouped", **options)
    at = query.ndim - 3
    heads = (None if x is None else x.swapaxes(at, at + 1) for x in (query, key, value))
    results = jax_fused.dot_product_attention(*heads, heads_first=True, **options)
    if options.get("return_key_weights"):
        return *(x.swapaxes(at, at + 1) for x in results[:-1]), results[-1]
    return jax.tree.map(lambda x: x.swapaxes(at, at + 1), results)


def through(layout, problem):
    """What `Problem.check` takes as its function."""
    return lambda arrays: attend_in(layout, **arrays, **problem.options)


def norm_rope(x, rope=None, weight=None, epsilon=1e-6, interleaved=False, xp=np):
    """In the type of its arguments, with the rotation as a product of complex numbers."""
    if weight is not None:
        x = x / xp.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * weight
    if rope is None:
        return x
    pairs = rope[0].shape[-1]
    order = np.arange(x.shape[-1])
    if interleaved:
        order[: 2 * pairs] = np.r_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2]
    a, b, rest = xp.split(x[..., order], [pairs, 2 * pairs], -1)
    turned = (a + 1j * b) * (rope[0] + 1j * rope[1])[..., None, :]
    return xp.concatenate([turned.real, turned.imag, rest], -1)[..., np.argsort(order)]


def angles(random, *shape):
    turns = random.normal(shape, scale=3)
    return np.cos(turns), np.sin(turns)


def assert_near(actual, expected, tolerance):
    """Each leaf, in the norm of the whole array."""

    def check(path, got, wanted):
        got, wanted = (np.asarray(x).astype(np.float64) for x in (got, wanted))
        assert got.shape == wanted.shape, path
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted), path

    jax.tree.map_with_path(check, actual, expected)


def in_float64(function, *arguments):
    """Runs a JAX function of float64 copies of the arguments, on the CPU."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), arguments)
        return jax.tree.map(np.asarray, jax.jit(function)(*wide))


def trained(function):
    """`(cotangent, *arguments) -> (output, gradients)`."""

    def step(cotangent, *arguments):
        output, pull = jax.vjp(function, *arguments)
        return output, pull(cotangent)

    return step
