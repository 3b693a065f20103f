"""Paged caches for the cases, with their pages in no order."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

HEADS, KEY_HEADS, SIZE = 32, 8, 128
PAGE_SIZE = 16


def shuffled_tables(lengths: ArrayLike, page_size: int) -> np.ndarray:
    """Tables as wide as the longest sequence, which use each page of a pool once."""
    counts = -(-np.asarray(lengths) // page_size)
    tables = np.full((len(counts), counts.max()), -1, np.int32)
    is_used = np.arange(counts.max()) < counts[:, None]
    tables[is_used] = np.random.default_rng(0).permutation(counts.sum())
    return tables


def paginate(*caches: jax.Array, page_size: int = PAGE_SIZE) -> list[jax.Array]:
    """The pages of each full cache `[B, S, K, H]`, then their tables and lengths."""
    batch, keys = caches[0].shape[:2]
    lengths = np.full(batch, keys, np.int32)
    tables = shuffled_tables(lengths, page_size)
    pools = [x.reshape(-1, page_size, *x.shape[2:])[np.argsort(tables, None)] for x in caches]
    return [*pools, jnp.asarray(tables), jnp.asarray(lengths)]
