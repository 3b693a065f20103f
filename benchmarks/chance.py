"""Seeded choices, for the sweeps."""

from typing import Any

import numpy as np


class Chance:
    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def happens(self, probability: float) -> bool:
        return self._generator.random() < probability

    def one_of(self, *choices: Any) -> Any:
        return choices[self._generator.integers(len(choices))]

    def spread(self, least: int, most: int, step: int = 1) -> int:
        """A multiple of `step`, for which each order of magnitude is as likely as another."""
        drawn: float = least * (most / least) ** self._generator.random()
        return max(round(drawn / step), 1) * step
