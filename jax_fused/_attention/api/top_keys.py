"""`top_keys`: an indexer's choice of keys for each query."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fused._attention import packing, places
from jax_fused._attention.api import arguments, key_lists, page_format, page_table
from jax_fused._attention.backends import plain
from jax_fused._attention.problem import Options, reach_of_table
from jax_fused._attention.top_keys import ChooseKeys
from jax_fused._core import checks, sharding
from jax_fused._core.primitive import Arrays

_OF_KEYS = ("key", "key_starts", "block_tables", "sequence_tables")


def top_keys(
    query: ArrayLike,
    key: ArrayLike,
    count: int,
    *,
    weights: ArrayLike | None = None,
    block_size: int = 1,
    is_causal: bool = False,
    query_offset: ArrayLike = 0,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    cu_seqlens: ArrayLike | None = None,
    block_tables: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The best keys or blocks of keys for each query and key head, as `key_indices` takes them.

    A key's score is the sum, over its head's query heads `n`, of `query[i, n] @ key[j]`, or with
    `weights` of `weights[i, n] * relu(query[i, n] @ key[j])`. A block scores as its best visible
    key. Memory is linear in the lengths. A NaN score counts as the best, so that it shows.

    Args:
      query: `[*B, T, N, H]`, of a float type. With `cu_seqlens`, `[total, N, H]`.
      key: `[*B, S, K, H]`, of the same type. With `block_tables`, a pool
        `[pages, page_size, K, H]`, which may be `float8_e4m3fn`.
      count: how many to choose.
      weights: floating `[*B, T, N]`.
      block_size: the keys in a block.
      is_causal: hides the keys after the query's position.
      query_offset: as for `dot_product_attention`. Not with `cu_seqlens` or `block_tables`, where
        the queries are their sequence's last positions.
      key_value_seq_lengths: integers `[*B]`. Later keys are hidden. Pages need them.
      segment_ids: as for `dot_product_attention`. Not with `cu_seqlens` or `block_tables`.
      cu_seqlens: `[B + 1]` offsets of rows that lie end to end: of the queries and the keys, or
        with `block_tables` of the queries alone. Positions then count within a sequence.
      block_tables: as for `paged_attention`.

    Returns:
      The int32 indices and their scores, each `[*B, T, K, count]`, in order of position. The
      earlier wins a tie. Where fewer are visible, -1 and `-inf` fill the end. The scores are
      float32 (float64 for float64), and have gradients.
    """
    return choose(None, **locals())


def choose(
    implementation: Literal["xla"] | None,
    query: Any,
    key: Any,
    count: Any,
    *,
    weights: Any = None,
    block_size: Any = 1,
    is_causal: Any = False,
    query_offset: Any = 0,
    key_value_seq_lengths: Any = None,
    segment_ids: Any = None,
    cu_seqlens: Any = None,
    block_tables: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """`top_keys`, which "xla" keeps in plain JAX."""
    count = checks.count("count", count)
    if not checks.is_integer(block_size):
        raise TypeError(f"block_size must be an int, the keys in a block, got {block_size!r}")
    blocks = 1, key_lists.check_block_size(block_size)[1]
    lengths, is_paged = key_value_seq_lengths, block_tables is not None
    if is_paged or cu_seqlens is not None:
        unused = {
            "segment_ids": segment_ids,
            "key_value_seq_lengths": None if is_paged else lengths,
        }
        if not checks.on_host(query_offset) or np.any(query_offset):
            unused["query_offset"] = query_offset
        _refuse(unused, "block_tables" if is_paged else "cu_seqlens")

    if is_paged:
        x = page_format.check_inputs(query, {"key": key}, None, suffix="")
    else:
        x = arguments.check_inputs(query, key, key)
        del x["value"]
    query, key = x["query"], x["key"]
    page_table.check_rows("query", query, cu_seqlens, "N")
    options, others = arguments.check_options(
        query,
        *key.shape[-3:-1],
        is_causal=is_causal,
        query_offset=query_offset,
        key_value_seq_lengths=None if is_paged else lengths,
        segment_ids=segment_ids,
    )
    x, keys = others | x, key.shape[-3]
    if is_paged:
        pool = page_format.PoolShape.of(key)
        table = page_table.check(
            block_tables, lengths, None, cu_seqlens, pool, query, None, "key_value_seq_lengths"
        )
        x |= table.places(query.shape[-3])
        keys = reach_of_table(table.capacity, query.shape[-3])
    elif cu_seqlens is not None:
        x |= packing.check(cu_seqlens, None, x)
    if weights is not None:
        own = checks.floating("weights", weights).astype(checks.compute_dtype(query.dtype))
        if own.shape != query.shape[:-1]:
            raise ValueError(f"weights must be [*B, T, N] = {query.shape[:-1]}, got {own.shape}")
        x["head_weights"] = own
    options = dataclasses.replace(
        options,
        block_size=blocks,
        page_size=is_paged * key.shape[-3],
        implementation=implementation,
    )
    chosen: tuple[jax.Array, jax.Array] = _top_keys(
        options, count, None if checks.is_symbolic((keys,)) else keys, x
    )
    return chosen


def _refuse(given: dict[str, Any], layout: str) -> None:
    for name, argument in given.items():
        if argument is not None:
            raise ValueError(f"{name} must be left out with {layout}, which places the rows itself")


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _top_keys(
    options: Options, count: int, keys: int | None, x: Arrays
) -> tuple[jax.Array, jax.Array]:
    if x.keys() & {"block_tables", "sequence_tables"}:
        x = x | {"key": page_format.as_operand(x["key"], x["query"].ndim)}
    rows, key_heads = places.of_queries(x), x["key"].shape[-2]
    reach = rows.keys if options.window.is_open else jnp.minimum(rows.keys, rows.position + 1)
    scored = {"grouped_query": _in_groups("query", x["query"], -2, key_heads)}
    scored |= {name: x[name] for name in _OF_KEYS if name in x}
    scored["query_sequences"] = rows.sequence
    if "head_weights" in x:
        scored["head_weights"] = _in_groups("weights", x["head_weights"], -1, key_heads)
    seen: Arrays = {name: x[name] for name in ("query_segments", "key_segments") if name in x}
    seen["query_reach"] = jnp.where(rows.is_live, reach, 0)

    choose = ChooseKeys(options, count, keys)
    out = choose.bind(choose.aligned(scored | seen))
    return out["best_keys"] // options.block_size[1], out["key_scores"]


def _in_groups(name: str, array: jax.Array, axis: int, key_heads: int) -> jax.Array:
    """Splits the heads' axis in two. A score needs all of a group's heads on one device."""
    layout, axis = jax.typeof(array).sharding, axis % array.ndim
    if key_heads % math.prod(layout.mesh.shape[n] for n in sharding.mesh_axes(layout.spec[axis])):
        array = sharding.gathered(name, array, [axis])
    return plain.split_axis(array, axis, key_heads, array.shape[axis] // max(key_heads, 1))
