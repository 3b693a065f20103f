"""Attention over pages in plain JAX, whose time and memory follow the live tokens.

Each sequence's queries are cut into tiles. A tile passes the blocks of keys that it may see, and
copies one block at a time out of the pool. A step's sizes follow from the heads alone, and blocks
start at fixed positions. So a token's bits depend neither on the rest of the batch and the table's
width, nor on how its prompt was cut into chunks.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fused._attention import paging
from jax_fused._attention.backends import plain, running
from jax_fused._attention.backends.base import Backend
from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._core import checks, logits
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target


class StepSizes(NamedTuple):
    """What one turn of the inner loop computes: so many tiles, each with a block of its keys."""

    tiles: int
    queries: int
    keys: int


# The most of each. A CPU wants a step in its cache, and an accelerator wants few turns of a loop.
_ON_A_CPU = StepSizes(tiles=1, queries=16, keys=128)
_ON_AN_ACCELERATOR = StepSizes(tiles=16, queries=32, keys=512)

_OF_ROWS = ("scale", "slopes", "sinks", "key_scales", "value_scales")


class Pagewise(Backend):
    name = "pagewise"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not problem.is_paged:
            return "it takes only paged_attention"
        if not (target.why_no_kernels or problem.serving_features or problem.options.rules):
            return "on a GPU it takes only the calls that need it"
        return problem.why_symbolic

    def cost(self, problem: Problem, target: Target) -> float:
        return math.inf  # Any kernel is faster.

    def solve(self, problem: Problem, target: Target) -> Arrays:
        sizes = problem.sizes
        most = _ON_A_CPU if target.platform == "cpu" else _ON_AN_ACCELERATOR
        # A group's heads fill the products too, and a decoded token pays for its whole tile.
        queries = 2 * most.queries * sizes.key_heads // sizes.heads
        step = most._replace(queries=min(max(queries, 1), most.queries))
        out = _Loops(problem, step).over_tiles()
        out["lse"] = out["split_lse"].sum(-1)
        return {
            name: out[name].reshape(like.shape).astype(like.dtype)
            for name, like in problem.results.items()
        }


def why_not_copied(problem: Problem, target: Target) -> str | None:
    """The refusal of the back ends that would gather the whole cache, where this one can serve."""
    if Pagewise().refusal(problem, target) is None:
        return "it would copy every page in the table, live or not"
    return None


class _Queries(NamedTuple):
    """Consecutive queries of one sequence: all of its new tokens, or a tile of them."""

    example: jax.Array  # the flat index over the batch axes
    sequence: jax.Array  # among the example's; padded queries have one
    row: jax.Array  # of the first query, like the next
    position: jax.Array
    queries: jax.Array  # how many
    length: jax.Array  # the sequence's keys


def _sequences(problem: Problem) -> _Queries:
    """Each field is a vector over all the sequences of all examples."""
    x, rank = problem.x, len(problem.batch) + 1
    fields: tuple[Any, ...]
    if Operands(x).is_ragged:
        starts = x["query_starts"][..., :-1]
        offsets, keys = x["sequence_offsets"][..., :-1], x["sequence_lengths"][..., :-1]
        fields = starts[..., :-1], offsets, jnp.diff(starts), keys
    else:
        lengths = problem.given.query_lengths
        counts = problem.sizes.queries if lengths is None else lengths[..., None]
        fields = 0, x["offset"][..., None], counts, x["key_lengths"][..., None]
    shape = (*problem.batch, fields[-1].shape[-1])
    examples = jnp.arange(problem.sizes.batch).reshape(*problem.batch, 1)
    return _Queries(
        *(
            jnp.broadcast_to(jnp.asarray(field, jnp.int32), shape).ravel()
            for field in (examples, logits.indices(shape[-1], -1, rank), *fields)
        )
    )


@dataclasses.dataclass(frozen=True)
class _Loops:
    """Over the tiles, and over their keys. The methods that take one `tile` are mapped."""

    problem: Problem
    step: StepSizes

    @property
    def compute(self) -> DTypeLike:
        return checks.compute_dtype(self.problem.x["query"].dtype)

    def over_tiles(self) -> Arrays:
        """`output` and `split_lse`, with one batch axis."""
        step, sizes, sequences = self.step, self.problem.sizes, _sequences(self.problem)
        counts = _ceil_div(sequences.queries, step.queries)
        ends = jnp.cumsum(counts, dtype=jnp.int32)

        def finish_tiles(turn: jax.Array, out: Arrays) -> Arrays:
            number = turn * step.tiles + logits.indices(step.tiles, 0, 1)
            # A number past the end gives a tile with no queries, after the last sequence's.
            owner = jnp.searchsorted(ends[:-1], number, side="right", method="scan_unrolled")
            whole = _Queries(*(field[owner] for field in sequences))
            skipped = (number - ends[owner] + counts[owner]) * step.queries
            tiles = whole._replace(
                row=whole.row + skipped,
                position=whole.position + skipped,
                queries=jnp.clip(whole.queries - skipped, 0, step.queries),
            )
            along = logits.indices(step.queries, 1, 2)
            is_live = along < tiles.queries[:, None]
            rows = jnp.where(is_live, tiles.row[:, None] + along, sizes.queries)
            return {
                name: out[name].at[tiles.example[:, None], rows].set(part, mode="drop")
                for name, part in self._over_keys(tiles).items()
            }

        shape = (sizes.batch, sizes.queries, sizes.heads)
        out = {
            "output": jnp.zeros((*shape, sizes.value_size), self.compute),
            "split_lse": jnp.full((*shape, 2), -jnp.inf, self.compute),
        }
        out = jax.lax.fori_loop(jnp.int32(0), _ceil_div(ends[-1], step.tiles), finish_tiles, out)
        return out

    def _over_keys(self, tiles: _Queries) -> Arrays:
        step, sizes = self.step, self.problem.sizes
        of_rows = jax.vmap(self._row_operands)(tiles)
        low, high = self._keys_in_reach(tiles)
        first = low // step.keys
        blocks = jnp.where(low < high, _ceil_div(high, step.keys) - first, 0)

        def visit(turn: jax.Array, state: Arrays) -> Arrays:
            # A tile that has run out of blocks stays on the one after its last, which is hidden.
            start = (first + jnp.minimum(turn, blocks)) * step.keys
            own = jax.vmap(self._block_operands)(tiles, of_rows, start, high)

            def absorb(state: Arrays) -> Arrays:
                return jax.vmap(self._absorb)(tiles, own, state)

            if self.problem.options.mask_rule is None:
                return absorb(state)
            is_seen = jax.vmap(self._passes_the_mask)(tiles, own).any()
            state = jax.lax.cond(is_seen, absorb, lambda state: state, state)
            return state

        shape = (step.tiles, step.queries, sizes.heads, sizes.value_size)
        state = running.empty(shape, self.compute)
        state = jax.lax.fori_loop(jnp.int32(0), blocks.max(), visit, state)
        return running.finished(state, of_rows)

    def _keys_in_reach(self, tiles: _Queries) -> tuple[jax.Array, jax.Array]:
        """The first key that each tile may see, and the one after its last."""
        left, right = self.problem.options.window
        low, high = jnp.zeros_like(tiles.length), tiles.length
        # In these forms no window, however wide, overflows.
        if left is not None:
            low = jnp.maximum(tiles.position, left) - left
        if right is not None:
            end = tiles.position + tiles.queries
            high = end + jnp.minimum(high - end, right)
        return low, jnp.where((tiles.queries > 0) & (low < high), high, 0)

    def _read(self, tile: _Queries, array: jax.Array, *indices: Any) -> jax.Array:
        """Indexes the axes after the batch axes, within the tile's example. Indices are clamped."""
        batch = self.problem.batch
        example = [
            jnp.int32(0) if size == 1 else tile.example // math.prod(batch[axis + 1 :]) % size
            for axis, size in enumerate(array.shape[: len(batch)])
        ]
        return array.at[(*example, *indices)].get(mode="clip", wrap_negative_indices=False)

    def _along(self, tile: _Queries, vector: jax.Array, indices: jax.Array) -> jax.Array:
        """`[N, len(indices)]` of a rule's vector."""
        return self._read(tile, vector, logits.indices(vector.shape[-2], 0, 2), indices[None])

    def _rule_operands(self, *kinds: str) -> Arrays:
        return {
            rule.name_of(node): self.problem.x[rule.name_of(node)]
            for rule in self.problem.options.rules
            for node in rule.operands
            if node.param[0] in kinds
        }

    def _row_operands(self, tile: _Queries) -> Arrays:
        """Those of a tile's operands that are the same for all its blocks, with no batch axes."""
        x, along = self.problem.x, logits.indices(self.step.queries, 0, 1)
        read, rows = functools.partial(self._read, tile), tile.row + along
        own = {name: read(x[name]) for name in _OF_ROWS if name in x}
        for kind, indices in (("head", tile.sequence[None]), ("query", rows)):
            vectors = self._rule_operands(kind)
            own |= {name: self._along(tile, vector, indices) for name, vector in vectors.items()}
        return own | {
            "query": read(x["query"], rows).astype(self.compute),
            "query_lengths": tile.queries,
            "query_positions": tile.position + along,
        }

    def _block_operands(
        self, tile: _Queries, of_rows: Arrays, start: jax.Array, high: jax.Array
    ) -> Arrays:
        """One block as a problem of its own, so far without its keys and values."""
        positions = start + logits.indices(self.step.keys, 0, 1)
        own = of_rows | {
            "positions": of_rows["query_positions"][None, :, None] - start,
            "key_positions": positions,
            "key_lengths": high - start,
        }
        vectors = self._rule_operands("key")
        return own | {name: self._along(tile, a, positions) for name, a in vectors.items()}

    def _with_tables(self, tile: _Queries, own: Arrays) -> Arrays:
        tables = self._rule_operands("diagonal", "table")
        return own | {name: self._read(tile, table) for name, table in tables.items()}

    def _passes_the_mask(self, tile: _Queries, own: Arrays) -> jax.Array:
        rule = self.problem.options.mask_rule
        assert rule is not None
        return rule_operands.on_scores(rule, self._with_tables(tile, own), in_order=False).any()

    def _absorb(self, tile: _Queries, own: Arrays, state: Arrays) -> Arrays:
        # Nothing is differentiated here, so a rule's reads need no fixed order.
        options = dataclasses.replace(self.problem.options, reproducible=False)
        own = self._with_tables(tile, own) | self._keys_and_values(tile, own["key_positions"])
        operands = plain.softmax_operands(options, own)
        z = logits.logits(operands, options.window)
        row_max = jnp.maximum(state["row_max"], z.max(-1, keepdims=True))
        weights = jnp.exp(logits.less_row_max(z, row_max))
        sums = plain.weighted_values(options, own, weights, plain.seen_keys(options, own, operands))
        return running.added(state, row_max, weights.sum(-1, keepdims=True), sums)

    def _keys_and_values(self, tile: _Queries, positions: jax.Array) -> Arrays:
        x, options = self.problem.x, self.problem.options
        entries, slots = jnp.divmod(positions, options.page_size)
        if Operands(x).is_ragged:
            tables = x["sequence_tables"]
            pages = self._read(tile, tables, tile.sequence, entries)
        else:
            tables = x["block_tables"]
            pages = self._read(tile, tables, entries)
        count = x["key"].shape[-3] // options.page_size
        is_missing = (entries >= tables.shape[-1]) | (pages < 0) | (pages >= count)

        def rows(name: str) -> jax.Array:
            pool, stored = x[name], x[name].dtype
            pool = pool.reshape(*pool.shape[:-3], -1, options.page_size, *pool.shape[-2:])
            if stored.itemsize == 1:
                # XLA's CPU back end widens all of a float8 array to gather from it, so integers are
                # read. The barrier keeps that cast in the loop, where it fuses and copies nothing.
                pool = jax.lax.optimization_barrier((pool, pages))[0]
                pool = pool.view(jnp.uint8)
            read = self._read(tile, pool, pages, slots).view(stored).astype(self.compute)
            return jnp.where(is_missing[:, None, None], 0, read)

        return paging.keys_and_values(options, x, rows, self.compute) | {"missing_keys": is_missing}


def _ceil_div(counts: jax.Array, size: int) -> jax.Array:
    return jax.lax.div(counts + (size - 1), jnp.int32(size))
