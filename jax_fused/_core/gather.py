"""Gathers whose gradients can be summed in a fixed order."""

import jax
import jax.numpy as jnp


def entries(table: jax.Array, index: jax.Array, *, in_order: bool = False) -> jax.Array:
    """Entries of `[*B, W]` at indices `[*B, ...]`, all in range. The leading axes broadcast.

    With `in_order`, the gradients of repeated indices are summed in a fixed order.
    """
    if jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize < 4:
        # The transpose adds up in the table's type, where half precision would soon stall.
        return entries(table.astype(jnp.float32), index, in_order=in_order).astype(table.dtype)
    rank = table.ndim - 1
    if table.shape[-1] == 1:
        return table.reshape(*table.shape[:rank], *[1] * (index.ndim - rank))
    taken = _along(table, jax.lax.collapse(index, rank), rank, in_order)
    return taken.reshape(*taken.shape[:rank], *index.shape[rank:])


def clamped(table: jax.Array, index: jax.Array, axis: int, *, in_order: bool = False) -> jax.Array:
    """`jnp.take_along_axis` at any indices. An empty axis gives zeros."""
    axis %= table.ndim
    if table.shape[axis] == 0:
        table = jnp.pad(table, [(0, int(own == axis)) for own in range(table.ndim)])
    last = jnp.asarray(table.shape[axis] - 1, jnp.int32)
    return _along(table, jnp.clip(index, 0, last), axis, in_order)


def _along(table: jax.Array, index: jax.Array, axis: int, in_order: bool = False) -> jax.Array:
    if in_order and index.size and jnp.issubdtype(table.dtype, jnp.floating):
        return _along_in_order(table, index, axis)
    return jnp.take_along_axis(table, index, axis, mode="promise_in_bounds")


def _along_in_order(table: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """XLA's transpose of a gather adds by atomics. Here each entry is gathered only once, and then
    copied to its repeats by a scan, whose transpose is an ordered sum."""
    beside = (*index.shape[:axis], 1, *index.shape[axis + 1 :])
    table = jnp.broadcast_to(table, jnp.broadcast_shapes(table.shape, beside))
    order = jnp.argsort(index, axis)
    sorted_index = _along(index, order, axis)
    is_first = jnp.diff(sorted_index, axis=axis, prepend=-1) != 0
    firsts = jnp.where(is_first, _along(table, sorted_index, axis), 0)

    def carry_on(
        before: tuple[jax.Array, jax.Array], after: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        return before[0] | after[0], jnp.where(after[0], after[1], before[1])

    _, repeated = jax.lax.associative_scan(carry_on, (is_first, firsts), axis=axis)
    return _along(repeated, jnp.argsort(order, axis), axis)
