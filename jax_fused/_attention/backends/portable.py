"""The kernels of ffi/kernels/attention/portable, for every GPU from sm_80 on."""

from jax_fused._attention.backends.lists import PortableLists
from jax_fused._attention.backends.tiled import TiledBackend
from jax_fused._attention.problem import Problem

_PACE = 18_000
_PACE_OF_WIDE_FLOAT32 = 6_000  # Its tiles are small, so it waits for shared memory.


class Portable(TiledBackend):
    name = "portable"
    has_tangents = True
    over_lists = PortableLists()

    def pace(self, problem: Problem) -> float:
        is_wide = problem.sizes.entry_bytes == 4 and self.tile(problem).head_size > 128
        given, window = problem.given, problem.options.window
        skips_much = window.left is not None or given.is_packed or given.has_segments
        return _PACE_OF_WIDE_FLOAT32 if is_wide and not skips_much else _PACE
