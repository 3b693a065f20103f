"""Checks sizes that are given as Python ints: of a window, a block or a grid."""

import math
from collections.abc import Sequence
from typing import Any

from jax_fused._core import checks
from jax_fused._core.logits import MAX_OFFSET

Sizes = int | Sequence[int]


def one(name: str, value: Any, *, least: int = 1) -> int:
    """The upper limit keeps its sum with a position within int32."""
    if not checks.is_integer(value):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if not least <= value <= MAX_OFFSET:
        raise ValueError(f"{name} must lie in [{least}, {MAX_OFFSET}], got {value}")
    return int(value)


def each(name: str, value: Any, count: int) -> tuple[int, ...]:
    """One size for each of `count` axes. An int serves them all."""
    listed = value if isinstance(value, tuple | list) else [value] * count
    if len(listed) != count:
        raise ValueError(f"{name} must be an int or a sequence of {count}, got {value!r}")
    return tuple(one(name, own) for own in listed)


def grid(shape: Any, name: str = "shape") -> tuple[int, ...]:
    rank = len(shape) if isinstance(shape, tuple | list) else 1
    if not 1 <= rank <= 3:
        raise ValueError(f"{name} must have one to three axes, got {shape!r}")
    checked = each(name, shape, rank)
    if math.prod(checked) > MAX_OFFSET:
        raise ValueError(f"{name} must have at most {MAX_OFFSET} positions, got {shape!r}")
    return checked
