"""Float32 at full precision: ours in linear memory, against XLA with its weights in memory."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from benchmarks.case import Case, Shape, band_terms, forward_and_train, heads

SHAPE: Shape = (1, 16384, 8, 64)
TOLERANCE = 2e-4  # Products in TF32 would be further off than this.


def _xla(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> Any:
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(
            query, key, value, is_causal=is_causal, implementation="xla"
        )


def cases() -> Iterator[Case]:
    ours = functools.partial(jax_fused.dot_product_attention, precision="highest")
    for is_causal, least in ((False, 0.75), (True, 1.2)):
        forward = Case(
            f"blockwise float32 {list(SHAPE)}{' causal' * is_causal}",
            functools.partial(heads, SHAPE, jnp.float32),
            functools.partial(ours, is_causal=is_causal),
            {"XLA": functools.partial(_xla, is_causal=is_causal)},
            least,
            tolerance=TOLERANCE,
            terms=functools.partial(band_terms, SHAPE, is_causal),
            fills_memory=True,
        )
        yield from forward_and_train(forward, tolerance=TOLERANCE)
