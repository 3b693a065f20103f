"""Attaches rules to a problem: computes their operands, and reads them again in plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._attention import packing
from jax_fused._attention.operands import WHOLE, Operands, operand
from jax_fused._attention.problem import Options
from jax_fused._attention.rules import bounds, hoist, trace
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.bounds import Bound
from jax_fused._attention.rules.evaluate import Evaluator, flat_index
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Geometry, Hoisted, Rule, TableSource
from jax_fused._attention.rules.interpret import Interpreter
from jax_fused._attention.tile_map import TILE
from jax_fused._core import checks, gather, logits, sharding
from jax_fused._core.sharding import Arrays

_PLACES = ("offset", "query_starts", "key_starts", "sequence_offsets", "key_origin")


class Traced(NamedTuple):
    """A call's rules, and the arrays that they close over."""

    rules: tuple[Hoisted, ...]
    arrays: list[jax.Array]
    bounds: Sequence[Bound] = ()


def attach(
    options: Options,
    x: Arrays,
    score_mod: Any,
    mask_mod: Any,
    positions: bounds.Positions,
    *,
    paged_keys: int | None = None,
) -> tuple[Options, Arrays]:
    """The problem with its rules, if it has any. Pages come with the most keys of a sequence."""
    options, x, traced = trace_rules(
        options, x, score_mod, mask_mod, is_paged=paged_keys is not None
    )
    spoilt = bounds.enforce(traced.bounds, options.window, x, positions)
    return options, x | spoilt | hoisted_values(traced, x, options.reproducible, paged_keys)


def trace_rules(
    options: Options,
    x: Arrays,
    score_mod: Any,
    mask_mod: Any,
    *,
    is_on_ring: bool = False,
    is_paged: bool = False,
) -> tuple[Options, Arrays, Traced]:
    """The score's rule takes over the cap and ALiBi, and adds the bias itself."""
    if score_mod is None and mask_mod is None:
        return options, x, Traced((), [])
    *batch, _, heads, _ = x["query"].shape
    examples = None if Operands(x).is_packed else math.prod(batch)
    geometry = Geometry(examples, heads, is_on_ring, is_paged)
    interpreter, rules = Interpreter(), []
    if mask_mod is not None:
        rules.append(hoist.hoist("mask", trace.mask_rule(interpreter, mask_mod), geometry))
        options = dataclasses.replace(options, mask_rule=rules[-1].rule)
    if score_mod is not None:
        root = trace.score_rule(interpreter, score_mod, _builtin_logit(options, x, interpreter))
        if Operands(x).bias is not None:
            bias = e.input_node("bias", root.dtype)
            root = e.select(
                e.apply("le", bias, e.const(logits.HIDING_BIAS, root.dtype)),
                e.const(-math.inf, root.dtype),
                root,
            )
        rules.append(hoist.hoist("score", root, geometry))
        options = dataclasses.replace(options, score_rule=rules[-1].rule, soft_cap=None)
        x = {name: array for name, array in x.items() if name != "slopes"}
    return options, x, Traced(tuple(rules), interpreter.arrays, interpreter.bounds)


def _builtin_logit(options: Options, x: Arrays, interpreter: Interpreter) -> Node:
    real = x["scale"].dtype
    z = e.input_node("score", real)
    if options.soft_cap is not None:
        cap = e.const(options.soft_cap, real)
        z = e.apply("mul", cap, e.apply("tanh", e.apply("div", z, cap)))
    if Operands(x).bias is not None:
        z = e.apply("add", z, e.input_node("bias", real))
    if Operands(x).slopes is not None:
        b, h, i, j = trace.INDICES
        slopes = x["slopes"][..., 0, 0]
        if math.prod(slopes.shape[:-1]) == 1:
            table, indices = jnp.squeeze(slopes, range(slopes.ndim - 1)), [h]
        else:
            each = jnp.broadcast_to(slopes, x["query"].shape[:-3] + slopes.shape[-1:])
            table, indices = jax.lax.collapse(each, 0, each.ndim - 1), [b, h]
        slope = Node("read", real, [interpreter.close_over(table).array, *indices])
        distance = e.convert(e.apply("abs", e.apply("sub", i, j)), real)
        z = e.apply("sub", z, e.apply("mul", slope, distance))
    return z


def hoisted_values(traced: Traced, x: Arrays, in_order: bool, keys: int | None = None) -> Arrays:
    """The rules' operands by name, for the queries and keys of `x`."""
    if not traced.rules:
        return {}
    keys = x["key"].shape[-3] if keys is None else keys
    places = {name: x[name] for name in _PLACES if name in x}
    query = jax.typeof(x["query"])
    values: Arrays = _hoisted_values(traced.rules, keys, in_order, query, traced.arrays, places)
    return values


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _hoisted_values(
    rules: tuple[Hoisted, ...],
    keys: int,
    in_order: bool,
    query: Any,
    arrays: list[jax.Array],
    places: Arrays,
) -> Arrays:
    def compute(arrays: list[jax.Array], places: Arrays) -> Arrays:
        values = {}
        for hoisted in rules:
            grid = _Grid(hoisted.geometry, query.shape, keys, places, arrays, in_order)
            for node, source in zip(hoisted.rule.operands, hoisted.sources, strict=True):
                kind = node.param[0]
                values[hoisted.rule.name_of(node)] = (
                    grid.table(source)
                    if isinstance(source, TableSource)
                    else grid.vector(kind, source)
                )
        return values

    def axes(name: str, shape: tuple[int, ...]) -> sharding.Axes:
        return sharding.label_axes(shape, operand(name).axes, WHOLE + "t")

    return sharding.untyped(compute, (arrays, places), query, axes("query", query.shape), axes)


def diagonal_margin(length: int) -> int:
    """The entries that a diagonal's vector has before distance 0, beside the queries' offset.

    It makes every tile's entries start at a multiple of the tile, and covers the rows by which a
    device's last tile passes the end.
    """
    return -(-length // TILE) * TILE + TILE - 1


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Evaluates hoisted values, each as an array `[*B, N, L]` whose first axes may be of size 1."""

    geometry: Geometry
    query_shape: tuple[int, ...]
    keys: int
    places: Arrays
    arrays: list[jax.Array]
    in_order: bool

    @property
    def rank(self) -> int:
        return len(self.query_shape) - 1

    def table(self, source: TableSource) -> jax.Array:
        array = jnp.asarray(self.arrays[source.array.param[0]])
        taken = [axis for axis in (source.example_axis, source.head_axis) if axis is not None]
        batch = self.query_shape[:-3] if source.example_axis is not None else (1,) * (self.rank - 2)
        heads = 1 if source.head_axis is None else self.geometry.heads
        if math.prod(source.shape) == 0:
            return jnp.zeros(
                (*batch, heads, 1), array.dtype
            )  # There is no entry to clamp a read to.
        return jnp.moveaxis(array, taken, range(len(taken))).reshape(
            *batch, heads, math.prod(source.shape)
        )

    def vector(self, kind: str, root: Node) -> jax.Array:
        inputs, length = self._inputs(kind)

        def look_up(node: Node) -> jax.Array:
            return (
                jnp.asarray(self.arrays[node.param[0]])
                if node.op == "array"
                else inputs[node.param]
            )

        def read(evaluate: Evaluator, node: Node) -> jax.Array:
            source, indices = hoist.split_read(node, self.geometry)
            index = checks.with_rank(
                flat_index(list(map(evaluate, indices)), source.shape), self.rank
            )
            return gather.entries(self.table(source), index, in_order=self.in_order)

        value = checks.with_rank(Evaluator(look_up, read)(root), self.rank)
        return jnp.broadcast_to(value, (*value.shape[:-1], length)) if kind != "head" else value

    def _inputs(self, kind: str) -> tuple[Arrays, int]:
        """The indices along a vector of this kind, and its length."""
        *batch, queries, heads, _ = self.query_shape
        places, is_packed = self.places, self.geometry.examples is None
        offset = places["offset"][..., None, None]
        key_origin = checks.with_rank(places.get("key_origin", jnp.int32(0)), self.rank)
        examples = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1, 1)
        margin = diagonal_margin(self.keys if is_packed else queries)
        length = {
            "query": queries,
            "key": self.keys,
            "diagonal": margin + 1 + (queries if is_packed else self.keys),
        }.get(kind, 1)
        along = logits.indices(length, -1, self.rank)
        inputs = {
            "b": examples,
            "h": logits.indices(heads, -2, self.rank),
            "key_origin": key_origin,
            "diagonal_origin": offset + margin,
        }
        if kind == "diagonal":
            return inputs | {"i": inputs["diagonal_origin"], "j": along}, length
        if not is_packed:
            return inputs | {"i": key_origin + offset + along, "j": key_origin + along}, length
        if kind == "head":
            return inputs | {
                "b": logits.indices(places["query_starts"].shape[-1] - 1, -1, self.rank)
            }, length
        if kind == "key" and self.geometry.is_paged:
            return inputs | {"j": along}, length
        sequence, position = (a[..., None, :] for a in packing.numbering(places, kind, length))
        return inputs | {"b": sequence, "i": position, "j": position}, length


def on_scores(rule: Rule, x: Arrays, in_order: bool, scores: jax.Array | None = None) -> jax.Array:
    """The rule for all scores of a problem that `plain.unpacked` has seen, as `[*B, N, T, S]`."""
    rank = x["query"].ndim
    inputs = {
        "i": x["query_positions"][..., None, :, None],
        "j": x["key_positions"][..., None, None, :],
    }
    if scores is not None:
        inputs["score"] = scores
        if (bias := Operands(x).bias) is not None:
            inputs["bias"] = bias.astype(scores.dtype)

    def look_up(node: Node) -> jax.Array:
        if node.op == "input":
            return inputs[node.param]
        kind, array = node.param[0], x[rule.name_of(node)]
        if kind == "head" and array.shape[-1] > 1:
            return gather.entries(array, x["query_segments"][..., None, :, None], in_order=in_order)
        if kind == "diagonal":
            assert rule.diagonal_origin is not None
            index = inputs["j"] - inputs["i"] + look_up(rule.diagonal_origin)
            # Keys of another packed sequence may lie beyond the vector.
            return gather.entries(array, jnp.clip(index, 0, array.shape[-1] - 1), in_order=in_order)
        return (
            array if kind == "table" else array[..., None, :] if kind == "key" else array[..., None]
        )

    def read(evaluate: Evaluator, node: Node) -> jax.Array:
        table, *indices = node.args
        index = flat_index(list(map(evaluate, indices)), table.param[2])
        return gather.entries(look_up(table), checks.with_rank(index, rank), in_order=in_order)

    return checks.with_rank(Evaluator(look_up, read)(rule.root), rank)
