"""What the ready-made rules share: checks of their arrays, and ways to index them."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_fused._attention.rules import bounds
from jax_fused._core import checks


def coordinates(position: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """Of a position on a grid in row-major order. The first goes on beyond the grid."""
    last_first = []
    for length in reversed(shape[1:]):
        last_first.append(position % length)
        position = position // length
    return [position, *reversed(last_first)]


def shaped(name: str, array: jax.Array, *forms: str) -> jax.Array:
    """An array that has as many axes as one of `forms`, such as "B, T", and some entries."""
    if array.ndim not in [len(form.split()) for form in forms] or not array.size:
        wanted = " or ".join(f"[{form}]" for form in forms)
        raise ValueError(f"{name} must have shape {wanted} and not be empty, got {array.shape}")
    return array


def entry(
    name: str, array: jax.Array, shared: Sequence[jax.Array], own: Sequence[ArrayLike] = ()
) -> jax.Array:
    """The entry at the indices `own`, after as many of the last of `shared` as there are axes for.

    `shared` has the example or the head. An axis of size 1 serves them all, and is read at 0, so
    that what is hoisted is not repeated along it.
    """
    lengths = array.shape[: array.ndim - len(own)]
    pairs = zip(lengths, shared[len(shared) - len(lengths) :], strict=True)
    first = [0 if length == 1 else within(name, array, index, length) for length, index in pairs]
    return array[(*first, *own)]


def within(name: str, array: jax.Array, index: jax.Array, count: int) -> jax.Array:
    """The same index. The call checks that it stays under `count`."""
    if checks.is_symbolic((count,)):
        return index
    return bounds.bounded(index, bounds.Table(name, array.shape, count))
