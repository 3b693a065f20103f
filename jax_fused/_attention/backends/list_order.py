"""The order in which a backward pass takes the lists' entries.

ffi/kernels/attention/core/list_params.h has their layout.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._attention import packing
from jax_fused._attention.backends import fused, plain
from jax_fused._attention.backends.base import ceil_div
from jax_fused._attention.problem import Problem
from jax_fused._core import checks, extension, logits

PADDING = checks.INT32_MAX
# A chunk's queries, their cotangents and their float32 gradient should stay in the L2 cache.
_CHUNK_BYTES = 16 << 20
# So should the keys and values, with their gradients, that a run of a sorted list spans by query.
_SPAN_BYTES = 28 << 20
# A pass loads its held tile and adds that tile's gradients once for each segment, so those should
# have some steps. A block of threads should have some more, but the blocks must fill the GPU.
_STEPS_OF_A_SEGMENT = 8
_STEPS_OF_A_RUN = (4, 32)
_BLOCKS_FOR_A_MULTIPROCESSOR = 4


class Blocks(NamedTuple):
    """The sizes of a problem's lists."""

    queries: int  # in a block, like the next two
    keys: int
    rows: int  # the queries times a group's heads
    of_queries: int  # how many blocks there are, like the next
    of_keys: int
    entries: int  # in a list

    @classmethod
    def of(cls, problem: Problem) -> "Blocks":
        sizes, options = problem.sizes, problem.options
        # The order of a reproducible sum must not depend on a table's width.
        is_fixed = problem.is_paged and options.reproducible
        queries = min(options.block_size[0], sizes.queries)
        keys = min(options.block_size[1], extension.module().max_length if is_fixed else sizes.keys)
        return cls(
            queries,
            keys,
            queries * sizes.heads // sizes.key_heads,
            ceil_div(sizes.queries, queries),
            ceil_div(sizes.keys, keys),
            problem.x["key_indices"].shape[-1],
        )

    @property
    def listed_keys(self) -> int:
        return self.entries * self.keys

    def attributes(self) -> dict[str, Any]:
        return {"block_queries": self.queries, "block_keys": self.keys}


class Order(NamedTuple):
    chunk: int  # the blocks of queries whose lists are inverted together; 0 for a pass by query
    run: int  # the entries that one block of threads takes


def _largest_chunk(problem: Problem) -> int:
    """With more, an entry would not fit in an int32, or its row would be too long."""
    blocks, most = Blocks.of(problem), extension.module().max_listed_keys
    slots = blocks.of_keys + problem.sizes.sequences
    return min(PADDING // slots, most // (blocks.entries * blocks.rows), blocks.of_queries)


def can_be_ordered(problem: Problem) -> bool:
    return not fused.is_wide(problem) and _largest_chunk(problem) == Blocks.of(problem).of_queries


def floats_added(problem: Problem, tile: int) -> tuple[float, float]:
    """To memory for one entry, by a pass by query and by a pass by key."""
    sizes, blocks = problem.sizes, Blocks.of(problem)
    by_query = ceil_div(blocks.rows, tile) * blocks.keys * (sizes.head_size + sizes.value_size)
    by_key = ceil_div(blocks.keys, tile) * blocks.rows * sizes.head_size
    return by_query, math.inf if fused.is_wide(problem) else by_key


def order_of(problem: Problem, chunk: int, tile: int, multiprocessors: int) -> Order:
    sizes, blocks = problem.sizes, Blocks.of(problem)
    held, streamed = (blocks.keys, blocks.rows) if chunk else (blocks.rows, blocks.keys)
    entries = sizes.batch * sizes.key_heads * blocks.of_queries * blocks.entries
    share = entries * ceil_div(held, tile) // (_BLOCKS_FOR_A_MULTIPROCESSOR * multiprocessors)
    least, most = (ceil_div(steps * tile, streamed) for steps in _STEPS_OF_A_RUN)
    return Order(chunk, min(max(share, least), most if chunk else _run_in_cache(problem, tile)))


def _run_in_cache(problem: Problem, tile: int) -> int:
    """The most entries of a run by query, in whole steps where the blocks of keys allow."""
    sizes, blocks = problem.sizes, Blocks.of(problem)
    columns = sizes.head_size + (0 if fused.is_wide(problem) else sizes.value_size)
    span = sizes.keys // max(sizes.sequences, 1) * columns * (sizes.entry_bytes + 4)
    steps = ceil_div(blocks.listed_keys, tile)
    runs = max(min(ceil_div(span, _SPAN_BYTES), steps // _STEPS_OF_A_SEGMENT), 1)
    return min(ceil_div(ceil_div(steps, runs) * tile, blocks.keys), blocks.entries)


def choose(problem: Problem, tile: int, multiprocessors: int) -> list[Order]:
    """One pass, or for a fixed order of additions one by query and then one by key."""
    sizes, blocks = problem.sizes, Blocks.of(problem)
    order = functools.partial(order_of, problem, tile=tile, multiprocessors=multiprocessors)
    if problem.options.reproducible:
        return [Order(0, blocks.entries), order(blocks.of_queries)]
    by_query, by_key = floats_added(problem, tile)
    if 4 * by_query <= 5 * by_key:
        return [order(0)]
    in_cache = _CHUNK_BYTES // (blocks.rows * sizes.head_size * (2 * sizes.entry_bytes + 4))
    for_segments = ceil_div(
        _STEPS_OF_A_SEGMENT * tile * blocks.of_keys, blocks.entries * blocks.rows
    )
    chunk = min(max(in_cache, for_segments), _largest_chunk(problem))
    return [order(chunk and ceil_div(blocks.of_queries, ceil_div(blocks.of_queries, chunk)))]


def entries(problem: Problem, chunk: int) -> jax.Array:
    """A pass by query needs the order only for speed: blocks that run together then add to the same
    keys, which they find in the L2 cache."""
    x, blocks = problem.x, Blocks.of(problem)
    lists = x["key_indices"]
    if not chunk:
        return _sorted(jnp.where((lists >= 0) & (lists < blocks.of_keys), lists, PADDING))
    first: jax.Array | int = 0
    count: jax.Array | int = blocks.of_keys
    if problem.given.is_packed:
        sequence, _ = packing.numbering(x, "query", problem.sizes.queries)
        start, end = (jnp.take_along_axis(x["key_starts"], sequence + i, -1) for i in range(2))
        first = (start // blocks.keys + sequence)[..., None, None]
        count = -((start - end) // blocks.keys)[..., None, None]
    within = logits.indices(blocks.of_queries, -3, lists.ndim) % chunk
    pairs = jnp.where((lists >= 0) & (lists < count), (first + lists) * chunk + within, PADDING)
    widths = [(0, 0)] * (pairs.ndim - 3) + [(0, -blocks.of_queries % chunk), (0, 0), (0, 0)]
    pairs = jnp.pad(pairs, widths, constant_values=PADDING)
    chunks = plain.split_axis(pairs, -3, pairs.shape[-3] // chunk, chunk).swapaxes(-2, -3)
    return _sorted(jax.lax.collapse(chunks, chunks.ndim - 2))


def _sorted(rows: jax.Array) -> jax.Array:
    return jnp.sort(rows, stable=False)
