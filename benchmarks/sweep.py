"""Looks for cliffs: the default path against the faster of cuDNN and XLA, over many shapes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jax_fused
from benchmarks.attention import cudnn
from benchmarks.case import Case, Function, Shape, band_terms, forward_and_train, heads
from benchmarks.short import short_cases

MIN_SPEEDUP = 0.9
MAX_XLA_SCORES = 2**26  # beyond that it is many times slower than cuDNN

SHAPES: tuple[Shape, ...] = (
    *((1, length, 12, 64) for length in (128, 512, 2048)),
    *((1, length, 16, 128) for length in (128, 256, 512, 1024, 2048)),
    *((1, 32768, 4, size) for size in (64, 128)),
    *((batch, 128, 16, size) for batch in (8, 256) for size in (32, 64, 128, 256)),
    *((1, 1024, 8, size) for size in (32, 256)),
    *((32, length, 16, size) for length in (256, 384) for size in (64, 128)),
    *((8, 2048, 16, size) for size in (32, 48, 80, 96, 160, 192, 224)),
)
FLOAT32_SHAPES: tuple[Shape, ...] = (
    *((8, 1024, 12, size) for size in (32, 128, 256)),
    *((32, 128, 12, size) for size in (64, 128, 256)),
)
SHORT_SHAPES: tuple[tuple[Shape, dict[str, Any]], ...] = (
    *(((16384, 8, 4, size), {}) for size in (16, 64, 128)),
    *(((4096, length, 4, 64), {}) for length in (12, 24, 40, 64)),
    *(((1024, 64, 8, size), {"is_causal": True}) for size in (16, 128)),
    ((4096, 8, 4, 64), {"keys": 64}),
    ((4096, 64, 4, 64), {"keys": 8}),
    ((2048, 32, 8, 64), {"key_heads": 2}),
    ((4096, 16, 8, 128), {"key_heads": 1}),
    ((8192, 16, 8, 32), {"has_mask": True}),
    ((2048, 64, 6, 32), {"has_bias": True, "has_mask": True}),
    ((2, 32, 12, 64), {}),
)

# Queries unlike the keys, and lengths that end in a part of a tile.
UNEVEN_SHAPES: tuple[tuple[Shape, dict[str, Any]], ...] = (
    *(((16, length, 16, 64), {}) for length in (78, 258, 578, 1500)),
    ((8, 1030, 16, 128), {}),
    ((16, 1024, 8, 16), {}),
    ((8, 4096, 8, 64), {"keys": 78}),
    ((8, 64, 16, 64), {"keys": 4096}),
    ((2, 512, 8, 128), {"keys": 16384}),
    ((128, 256, 8, 32), {"has_bias": True}),
    ((8, 2048, 8, 128), {"has_bias": True}),
)
WIDE_SHAPES: tuple[Shape, ...] = ((4, 4096, 1, 512), (4, 1024, 8, 320), (16, 256, 4, 512))


def _cases_of(shape: Shape, is_causal: bool, dtype: DTypeLike) -> Iterator[Case]:
    batch, length, num_heads, _ = shape
    is_float32 = dtype == jnp.float32
    peers: dict[str, Function] = {} if is_float32 else {"cuDNN": cudnn}
    if is_float32 or batch * num_heads * length**2 <= MAX_XLA_SCORES:
        peers["XLA"] = jax.nn.dot_product_attention
    forward = Case(
        f"sweep {'float32 ' * is_float32}{list(shape)}{' causal' * is_causal}",
        functools.partial(heads, shape, dtype),
        functools.partial(jax_fused.dot_product_attention, is_causal=is_causal),
        {name: functools.partial(peer, is_causal=is_causal) for name, peer in peers.items()},
        MIN_SPEEDUP,
        terms=functools.partial(band_terms, shape, is_causal),
    )
    return forward_and_train(forward)


def cases() -> Iterator[Case]:
    for dtype, shapes in ((jnp.bfloat16, SHAPES), (jnp.float32, FLOAT32_SHAPES)):
        for shape, is_causal in itertools.product(shapes, (False, True)):
            yield from _cases_of(shape, is_causal, dtype)
    for shape, options in (*SHORT_SHAPES, *UNEVEN_SHAPES):
        peers: dict[str, Function] = {"cuDNN": cudnn, "XLA": jax.nn.dot_product_attention}
        yield from short_cases("sweep", shape, MIN_SPEEDUP, peers, **options)
    for shape in WIDE_SHAPES:
        yield from short_cases("sweep", shape, MIN_SPEEDUP, {"XLA": jax.nn.dot_product_attention})
