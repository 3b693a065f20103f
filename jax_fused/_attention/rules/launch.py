"""What a fused call needs for its rules: their kernel, and their operands as it reads them.

The layout is that of ffi/kernels/attention/policy/rule_operands.h.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import generate, nvrtc
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule
from jax_fused._attention.rules.instance import Instance
from jax_fused._attention.rules.statements import HALVES
from jax_fused._attention.tile_map import TILE, count_tiles
from jax_fused._core import broadcast, extension
from jax_fused._core.sharding import Arrays

_VECTORS = ("query", "key", "diagonal")


def _operands(problem: Problem) -> Iterator[tuple[Rule, Node, str]]:
    """In the order of their places in the kernel."""
    for rule in problem.options.rules:
        yield from ((rule, node, rule.name_of(node)) for node in rule.operands)


def why_uncompilable(problem: Problem) -> str | None:
    return next(filter(None, map(generate.why_uncompilable, problem.options.rules)), None)


def refusal(problem: Problem) -> str | None:
    """Why compilable rules can't have a kernel. The extension must be usable."""
    names = [name for _, _, name in _operands(problem)]
    if len(names) > (most := extension.module().max_rule_operands):
        return f"score_mod and mask_mod may read {most} arrays and vectors, not {len(names)}"
    if any(problem.x[name].shape[-1] >= 2**30 - 2 * TILE for name in names):
        return "score_mod and mask_mod may read under 2^30 entries of an array for each head"
    if problem.options.reproducible and any(f"d_{name}" in problem.results for name in names):
        return (
            "the fused kernel sums the gradients of what score_mod reads in no fixed order, and "
            "reproducible=True asks for one"
        )
    return nvrtc.why_missing() if problem.options.rules or problem.has_lists else None


def instance(family: str, problem: Problem, head_size: int, value_size: int) -> Instance:
    options, given = problem.options, problem.given
    places = enumerate(name for _, _, name in _operands(problem))
    score, mask = (
        rule and dataclasses.replace(rule, sources=())
        for rule in (options.score_rule, options.mask_rule)
    )
    return Instance(
        family,
        problem.is_backward,
        problem.x["query"].dtype.name,
        head_size,
        value_size,
        score,
        mask,
        is_packed=given.is_packed,
        has_map=given.mask_classes is not None or given.has_segments,
        has_cap=options.soft_cap is not None,
        has_large_cap=bool(np.float32(options.soft_cap or 0) > extension.module().max_small_cap),
        has_slopes=given.slopes is not None,
        has_dropout=options.dropout is not None,
        bias_dtype=None if given.bias is None else given.bias.dtype.name,
        wants_bias_gradient=problem.wanted.d_bias is not None,
        wanted_gradients=tuple(place for place, name in places if f"d_{name}" in problem.results),
        is_tangent=bool(problem.tangents),
        has_lists=problem.has_lists,
        has_boosted_weights=problem.stands_in_for_float32,
    )


def _stored_shape(problem: Problem, node: Node, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A vector has a spare tile, so that no read needs a check of its bounds."""
    *batch, heads, length = shape
    if node.param[0] in _VECTORS:
        length = (count_tiles(length) + 1) * TILE
    return 1 if math.prod(batch) == 1 else problem.sizes.batch, heads, length


def operands(problem: Problem) -> dict[str, jax.Array | None]:
    arrays: dict[str, jax.Array | None] = {}
    ranges: dict[str, jax.Array | None] = {}
    for place, (rule, node, name) in enumerate(_operands(problem)):
        array = problem.x[name]
        examples, heads, length = _stored_shape(problem, node, array.shape)
        if examples > 1:
            array = jnp.broadcast_to(array, (*problem.batch, *array.shape[-2:]))
        array = array.reshape(examples, heads, -1)
        array = array.astype(jnp.float32) if array.dtype.name in HALVES else array
        array = jnp.pad(array, [(0, 0), (0, 0), (0, length - array.shape[-1])], "edge")
        arrays[f"rule_arrays:{place}"] = array
        if rule.role == "mask":
            kind = node.param[0]
            ranges[f"rule_ranges:{place}"] = _ranges(array, kind) if kind in _VECTORS else None
    return arrays | ranges


def _ranges(vector: jax.Array, kind: str) -> jax.Array:
    """The least and the greatest entry that a tile of scores reads, from each tile's start on."""
    tiles = vector.reshape(*vector.shape[:-1], -1, TILE)
    if kind == "diagonal":
        following = jnp.concatenate([tiles[..., 1:, :-1], tiles[..., -1:, 1:]], -2)
        tiles = jnp.concatenate([tiles, following], -1)
    return jnp.stack([tiles.min(-1), tiles.max(-1)], -1)


def gradient_buffers(problem: Problem) -> dict[str, Any]:
    buffers: dict[str, Any] = {}
    for place, (_, node, name) in enumerate(_operands(problem)):
        like = problem.results.get(f"d_{name}")
        if like is not None:
            like = jax.ShapeDtypeStruct(_stored_shape(problem, node, like.shape), jnp.float32)
        buffers[f"rule_gradients:{place}"] = like
    return buffers if any(like is not None for like in buffers.values()) else {}


def gradients(problem: Problem, out: Arrays) -> Arrays:
    """The wanted gradients, from the kernel's results."""
    grads = {}
    for place, (_, _, name) in enumerate(_operands(problem)):
        if (like := problem.results.get(f"d_{name}")) is not None:
            stored = out[f"rule_gradients:{place}"][..., : like.shape[-1]]
            batch = problem.batch if len(stored) > 1 else (1,) * len(problem.batch)
            each = stored.reshape(*batch, *like.shape[-2:])
            grads[f"d_{name}"] = broadcast.summed_to(each, like.shape).astype(like.dtype)
    return grads
