"""Makes an eager call one dispatch, where checking its arguments would take several."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jax_fused._core import _compat, target

_STATIC = (type(None), bool, int, float, str, jax.lax.Precision)
# These numbers change from call to call. They become operands if they are within their limits, and
# any other value takes the path that raises.
_LIMITS = {"scale": (float, 1e38), "query_offset": (int, 2**30)}


class _Operand:
    """Marks the place of an array among the arguments."""


class _NeedsTheHost(Exception):
    """An argument must be read at each call: a rule, or integers to be checked."""


def _frozen(value: Any, operands: list[Any]) -> Any:
    """A key with each value's type, as 1, 1.0 and True are equal. Arrays go to `operands`."""
    kind = type(value)
    if kind in _STATIC:
        return kind, value
    if kind is tuple:
        return kind, tuple(_frozen(own, operands) for own in value)
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array | np.ndarray):
        raise _NeedsTheHost
    if kind is np.ndarray and (value.ndim < 2 or value.dtype.kind not in "fVb"):
        raise _NeedsTheHost
    operands.append(value)
    return _Operand, None


def _thawed(frozen: Any, operands: Any) -> Any:
    kind, value = frozen
    if kind is tuple:
        return tuple(_thawed(own, operands) for own in value)
    return next(operands) if kind is _Operand else value


def _is_operand(name: str, value: Any) -> bool:
    if name not in _LIMITS:
        return False
    kind: Any
    kind, limit = _LIMITS[name]
    # cuDNN must know its scale, and an offset of 0 makes some kernels faster.
    return type(value) is kind and 0 < abs(value) <= limit and not target.prefers_cudnn()


def compiled_when_eager[Function: Callable[..., Any]](function: Function) -> Function:
    def run(arguments: Any, names: tuple[str, ...], *operands: jax.Array) -> Any:
        values = _thawed(arguments, iter(operands))
        count = len(values) - len(names)
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    run.__name__ = run.__qualname__ = function.__name__
    compiled = jax.jit(run, static_argnums=(0, 1))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _compat.is_eager():
            return function(*args, **kwargs)
        operands: list[Any] = []
        try:
            frozen = [_frozen(value, operands) for value in args]
            for name, value in kwargs.items():
                if _is_operand(name, value):
                    operands.append(value)
                    frozen.append((_Operand, None))
                else:
                    frozen.append(_frozen(value, operands))
        except _NeedsTheHost:
            frozen = []
        if not frozen:
            return function(*args, **kwargs)
        return compiled((tuple, tuple(frozen)), tuple(kwargs), *operands)

    return cast(Function, call)
