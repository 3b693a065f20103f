"""Broadcasting as the kernels do it, and its reverse."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fused._core.sharding import Arrays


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


def batch_indexable(x: Arrays, batch: Sequence[int]) -> Arrays:
    return {name: indexable(array, batch) for name, array in x.items()}


def summed_to(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The reverse of broadcasting, for a gradient."""
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return x.sum(axes, keepdims=True) if axes else x
