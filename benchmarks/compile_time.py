"""Times the compiling of a new rule, forward and backward, and then the same in a second process.

Run as a program, this prints the seconds that tracing and lowering take in its own process.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import child, rules
from benchmarks.case import training
from benchmarks.measure import describe
from benchmarks.report import Summary
from benchmarks.rule_set import GATES

MAX_SECONDS = {"rule compiled with an empty cache": 15.0, "rule compiled in a second process": 0.5}
_TIMEOUT_SECONDS = 120


def _seconds_in_a_new_process(folder: Path) -> float:
    cache = folder / "rules"
    cache.mkdir(exist_ok=True)
    # NVRTC keeps results in the driver's cache, so that has to start empty too.
    caches = {"JAX_FUSED_CACHE_DIR": str(cache), "CUDA_CACHE_PATH": str(folder / "driver")}
    done = subprocess.run(
        child.command("compile_time"),
        env=child.environment(**caches),
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
    )
    if done.returncode:
        raise RuntimeError(f"exit code {done.returncode}: {done.stderr[-1000:]}")
    if not any(path.is_file() for path in cache.rglob("*")):
        raise RuntimeError("lowering left the cache empty, so its time is not that of compiling")
    return float(done.stdout.split()[-1])


def measure() -> list[Summary]:
    summaries: list[Summary] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, most in MAX_SECONDS.items():
            try:
                seconds = _seconds_in_a_new_process(Path(folder))
            except (OSError, RuntimeError, ValueError, subprocess.TimeoutExpired) as error:
                # Without the first process's cache, the second one's time would mean nothing.
                return [*summaries, Summary(name, None, " s", most, False, describe(error))]
            summaries.append(Summary(name, seconds, " s", most, seconds <= most))
    return summaries


def _seconds_to_lower() -> float:
    jax.devices()  # Starting the backend is no part of compiling.
    shapes = jax.eval_shape(lambda: rules.arguments(GATES))
    start = time.perf_counter()
    jax.jit(training(rules.attend(GATES), 4)).lower(shapes[0], *shapes)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_seconds_to_lower())
