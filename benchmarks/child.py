"""Starts a module of the benchmarks in another process, on the same GPU."""

import os
import sys
from pathlib import Path


def command(module: str, *arguments: str) -> list[str]:
    # -P keeps the current folder off the path, where a checkout could hide the parent's jax_fused.
    return [sys.executable, "-P", "-m", f"benchmarks.{module}", *arguments]


def environment(**variables: str) -> dict[str, str]:
    """The child imports what its parent does, and takes GPU memory only as it needs it."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*sys.path, str(Path(__file__).parents[1])]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **variables,
    }
