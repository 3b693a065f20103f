"""A problem on a grid, as the same problem with its tokens in the order of boxes.

The kernels see ordinary tiles. All that goes by position becomes a vector of the rules, and a term
of the mask hides the keys of the boxes' overhang.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._attention import boxes
from jax_fused._attention.backends import plain
from jax_fused._attention.boxes import Boxes
from jax_fused._attention.operands import operand
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import evaluate, launch, on_host
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule
from jax_fused._core import checks, logits
from jax_fused._core.sharding import Arrays

Layouts = dict[str, Boxes]  # of the queries and of the keys, by their axes' letters

_I, _J = e.input_node("i"), e.input_node("j")
# A step over runs of tokens takes so much longer than one over boxes, if it evaluates the rule.
_COST_OF_RUNS = 1.5
# With any of these, a kernel needs the tokens in their own order.
_IN_ROWS = ("bias", "slopes", "mask_classes", "seed", "query_lengths")


def solve(
    problem: Problem, layouts: Layouts, solve_in_slots: Callable[[Problem], Arrays]
) -> Arrays | None:
    """None if the rules would then read too many vectors."""
    if launch.refusal(boxed := _boxed(problem, layouts)):
        return None
    out = solve_in_slots(boxed)
    for name in problem.results:
        if place := _token_axis(name, out[name].ndim):
            out[name] = layouts[place[0]].unboxed(out[name], place[1])
    return {name: out[name] for name in problem.results}


def attributes(layouts: Layouts) -> dict[str, Any]:
    """For a handler that reads the queries, keys and values in the grid's own order."""
    names = ("frames", "rows", "columns")[-len(layouts["s"].axes) :]
    return {
        f"{field}_{name}": size
        for name, axis in zip(names, layouts["s"].axes, strict=True)
        for field, size in zip(("grid", "box", "shift"), axis, strict=True)
    }


def choose(problem: Problem, are_runs_cheap: bool = False) -> Layouts | None:
    options, sizes = problem.options, problem.sizes
    rule, grid = options.mask_rule, options.grid
    if rule is None or len(grid) < 2 or not sizes.queries == sizes.keys >= math.prod(grid):
        return None
    if any(name in problem.x for name in _IN_ROWS) or any(r.diagonal_origin for r in options.rules):
        return None
    chosen = boxes.choose(
        on_host.unhoisted(rule, rule.root), grid, sizes.keys, 1 if are_runs_cheap else _COST_OF_RUNS
    )
    return chosen and dict(zip("ts", chosen, strict=True))


def _token_axis(name: str, rank: int) -> tuple[str, int] | None:
    axes = operand(name).axes
    letters = [letter for letter in "ts" if letter in axes]
    # The sinks have both axes, of size 1.
    return (letters[0], rank - len(axes) + axes.index(letters[0])) if len(letters) == 1 else None


def _boxed(problem: Problem, layouts: Layouts) -> Problem:
    options, x, results = problem.options, dict(problem.x), dict(problem.results)
    assert options.mask_rule is not None
    if (lengths := x.pop("key_lengths", None)) is not None:
        for name in (name for name in x if operand(name).axes in ("snh", "snv")):
            x[name] = plain.zero_beyond(x[name], lengths)
    for name, array in x.items():
        if place := _token_axis(name, array.ndim):
            repeats = name.startswith("rule_") or name.endswith("_segments")
            fill = None if repeats else -jnp.inf if name == "lse" else 0
            x[name] = layouts[place[0]].boxed(array, place[1], fill)
    for name, like in results.items():
        if place := _token_axis(name, like.ndim):
            shape = list(like.shape)
            shape[place[1]] = layouts[place[0]].slots
            results[name] = like.update(shape=tuple(shape))

    mask = _Rewriter(options.mask_rule, x, layouts)
    left, right = (None if own is None else min(own, checks.INT32_MAX) for own in options.window)
    for reach, distance in ((left, e.apply("sub", _I, _J)), (right, e.apply("sub", _J, _I))):
        if reach is not None:
            mask.require(e.apply("le", distance, e.const(reach, e.INT32)))
    mask.hide_overhang(lengths)
    score = options.score_rule and _Rewriter(options.score_rule, x, layouts).finished()
    boxed = dataclasses.replace(
        options,
        window=logits.Window(None, None),
        mask_rule=mask.finished(),
        score_rule=score,
        grid=(),
    )
    return Problem(boxed, x, results)


class _Rewriter:
    """Turns a rule of positions into one of slots, and adds the vectors for that to `x`."""

    def __init__(self, rule: Rule, x: Arrays, layouts: Layouts) -> None:
        self.rule, self.x, self.layouts, self.root = rule, x, layouts, rule.root
        self.positions = {_I: layouts["t"].position(_I), _J: layouts["s"].position(_J)}
        self.operands = list(rule.operands)
        self.sources = {
            node: e.rewritten(source, lambda own: self.positions.get(own, own))[source]
            for node, source in rule.sources
        }

    def require(self, term: Node) -> None:
        self.root = e.apply("and", self.root, term)

    def hide_overhang(self, lengths: jax.Array | None) -> None:
        keys = self.layouts["s"]
        for term in keys.within_grid(_J):
            self.require(self._added("key", self._values("key", term), term))
        if lengths is not None or not keys.fills_grid:
            end = (
                keys.tokens
                if lengths is None
                else jnp.minimum(lengths, keys.tokens)[..., None, None]
            )
            self.require(self._added("key", self._values("key", self.positions[_J]) < end))

    def finished(self) -> Rule:
        operands, used = {}, set(e.walk(self.root))
        for node, kind, offset in (
            (_I, "query", self.x["offset"][..., None, None]),
            (_J, "key", 0),
        ):
            if node in used:
                source = self.positions[node]
                operands[node] = self._added(kind, offset + self._values(kind, source), source)
        root = e.rewritten(self.root, lambda node: operands.get(node, node))[self.root]
        return dataclasses.replace(
            self.rule, root=root, operands=tuple(self.operands), sources=tuple(self.sources.items())
        )

    def _values(self, kind: str, source: Node) -> jax.Array:
        slots = self.layouts["t" if kind == "query" else "s"].slots
        slot = logits.indices(slots, -1, self.x["query"].ndim - 1)
        return evaluate.plainly(source, {_I: slot, _J: slot})

    def _added(self, kind: str, values: jax.Array, source: Node | None = None) -> Node:
        node = self.rule.new_operand(kind, values.dtype, self.operands)
        self.operands.append(node)
        self.x[self.rule.name_of(node)] = values
        if source is not None:
            self.sources[node] = source
        return node
