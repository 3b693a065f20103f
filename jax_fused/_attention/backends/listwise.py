"""Attention over chosen keys in plain JAX, whose time and memory follow the lists' length.

The queries that share a list are cut into tiles. A tile and the keys that it gathers form a small
dense problem, so the tiles and the lists become two more batch axes for the composed back end.
"""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._attention import paging, places, slabs, tile_map
from jax_fused._attention.backends import composed, plain
from jax_fused._attention.backends.base import QUERY_TILE, Backend, ceil_div
from jax_fused._attention.backends.plain import split_axis
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.problem import Options, Problem
from jax_fused._core import checks, gather, logits
from jax_fused._core.primitive import Arrays, present
from jax_fused._core.target import Target

# What a tile's problem takes from the call's, beside the rules' operands.
_PASSED_ON = {"query", "scale", "bias", "slopes", "sinks", "mask", "key_scales", "value_scales"}
_PASSED_ON |= {"query_segments", "key_segments", "seed", "examples", "head_ids"}


class Listwise(Backend):
    name = "listwise"
    has_tangents = True
    has_max_logit = True
    is_for_lists = True

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        return math.inf  # Any kernel is faster.

    def solve(self, problem: Problem, target: Target) -> Arrays:
        options = problem.options
        if problem.is_paged and options.reproducible and options.implementation != "xla":
            raise ValueError(
                "reproducible=True with key_indices over pages needs the fused kernels: XLA's bits "
                "may depend on the batch's size"
            )
        return solve(problem, target, is_differentiated=problem.is_backward)


def solve(problem: Problem, target: Target | None, *, is_differentiated: bool = True) -> Arrays:
    """A forward or backward pass, which JAX can differentiate in linear memory in either mode."""
    x = tile_map.with_mask(widened(problem.x) if is_differentiated else problem.x)
    if problem.is_backward:
        attend = functools.partial(in_plain_jax, names=("output", "lse"), target=target)
        return composed.gradients(problem, x, attend)
    names = {*problem.results, "output"} - {"output_remainder"}
    return plain.as_results(in_plain_jax(problem.options, x, names, target), problem)


def widened(x: Arrays) -> Arrays:
    """A gather's transpose adds up in its operand's type, where half precision would soon stall."""
    compute = checks.compute_dtype(x["key"].dtype)
    return x | {
        name: array.astype(compute)
        for name, array in x.items()
        if operand(name).has_gradient
        and jnp.issubdtype(array.dtype, jnp.floating)
        and array.dtype.itemsize < 4
    }


def in_plain_jax(
    options: Options, x: Arrays, names: Collection[str], target: Target | None = None
) -> Arrays:
    """The forward results of these names."""
    problem = Problem(options, x, {}).forward_pass()
    sizes, (block_queries, block_keys) = problem.sizes, options.block_size
    rows = _rows_of_a_tile(block_queries, sizes.queries)
    block_keys = jax.core.min_dim(block_keys, jax.core.max_dim(sizes.keys, 1))

    key_entries = sizes.key_heads * (sizes.head_size + sizes.value_size)
    listed = x["key_indices"].shape[-1] * block_keys
    entries = sizes.batch * listed * (rows * sizes.heads + key_entries)
    if options.reproducible:  # Each tile then sums into a copy of the rules' tables.
        entries += sum(array.size for name, array in x.items() if name.startswith("rule_score"))
    budget = slabs.entries_for(target)
    if not problem.is_paged:  # Each slab may pass over all of the keys' gradient.
        budget = jax.core.max_dim(budget, x["key"].size)
    tiles = slabs.even_size(ceil_div(sizes.queries, rows), entries, budget)

    of_rows = {name: a for name, a in x.items() if name in _PASSED_ON or name.startswith("rule_")}
    slab = _Slab(options, x, frozenset(names), tiles, rows, block_keys, sizes.keys)
    return slabs.over_queries(slab.attend, of_rows | _places(x), sizes.queries, tiles * rows)


def _rows_of_a_tile(block: int, queries: int) -> int:
    """No tile may cross from one block of queries into the next."""
    if not checks.is_symbolic((queries,)) and block >= queries:
        return min(max(queries, 1), QUERY_TILE)
    return max(rows for rows in range(1, QUERY_TILE + 1) if block % rows == 0)


def _places(x: Arrays) -> Arrays:
    own = places.of_queries(x)
    row = logits.indices(x["query"].shape[-3], -1, own.position.ndim)
    # Dropout counts the queries from their sequence's first.
    if Operands(x).is_packed:
        place = row - jnp.take_along_axis(x["query_starts"], own.sequence, -1)
    else:
        place = row + x.get("first_query", jnp.zeros_like(x["offset"]))[..., None]
    return {
        "query_rows": row,
        "query_places": place,
        "query_sequences": own.sequence,
        "query_positions": own.position,
        "query_reach": checks.with_rank(own.keys, row.ndim),
        "is_live": own.is_live,
    }


@dataclasses.dataclass(frozen=True)
class _Slab:
    """Its arrays are `[*B, tiles, lists, ...]`, with the rows of a tile and the heads of a list."""

    options: Options
    x: Arrays  # of the whole call
    names: frozenset[str]  # of the results
    tiles: int
    rows: int
    block_keys: int
    keys: int

    @property
    def lists(self) -> int:
        return self.x["key_indices"].shape[-2]

    @property
    def tile_axis(self) -> int:
        return self.x["query"].ndim - 3

    def attend(self, of_rows: Arrays) -> Arrays:
        tiled = {name: self._in_tiles(name, array) for name, array in of_rows.items()}
        own = {n: self._by_list(n, a) for n, a in tiled.items() if "s" not in operand(n).axes}
        position, is_listed = self._listed(own)
        where = places.of_keys(
            self.x, self.options.page_size, own["query_sequences"][..., :1], position
        )
        # Only a pool's rows are out of order, and all else goes by the position there.
        index = where.rows if where.is_missing is None else position
        own |= {n: self._gathered(n, a, index) for n, a in tiled.items() if n not in own}
        own |= self._keys_and_values(where, is_listed)
        out = composed.in_plain_jax(self.options, self._as_dense(own, position, is_listed))
        if "key_weights" in self.names:
            out["key_weights"] = self._of_entries(out["weights"], own["key"].shape[-2])
        if "weights" in self.names:
            out["weights"] = self._at_positions(out["weights"], position)
        return {name: self._untiled(name, out[name]) for name in sorted(self.names)}

    def _listed(self, own: Arrays) -> tuple[jax.Array, jax.Array]:
        """The position of each key that a list names, and whether that key exists."""
        block = own["query_rows"][..., :1] // self.options.block_size[0]
        entries = gather.clamped(self.x["key_indices"], block, -3)
        is_entry = (entries >= 0) & (entries < ceil_div(self.keys, self.block_keys))
        within = logits.indices(self.block_keys, -1, entries.ndim + 1)
        position = jnp.where(is_entry, entries, 0)[..., None] * self.block_keys + within
        length = jnp.where(own["is_live"], own["query_reach"], 0)[..., :1, None]
        is_listed = is_entry[..., None] & (position < length)
        position = jnp.where(is_listed, position, 0)
        first = entries.ndim - 1
        return jax.lax.collapse(position, first), jax.lax.collapse(is_listed, first)

    def _keys_and_values(self, where: places.KeyPlaces, is_listed: jax.Array) -> Arrays:
        """A zero weight would not keep a NaN out of a product, so padding reads as zeros."""
        is_read = is_listed if where.is_missing is None else is_listed & ~where.is_missing
        dtype = self.x["query"].dtype

        def read(name: str) -> jax.Array:
            rows = self._gathered(name, jnp.expand_dims(self.x[name], self.tile_axis), where.rows)
            rows = rows.astype(dtype) if rows.dtype.itemsize == 1 else rows
            return jnp.where(is_read[..., None, None], rows, 0)

        own = paging.keys_and_values(self.options, self.x, read, dtype)
        return own | present(missing_keys=where.is_missing)

    def _as_dense(self, own: Arrays, position: jax.Array, is_listed: jax.Array) -> Arrays:
        """The operands as `plain.unpacked` leaves them."""
        own = dict(own)
        masks = [is_listed[..., None, None, :]]
        if (mask := Operands(own).mask) is not None:
            masks.append(mask.astype(bool))
        if Operands(own).has_segments:
            masks.append(plain.together(own))
            del own["query_segments"], own["key_segments"]
        # Dropout and the rules find a query's sequence here.
        if self.options.dropout or Operands(self.x).is_packed:
            own["query_segments"] = own["key_segments"] = own["query_sequences"][..., :1]
        if self.options.dropout:
            own["key_places"] = position
        else:
            del own["query_places"]
        # A distance is taken from a key's column, so each query is moved as far as the key was.
        moved = logits.indices(position.shape[-1], -1, position.ndim) - position
        return own | {
            "mask": functools.reduce(jnp.logical_and, masks),
            "query_lengths": own["is_live"].sum(-1, dtype=jnp.int32),
            "key_positions": position,
            "positions": own["query_positions"][..., None, :, None] + moved[..., None, None, :],
        }

    def _of_entries(self, weights: jax.Array, key_heads: int) -> jax.Array:
        by_block = split_axis(weights, -1, self.x["key_indices"].shape[-1], self.block_keys)
        by_group = split_axis(by_block, -4, key_heads, weights.shape[-3] // max(key_heads, 1))
        sums = by_group.sum((-4, -1)).swapaxes(-2, -3)
        return jax.lax.stop_gradient(sums).astype(jnp.float32)

    def _at_positions(self, weights: jax.Array, position: jax.Array) -> jax.Array:
        read = functools.partial(gather.clamped, index=position[..., None, None, :], axis=-1)
        like = jnp.zeros_like(weights, shape=(*weights.shape[:-1], self.keys))
        spread: jax.Array = jax.linear_transpose(read, like)(weights)[0]
        return spread

    def _in_tiles(self, name: str, array: jax.Array) -> jax.Array:
        axis = slabs.query_axis(name, array)
        if axis is None or array.shape[axis] != self.tiles * self.rows:
            return jnp.expand_dims(array, self.tile_axis)
        return jnp.moveaxis(split_axis(array, axis, self.tiles, self.rows), axis, self.tile_axis)

    def _with_list_axis(self, name: str, array: jax.Array) -> tuple[jax.Array, str]:
        """It moves no data. The labels are those after the tiles' axis, with l for the lists."""
        axes = operand(name).axes
        if "n" not in axes:
            return jnp.expand_dims(array, self.tile_axis + 1), "l" + axes
        axis = self.tile_axis + 1 + axes.index("n")
        heads = array.shape[axis]
        sizes = (1, heads) if heads <= 1 else (self.lists, heads // self.lists)
        return split_axis(array, axis, *sizes), axes.replace("n", "ln")

    def _by_list(self, name: str, array: jax.Array) -> jax.Array:
        array, labels = self._with_list_axis(name, array)
        return jnp.moveaxis(array, self.tile_axis + 1 + labels.index("l"), self.tile_axis + 1)

    def _gathered(self, name: str, array: jax.Array, index: jax.Array) -> jax.Array:
        """`_by_list`, with only the keys at `index`, which is `[*B, tiles, lists, keys]`."""
        table, labels = self._with_list_axis(name, array)
        first, (*_, tiles, _, listed) = self.tile_axis + 1, index.shape
        axis = first + labels.index("s")
        if table.shape[axis] == 1:
            return self._by_list(name, array)
        # One gather for all tiles finds the repeats between them, for an ordered sum.
        is_shared = table.shape[self.tile_axis] == 1
        if is_shared:
            index = jax.lax.collapse(index.swapaxes(-2, -3), first)[..., None, :, :]
        if labels.index("s") < labels.index("l"):
            index = index.mT
        others = [first + at for at, label in enumerate(labels) if label not in "ls"]
        index = jnp.expand_dims(index, others)
        rows = gather.clamped(table, index, axis, in_order=self.options.reproducible)
        if is_shared:
            rows = (
                split_axis(rows, axis, tiles, listed).swapaxes(axis, self.tile_axis).squeeze(axis)
            )
        return jnp.moveaxis(rows, first + labels.index("l"), first)

    def _untiled(self, name: str, array: jax.Array) -> jax.Array:
        axes = operand(name).axes
        for label in "nt":  # The lists join the heads, and then the tiles join the queries.
            before = array.ndim - len(axes) - 1
            at = before + axes.index(label)
            array = jax.lax.collapse(jnp.moveaxis(array, before, at), at, at + 2)
        return array
