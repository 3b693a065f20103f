"""The kernels of ffi/kernels/attention/short, where a block takes whole sequences at a time."""

import dataclasses

from jax_fused._attention.backends.base import Chunks, Tile, ceil_div
from jax_fused._attention.backends.fused import FusedBackend
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import launch
from jax_fused._attention.rules.instance import Instance
from jax_fused._core import extension
from jax_fused._core.target import Target

# Rough figures of an H100, in bytes and microseconds.
_MEMORY_RATE = 40_000  # each multiprocessor's share
_STEP_LATENCY = 0.5
_WARP_ROWS = 16


class Short(FusedBackend):
    name = "short"

    def is_offered(self, problem: Problem, target: Target) -> bool:
        """Packed sequences have `ShortPacked`, and pages no length that is known to be short."""
        if extension.why_unusable(None) or problem.why_symbolic or problem.is_paged:
            return False
        sizes = problem.sizes
        longest = max(sizes.queries, sizes.keys)
        return not sizes.sequences and longest <= extension.module().max_short_length

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        if not _columns(problem):
            return "the kernel for short sequences has no room for heads of this size"
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        sizes = problem.sizes
        rows = sum(ceil_div(n, _WARP_ROWS) * _WARP_ROWS for n in (sizes.queries, sizes.keys))
        step_bytes = rows * (sizes.head_size + sizes.value_size) * sizes.entry_bytes
        steps = sizes.batch * sizes.heads / target.multiprocessors
        # In the backward pass one block takes all heads of a group, one after the other.
        in_turn = sizes.heads // sizes.key_heads if problem.is_backward else 1
        return max(steps * step_bytes / _MEMORY_RATE, in_turn * _STEP_LATENCY)

    def tile(self, problem: Problem) -> Tile:
        """A step is a whole head, and the heads' sizes are loop counts."""
        sizes = problem.sizes
        return Tile(sizes.queries, sizes.keys, sizes.head_size, sizes.value_size)

    def chunks(self, problem: Problem, target: Target) -> Chunks:
        return Chunks()

    def instance(self, problem: Problem) -> Instance:
        any_sizes = launch.instance(Short.name, problem, 0, 0)
        return dataclasses.replace(any_sizes, columns=_columns(problem))


def _columns(problem: Problem) -> int:
    sizes, longest = problem.sizes, extension.module().max_short_length
    lengths = (longest, longest) if sizes.sequences else (sizes.queries, sizes.keys)
    columns: int = extension.module().short_columns(
        problem.is_backward,
        sizes.entry_bytes,
        *lengths,
        sizes.heads,
        sizes.key_heads,
        sizes.head_size,
        sizes.value_size,
    )
    return columns
