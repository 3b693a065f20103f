"""Chooses the boxes of a grid that serve as tiles, and moves arrays into their order and back."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention.backends.base import ceil_div
from jax_fused._attention.backends.plain import split_axis
from jax_fused._attention.rules import evaluate, on_host
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.tile_map import TILE
from jax_fused._core import gather, logits

# Moving a tile of every array there and back takes as long as so many of a kernel's steps.
_STEPS_OF_MOVING = 6
_LONGEST_AXIS = 4096  # The rule is tried on all pairs along an axis.
_ASSUMED_REACH = 4  # along each axis, of a rule that NumPy can't evaluate
_SAMPLED_TILES = 64


class Axis(NamedTuple):
    length: int
    box: int
    shift: int = 0  # how far before the grid the first box starts

    @property
    def boxes(self) -> int:
        return ceil_div(self.shift + self.length, self.box)

    @property
    def overhangs(self) -> bool:
        return self.boxes * self.box > self.length


class Boxes(NamedTuple):
    """An order of tokens, box by box. Its slots include those of the boxes' overhang."""

    axes: tuple[Axis, ...]
    tokens: int  # They may end within the last step of the first axis.

    @property
    def slots(self) -> int:
        return TILE * math.prod(axis.boxes for axis in self.axes)

    @property
    def fills_grid(self) -> bool:
        return self.tokens == math.prod(self._lengths)

    def boxed(self, array: jax.Array, at: int, fill: Any = 0) -> jax.Array:
        """Of an array whose axis `at` has the tokens. A `fill` of None repeats the nearest."""
        if self.slots == self.tokens:
            sizes = [size for axis in self.axes for size in (axis.boxes, axis.box)]
            return self._rearranged(array, at, sizes, *self._moves(at))
        rank, slot = array.ndim, e.input_node("j")
        values = {slot: logits.indices(self.slots, at - rank, rank)}
        position = evaluate.plainly(self.position(slot), values)
        moved = gather.clamped(array, position, at)
        if fill is None:
            return moved
        is_token = position < self.tokens
        for term in self.within_grid(slot):
            is_token &= evaluate.plainly(term, values)
        return jnp.where(is_token, moved, jnp.asarray(fill, array.dtype))

    def unboxed(self, array: jax.Array, at: int) -> jax.Array:
        if self.slots == self.tokens:
            sizes = [axis.boxes for axis in self.axes] + [axis.box for axis in self.axes]
            return self._rearranged(array, at, sizes, *reversed(self._moves(at)))
        token = logits.indices(self.tokens, at - array.ndim, array.ndim)
        box, within = jnp.zeros_like(token), jnp.zeros_like(token)
        for number, axis in enumerate(self.axes):
            own = token // math.prod(self._lengths[number + 1 :]) % axis.length + axis.shift
            box, within = box * axis.boxes + own // axis.box, within * axis.box + own % axis.box
        return gather.clamped(array, box * TILE + within, at)

    def within_grid(self, slot: Node) -> list[Node]:
        """A term for each axis that has an overhang."""
        pairs = zip(self.axes, self.coordinates(slot), strict=True)
        return [e.apply("eq", own, _nearest(own, axis)) for axis, own in pairs if axis.overhangs]

    def coordinates(self, slot: Node) -> list[Node]:
        """Those of an overhang lie outside the grid."""
        box, within = _divided(slot, TILE)
        last_first = []
        for axis in reversed(self.axes):
            (box, outer), (within, inner) = _divided(box, axis.boxes), _divided(within, axis.box)
            start = e.apply("sub", e.apply("mul", outer, _int(axis.box)), _int(axis.shift))
            last_first.append(e.apply("add", start, inner))
        return last_first[::-1]

    def position(self, slot: Node) -> Node:
        """Of the nearest point of the grid."""
        position = _int(0)
        for axis, own in zip(self.axes, self.coordinates(slot), strict=True):
            position = e.apply(
                "add", e.apply("mul", position, _int(axis.length)), _nearest(own, axis)
            )
        return position

    @property
    def _lengths(self) -> list[int]:
        return [axis.length for axis in self.axes]

    @staticmethod
    def _rearranged(array: jax.Array, at: int, sizes: list[int], *moves: list[int]) -> jax.Array:
        """XLA cancels one of these against its reverse, which it can't do for a gather."""
        return jnp.moveaxis(split_axis(array, at, *sizes), *moves).reshape(array.shape)

    def _moves(self, at: int) -> tuple[list[int], list[int]]:
        """Where the axes within a box lie in the grid's order, and in that of the boxes."""
        rank = len(self.axes)
        return [at + 2 * own + 1 for own in range(rank)], [at + rank + own for own in range(rank)]


def _int(value: int) -> Node:
    return e.const(value, e.INT32)


def _nearest(coordinate: Node, axis: Axis) -> Node:
    return e.apply("clamp", _int(0), coordinate, _int(axis.length - 1))


def _divided(node: Node, by: int) -> tuple[Node, Node]:
    return e.apply("div", node, _int(by)), e.apply("rem", node, _int(by))


@functools.lru_cache(maxsize=64)
def choose(
    rule: Node, grid: tuple[int, ...], tokens: int, cost_of_runs: float
) -> tuple[Boxes, Boxes] | None:
    """The boxes of the queries and of the keys with the fewest steps, unless rows do as well.

    The keys' boxes may be shifted, so that a window's edge falls on theirs.
    """
    grid = (ceil_div(tokens, math.prod(grid[1:])), *grid[1:])
    if max(grid) > _LONGEST_AXIS:
        return None
    reaches = [_reach(rule, grid, axis) for axis in range(len(grid))]
    sizes = [1 << place for place in range(TILE.bit_length())]
    options = [{size: _best_axis(reach, size) for size in sizes} for reach in reaches]
    best, least = None, cost_of_runs * _steps_by_rows(reaches, grid, tokens)
    for box in itertools.product(sizes, repeat=len(grid)):
        if math.prod(box) != TILE:
            continue
        steps, axes = zip(*(own[size] for own, size in zip(options, box, strict=True)), strict=True)
        keys = Boxes(axes, tokens)
        if (cost := math.prod(steps) + _STEPS_OF_MOVING * keys.slots // TILE) < least:
            best, least = (Boxes(tuple(a._replace(shift=0) for a in axes), tokens), keys), cost
    return best


def _reach(rule: Node, grid: tuple[int, ...], axis: int) -> np.ndarray:
    """`[length, 2]`: the first and last key of each query, on a line through the grid's middle."""
    length, stride = grid[axis], math.prod(grid[axis + 1 :])
    middle = np.ravel_multi_index([size // 2 for size in grid], grid)
    along = np.arange(length)
    line = (middle + (along - length // 2) * stride).astype(np.int32)
    known = on_host.arithmetic_nodes(rule)
    terms = [term for term in on_host.conjuncts(rule) if term in known]
    seen = (
        np.ones((length, length), bool) if terms else abs(along - along[:, None]) <= _ASSUMED_REACH
    )
    for term in terms:
        seen &= on_host.evaluate(term, line[:, None], line)
    return np.stack([seen.argmax(-1), length - 1 - seen[:, ::-1].argmax(-1)], -1)


def _best_axis(reach: np.ndarray, box: int) -> tuple[int, Axis]:
    """How many pairs of boxes meet along an axis, and the keys' axis that makes them fewest."""
    starts = np.arange(0, len(reach), box)
    first, last = np.minimum.reduceat(reach[:, 0], starts), np.maximum.reduceat(reach[:, 1], starts)
    shifts = np.arange(box)[:, None]
    pairs = ((last + shifts) // box - (first + shifts) // box + 1).sum(-1)
    return int(pairs.min()), Axis(len(reach), box, int(pairs.argmin()))


def _steps_by_rows(reaches: list[np.ndarray], grid: tuple[int, ...], tokens: int) -> float:
    """A kernel takes each pair of tiles whose ranges meet along every axis."""
    starts = np.arange(0, tokens, TILE)
    sampled = np.linspace(0, len(starts) - 1, min(len(starts), _SAMPLED_TILES)).astype(int)
    meets = np.ones((len(sampled), len(starts)), bool)
    for reach, own in zip(reaches, np.unravel_index(np.arange(tokens), grid), strict=True):
        first = np.minimum.reduceat(reach[own, 0], starts)[sampled, None]
        last = np.maximum.reduceat(reach[own, 1], starts)[sampled, None]
        meets &= (np.minimum.reduceat(own, starts) <= last) & (
            first <= np.maximum.reduceat(own, starts)
        )
    return float(meets.sum(-1).mean()) * len(starts)
