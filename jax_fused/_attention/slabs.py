"""Runs a function of plain JAX on some of the queries at a time, to bound its memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._attention.backends.base import ceil_div
from jax_fused._attention.backends.plain import split_axis
from jax_fused._attention.operands import operand
from jax_fused._core import checks
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# The entries of a slab's arrays. A CPU wants them in its cache, and an accelerator wants few turns.
_ENTRIES_ON_A_CPU = 2**22
_ENTRIES_ON_AN_ACCELERATOR = 2**26


def entries_for(target: Target | None) -> int:
    """None stands for a platform that isn't known yet."""
    is_cpu = target is not None and target.platform == "cpu"
    return _ENTRIES_ON_A_CPU if is_cpu else _ENTRIES_ON_AN_ACCELERATOR


def even_size(count: int, entries_of_each: int, budget: int) -> int:
    """How many of `count` things go into each slab. Symbolic sizes allow only one slab."""
    if checks.is_symbolic((count, entries_of_each, budget)):
        return count
    most = max(budget // max(entries_of_each, 1), 1)
    return ceil_div(max(count, 1), ceil_div(max(count, 1), most))


def over_queries(
    function: Callable[[Arrays], Arrays], x: Arrays, queries: int, size: int
) -> Arrays:
    """`function(x)`, from calls on `size` queries each. Those past the last one are all zeros.

    JAX can differentiate this in either mode, and then keeps only one slab's arrays at a time.
    """
    count = 1 if checks.is_symbolic((queries, size)) else max(ceil_div(queries, size), 1)
    axes = {name: query_axis(name, array) for name, array in x.items()}
    cut = {n: axis for n, axis in axes.items() if axis is not None and x[n].shape[axis] == queries}

    def in_slabs(array: jax.Array, axis: int) -> jax.Array:
        widths = [(0, (count * size - queries) * (own == axis), 0) for own in range(array.ndim)]
        padded = jax.lax.pad(array, jnp.zeros((), array.dtype), widths)
        return jnp.moveaxis(split_axis(padded, axis, count, size), axis, 0)

    def joined(name: str, parts: jax.Array) -> jax.Array:
        after = query_axis(name, parts)
        assert after is not None
        whole = jax.lax.collapse(jnp.moveaxis(parts, 0, after - 1), after - 1, after + 1)
        return jax.lax.slice_in_dim(whole, 0, queries, axis=after - 1)

    slabs = {name: in_slabs(x[name], axis) for name, axis in cut.items()}
    if count == 1:
        only = function(x | {name: array[0] for name, array in slabs.items()})
        out = {name: array[None] for name, array in only.items()}
    else:
        out = jax.lax.map(jax.checkpoint(lambda own: function(x | own), prevent_cse=False), slabs)
    return {name: joined(name, parts) for name, parts in out.items()}


def query_axis(name: str, array: jax.Array) -> int | None:
    axes = operand(name).axes
    return array.ndim - len(axes) + axes.index("t") if "t" in axes else None
