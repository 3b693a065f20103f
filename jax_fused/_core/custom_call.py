"""Calls the handlers in `ffi/handlers`, by the conventions that they share."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._core.sharding import Arrays

# Where a handler's signature is fixed, an empty buffer stands for an array that isn't there.
_ABSENT = jax.ShapeDtypeStruct((0,), np.uint8)


def call(
    name: str,
    operands: Sequence[jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    /,
    *,
    in_place: int = 0,
    **attributes: int | np.floating | str,
) -> Arrays:
    """The first `in_place` results take their operands' buffers. Integers go as int64."""
    shapes: list[Any] = [_ABSENT if like is None else like for like in results.values()]
    arrays = jax.ffi.ffi_call(
        f"jax_fused_{name}", shapes, input_output_aliases={i: i for i in range(in_place)}
    )(
        # A NumPy array would become a constant of the trace, which a shard's program can't have.
        *(jnp.zeros(0, _ABSENT.dtype) if operand is None else operand for operand in operands),
        **{key: np.int64(x) if isinstance(x, int) else x for key, x in attributes.items()},
    )
    # Under scan, XLA would launch the kernel once more to write a saved result into its stack.
    arrays = jax.lax.optimization_barrier(arrays)
    named = zip(results, arrays, strict=True)
    return {key: array for key, array in named if results[key] is not None}
