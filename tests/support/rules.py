"""Rules that read every kind of operand, and the bias and mask arrays that mean the same."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused

BATCH, HEADS, QUERIES, KEYS = 2, 4, 330, 450


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def heads(dtype="float16", size=64, queries=QUERIES, keys=KEYS, batch=(BATCH,)):
    shapes = {"query": (queries, HEADS), "key": (keys, 2), "value": (keys, 2)}
    return {
        name: normal(seed, *batch, *shape, size, dtype=jnp.dtype(dtype))
        for seed, (name, shape) in enumerate(shapes.items())
    }


def tables():
    shapes = {"gain": (HEADS,), "of_query": (BATCH, 600), "of_key": (HEADS, 600), "grid": (7, 9)}
    shapes["of_distance"] = (HEADS, 101)
    return {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items(), 10)}


def _split(query, key, **of_tables):
    specs = dict.fromkeys(tables(), jax.P()) | of_tables
    return {"query": query, "key": key, "value": key, "tables": specs}


# Ways to shard the heads and the tables over a mesh with the axes b and n.
SPLITS = {
    "batch and heads": _split(
        *[jax.P("b", None, "n")] * 2, of_query=jax.P("b"), of_key=jax.P("n"), gain=jax.P("n")
    ),
    "batch and queries": _split(jax.P("b", "n"), jax.P("b")),
}


def term(t, b, h, i, j):
    place = jnp.abs(i)
    return (
        t["gain"][h] * t["of_query"][b, place] * t["of_key"][h, j]
        + t["of_distance"][h, jnp.clip(j - i, -50, 50) + 50]
        + t["grid"][(place + j) % 7, (place * j) % 9]
    )


def is_visible(b, h, i, j):
    """It leaves tiles hidden, whole and mixed."""
    return (j // 140 <= i // 100 + b) & (((i - j) % (5 + h) != 0) | (j < 128))


def by_rules(tables, attend=jax_fused.dot_product_attention, **arguments):
    return attend(**arguments, score_mod=lambda s, *at: s + term(tables, *at), mask_mod=is_visible)


def by_arrays(tables, *, bias=0.0, mask=True, term=term, is_visible=is_visible, **arguments):
    """In float32, by a back end that takes no rules and that other tests check against NumPy."""
    query, key = arguments["query"], arguments["key"]
    b, h, i, j = jnp.indices((len(query), query.shape[2], query.shape[1], key.shape[1]))
    i += jnp.reshape(arguments.get("query_offset", 0), (-1, 1, 1, 1))
    wide = {name: arguments[name].astype(jnp.float32) for name in ("query", "key", "value")}
    return jax_fused.dot_product_attention(
        **arguments | wide | {"implementation": "xla", "precision": "highest"},
        bias=term(jax.tree.map(jnp.asarray, tables), b, h, i, j) + bias,
        mask=is_visible(b, h, i, j) & mask,
    )


def with_gradients(function, arrays):
    """The output of `function(**arrays)`, and all its gradients for a fixed cotangent."""

    def both(arrays):
        out, pull = jax.vjp(lambda x: function(**x).astype(jnp.float32), arrays)
        return out, pull(jnp.zeros_like(out) + normal(99, *out.shape))[0]

    return jax.jit(both)(arrays)


def assert_agree(actual, expected, dtype="float16"):
    """To within the rounding of the inputs' type, measured against each array's size."""
    tolerance = 4e-2 if dtype == "bfloat16" else 6e-3
    leaves = jax.tree.leaves_with_path(expected)
    for got, (path, wanted) in zip(jax.tree.leaves(actual), leaves, strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert np.isfinite(wanted).all()
        limit = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, 0, limit, err_msg=jax.tree_util.keystr(path))
