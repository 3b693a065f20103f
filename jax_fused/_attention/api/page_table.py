"""Checks the arguments that describe a paged cache, for reading it and for writing it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention import packing
from jax_fused._attention.api.page_format import PoolShape
from jax_fused._attention.problem import reach_of_table
from jax_fused._core import checks, logits, sharding
from jax_fused._core.primitive import present


class PageTable(NamedTuple):
    """All int32. On a device, ids may name no page and lengths may be anything."""

    ids: jax.Array  # [*B, max_pages]
    lengths: jax.Array  # these two broadcast to [*B]
    new_lengths: jax.Array | None
    starts: jax.Array | None  # of ragged rows, as `packing.check_starts` gives them
    capacity: int  # the most tokens that a sequence can have

    def in_layer(self, layer: jax.Array, pool: PoolShape) -> "PageTable":
        """The table for all layers' pages as one pool. An id that names no page stays one."""
        is_page = (self.ids >= 0) & (self.ids < pool.pages) & (layer >= 0) & (layer < pool.layers)
        return self._replace(ids=jnp.where(is_page, self.ids + layer * pool.pages, -1))

    def new_tokens(self, rows: int) -> jax.Array | None:
        """How many of each padded sequence's rows are new, unless all are."""
        return None if self.new_lengths is None else _clamped(self.new_lengths, rows)

    def places(self, queries: int) -> dict[str, jax.Array]:
        """The operands that place so many queries, and their keys."""
        lengths = _clamped(self.lengths, reach_of_table(self.capacity, queries))
        if self.starts is not None:
            return self.ragged_operands(lengths)
        new_lengths = self.new_tokens(queries)
        return present(
            offset=lengths - (queries if new_lengths is None else new_lengths),
            key_lengths=lengths,
            query_lengths=new_lengths,
            block_tables=self.ids,
            unclamped_lengths=self.lengths,
        )

    def ragged_operands(self, lengths: jax.Array) -> dict[str, jax.Array]:
        """Where ragged rows stand, if they are the last of sequences of these lengths."""
        assert self.starts is not None
        lengths = jnp.pad(jnp.broadcast_to(lengths, self.ids.shape[:1]), (0, 1))
        return {
            "query_starts": self.starts,
            "sequence_offsets": lengths - jnp.diff(self.starts),
            "sequence_lengths": lengths,
            "sequence_tables": self.ids,
        }


def capacity_of(width: int, page_size: int) -> int:
    capacity: int = jax.core.min_dim(width * page_size, logits.MAX_OFFSET)
    return capacity


def check(
    block_tables: Any,
    seq_lengths: Any,
    query_seq_lengths: Any,
    cu_seqlens: Any,
    pool: PoolShape,
    rows: jax.Array,
    reach: int | None,
    lengths_name: str = "seq_lengths",
) -> PageTable:
    """`rows` is the queries, or the new keys or values: `[*B, T, heads, H]`, or ragged.

    The call uses the pages of the new tokens and of the `reach` tokens before them, or of all.
    """
    batch, count, page_size = rows.shape[:-3], pool.pages, pool.page_size
    starts = None
    if cu_seqlens is not None:
        if query_seq_lengths is not None:
            raise ValueError(
                "cu_seqlens and query_seq_lengths both count the new tokens, so give only one: "
                "cu_seqlens for sequences laid end to end, query_seq_lengths for padded ones"
            )
        starts = packing.check_starts("cu_seqlens", cu_seqlens, rows.shape[0])
        batch = (starts.size - 2,)
    ids = checks.integers("block_tables", block_tables)
    if ids.ndim == 0 or ids.shape[:-1] != batch:
        wanted = (
            f"[*B, max_pages] with *B = {batch}"
            if starts is None
            else f"[B, max_pages] with the B = {batch[0]} sequences of cu_seqlens"
        )
        raise ValueError(f"block_tables must be {wanted}, got shape {ids.shape}")
    if count == 0:
        ids = ids[..., :0]  # No id can name a page.
    capacity = capacity_of(ids.shape[-1], page_size)

    lengths = _lengths(lengths_name, seq_lengths, batch, capacity)
    new_lengths = None
    if query_seq_lengths is not None:
        new_lengths = _lengths("query_seq_lengths", query_seq_lengths, batch, rows.shape[-3])
    if checks.on_host((seq_lengths, query_seq_lengths, cu_seqlens)):
        ends = np.asarray(seq_lengths, np.int64)
        if cu_seqlens is not None:
            new = _counted(
                lengths_name, ends, np.diff(cu_seqlens), "the sequence's rows in cu_seqlens"
            )
        elif query_seq_lengths is not None:
            new = _counted(lengths_name, ends, query_seq_lengths, "query_seq_lengths")
        else:
            new = rows.shape[-3]
        if checks.on_host(ids):
            checks.within("block_tables", _in_use(ids, ends, new, reach, page_size), 0, count - 1)

    # Ragged sequences are no batch axis, so every device needs all of them.
    whole = [ids.ndim - 1] if starts is None else [0, 1]
    ids = sharding.gathered("block_tables", checks.ids(ids), whole)
    if starts is not None:
        lengths = sharding.gathered(lengths_name, lengths, [0])
    return PageTable(ids, lengths, new_lengths, starts, capacity)


def check_rows(name: str, rows: jax.Array, cu_seqlens: Any, heads: str) -> None:
    if cu_seqlens is not None and rows.ndim != 3:
        raise ValueError(
            f"with cu_seqlens, {name} must have shape [total, {heads}, H], got {rows.shape}"
        )


def _lengths(name: str, lengths: Any, batch: tuple[int, ...], limit: int) -> jax.Array:
    return checks.broadcastable(name, checks.unclamped(name, lengths, limit), batch, "[*B]")


def _clamped(lengths: jax.Array, most: int) -> jax.Array:
    return jnp.clip(lengths, 0, jnp.asarray(most, jnp.int32))


def _counted(name: str, ends: np.ndarray, new_lengths: Any, source: str) -> Any:
    """The numbers of new tokens, which the sequences' lengths must include."""
    ends, new = np.broadcast_arrays(ends, np.asarray(new_lengths, np.int64))
    if (short := ends < new).any():
        raise ValueError(
            f"{name} counts the new tokens, so it must be at least {source}, "
            f"{new[short][0]}, got {ends[short][0]}"
        )
    return new


def _in_use(
    ids: np.ndarray, ends: np.ndarray, new: Any, reach: int | None, page_size: int
) -> np.ndarray:
    ends, new = ends[..., None], np.asarray(new, np.int64)[..., None]
    starts = 0 if reach is None else ends - new - reach
    firsts = np.arange(ids.shape[-1]) * page_size
    is_used = (new > 0) & (firsts < ends) & (firsts + page_size > starts)
    return ids[np.broadcast_to(is_used, ids.shape)]
