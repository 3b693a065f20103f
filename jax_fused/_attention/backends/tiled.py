"""What the Hopper and the portable back end share: both passes, over tiles of 128 queries."""

import abc
import functools
from typing import ClassVar

from jax_fused._attention.backends import block_masks, on_grid, ordered_sums, rule_as_mask
from jax_fused._attention.backends.base import (
    BLOCK_OVERHEAD,
    QUERY_TILE,
    Chunks,
    ceil_div,
    keys_in_reach,
    time_in_tiles,
)
from jax_fused._attention.backends.fused import FusedBackend
from jax_fused._attention.problem import Problem
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# In microseconds: the merging's launch, and a tile of one split's results, written and read again.
_MERGE_OVERHEAD = 4.0
_PARTIAL_TILE = 0.05


class TiledBackend(FusedBackend):
    takes_wide_heads = True
    over_lists: ClassVar[FusedBackend]

    @abc.abstractmethod
    def pace(self, problem: Problem) -> float:
        """The bytes of keys and values that a tile of queries passes in a microsecond."""

    def is_offered(self, problem: Problem, target: Target) -> bool:
        return not problem.is_paged

    def why_unordered(self, problem: Problem) -> str | None:
        is_ordered = ordered_sums.names(problem) and self.sums_in_order(problem)
        return None if is_ordered else super().why_unordered(problem)

    def sums_in_order(self, problem: Problem) -> bool:
        """Whether `ordered_sums` can use this kernel."""
        # In a rule, each entry adds to the bias's gradient by itself.
        is_shared = ordered_sums.sums_over_queries(problem) or ordered_sums.sums_over_keys(problem)
        return not (problem.options.score_rule and is_shared)

    def solve(self, problem: Problem, target: Target) -> Arrays:
        in_tiles = functools.partial(self._solve_in_tiles, target=target)
        as_mask = rule_as_mask.pays(problem)
        if layouts := on_grid.choose(problem, are_runs_cheap=as_mask):
            in_slots = functools.partial(self.solve_in_slots, problem, layouts, target)
            if (out := on_grid.solve(problem, layouts, in_slots)) is not None:
                return out
        if as_mask:
            return in_tiles(rule_as_mask.masked(problem, target))
        return block_masks.solve(problem, target, self.over_lists, in_tiles)

    def solve_in_slots(
        self, problem: Problem, layouts: on_grid.Layouts, target: Target, boxed: Problem
    ) -> Arrays:
        """The results of `boxed`, which is `problem` in the order of `layouts`."""
        return self._solve_in_tiles(boxed, target)

    def _solve_in_tiles(self, problem: Problem, target: Target) -> Arrays:
        summed = ordered_sums.names(problem)
        others = {name: like for name, like in problem.results.items() if name not in summed}
        launch = functools.partial(self.backward, target=target, split=Chunks())
        out = super().solve(problem.but(results=others), target)
        return out | {name: ordered_sums.gradient(name, problem, launch) for name in summed}

    def cost(self, problem: Problem, target: Target) -> float:
        if problem.sizes.queries <= QUERY_TILE:
            return self._time(problem, target, self.splits(problem, target))
        # The rival here is the composed back end, whose estimate counts whole rounds of tiles too.
        return time_in_tiles(problem, target, self.bytes_in_reach(problem), self.pace(problem))

    def splits(self, problem: Problem, target: Target) -> int:
        tiles = _tiles(problem)
        if problem.is_backward or problem.tangents or problem.sizes.sequences:
            return 1
        if tiles >= 2 * target.multiprocessors:
            return 1
        most = min(
            ceil_div(keys_in_reach(problem), 256), ceil_div(4 * target.multiprocessors, tiles)
        )
        best = min(range(1, most + 1), key=lambda splits: self._time(problem, target, splits))
        # The estimates are rough, so a split must gain enough to be sure of it.
        return (
            best if self._time(problem, target, best) < 0.8 * self._time(problem, target, 1) else 1
        )

    def _time(self, problem: Problem, target: Target, splits: int) -> float:
        blocks = _tiles(problem) * splits
        each = self.bytes_in_reach(problem) / self.pace(problem) / splits + BLOCK_OVERHEAD
        rounds: float = ceil_div(blocks, target.multiprocessors)
        sizes = problem.sizes
        is_triangle = problem.options.window == (None, 0) and sizes.queries >= sizes.keys
        if is_triangle and sizes.queries > QUERY_TILE and rounds <= 4:
            # Under a triangle the mean block is half as long as the longest, and they pack well.
            rounds = max(1, blocks / target.multiprocessors / 2)
        return rounds * each + (splits > 1) * (_MERGE_OVERHEAD + blocks * _PARTIAL_TILE)


def _tiles(problem: Problem) -> int:
    sizes = problem.sizes
    return sizes.batch * sizes.heads * ceil_div(sizes.queries, QUERY_TILE)
