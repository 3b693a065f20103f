"""The kernels over pages whose work is planned on the device: ffi/kernels/attention/work/step.h."""

import dataclasses
import math
from typing import ClassVar

from jax_fused._attention.backends.base import BLOCK_OVERHEAD, ceil_div, keys_in_reach
from jax_fused._attention.backends.decode import Decode
from jax_fused._attention.backends.fused import FusedBackend, is_wide, why_not_hopper
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.backends.portable import Portable
from jax_fused._attention.backends.tiled import TiledBackend
from jax_fused._attention.layout import LIKE_KEYS
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import tuning
from jax_fused._attention.rules.instance import Instance
from jax_fused._core import extension
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# The plan and the finish are two more launches, of so many microseconds. Sharing out uneven work is
# reckoned to pay for them from about the keys and values that an H100 reads in 40.
_PLAN_OVERHEAD = 8.0
_LEAST_BYTES_TO_PLAN = 128 << 20
# Over tables of so few keys, starting the items takes longer than reading even a shared prefix
# again from the L2 cache.
_FEW_KEYS = 256
_COMMON = (*LIKE_KEYS, "scale", "key_scales", "value_scales")


class Serving(FusedBackend):
    family: ClassVar[TiledBackend]
    takes_wide_heads = True
    places_queries = True

    def is_offered(self, problem: Problem, target: Target) -> bool:
        return problem.is_paged

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        sizes = problem.sizes
        if sizes.entry_bytes == 4 and problem.x["key"].dtype.itemsize == 1:
            return "the serving kernel reads float8 pages for half-precision queries, not float32"
        most_bytes = extension.module().max_rows * 4 * sizes.value_size
        if self.launch(problem, target).workspace_bytes > most_bytes:
            return "the serving kernel's partial results would be too many for reproducible=True"
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        if problem.serving_features or is_wide(problem):
            return 0  # No other kernel takes it.
        if Decode().row_tiles(problem) == 1:
            return Decode().cost(problem, target) + _PLAN_OVERHEAD
        sizes, rows = problem.sizes, self.tile(problem).queries
        tiles = sizes.key_heads * ceil_div(sizes.queries * sizes.heads // sizes.key_heads, rows)
        each = self.bytes_in_reach(problem) / self.family.pace(problem) + BLOCK_OVERHEAD
        return _PLAN_OVERHEAD + sizes.batch * tiles * each / target.multiprocessors

    def kernel(self, problem: Problem) -> str:
        return self.name

    def instance(self, problem: Problem) -> Instance:
        instance = super().instance(problem)
        return dataclasses.replace(instance, family=self.family.name, is_paged=True)

    def shares_prefixes(self, problem: Problem) -> bool:
        sizes, options, rank = problem.sizes, problem.options, len(problem.batch)
        # Sequences can share a tile only if they read the same pools, with the same factors.
        is_alike = all(
            math.prod(problem.x[name].shape[:rank]) == 1 for name in _COMMON if name in problem.x
        )
        # Sharing pays only for a sequence whose own rows leave its tile part empty.
        rows = sizes.queries * sizes.heads // sizes.key_heads
        has_room = problem.given.is_ragged or problem.given.query_lengths is not None
        return (
            is_alike
            and (has_room or rows < self.tile(problem).queries)
            and sizes.batch * max(sizes.sequences - 1, 1) > 1
            and sizes.keys - sizes.queries > extension.module().prefix_granule
            and not (options.reproducible or options.mask_rule)
        )

    def solve(self, problem: Problem, target: Target) -> Arrays:
        problem = tuning.tuned(problem)
        return self.call(
            problem,
            target,
            self.launch(problem, target),
            problem.results,
            reproducible=problem.options.reproducible,
            shares_prefixes=self.shares_prefixes(problem),
        )


class HopperServing(Serving):
    name = "hopper_serving"
    family = Hopper()

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return super().refusal(problem, target) or why_not_hopper(problem, target)

    def cost(self, problem: Problem, target: Target) -> float:
        sizes, row_tiles = problem.sizes, Decode().row_tiles(problem)
        rows_read = sizes.batch * sizes.key_heads * row_tiles * keys_in_reach(problem)
        row_bytes = (sizes.head_size + sizes.value_size) * sizes.entry_bytes
        # One sequence with one tile of rows has no uneven work to share out.
        pays = sizes.batch * row_tiles > 1 and rows_read * row_bytes >= _LEAST_BYTES_TO_PLAN
        is_short = sizes.keys - sizes.queries <= _FEW_KEYS and Decode().is_light(problem, 1)
        return 0 if pays and not is_short else super().cost(problem, target)


class PortableServing(Serving):
    name = "portable_serving"
    family = Portable()
