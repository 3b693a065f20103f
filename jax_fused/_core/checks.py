"""Argument checks. Each error names the argument, what came and what is wanted."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused._core import sharding

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
INT32_MAX = 2**31 - 1


def compute_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def on_host(value: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_symbolic(shape: tuple[Any, ...]) -> bool:
    """Whether a size is a variable, as `jax.export` allows."""
    return any(map(jax.export.is_symbolic_dim, shape))


def array(name: str, value: Any) -> jax.Array:
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    x: jax.Array = _converted(name, value, jnp.asarray)
    return x


def _converted(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from error


def main_array(name: str, value: Any, axes: str, rank: int) -> jax.Array:
    """A floating array of `rank` axes or more, which `axes` describes."""
    x = array(name, value)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.ndim < rank:
        raise ValueError(f"{name} must have shape {axes}, got {x.shape}")
    return x


def floating(name: str, value: Any) -> jax.Array:
    x = array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating dtype, got {x.dtype}")
    return x


def real(name: str, value: Any) -> jax.Array:
    x = array(name, value)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must have a floating or integer dtype, got {x.dtype}")
    return x


def broadcastable(name: str, x: jax.Array, shape: tuple[int, ...], axes: str) -> jax.Array:
    """`x` with as many axes as `shape`, not expanded."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name} must broadcast to {axes} = {shape}, got shape {x.shape}")
    return with_rank(x, len(shape))


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(x, range(rank - x.ndim))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | int):
        raise TypeError(f"{name} must be a Python bool, got {value!r}")
    return bool(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def count(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return int(value)


def _is_real_scalar(x: Any) -> bool:
    return x.ndim == 0 and any(jnp.issubdtype(x.dtype, t) for t in (jnp.floating, jnp.integer))


def number(name: str, value: Any) -> float:
    """A finite number that is known while tracing."""
    if is_traced(value) or not _is_real_scalar(_converted(name, value, np.asarray)):
        raise TypeError(f"{name} must be a real number that is not traced, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def scalar(name: str, value: Any, dtype: DTypeLike) -> jax.Array:
    """A number, traced or not."""
    if on_host(value):
        return jnp.asarray(number(name, value), dtype)
    x = array(name, value)
    if not _is_real_scalar(x):
        raise TypeError(f"{name} must be a real scalar, got {x.dtype} of shape {x.shape}")
    return x.astype(dtype)


def integers(name: str, value: Any) -> Any:
    """An integer array. One on the host stays there, at its full width."""
    x = _converted(name, value, np.asarray) if on_host(value) else array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {x.dtype}")
    return x


def within(name: str, value: Any, low: int, high: int) -> jax.Array:
    """Integers as int32. Outside [low, high] they raise on the host and are clamped on a device."""
    x = integers(name, value)
    if is_symbolic((high,)):
        return jnp.minimum(within(name, x, low, INT32_MAX), jnp.asarray(high, jnp.int32))
    if isinstance(x, np.ndarray):
        if (outside := x[(x < low) | (x > high)]).size:
            raise ValueError(f"{name} must lie in [{low}, {high}], got {outside[0]}")
        return jnp.asarray(x.astype(np.int32))
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(x, max(low, limits.min), min(high, limits.max)).astype(jnp.int32)


def unclamped(name: str, value: Any, high: int) -> jax.Array:
    """Like `within` from 0, for a kernel that clamps them itself and so spares XLA a launch."""
    return within(name, value, 0, high) if on_host(value) else ids(integers(name, value))


def ids(integers: Any) -> jax.Array:
    """As int32. They saturate, as an id that wrapped around could name a real page or key."""
    if integers.dtype != jnp.int32:
        limits = jnp.iinfo(integers.dtype)
        integers = integers.clip(max(-1, limits.min), min(INT32_MAX, limits.max)).astype(jnp.int32)
    return jnp.asarray(integers)


def offsets(name: str, value: Any, total: int) -> jax.Array:
    """Where each of `B` sequences starts among `total` rows, and where the last one ends."""
    x = integers(name, value)
    if x.ndim != 1 or not x.size:
        raise ValueError(f"{name} must have shape [B + 1], got {x.shape}")
    if isinstance(x, np.ndarray) and (x[0] != 0 or (x[1:] < x[:-1]).any()):
        raise ValueError(f"{name} must start at 0 and never decrease, got {x}")
    checked = within(name, x, 0, jax.core.min_dim(total, INT32_MAX))
    return sharding.gathered(name, checked, [0])
