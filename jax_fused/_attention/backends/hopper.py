"""The persistent kernels of ffi/kernels/attention/hopper."""

from jax_fused._attention.backends.base import time_in_tiles
from jax_fused._attention.backends.fused import FusedBackend
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import alibi
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

_PACE = 38_000  # bytes of keys and values a microsecond, for a tile of queries


class Hopper(FusedBackend):
    name = "hopper"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target) or target.why_not_hopper:
            return reason
        if problem.sizes.entry_bytes != 2:
            return "the Hopper kernel takes float16 and bfloat16, not float32"
        if problem.is_paged:
            return "the Hopper kernel's copies can't follow a page table"
        return None

    def solve(self, problem: Problem, target: Target) -> Arrays:
        out = super().solve(alibi.as_rule(problem, target) or problem, target)
        if "d_slopes" in problem.results and "d_slopes" not in out:
            out["d_slopes"] = out[alibi.GRADIENT][..., None]
        return out

    def cost(self, problem: Problem, target: Target) -> float:
        return time_in_tiles(problem, target, self.bytes_in_reach(problem), _PACE)
