"""`append_pages`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.api import page_table
from jax_fused._core import checks, logits


def append_pages(
    pages: ArrayLike,
    new: ArrayLike,
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
) -> jax.Array:
    """Writes each sequence's newest keys or values where `paged_attention` will read them.

    It takes the tables and lengths of the `paged_attention` call that follows, and works in place
    when `pages` is donated. A token whose position or page id is out of range on the device is
    dropped, so that it can't overwrite another. No two tokens of one call may share a slot.

    Args:
      pages: `[pages, page_size, K, H]`.
      new: `[*B, T, K, H]`, in the type of `pages`: each sequence's last `T` positions.
      block_tables: integers `[*B, max_pages]`: each sequence's pages, in order.
      seq_lengths: integers `[*B]`, counting the new tokens.
      query_seq_lengths: integers `[*B]`: how many of the `T` rows are new tokens. Later rows
        write nothing.

    Returns:
      The updated pages.
    """
    new = checks.main_array("new", new, "[*B, T, K, H]", rank=3)
    pages = page_table.check_pages("pages", pages, "new", new)
    if new.shape[-2:] != pages.shape[-2:]:
        raise ValueError(
            f"new must be [*B, T, K, H] with the K and H of pages {pages.shape}, got {new.shape}"
        )
    table = page_table.check(block_tables, seq_lengths, query_seq_lengths, pages, new, reach=0)
    if table.capacity == 0 or new.size == 0:
        return pages

    count, page_size = pages.shape[:2]
    tokens = new.shape[-3]
    new_lengths: Any = tokens if table.new_lengths is None else table.new_lengths[..., None]
    token = logits.indices(tokens, -1, table.ids.ndim)
    position = table.lengths[..., None] - new_lengths + token
    page = jnp.take_along_axis(table.ids, position // page_size, -1, mode="clip")
    is_live = (token < new_lengths) & (position >= 0) & (position < table.capacity) & (page >= 0)
    sharding = jax.typeof(pages).sharding
    return pages.at[jnp.where(is_live, page, count), position % page_size].set(
        new,
        mode="drop",
        unique_indices=True,  # or JAX's derivative settles ties in an unsharded array
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )
