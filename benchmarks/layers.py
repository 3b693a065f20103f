"""From a projection's result to attention's, in the layouts that models have."""

import functools
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from benchmarks.attention import cudnn, fused
from benchmarks.case import (
    COTANGENT_SEED,
    Case,
    Function,
    Shape,
    band_terms,
    heads,
    normal,
    training,
)
from benchmarks.report import Summary

EAGER = "layer eager call [2, 256, 8, 64], by wall time"
_LEAST_EAGER_SPEED = 0.25

projected = functools.partial(jax_fused.qkv_attention, implementation="cuda")


def _tables(length: int, size: int) -> list[Any]:
    """The weights of two norms, and a rotation."""
    angles = jnp.arange(length)[:, None] * 1e4 ** (-2 * jnp.arange(size // 2) / size)
    weights = tuple(1 + normal(seed, (size,), jnp.float32) / 8 for seed in (4, 5))
    return [weights, (jnp.cos(angles), jnp.sin(angles))]


def by_xla(x: jax.Array, weight: jax.Array, rope: tuple[jax.Array, jax.Array]) -> jax.Array:
    """A norm and a rotation, as models write them."""
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * weight
    (a, b), (cos, sin) = jnp.split(wide, 2, -1), (table[:, None] for table in rope)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def qwen(shape: Shape, key_heads: int) -> Iterator[Case]:
    batch, length, count, size = shape

    def ours(qkv: jax.Array, weights: Any, rope: Any) -> Any:
        return projected(qkv, key_heads, rope=rope, norm_weights=weights, is_causal=True)

    def theirs(qkv: jax.Array, weights: Any, rope: Any) -> Any:
        query, key, value = jnp.split(qkv, [count, count + key_heads], -2)
        query, key = by_xla(query, weights[0], rope), by_xla(key, weights[1], rope)
        return cudnn(query, key, value, is_causal=True)

    def arguments() -> list[Any]:
        return [normal(0, (batch, length, count + 2 * key_heads, size)), *_tables(length, size)]

    sizes = f"[{batch}, {length}, {count}+{key_heads}+{key_heads}, {size}]"
    name = f"layer qkv_attention {sizes} causal, norm and rope"
    peer, terms = "XLA and cuDNN", functools.partial(band_terms, shape, True)
    yield Case(f"{name}, forward", arguments, ours, {peer: theirs}, 1.2, terms=terms)
    yield Case(
        f"{name}, train",
        lambda: [normal(COTANGENT_SEED, shape), *arguments()],
        training(ours, 2),
        {peer: training(theirs, 2)},
        1.35,
        tolerance=0.1,
        mode="train",
        terms=terms,
    )


def norm_rope(shape: Shape) -> Iterator[Case]:
    def arguments() -> list[Any]:
        weights, rope = _tables(shape[1], shape[3])
        return [normal(0, shape), weights[0], rope]

    def ours(x: jax.Array, weight: jax.Array, rope: Any) -> jax.Array:
        return jax_fused.norm_rope(x, rope, weight)

    def gradients(function: Function) -> Function:
        return lambda *arguments: training(function, 2)(*arguments)[1]

    name, nbytes = f"layer norm_rope {list(shape)}", 2 * math.prod(shape)
    yield Case(f"{name}, forward", arguments, ours, {"XLA": by_xla}, 0.95, 2 * nbytes)
    yield Case(
        f"{name}, backward",
        lambda: [normal(COTANGENT_SEED, shape), *arguments()],
        gradients(ours),
        {"XLA": gradients(by_xla)},
        0.95,
        3 * nbytes,
        in_place=True,
    )


def _in_two_layouts(
    name: str,
    shape: Shape,
    stored: Function,
    ours: Function,
    theirs: Function,
    seen: Function,
    min_speedup: float,
) -> Iterator[Case]:
    """`stored` gives our arguments and cotangent from the usual ones, and `seen` undoes that."""

    def arguments() -> list[Any]:
        usual = [normal(COTANGENT_SEED, shape), *heads(shape)]
        return [stored(*usual), usual]

    def trained(function: Function, side: int) -> Function:
        return lambda *both: training(function, len(both[side]) - 1)(*both[side])

    for mode, own, peer in (
        ("forward", lambda x, _: ours(*x[1:]), lambda _, x: theirs(*x[1:])),
        ("train", trained(ours, 0), trained(theirs, 1)),
    ):
        yield Case(
            f"{name}, {mode}",
            arguments,
            own,
            {"default layout": peer},
            min_speedup,
            mode=mode,
            joined=seen,
        )


def one_projection(shape: Shape) -> Iterator[Case]:
    def seen(result: Any) -> Any:
        return (result[0], jnp.concatenate(result[1], -2)) if isinstance(result, tuple) else result

    batch, length, count, size = shape
    return _in_two_layouts(
        f"layer qkv_attention {[batch, length, 3 * count, size]}",
        shape,
        lambda cotangent, *parts: [cotangent, jnp.concatenate(parts, -2)],
        projected,
        fused,
        seen,
        0.95,
    )


def _swapped(*arrays: jax.Array) -> list[jax.Array]:
    return [x.swapaxes(1, 2) for x in arrays]


def heads_first(shape: Shape) -> Iterator[Case]:
    attend = functools.partial(fused, is_causal=True)
    return _in_two_layouts(
        f"layer heads_first {list(shape)} causal",
        shape,
        _swapped,
        functools.partial(attend, heads_first=True),
        attend,
        lambda result: jax.tree.map(lambda x: x if x.shape == shape else x.swapaxes(1, 2), result),
        0.97,
    )


def heads_first_decode(batch: int, keys: int) -> Case:
    def arguments() -> list[Any]:
        usual = [normal(0, (batch, 1, 32, 128)), *heads((batch, keys, 8, 128))[1:]]
        return [_swapped(*usual), usual]

    return Case(
        f"layer heads_first decode {batch} x {keys}",
        arguments,
        lambda ours, _: fused(*ours, heads_first=True),
        {"default layout": lambda _, theirs: fused(*theirs)},
        0.97,
        joined=jnp.ravel,
    )


def cases() -> Iterator[Case]:
    yield from qwen((16, 1024, 32, 128), key_heads=8)
    yield from norm_rope((16, 2048, 32, 128))
    for shape in ((64, 512, 16, 64), (256, 197, 12, 64)):
        yield from one_projection(shape)
    yield from heads_first((16, 1024, 16, 128))
    yield heads_first_decode(16, 8192)


def measure_eager() -> Summary:
    """Each eager call has a new scale, as that must compile nothing."""
    x, calls = heads((2, 256, 8, 64)), 200
    jitted = jax.jit(jax_fused.dot_product_attention)

    def timed(call: Function) -> float:
        jax.block_until_ready(call(0))
        start = time.perf_counter()
        jax.block_until_ready([call(number) for number in range(calls)])
        return (time.perf_counter() - start) / calls * 1e6

    rounds = [
        (
            timed(lambda n: jax_fused.dot_product_attention(*x, scale=1 / (8 + n))),
            timed(lambda _: jitted(*x)),
        )
        for _ in range(7)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    unit = "x the jitted call's speed"
    return Summary(
        EAGER, theirs / ours, unit, _LEAST_EAGER_SPEED, theirs / ours >= _LEAST_EAGER_SPEED
    )
