"""Decides whether two results are the same."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SAMPLE_SHAPE = (32, 128)


@jax.jit
def worst_row(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    # A row whose terms cancel is held to the size of a typical row.
    largest = abs(expected).max(-1)
    size = largest + jnp.sqrt(jnp.mean(largest**2))
    errors = abs(actual - expected).max(-1) / size
    # A maximum need not pass NaN on, so finiteness is checked by itself.
    is_finite = jnp.isfinite(actual).all() & jnp.isfinite(expected).all()
    return jnp.where(is_finite, jnp.nan_to_num(errors, nan=jnp.inf).max(), jnp.inf)


def agree(actual: Any, expected: Any, tolerance: float) -> bool:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return all(worst_row(*pair) <= tolerance for pair in pairs)


def sample(array: Any) -> Any:
    """A few rows of a JAX or PyTorch array, from places that depend only on its size."""
    count, width = SAMPLE_SHAPE
    rows = array.reshape(-1, width)
    return rows[np.random.default_rng(0).integers(len(rows), size=count)]
