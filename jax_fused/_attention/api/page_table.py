"""Checks the arguments that describe a paged cache, for reading it and for writing it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._core import checks, logits, sharding


class PageTable(NamedTuple):
    """All int32. On a device, ids may name no page and `lengths` may pass `capacity`."""

    ids: jax.Array  # [*B, max_pages]
    lengths: jax.Array  # these two broadcast to [*B]
    new_lengths: jax.Array | None
    capacity: int  # the most tokens that a sequence can have


def check_pages(name: str, pages: Any, rows_name: str, rows: jax.Array) -> jax.Array:
    axes = "[pages, page_size, K, H]"
    x = checks.main_array(name, pages, axes, rank=4)
    if x.ndim != 4:
        raise ValueError(f"{name} must have shape {axes}, got {x.shape}")
    if x.dtype != rows.dtype:
        raise TypeError(f"{name} must have the dtype of {rows_name}, {rows.dtype}, got {x.dtype}")
    return x


def check(
    block_tables: Any,
    seq_lengths: Any,
    query_seq_lengths: Any,
    pages: jax.Array,
    rows: jax.Array,
    reach: int | None,
) -> PageTable:
    """`rows` is `[*B, T, heads, H]`: the queries, or the new keys or values.

    The call uses the pages of the new tokens and of the `reach` tokens before them, or of all.
    """
    batch, (count, page_size) = rows.shape[:-3], pages.shape[:2]
    ids = checks.integers("block_tables", block_tables)
    if ids.ndim == 0 or ids.shape[:-1] != batch:
        raise ValueError(
            f"block_tables must be [*B, max_pages] with *B = {batch}, got shape {ids.shape}"
        )
    if count == 0:
        ids = ids[..., :0]  # there is no page to clamp an id to
    capacity = jax.core.min_dim(ids.shape[-1] * page_size, logits.MAX_OFFSET)

    limit = capacity if checks.on_host(seq_lengths) else checks.INT32_MAX
    lengths = _lengths("seq_lengths", seq_lengths, batch, limit)
    new_lengths = None
    if query_seq_lengths is not None:
        new_lengths = _lengths("query_seq_lengths", query_seq_lengths, batch, rows.shape[-3])
        if checks.on_host((seq_lengths, query_seq_lengths)):
            _check_counted(*np.broadcast_arrays(seq_lengths, query_seq_lengths))
    if checks.on_host((ids, seq_lengths, query_seq_lengths)):
        ends = np.asarray(seq_lengths, np.int64)[..., None]
        new = np.asarray(rows.shape[-3] if new_lengths is None else query_seq_lengths, np.int64)[
            ..., None
        ]
        starts = 0 if reach is None else ends - new - reach
        firsts = np.arange(ids.shape[-1]) * page_size
        in_use = (new > 0) & (firsts < ends) & (firsts + page_size > starts)
        checks.within("block_tables", ids[np.broadcast_to(in_use, ids.shape)], 0, count - 1)
    ids = sharding.gathered("block_tables", _as_int32(ids), [ids.ndim - 1])
    return PageTable(ids, lengths, new_lengths, capacity)


def _lengths(name: str, lengths: Any, batch: tuple[int, ...], limit: int) -> jax.Array:
    return checks.broadcastable(name, checks.within(name, lengths, 0, limit), batch, "[*B]")


def _check_counted(lengths: np.ndarray, new_lengths: np.ndarray) -> None:
    if (short := lengths < new_lengths).any():
        raise ValueError(
            "seq_lengths counts the new tokens, so it must be at least query_seq_lengths, "
            f"{new_lengths[short][0]}, got {lengths[short][0]}"
        )


def _as_int32(ids: Any) -> jax.Array:
    """Saturating, as an id that wrapped around could name a real page."""
    if ids.dtype != jnp.int32:
        limits = jnp.iinfo(ids.dtype)
        ids = ids.clip(max(-1, limits.min), min(checks.INT32_MAX, limits.max)).astype(jnp.int32)
    return jnp.asarray(ids)
