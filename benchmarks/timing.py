"""Times jitted functions on a GPU."""

import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu.profiler import Cupti

ROUNDS = 3
CALLS = 5


@dataclasses.dataclass(frozen=True)
class Timing:
    kernel_us: float  # the sum over one call's kernels
    wall_us: float  # of calls issued back to back; unlike CUPTI it sees memsets and gaps


class Call:
    """A compiled function with its arguments. In place, each result is the next call's donation."""

    def __init__(self, compiled: Any, arguments: Sequence[Any]) -> None:
        self._compiled = compiled
        self._in_place = bool(compiled.donate_argnums)
        first = jnp.copy(arguments[0]) if self._in_place else arguments[0]
        self._arguments = [first, *arguments[1:]]
        # With these two, Cupti takes this object as already jitted.
        self.trace = self.lower = compiled

    def __call__(self) -> Any:
        result = self._compiled(*self._arguments)
        if self._in_place:
            self._arguments[0] = result
        return result

    def kernels(self) -> list[tuple[str, float]]:
        """The name and microseconds of each kernel of one call."""
        _, timings = Cupti(finalize=False).measure(self, aggregate=False)()
        return [(name, 1e3 * milliseconds) for name, milliseconds in timings]

    def wall_us(self) -> float:
        jax.block_until_ready(self())
        start = time.perf_counter()
        for _ in range(2 * CALLS):
            result = self()
        jax.block_until_ready(result)
        return 1e6 * (time.perf_counter() - start) / (2 * CALLS)


def race(calls: Mapping[str, Call]) -> dict[str, Timing]:
    """Medians. The contenders take turns, because a card slows as it heats."""
    kernel: dict[str, list[float]] = {name: [] for name in calls}
    wall: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for _ in range(CALLS):
            for name, call in calls.items():
                kernel[name].append(sum(us for _, us in call.kernels()))
        for name, call in calls.items():
            wall[name].append(call.wall_us())
    return {
        name: Timing(statistics.median(kernel[name]), statistics.median(wall[name]))
        for name in calls
    }


def copy_rate() -> float:
    """Bytes read and written per microsecond, by a kernel that does next to nothing else."""
    words = jax.random.bits(jax.random.key(0), (2**28,), jnp.uint32)
    copy = Call(jax.jit(jnp.invert).lower(words).compile(), [words])
    return 2 * words.nbytes / race({"copy": copy})["copy"].kernel_us
