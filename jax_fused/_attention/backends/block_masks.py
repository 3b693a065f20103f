"""A mask rule that is constant on blocks smaller than a tile, as lists of the blocks that it shows.

Few such blocks can touch most tiles, and the kernels over lists skip all the others. But they are
slower for each block that they take, so the device counts both, and takes the quicker way.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._attention.backends.base import Backend, ceil_div
from jax_fused._attention.backends.plain import split_axis
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._attention.rules import tuning
from jax_fused._attention.tile_map import TILE
from jax_fused._core import logits
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# The choice makes the host wait for the device, and doubles the compiling.
_LEAST_SCORES = 2**30
_LEAST_SIDE = 16  # of a block: its keys, and its queries times a group's heads
_MOST_BLOCKS = 2**25
# The time of a step over lists, with so many rows and keys, over that of a mixed tile.
_FORWARD_STEP = (128, 128), 0.9
_BACKWARD_STEP = (64, 64), 0.45


def solve(
    problem: Problem, target: Target, over_lists: Backend, in_tiles: Callable[[Problem], Arrays]
) -> Arrays:
    size = block_size(problem)
    if size is None:
        return in_tiles(problem)
    shown = _shown(problem, size)
    others = {name: a for name, a in problem.x.items() if not name.startswith("rule_mask")}
    options = dataclasses.replace(problem.options, mask_rule=None, block_size=size)

    def as_lists() -> Problem:
        blocks = shown.shape[-1]
        lists = jnp.where(shown, logits.indices(blocks, -1, shown.ndim), blocks).swapaxes(-2, -3)
        x = others | {"key_indices": jnp.sort(lists, stable=False)}
        return Problem(options, x, problem.results)

    if over_lists.refusal(as_lists(), target):
        return in_tiles(problem)

    out: Arrays = jax.lax.cond(
        _lists_are_quicker(problem, shown, size),
        lambda: problem.wanted_of(over_lists.solve(as_lists(), target)),
        lambda: problem.wanted_of(in_tiles(problem)),
    )
    return out


def block_size(problem: Problem) -> tuple[int, int] | None:
    """None unless lists may pay."""
    options, sizes, rule = problem.options, problem.sizes, problem.options.mask_rule
    if rule is None or not (rule.sources and options.has_zero_offset):
        return None
    if sizes.scores < _LEAST_SCORES or options.reproducible:
        return None
    # Lists take any other rule, and a mask, an entry at a time.
    if options.score_rule or options.dropout or problem.x.keys() & {"bias", "mask_classes"}:
        return None
    if rule.diagonal_origin or any(node.op == "input" for node in e.walk(rule.root)):
        return None
    group = sizes.heads // sizes.key_heads
    if group > 1 and any(problem.x[rule.name_of(node)].shape[-2] > 1 for node in rule.operands):
        return None

    def side(kind: str) -> int:
        each = (tuning.varying_bits(rule, n, problem) for n in rule.operands if n.param[0] == kind)
        bits = functools.reduce(operator.or_, each, TILE)
        return bits & -bits

    queries, keys = side("query"), side("key")
    if min(queries, keys) == TILE or min(queries * group, keys) < _LEAST_SIDE:
        return None
    return (queries, keys) if sizes.scores // (queries * group * keys) <= _MOST_BLOCKS else None


def _shown(problem: Problem, size: tuple[int, int]) -> jax.Array:
    """`[*B, K or 1, blocks of queries, blocks of keys]`."""
    rule, x = problem.options.mask_rule, dict(problem.x)
    assert rule is not None
    steps = dict(zip(("query", "key"), size, strict=True))
    for node in rule.operands:
        x[rule.name_of(node)] = x[rule.name_of(node)][..., :: steps.get(node.param[0], 1)]
    counts = list(map(ceil_div, (problem.sizes.queries, problem.sizes.keys), size))
    for (side, step), count in zip(steps.items(), counts, strict=True):
        x[f"{side}_positions"] = step * logits.indices(count, -1, x["query"].ndim - 2)
    shown = rule_operands.on_scores(rule, x, in_order=False)
    # A block is kept if the window holds any of it.
    ahead = x["query_positions"][..., None, :, None] - x["key_positions"][..., None, None, :]
    left, right = problem.options.window
    if left is not None:
        shown &= ahead - (size[1] - 1) <= min(left, logits.MAX_OFFSET)
    if right is not None:
        shown &= -ahead - (size[0] - 1) <= min(right, logits.MAX_OFFSET)
    return jnp.broadcast_to(shown, (*shown.shape[:-2], *counts))


def _lists_are_quicker(problem: Problem, shown: jax.Array, size: tuple[int, int]) -> jax.Array:
    (rows, keys), time = _BACKWARD_STEP if problem.is_backward else _FORWARD_STEP
    group = problem.sizes.heads // problem.sizes.key_heads
    # The backward pass holds a block's keys by themselves, and the forward pass its rows.
    if problem.is_backward:
        steps = ceil_div(size[1], keys) * size[0] * group / rows
    else:
        steps = ceil_div(size[0] * group, rows) * size[1] / keys
    tiles = shown
    for axis, side in zip((-2, -1), size, strict=True):
        widths = [(0, 0)] * shown.ndim
        widths[axis] = 0, -tiles.shape[axis] % (TILE // side)
        tiles = jnp.pad(tiles, widths)
        tiles = split_axis(tiles, axis, tiles.shape[axis] * side // TILE, TILE // side).any(axis)
    return shown.sum(dtype=jnp.float32) * (steps * time) < tiles.sum(dtype=jnp.float32) * group
