"""The kernel of ffi/kernels/attention/hopper/light_forward.cu, which has few options."""

import math

from jax_fused._attention.backends.base import MOST_BLOCKS_ACROSS, ceil_div
from jax_fused._attention.backends.fused import FusedBackend, is_wide
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.problem import Problem
from jax_fused._core.target import Target

_HEADS = ("query", "key", "value")
_PLAIN, _LENGTHS = {*_HEADS, "scale", "offset"}, {"query_lengths", "key_lengths"}
_STARTS = {"query_starts", "key_starts"}
_SMALL_HEAD, _NARROW_HEAD = 64, 48
_VERY_FEW_KEYS, _FEW_KEYS, _FEW_PACKED_KEYS = 128, 1024, 4096
_FEW_ROUNDS, _MANY_ROUNDS = 3, 12


class Light(FusedBackend):
    name = "light"

    def is_offered(self, problem: Problem, target: Target) -> bool:
        """Only where it is faster than the persistent kernel."""
        return (
            problem.x.keys() <= _PLAIN | _LENGTHS | _STARTS
            and Hopper().refusal(problem, target) is None
            and _takes(problem)
            and self._is_faster(problem, target)
        )

    def cost(self, problem: Problem, target: Target) -> float:
        # One round of blocks ends before any other kernel is well under way.
        sizes = problem.sizes
        is_tiny = sizes.keys <= _VERY_FEW_KEYS and sizes.queries >= 8 and problem.x.keys() <= _PLAIN
        is_one_round = self._blocks(problem) <= 2 * target.multiprocessors
        return 0 if is_tiny and is_one_round else Hopper().cost(problem, target)

    def _blocks(self, problem: Problem) -> int:
        sizes = problem.sizes
        return sizes.batch * sizes.heads * ceil_div(sizes.queries, self.tile(problem).queries)

    def _is_faster(self, problem: Problem, target: Target) -> bool:
        """Its blocks have half of the persistent kernel's queries, and so load twice as much. Over
        many keys only small heads that the TMA needn't fill up can afford that."""
        sizes, rounds = problem.sizes, self._blocks(problem) / target.multiprocessors
        heads = sizes.head_size, sizes.value_size
        is_small = heads == (_SMALL_HEAD, _SMALL_HEAD) or max(heads) <= _NARROW_HEAD
        if problem.given.is_packed:
            # A low mean may hide one long sequence among empty ones, which mustn't lose much.
            mean = sizes.keys / max(sizes.sequences - 1, 1)
            if not is_small:
                return mean <= _VERY_FEW_KEYS and rounds <= _FEW_ROUNDS
            return mean <= _FEW_KEYS and (sizes.keys <= _FEW_PACKED_KEYS or rounds >= _MANY_ROUNDS)
        is_short, has_lengths = sizes.keys <= _FEW_KEYS, problem.x.keys() & _LENGTHS
        if is_short and 0.5 < rounds <= 1 and not has_lengths:
            return True  # They fill the GPU with no split.
        if Hopper().splits(problem, target) > 1:
            return False
        if has_lengths and max(heads) > _SMALL_HEAD and rounds > _FEW_ROUNDS:
            return False
        if sizes.keys <= _VERY_FEW_KEYS or (is_short and rounds <= 1):
            return True
        # Long blocks of unequal length even out only when each multiprocessor has many.
        is_even = problem.options.window.is_open and not has_lengths
        return is_small and (is_even or is_short or rounds >= _MANY_ROUNDS)


def _takes(problem: Problem) -> bool:
    options, sizes = problem.options, problem.sizes
    if options.soft_cap or options.rules or options.window.left is not None or is_wide(problem):
        return False
    return (
        all(math.prod(problem.x[name].shape[:-3]) == sizes.batch for name in _HEADS)
        and max(sizes.batch, sizes.heads) <= MOST_BLOCKS_ACROSS
    )
