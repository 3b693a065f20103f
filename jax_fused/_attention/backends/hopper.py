"""The persistent kernels of ffi/kernels/attention/hopper."""

import dataclasses
from typing import Any

from jax_fused._attention.backends import bias_fragments, on_grid, ordered_sums
from jax_fused._attention.backends.base import Chunks
from jax_fused._attention.backends.fused import is_wide, why_not_hopper
from jax_fused._attention.backends.lists import HopperLists
from jax_fused._attention.backends.tiled import TiledBackend
from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import alibi, tuning
from jax_fused._attention.tile_map import TILE
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

_PACE = 38_000
_PACE_OF_WIDE_HEADS = 20_000  # Each part of the columns forms the scores again.


class Hopper(TiledBackend):
    name = "hopper"
    has_tangents = True
    over_lists = HopperLists()

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return super().refusal(problem, target) or why_not_hopper(problem, target)

    def sums_in_order(self, problem: Problem) -> bool:
        # With the smaller tile of keys, both warpgroups take the same keys.
        shares_keys = self.tile(problem).keys < 128 and ordered_sums.sums_over_queries(problem)
        return not shares_keys and super().sums_in_order(problem)

    def solve(self, problem: Problem, target: Target) -> Arrays:
        out = super().solve(alibi.as_rule(problem, target) or problem, target)
        if problem.wanted.d_slopes is not None and Operands(out).d_slopes is None:
            out["d_slopes"] = out[alibi.GRADIENT][..., None]
        return out

    def solve_in_slots(
        self, problem: Problem, layouts: on_grid.Layouts, target: Target, boxed: Problem
    ) -> Arrays:
        """A forward pass has the TMA fetch the boxes, so that only its results need moving."""
        is_forward = not (problem.is_backward or problem.tangents)
        is_whole = layouts["s"].fills_grid and problem.given.key_lengths is None
        if not (is_forward and is_whole and self.tile(problem).keys == TILE):
            return super().solve_in_slots(problem, layouts, target, boxed)
        boxed = tuning.tuned(boxed)
        plan = self.launch(boxed, target)._replace(kernel="hopper_grid_forward")
        in_place = boxed.x | {name: problem.x[name] for name in ("query", "key", "value")}
        return self.call(
            boxed.but(x=in_place),
            target,
            plan,
            boxed.results,
            dataclasses.replace(self.instance(boxed), in_boxes=True),
            splits=plan.splits,
            **on_grid.attributes(layouts),
        )

    def backward(
        self, problem: Problem, target: Target, split: Chunks | None = None, **attributes: Any
    ) -> Arrays:
        if not bias_fragments.pays(problem):
            return super().backward(problem, target, split, **attributes)
        grads = super().backward(
            bias_fragments.rearranged(problem), target, split, bias_in_fragments=True, **attributes
        )
        if problem.wanted.d_bias is not None:
            grads["d_bias"] = bias_fragments.gradient_in_rows(problem, grads["d_bias"])
        return grads

    def pace(self, problem: Problem) -> float:
        return _PACE_OF_WIDE_HEADS if is_wide(problem) else _PACE
