"""Rewrites a call's rules so that a kernel spends less on them. No result changes.

A vector such as `j // 64` repeats within a tile. Once its loads say so, the compiler makes all that
follows from it once for each distinct value, and a mixed tile costs little more than a whole one.

A tile is classed by scanning the entries of a table that it reads. Where those are many, it scans
the least and the greatest of whole pools of them.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules import launch, on_host
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule
from jax_fused._attention.tile_map import TILE
from jax_fused._core.sharding import Arrays

_MOST_POSITIONS = 2**20  # Looking at more would slow the lowering.
_MOST_SCANNED_ENTRIES = 16


def tuned(problem: Problem) -> Problem:
    options, x = problem.options, problem.x
    if not options.rules:
        return problem
    if (mask := options.mask_rule) is not None:
        mask, pools = _with_pools(mask, problem)
        x = x | pools
    mask, score = (rule and _with_repeats(rule, problem) for rule in (mask, options.score_rule))
    better = problem.but(
        options=dataclasses.replace(options, mask_rule=mask, score_rule=score), x=x
    )
    return problem if launch.refusal(better) else better


def varying_bits(rule: Rule, operand: Node, problem: Problem) -> int:
    """Those of an index within a tile on which a vector's entry may depend."""
    source, kind = dict(rule.sources).get(operand), operand.param[0]
    is_placed = kind == "key" or (kind == "query" and problem.options.has_zero_offset)
    length = problem.sizes.keys if kind == "key" else problem.sizes.queries
    if source is None or not is_placed or length > _MOST_POSITIONS:
        return TILE - 1
    return _varying_bits(source, length)


@functools.lru_cache(maxsize=256)
def _varying_bits(source: Node, length: int) -> int:
    bits = 0
    for part in on_host.arithmetic_parts(source):
        tiles = _in_tiles(part, length)
        for bit in (1 << place for place in range(TILE.bit_length() - 1)):
            halves = tiles.reshape(-1, 2, bit)
            bits |= bit * bool((halves[:, 0] != halves[:, 1]).any())
    return bits


def _in_tiles(part: Node, length: int) -> np.ndarray:
    positions = np.arange(-(-length // TILE) * TILE, dtype=np.int32)
    return on_host.evaluate(part, positions, positions).reshape(-1, TILE)


def _with_repeats(rule: Rule, problem: Problem) -> Rule:
    marked = {}
    for operand in rule.operands:
        if (bits := varying_bits(rule, operand, problem)) != TILE - 1 and not operand.is_float:
            marked[operand] = Node("operand", operand.dtype, param=(*operand.param, bits))
    return rule.with_nodes(marked, tuple(marked.get(own, own) for own in rule.operands))


def _span(rule: Rule, index: Node, problem: Problem) -> int:
    """About how many values an index passes through in a tile. It is 1 if that isn't known."""
    source = on_host.unhoisted(rule, index)
    if len(source.inputs) != 1 or source not in on_host.arithmetic_nodes(source):
        return 1
    length = problem.sizes.keys if "j" in source.inputs else problem.sizes.queries
    tiles = _in_tiles(source, min(length, _MOST_POSITIONS))
    return int(np.median(np.ptp(tiles.astype(np.int64), axis=-1))) + 1


def _with_pools(rule: Rule, problem: Problem) -> tuple[Rule, Arrays]:
    bounded: dict[Node, Node] = {}
    arrays: Arrays = {}
    operands = list(rule.operands)
    for read in (node for node in e.walk(rule.root) if node.op == "read"):
        table, *indices = read.args
        shape = table.param[2]
        spans = list(map(min, (_span(rule, index, problem) for index in indices), shape))
        is_nested = any(own.op == "read" for own in e.walk(*indices))
        if math.prod(spans) <= _MOST_SCANNED_ENTRIES or is_nested:
            continue
        pooled = tuple(-(-size // span) for size, span in zip(shape, spans, strict=True))
        places = [
            e.apply("div", index, e.const(span, index.dtype))
            for index, span in zip(indices, spans, strict=True)
        ]
        ends = []
        for reduce in (jnp.min, jnp.max):
            operands.append(rule.new_operand("table", table.dtype, operands, pooled))
            pools = _in_pools(problem.x[rule.name_of(table)], shape, spans)
            least_or_most = reduce(pools, tuple(range(-1, -2 * len(shape), -2)))
            arrays[rule.name_of(operands[-1])] = jax.lax.collapse(
                least_or_most, least_or_most.ndim - len(shape)
            )
            ends.append(Node("read", read.dtype, [operands[-1], *places]))
        bounded[read] = Node("bounded", read.dtype, [read, *ends])
    return rule.with_nodes(bounded, tuple(operands)), arrays


def _in_pools(table: jax.Array, shape: tuple[int, ...], spans: list[int]) -> jax.Array:
    """Each of the table's own axes becomes one of pools, and one within a pool."""
    leading = table.shape[:-1]
    widths = [(0, 0)] * len(leading) + [
        (0, -n % span) for n, span in zip(shape, spans, strict=True)
    ]
    padded = jnp.pad(table.reshape(*leading, *shape), widths, "edge")
    pairs = zip(padded.shape[len(leading) :], spans, strict=True)
    return padded.reshape(*leading, *(own for n, span in pairs for own in (n // span, span)))
