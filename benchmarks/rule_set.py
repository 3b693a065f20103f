"""The rules that are timed, each written once for both JAX and PyTorch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.case import USUAL, Function, Shape

_BATCH, _LENGTH, _HEADS, _ = USUAL


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    # Makes `mask_mod` from the rule's array.
    mask: Callable[[Any], Function] | None
    # Makes `score_mod` from `jax.numpy` or `torch`, and from the rule's array. That comes twice,
    # because FlexAttention can't differentiate an array that is read in two places.
    score: Callable[[Any, Any, Any], Function] | None = None
    array: Callable[[], np.ndarray] | None = None
    shape: Shape = USUAL
    is_learned: bool = False  # whether training takes the array's gradient
    mask_axes: str = ""  # which of "b" and "h" the mask depends on

    @property
    def mask_shape(self) -> tuple[int, int]:
        """The numbers of batch entries and heads whose masks differ."""
        batch, _, heads, _ = self.shape
        return batch if "b" in self.mask_axes else 1, heads if "h" in self.mask_axes else 1


def _causal(_: Any) -> Function:
    return lambda b, h, i, j: j <= i


def _window(size: int) -> Callable[[Any], Function]:
    return lambda _: lambda b, h, i, j: (j <= i) & (i - j <= size)


def _same_document(ids: Any) -> Function:
    return lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])


def _neighbours(_: Any) -> Function:
    return lambda b, h, i, j: (abs(i // 256 - j // 256) <= 8) & (abs(i % 256 - j % 256) <= 8)


def _chosen_blocks() -> np.ndarray:
    return (np.random.default_rng(0).random((8, 256, 256)) < 0.1) | np.eye(256, dtype=bool)


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


CAUSAL = Rule("causal", _causal)
ALIBI = Rule(
    "ALiBi",
    _causal,
    lambda xp, slopes, _: lambda s, b, h, i, j: s - slopes[h] * (i - j),
    lambda: np.exp2(-8 * np.arange(1, _HEADS + 1, dtype=np.float32) / _HEADS),
)
SOFT_CAP = Rule("soft cap", _causal, lambda xp, *_: lambda s, b, h, i, j: 30 * xp.tanh(s / 30))
GATES = Rule(
    "learned gates",
    _causal,
    lambda xp, c, again: lambda s, b, h, i, j: s + c[b, h, i] - again[b, h, j],
    lambda: _random(_BATCH, _HEADS, _LENGTH),
    is_learned=True,
)

AGAINST_FLEX = (
    CAUSAL,
    Rule("window 1024", _window(1024)),
    Rule(
        "prefix",
        lambda prefix: lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        array=lambda: np.array([300, 1000, 1700, 2500], np.int32),
        mask_axes="b",
    ),
    Rule(
        "growing documents",
        _same_document,
        array=lambda: (np.sqrt(np.arange(32768)) / 12).astype(np.int32),
        shape=(1, 32768, 16, 128),
    ),
    Rule("neighbours on a grid", _neighbours, shape=(1, 65536, 8, 128)),
    Rule(
        "chosen blocks",
        lambda on: lambda b, h, i, j: on[h, i // 128, j // 128],
        array=_chosen_blocks,
        shape=(1, 32768, 8, 128),
        mask_axes="h",
    ),
    ALIBI,
    SOFT_CAP,
    GATES,
)

# FlexAttention fails to compile this one, so it is timed against our call with no rule.
RELATIVE_TABLE = Rule(
    "relative table",
    None,
    lambda xp, table, _: lambda s, b, h, i, j: s + table[h, xp.clip(j - i, -128, 128) + 128],
    lambda: _random(_HEADS, 257),
    shape=(4, 4096, 16, 64),
    is_learned=True,
)

# With these two, FlexAttention is an extra peer of our built-in options.
WINDOW_512 = Rule("window 512", _window(512))
EIGHT_DOCUMENTS = Rule(
    "8 documents", _same_document, array=lambda: np.arange(_LENGTH, dtype=np.int32) // 512
)

BY_NAME = {rule.name: rule for rule in (*AGAINST_FLEX, WINDOW_512, EIGHT_DOCUMENTS)}
