"""What the choice of a fused kernel depends on, beside the problem."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_fused import _native

SWITCH = "JAX_FUSED_KERNEL"


class Target(NamedTuple):
    """The defaults are an H100's, which is assumed when there is no GPU to ask."""

    multiprocessors: int = 132
    runs_hopper: bool = True

    def takes_hopper(self, entry_bytes: int) -> bool:
        return self.runs_hopper and entry_bytes == 2


def portable_is_forced() -> bool:
    choice = os.environ.get(SWITCH) or "fastest"
    if choice not in ("fastest", "portable"):
        raise ValueError(f"{SWITCH} must be 'fastest' or 'portable', got {choice!r}")
    return choice == "portable"


def of(devices: Sequence[jax.Device]) -> Target:
    runs_hopper = not portable_is_forced() and _native.why_not_hopper(devices) is None
    return Target(devices[0].core_count if devices else Target().multiprocessors, runs_hopper)
