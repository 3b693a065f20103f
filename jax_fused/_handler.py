"""Calls the handlers in `ffi/handlers`, by the conventions that they share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._sharding import Arrays

# A handler's signature is fixed, so an empty buffer stands for an array that isn't there.
_ABSENT = np.zeros(0, np.uint8)


def call(
    name: str,
    operands: Sequence[jax.Array | None],
    results: dict[str, jax.ShapeDtypeStruct | None],
    *,
    in_place: bool = False,
    **attributes: int | np.float32,
) -> Arrays:
    """`in_place` gives the first result the first operand's buffer. Integers go as int64."""
    shapes: list[Any] = [_ABSENT if like is None else like for like in results.values()]
    arrays = jax.ffi.ffi_call(
        f"jax_fused_{name}", shapes, input_output_aliases={0: 0} if in_place else {}
    )(
        *(_ABSENT if operand is None else operand for operand in operands),
        **{key: np.int64(x) if isinstance(x, int) else x for key, x in attributes.items()},
    )
    named = zip(results, arrays, strict=True)
    return {key: array for key, array in named if results[key] is not None}


def indexable(x: jax.Array, full: Sequence[int], start: int = 0) -> jax.Array:
    """`x`, with its axes from `start` on in a form that a kernel can broadcast to `full`.

    Kernels turn a flat index `i` over `full` into `(i / div) % mod`. That fails only where a
    broadcast axis lies between two that aren't, so only such an axis is expanded.
    """
    kept = [axis for axis in range(len(full)) if x.shape[start + axis] != 1]
    shape = list(x.shape)
    for axis in range(kept[0], kept[-1]) if kept else ():
        shape[start + axis] = full[axis]
    return jnp.broadcast_to(x, shape)


def summed_to(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The reverse of broadcasting, for a gradient."""
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return x.sum(axes, keepdims=True) if axes else x


def batch_indexable(x: Arrays, batch: Sequence[int]) -> Arrays:
    return {name: indexable(array, batch) for name, array in x.items()}
