"""How calls are timed, by `python -m jax_fused --benchmark` and by the project's benchmarks."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_SECONDS_IN_A_SAMPLE = 0.02
_MOST_CALLS_IN_A_SAMPLE = 200


def wall_us(start: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The mean of calls that are issued back to back, which hides the delay of a launch."""

    def seconds(count: int) -> float:
        before = time.perf_counter()
        for _ in range(count - 1):
            start()
        wait(start())
        return (time.perf_counter() - before) / count

    fitting = int(_SECONDS_IN_A_SAMPLE / seconds(1))
    return 1e6 * seconds(min(max(fitting, 2), _MOST_CALLS_IN_A_SAMPLE))


def in_turns(samplers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each one's samples. They take turns, because a card slows as it heats."""
    samples = [{name: sample() for name, sample in samplers.items()} for _ in range(rounds)]
    return {name: [own[name] for own in samples] for name in samplers}
