"""Adds the sum of a call's kernel times to the package's own timing."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu.profiler import Cupti

from jax_fused._diagnostics.timing import in_turns, wall_us

ROUNDS = 3
CALLS = 5


@dataclasses.dataclass(frozen=True)
class Timing:
    """Two medians, and the samples that they were taken over."""

    kernel_us: float  # the sum over one call's kernels
    wall_us: float  # of calls issued back to back; unlike CUPTI it sees memsets and gaps
    kernel_samples_us: list[float]
    wall_samples_us: list[float]


class Contender(Protocol):
    """What can run in a race. Each method takes one sample, and leaves the GPU idle."""

    def kernel_us(self) -> float: ...

    def wall_us(self) -> float: ...


def _like(donated: Any, result: Any) -> Any:
    """The first arrays of a result, which have taken the place of those."""
    tree: Any = jax.tree.structure(donated)
    return tree.unflatten(jax.tree.leaves(result)[: tree.num_leaves])


@dataclasses.dataclass(frozen=True)
class Eager:
    """Takes the place of a compiled function, with one that runs as it is."""

    function: Callable[..., Any]
    donate_argnums = ()

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Call:
    """A compiled function with its arguments. In place, each result is the next call's donation."""

    def __init__(self, compiled: Any, arguments: Sequence[Any]) -> None:
        self._compiled = compiled
        self._in_place = bool(compiled.donate_argnums)
        first = jax.tree.map(jnp.copy, arguments[0]) if self._in_place else arguments[0]
        self._arguments = [first, *arguments[1:]]
        # With these two, Cupti takes this object as already jitted.
        self.trace = self.lower = compiled

    def start(self) -> Any:
        """Launches one call, and doesn't wait for it."""
        result = self._compiled(*self._arguments)
        if self._in_place:
            self._arguments[0] = _like(self._arguments[0], result)
        return result

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)

    def __call__(self) -> Any:
        return self.wait(self.start())

    def kernels(self) -> list[tuple[str, float]]:
        """The name and microseconds of each kernel of one call."""
        _, timings = Cupti(finalize=False).measure(self, aggregate=False)()
        if not timings:
            raise RuntimeError("CUPTI saw no kernel. Is another profiler attached?")
        return [(name, 1e3 * milliseconds) for name, milliseconds in timings]

    def kernel_us(self) -> float:
        return sum(us for _, us in self.kernels())

    def wall_us(self) -> float:
        return wall_us(self.start, self.wait)


def race(contenders: Mapping[str, Contender]) -> dict[str, Timing]:
    kernel = in_turns({name: own.kernel_us for name, own in contenders.items()}, ROUNDS * CALLS)
    wall = in_turns({name: own.wall_us for name, own in contenders.items()}, ROUNDS)
    median = statistics.median
    return {
        name: Timing(median(kernel[name]), median(wall[name]), kernel[name], wall[name])
        for name in contenders
    }


def copy_rate() -> float:
    """Bytes read and written per microsecond, by a kernel that does next to nothing else."""
    words = jax.random.bits(jax.random.key(0), (2**28,), jnp.uint32)
    copy = Call(jax.jit(jnp.invert).lower(words).compile(), [words])
    return 2 * words.nbytes / race({"copy": copy})["copy"].kernel_us
