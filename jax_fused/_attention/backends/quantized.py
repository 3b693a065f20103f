"""The Hopper forward kernel with both of its products in 8 bits, for `quantized=True`."""

import dataclasses
from typing import Any

import jax

from jax_fused._attention import smoothing
from jax_fused._attention.backends import on_grid
from jax_fused._attention.backends.base import Launch, ceil_div, keys_in_reach
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.problem import Problem, Types
from jax_fused._attention.rules import nvrtc
from jax_fused._attention.rules.instance import Instance
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# Codes have 128 columns, whatever a head's size. Larger heads would lack registers.
_LEAST_SIZE, _MOST_SIZE = 72, 128
_NARROW_SIZE = 96  # Up to this size the ordinary kernel skips columns, so 8 bits gain half as much.
# Rounding pays from so many scores for each row that is rounded, and from so many in all.
_LEAST_SCORES_OF_A_ROW = 1536
_LEAST_SCORES = 2**29
_CODE_ALIGNMENT = 16
_TILE, _TILE_BYTES = 128, 33408  # a CodeTile's keys, and its size


class HopperQuantized(Hopper):
    name = "hopper_quantized"
    has_tangents = False

    def is_offered(self, problem: Problem, target: Target) -> bool:
        return problem.options.quantized and super().is_offered(problem, target)

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return (
            super().refusal(problem, target)
            or _why_wrong_size(problem)
            or ("8 bits give no exact greatest logit" if problem.options.with_max_logit else None)
            or self._why_no_faster(problem, target)
            or nvrtc.why_missing()
        )

    def _why_no_faster(self, problem: Problem, target: Target) -> str | None:
        sizes, options = problem.sizes, problem.options
        if (
            problem.given.bias is not None
            or problem.given.slopes is not None
            or options.soft_cap
            or options.score_rule
            or options.dropout
        ):
            return "8 bits are no faster with a bias, ALiBi, a cap, score_mod or dropout"
        seen = min(keys_in_reach(problem), sizes.keys // max(sizes.sequences - 1, 1))
        is_triangle = options.window == (None, 0) and sizes.queries >= sizes.keys
        scores = sizes.queries * sizes.heads * seen // (2 if is_triangle else 1)
        scores //= 2 if max(sizes.head_size, sizes.value_size) <= _NARROW_SIZE else 1
        rows = sizes.queries * sizes.heads + sizes.keys * sizes.key_heads
        is_small = scores < _LEAST_SCORES_OF_A_ROW * rows or sizes.batch * scores < _LEAST_SCORES
        if is_small or Hopper().splits(problem, target) > 1:
            return "8 bits are no faster for so few queries or keys"
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        return 0

    def kernel(self, problem: Problem) -> str:
        return self.name

    def instance(self, problem: Problem) -> Instance:
        return dataclasses.replace(Hopper().instance(problem), is_quantized=True)

    def splits(self, problem: Problem, target: Target) -> int:
        return 1

    def solve_in_slots(
        self, problem: Problem, layouts: on_grid.Layouts, target: Target, boxed: Problem
    ) -> Arrays:
        """Codes lie in tiles, so the heads are put in the boxes' order first."""
        return self._solve_in_tiles(boxed, target)

    def call(
        self,
        problem: Problem,
        target: Target,
        plan: Launch,
        results: Types,
        instance: Instance | None = None,
        **attributes: Any,
    ) -> Arrays:
        smoothed = problem.but(x=problem.x | smoothing.statistics(problem.x, problem.batch))
        results = results | _codes(problem)
        out = super().call(smoothed, target, plan, results, self.instance(problem), **attributes)
        return {name: array for name, array in out.items() if name not in _codes(problem)}


def _why_wrong_size(problem: Problem) -> str | None:
    sizes = problem.sizes
    if _LEAST_SIZE <= sizes.head_size <= _MOST_SIZE and sizes.value_size <= _MOST_SIZE:
        return None
    return f"8 bits are faster only for head sizes from {_LEAST_SIZE} to {_MOST_SIZE}"


def _codes(problem: Problem) -> Types:
    """The handler's working memory, as ffi/kernels/attention/core/codes.h lays it out."""
    sizes = problem.sizes
    size = ceil_div(sizes.head_size, _CODE_ALIGNMENT) * _CODE_ALIGNMENT
    is_packed = problem.given.is_packed
    slots = sizes.keys // _TILE + sizes.sequences if is_packed else ceil_div(sizes.keys, _TILE)

    def array(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*problem.batch, *shape), dtype)

    return {
        "query_codes": array("int8", sizes.heads, sizes.queries, size),
        "query_factors": array("float32", sizes.heads, 2, sizes.queries),
        "code_tiles": array("int8", sizes.key_heads, slots, _TILE_BYTES),
    }
