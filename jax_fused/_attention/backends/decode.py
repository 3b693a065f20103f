"""The kernels for a few queries over many keys: decode.cuh and light_decode.cu, in
ffi/kernels/attention/portable."""

from typing import Any

from jax_fused._attention.backends.base import (
    BLOCK_OVERHEAD,
    MOST_BLOCKS_ACROSS,
    Launch,
    ceil_div,
    keys_in_reach,
    time_in_tiles,
)
from jax_fused._attention.backends.fused import FusedBackend
from jax_fused._attention.problem import Problem
from jax_fused._core import extension
from jax_fused._core.target import Target

# Rough figures of an H100, in bytes and microseconds.
_MEMORY_RATE = 24_000  # each multiprocessor's share
_MULTIPROCESSOR_RATE = 25_500  # the most that one reads, as when it has the L2 cache's help
_MERGE_OVERHEAD = 2.5
_CLUSTER_OVERHEAD = 1.3  # where the blocks of a cluster merge in shared memory
_LIGHT_CLUSTER_OVERHEAD = 0.4
_MOST_LIGHT_KEYS = 2048  # of a block, beyond which its start hardly counts


class Decode(FusedBackend):
    name = "decode"
    places_queries = True

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        if problem.is_backward:
            return "the decode kernel has no backward pass"
        if problem.sizes.queries > (most := extension.module().map_tile):
            return f"the decode kernel takes up to {most} queries"
        if problem.sizes.sequences or problem.options.dropout:
            return "the decode kernel takes neither packed sequences nor dropout"
        if features := problem.serving_features:
            return f"only the serving kernels take {' or '.join(features)}"
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        # With one tile of rows it reads each key once, which no kernel with larger tiles can beat.
        if self.row_tiles(problem) == 1:
            return min(self._time(problem, target, 1), time_in_tiles(problem, target, 0, 1))
        return self._time(problem, target, self.splits(problem, target))

    def splits(self, problem: Problem, target: Target) -> int:
        most = min(
            ceil_div(keys_in_reach(problem), 64),
            ceil_div(16 * target.multiprocessors, self._units(problem)),
        )
        return min(range(1, most + 1), key=lambda splits: self._time(problem, target, splits))

    def attributes_of(self, problem: Problem, plan: Launch, target: Target) -> dict[str, Any]:
        return {
            "splits": plan.splits,
            "clustered_splits": self._is_clustered(problem, target, plan.splits),
            "light_decode": self.is_light(problem, plan.splits),
        }

    def is_light(self, problem: Problem, splits: int) -> bool:
        sizes, given, options = problem.sizes, problem.given, problem.options
        most_rows, most_size = extension.module().light_decode_limits
        arrays = given.bias, given.slopes, given.mask, given.mask_classes, given.key_segments
        return (
            (sizes.queries, sizes.entry_bytes) == (1, 2)
            and sizes.heads <= most_rows * sizes.key_heads
            and max(sizes.head_size, sizes.value_size) <= most_size
            and max(sizes.batch, sizes.key_heads) <= MOST_BLOCKS_ACROSS
            and keys_in_reach(problem) <= _MOST_LIGHT_KEYS * splits
            and all(array is None for array in arrays)
            and not (options.soft_cap or options.rules)
        )

    def row_tiles(self, problem: Problem) -> int:
        sizes = problem.sizes
        return ceil_div(sizes.queries * sizes.heads // sizes.key_heads, self.tile(problem).queries)

    def _units(self, problem: Problem) -> int:
        return problem.sizes.batch * problem.sizes.key_heads * self.row_tiles(problem)

    def _is_clustered(self, problem: Problem, target: Target, splits: int) -> bool:
        # A cluster lies within one group of multiprocessors, so some of those stay idle.
        resident = 3 if self.is_light(problem, splits) else 2
        fit_at_once = self._units(problem) * splits <= 0.85 * resident * target.multiprocessors
        has_clusters = not (target.why_not_hopper or target.is_exported)
        return (
            has_clusters and fit_at_once and 1 < splits <= extension.module().max_clustered_splits
        )

    def _time(self, problem: Problem, target: Target, splits: int) -> float:
        # How much of the cache is live is then known only on the device.
        given = problem.given
        hiding = given.key_lengths, given.mask, given.mask_classes, given.key_segments
        is_ragged = problem.options.mask_rule or any(array is not None for array in hiding)
        blocks, block_bytes = self._units(problem) * splits, self.bytes_in_reach(problem) / splits
        in_memory = (
            blocks * block_bytes / (self.row_tiles(problem) * target.multiprocessors * _MEMORY_RATE)
        )
        rounds = ceil_div(blocks, target.multiprocessors)
        is_clustered = self._is_clustered(problem, target, splits)
        is_light_cluster = is_clustered and self.is_light(problem, splits)
        if (is_ragged and not is_light_cluster) or rounds > 1:
            rounds += rounds % 2  # Blocks run in pairs, and one alone can't hide its look-ups.
        total = max(in_memory, rounds * block_bytes / _MULTIPROCESSOR_RATE)
        if is_ragged and problem.sizes.batch > 1:
            total += block_bytes / _MULTIPROCESSOR_RATE / 24  # A long sequence may end by itself.
        in_cluster = _LIGHT_CLUSTER_OVERHEAD if is_light_cluster else _CLUSTER_OVERHEAD
        merging = in_cluster if is_clustered else _MERGE_OVERHEAD
        return total + rounds * BLOCK_OVERHEAD + merging * (splits > 1)
