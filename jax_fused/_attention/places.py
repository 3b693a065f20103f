"""Where queries and keys stand, whether sequences are padded, packed or paged."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._attention import packing
from jax_fused._attention.operands import Operands
from jax_fused._core import gather, logits
from jax_fused._core.sharding import Arrays


class QueryPlaces(NamedTuple):
    """Each field broadcasts to `[*B, T]`."""

    sequence: jax.Array  # among those that lie end to end; otherwise 0
    position: jax.Array
    keys: jax.Array  # how many its sequence has
    is_live: jax.Array  # false for padding


class KeyPlaces(NamedTuple):
    rows: jax.Array  # of `key` and `value`
    is_missing: jax.Array | None = None  # whether a key lies in no page


def of_queries(x: Arrays) -> QueryPlaces:
    given, queries = Operands(x), x["query"].shape[-3]
    row = logits.indices(queries, -1, x["query"].ndim - 2)
    if given.is_packed:
        sequence, position = packing.numbering(x, "query", queries)
        lengths = x["sequence_lengths"] if given.is_ragged else jnp.diff(x["key_starts"])
        is_live = row < x["query_starts"][..., -2:-1]
        return QueryPlaces(sequence, position, jnp.take_along_axis(lengths, sequence, -1), is_live)
    keys = x["key"].shape[-3] if given.key_lengths is None else given.key_lengths[..., None]
    live = queries if given.query_lengths is None else given.query_lengths[..., None]
    position = x["offset"][..., None] + row
    return QueryPlaces(jnp.zeros_like(row), position, jnp.asarray(keys, jnp.int32), row < live)


def of_keys(x: Arrays, page_size: int, sequence: jax.Array, position: jax.Array) -> KeyPlaces:
    """`sequence` and `position` have the batch axes and any more, and broadcast together."""
    given = Operands(x)
    if given.key_starts is not None:
        return KeyPlaces(_read(given.key_starts, sequence) + position)
    tables = given.sequence_tables if given.is_ragged else given.block_tables
    if tables is None:
        return KeyPlaces(position)
    page_size, width = max(page_size, 1), tables.shape[-1]
    entry, slot = jnp.divmod(position, page_size)
    if given.is_ragged:
        page = _read(jax.lax.collapse(tables, tables.ndim - 2), sequence * width + entry)
    else:
        page = _read(tables, entry)
    is_missing = (entry >= width) | (page < 0) | (page >= x["key"].shape[-3] // page_size)
    return KeyPlaces(jnp.where(is_missing, 0, page) * page_size + slot, is_missing)


def _read(vector: jax.Array, index: jax.Array) -> jax.Array:
    rank = vector.ndim - 1
    read = gather.clamped(vector, jax.lax.collapse(index, rank), -1)
    return read.reshape(*read.shape[:rank], *index.shape[rank:])
