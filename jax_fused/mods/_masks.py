"""Ready-made rules for `mask_mod`.

Each compares a value of the query alone with a value of the key alone. Such values are hoisted,
and their ranges in a tile tell whether it is hidden or whole.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.rules import trace
from jax_fused._attention.rules.trace import MaskMod
from jax_fused._core import checks, static_sizes
from jax_fused._core.static_sizes import Sizes
from jax_fused.mods import _arguments
from jax_fused.mods._arguments import coordinates, entry, within


def causal() -> MaskMod:
    """A query sees the keys up to its own position."""
    return lambda b, h, i, j: j <= i


def sliding_window(left: int | None, right: int | None) -> MaskMod:
    """A query sees its own position, `left` keys before it and `right` after it. None is open."""
    before = None if left is None else static_sizes.one("left", left, least=0)
    after = None if right is None else static_sizes.one("right", right, least=0)

    def mask_mod(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> ArrayLike:
        return (before is None or i - j <= before) & (after is None or j - i <= after)

    return mask_mod


def prefix_lm(length: ArrayLike) -> MaskMod:
    """Causal, but every query sees the first `length` keys: a scalar, or `[B]`."""
    lengths = _arguments.shaped(
        "length", checks.within("length", length, 0, checks.INT32_MAX), "", "B"
    )
    return lambda b, h, i, j: (j <= i) | (j < entry("length", lengths, [b]))


def chunks(size: int) -> MaskMod:
    """A query sees the keys of its own run of `size` positions, later ones included."""
    size = static_sizes.one("size", size)
    return lambda b, h, i, j: _is_in_span(j, i - i % size, size - 1)


def documents(ids: ArrayLike, key_ids: ArrayLike | None = None) -> MaskMod:
    """A query sees the keys that have its id.

    Args:
      ids: integers `[T]` or `[B, T]`, read at the query's position. Tiles are skipped best when
        the ids are in order.
      key_ids: `[S]` or `[B, S]`, where the keys have ids of their own.
    """
    of_queries = _ids("ids", ids)
    of_keys = of_queries if key_ids is None else _ids("key_ids", key_ids)
    batches = {x.shape[0] for x in (of_queries, of_keys) if x.ndim == 2} - {1}
    if len(batches) > 1:
        raise ValueError(
            f"key_ids must have the batch size of ids, {of_queries.shape[0]}, got {of_keys.shape}"
        )
    key_name = "ids" if key_ids is None else "key_ids"
    return lambda b, h, i, j: _id("ids", of_queries, b, i) == _id(key_name, of_keys, b, j)


def _id(name: str, ids: jax.Array, example: jax.Array, position: jax.Array) -> jax.Array:
    return entry(name, ids, [example], [within(name, ids, position, ids.shape[-1])])


def _ids(name: str, value: Any) -> jax.Array:
    ids = checks.integers(name, value)
    # Clamping would join documents, and casting a device's 32 bits can't.
    if isinstance(ids, jax.Array):
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize <= 4 else ids
    else:
        ids = checks.within(name, ids, -checks.INT32_MAX - 1, checks.INT32_MAX)
    return _arguments.shaped(name, ids, "T", "B, T")


def neighbourhood(
    shape: Sizes,
    window: Sizes,
    *,
    dilation: Sizes = 1,
    stride: Sizes = 1,
    clip_edges: bool = False,
) -> MaskMod:
    """Neighbourhood attention on a grid whose tokens are in row-major order.

    Positions beyond the grid, such as padding, see nothing and are not seen.

    Args:
      shape: the grid's one to three sizes.
      window: how many keys a query sees along each axis: an int, or one for each. An even window
        has one more before the query than after it.
      dilation: the step between those keys, likewise.
      stride: how many queries in a row share the window of the middle one, likewise. With a
        dilation they are a whole number of steps apart, as in NATTEN.
      clip_edges: cuts a window off at the grid's edge. By default it moves inward instead, as in
        NATTEN, so that every query sees the same number of keys.
    """
    grid = static_sizes.grid(shape)
    windows = static_sizes.each("window", window, len(grid))
    steps = static_sizes.each("dilation", dilation, len(grid))
    strides = static_sizes.each("stride", stride, len(grid))
    clip_edges = checks.flag("clip_edges", clip_edges)
    axes = list(zip(grid, windows, steps, strict=True))
    if not clip_edges and any(width * step > length for length, width, step in axes):
        raise ValueError(
            f"window times dilation must fit in shape {grid} unless clip_edges is set, "
            f"got {windows} and {steps}"
        )
    spans = [static_sizes.one("window times dilation", w * step) - step for _, w, step in axes]
    total = math.prod(grid)

    def mask_mod(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> ArrayLike:
        queries, keys = coordinates(i, grid), coordinates(j, grid)
        leaders = map(_leader, queries, grid, steps, strides)
        firsts = [
            _first_neighbour(leader, *axis, clip_edges)
            for leader, axis in zip(leaders, axes, strict=True)
        ]
        # Moving what is off the grid out of reach adds no work for each score.
        firsts[0] = jnp.where((i >= 0) & (i < total), firsts[0], -spans[0] - 1)
        keys[0] = jnp.where(j < total, keys[0], grid[0] + spans[0])
        terms = list(map(_is_in_span, keys, firsts, spans))
        terms += [
            key % step == query % step
            for query, key, step in zip(queries, keys, steps, strict=True)
            if step > 1
        ]
        return functools.reduce(operator.and_, terms)

    return trace.on_grid(mask_mod, grid)


def _leader(query: jax.Array, length: int, step: int, stride: int) -> jax.Array:
    """The query whose window this one shares."""
    if stride == 1:
        return query
    ahead = stride // 2 - query // step % stride
    return query + step * jnp.minimum(ahead, (length - 1 - query) // step)


def _first_neighbour(
    query: jax.Array, length: int, width: int, step: int, clip_edges: bool
) -> jax.Array:
    centred = query - width // 2 * step
    if clip_edges:
        return centred
    if step == 1:
        return jnp.clip(centred, 0, length - width)
    # The window stays among the positions that are a whole number of steps from the query.
    last = length - 1 - (length - 1 - query) % step
    return jnp.clip(centred, query % step, last - (width - 1) * step)


def _is_in_span(key: jax.Array, first: jax.Array, span: int) -> jax.Array:
    """Whether `first <= key <= first + span`, with one value of the query to load and not two."""
    return (key - first >= 0) & (key - first <= span)


def blocks(chosen: ArrayLike, block_size: Sizes) -> MaskMod:
    """A query sees the keys of the blocks that are chosen for its own block.

    Args:
      chosen: bool `[rows, columns]`, `[N, rows, columns]` or `[B, N, rows, columns]`.
      block_size: an int, or a pair for the queries and the keys. Multiples of 128 are fastest.
    """
    table = checks.array("chosen", chosen)
    if table.dtype != jnp.bool_:
        raise TypeError(f"chosen must have dtype bool, got {table.dtype}")
    _arguments.shaped("chosen", table, "rows, columns", "N, rows, columns", "B, N, rows, columns")
    queries, keys = static_sizes.each("block_size", block_size, 2)

    def mask_mod(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> ArrayLike:
        row = within("chosen", table, i, table.shape[-2] * queries) // queries
        column = within("chosen", table, j, table.shape[-1] * keys) // keys
        return entry("chosen", table, [b, h], [row, column])

    return mask_mod
