"""Makes one rule of several."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.rules import trace
from jax_fused._attention.rules.trace import MaskMod, ScoreMod

_OF_A_MASK = ("batch", "head", "q_idx", "kv_idx")
_OF_A_SCORE = ("score", *_OF_A_MASK)


def all_of(*mask_mods: MaskMod) -> MaskMod:
    """A key is visible if every rule says so."""
    _check_each("mask_mods", mask_mods, _OF_A_MASK)
    return _joined(operator.and_, True, mask_mods)


def any_of(*mask_mods: MaskMod) -> MaskMod:
    """A key is visible if any rule says so."""
    _check_each("mask_mods", mask_mods, _OF_A_MASK)
    return _joined(operator.or_, False, mask_mods)


def _joined(join: Callable[[Any, Any], Any], of_none: bool, rules: Sequence[MaskMod]) -> MaskMod:
    def mask_mod(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> ArrayLike:
        return functools.reduce(join, [rule(b, h, i, j) for rule in rules] or [of_none])

    return trace.on_grid(mask_mod, next(filter(None, map(trace.grid_of, rules)), ()))


def negated(mask_mod: MaskMod) -> MaskMod:
    """A key is visible if the rule hides it."""
    _check("mask_mod", mask_mod, _OF_A_MASK)
    return lambda b, h, i, j: jnp.invert(mask_mod(b, h, i, j))


def chain(*score_mods: ScoreMod) -> ScoreMod:
    """Applies the rules from first to last, each to the result of the one before."""
    _check_each("score_mods", score_mods, _OF_A_SCORE)

    def score_mod(
        s: jax.Array, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array
    ) -> ArrayLike:
        for rule in score_mods:
            s = jnp.asarray(rule(s, b, h, i, j), s.dtype)
        return s

    return score_mod


def _check_each(name: str, rules: Sequence[Any], parameters: tuple[str, ...]) -> None:
    for number, rule in enumerate(rules):
        _check(f"{name}[{number}]", rule, parameters)


def _check(name: str, rule: Any, parameters: tuple[str, ...]) -> None:
    try:
        inspect.signature(rule).bind(*parameters)
    except TypeError as error:
        raise TypeError(
            f"{name} must be a function of ({', '.join(parameters)}), got {rule!r}"
        ) from error
