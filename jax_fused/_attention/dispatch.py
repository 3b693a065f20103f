"""Sends a checked problem on its way while it is traced.

Most problems become the primitives, and get their back end when the platform is known. One that the
composed back end takes even on the best GPU is traced as it is, so that JAX differentiates it with
the weights at hand and needn't make them again. Pages have no gradient to gain by that.
Lists are traced as they are only for `implementation="xla"` and for sown weights.
"""

import dataclasses
import functools
import math
from typing import Any

import jax

from jax_fused._attention import paging, plan, tile_map
from jax_fused._attention.backends import composed, fused, listwise
from jax_fused._attention.layout import HEADS, LIKE_KEYS
from jax_fused._attention.marker import marked
from jax_fused._attention.operands import FOR_BACKWARD, WHOLE, Operands, operand
from jax_fused._attention.primitives import Attention, named_for_checkpoint
from jax_fused._attention.problem import Options, Problem, forward_problem
from jax_fused._attention.rules import bounds
from jax_fused._core import _compat, extension, sharding, target
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.pad import resize_rows

_COMPOSED = composed.Composed.name
_HEADS = (*HEADS, "qkv", "qk")
_NEEDS_WEIGHTS = "sow_weights needs the weights in memory"


def check_implementation(implementation: Any) -> None:
    if implementation not in (None, "cuda", "cudnn", "xla"):
        raise ValueError(
            f"implementation must be None, 'cuda', 'cudnn' or 'xla', got {implementation!r}"
        )


def attend(
    options: Options, x: Arrays, implementation: Any, *, with_weights: bool = False
) -> Arrays:
    """The forward results by name, with `weights` if asked for."""
    check_implementation(implementation)
    options = dataclasses.replace(options, implementation=implementation)
    out: Arrays = _attend(reusable(options), x, with_weights)
    return out


def reusable(options: Options) -> Options:
    """Outside `jit`, a scale that only cuDNN needs to know would compile a call for each value."""
    if options.known_scale is None or _compat.is_staging() or target.prefers_cudnn():
        return options
    return dataclasses.replace(options, known_scale=None)


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def _attend(options: Options, x: Arrays, with_weights: bool) -> Arrays:
    spoilt_rows = x.get(bounds.SPOILT_ROWS)
    x = {name: array for name, array in x.items() if name != bounds.SPOILT_ROWS}
    options, x = _with_values_apart(options, _without_derivative(x) if options.quantized else x)
    layout, implementation = options.layout, options.implementation
    problem = forward_problem(options.in_default_layout, layout.types(x))
    if problem.has_lists and (implementation == "xla" or with_weights):
        out = layout.stored(_lists_traced_as_they_are(problem.but(x=layout.views(x)), with_weights))
    elif problem.is_paged and implementation != "xla" and not problem.why_symbolic:
        if options.requires_fused and fused.why_unsuited(problem):
            plan.plan(problem, _best_target()).require_fused(implementation)
        out = _by_primitive(options, with_padded_heads(x) if _pads_pages(problem) else x, problem)
    else:
        choice = _choice_on_any_platform(problem, with_weights)
        if choice and options.requires_fused:
            choice.require_fused(implementation)
        if choice and choice.name == _COMPOSED:
            out = layout.stored(_traced_as_it_is(problem.but(x=layout.views(x)), choice))
        else:
            # Only the kernels need padded heads and a mask's map.
            operands = x if choice else tile_map.with_map(with_padded_heads(x))
            out = _by_primitive(options, operands, problem)
    unwanted = FOR_BACKWARD if with_weights else (*FOR_BACKWARD, "weights")
    out = {name: array for name, array in out.items() if name not in unwanted}
    if spoilt_rows is None:
        return out
    return layout.stored(bounds.spoilt(layout.views(out), spoilt_rows))


@jax.custom_jvp
def _without_derivative(x: Arrays) -> Arrays:
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "attention with quantized=True is for inference, and has no derivative: pass "
        "quantized=False, or put jax.lax.stop_gradient on its inputs"
    )


def _with_values_apart(options: Options, x: Arrays) -> tuple[Options, Arrays]:
    """Only pages, and lists with values that need no padding, are read in place as both."""
    size = options.value_size
    if not size or options.page_size or (Operands(x).key_indices is not None and size % 8 == 0):
        return options, x
    return dataclasses.replace(options, value_size=0), x | {"value": x["key"][..., :size]}


def _by_primitive(options: Options, operands: Arrays, problem: Problem) -> Arrays:
    attention = Attention(options, options.requires_fused, unused=FOR_BACKWARD)
    out = attention.bind(attention.aligned(operands))
    return out | {"output": resize_rows(out["output"], problem.sizes.value_size)}


def _traced_as_it_is(problem: Problem, choice: plan.Plan) -> Arrays:
    options, x, implementation = (
        problem.options,
        _aligned(problem.x),
        problem.options.implementation,
    )
    dense = _aligned(paging.gathered(options, paging.as_batch(x))) if problem.is_paged else x
    attend = composed.in_plain_jax if implementation == "xla" else composed.with_softmax_kernel
    # Every result and gradient needs the query, but a gradient may not need the output.
    query = marked(dense["query"], problem, choice, warns=implementation != "xla")
    out = attend(options, dense | {"query": query})
    out = {name: array for name, array in out.items() if name not in FOR_BACKWARD}
    return named_for_checkpoint(paging.as_ragged(out, x))


def _lists_traced_as_they_are(problem: Problem, with_weights: bool) -> Arrays:
    implementation = problem.options.implementation
    reason = plan.ASKED_FOR_XLA if implementation == "xla" else _NEEDS_WEIGHTS
    choice = plan.only(listwise.Listwise.name, reason)
    if problem.options.requires_fused:
        choice.require_fused(implementation)
    query = marked(problem.x["query"], problem, choice, warns=implementation != "xla")
    names = {*problem.results, *["weights"] * with_weights} - {*FOR_BACKWARD}

    def attend(x: Arrays) -> Arrays:
        out = listwise.in_plain_jax(problem.options, listwise.widened(x), names)
        return out | {"output": out["output"].astype(query.dtype)}

    def axes(name: str, shape: tuple[int, ...]) -> sharding.Axes:
        return sharding.label_axes(shape, operand(name).axes, WHOLE)

    x = problem.x | {"query": query}
    return named_for_checkpoint(
        sharding.untyped(attend, (x,), jax.typeof(query), axes("query", query.shape), axes)
    )


def _best_target() -> Target:
    return Target(why_no_kernels=extension.why_unusable(None))


def _pads_pages(problem: Problem) -> bool:
    """Padding copies the pool, so it is done only for a kernel that would then take the call."""
    is_special = problem.serving_features or problem.options.rules or fused.is_wide(problem)
    return not (is_special or fused.why_unsuited(problem) or _best_target().why_no_kernels)


def _choice_on_any_platform(problem: Problem, with_weights: bool) -> plan.Plan | None:
    """None if a fused kernel may yet take the problem."""
    if problem.options.implementation == "xla":
        return plan.only(_COMPOSED, plan.ASKED_FOR_XLA)
    if with_weights:
        return plan.only(_COMPOSED, _NEEDS_WEIGHTS)
    best = _best_target()
    is_unsuited = fused.why_unsuited(problem)
    if not is_unsuited and (best.why_no_kernels or any(a.size == 0 for a in problem.x.values())):
        return None
    choice = plan.plan(problem, best, prefer_fused=problem.options.requires_fused)
    return choice if is_unsuited or choice.name == _COMPOSED else None


def with_padded_heads(x: Arrays) -> Arrays:
    """The kernels need heads that start every 16 bytes. The scale was taken from the true size."""
    return x | {name: resize_rows(x[name], _padded_size(x[name])) for name in _HEADS if name in x}


def _padded_size(rows: jax.Array) -> int:
    return -(-rows.shape[-1] // 8) * 8


def _aligned(x: Arrays) -> Arrays:
    """On an explicit mesh, gives all operands the sharding of the query's batch and heads."""
    layout = jax.typeof(x["query"]).sharding
    shards = math.prod(layout.mesh.shape[name] for name in sharding.mesh_axes(layout.spec[-2]))
    key_heads = x["key"].shape[-2]
    if key_heads > 1 and key_heads % shards:
        # Every shard needs key heads of its own.
        copies = math.lcm(key_heads, shards) // key_heads
        x = x | {name: _repeat_heads(x[name], copies) for name in LIKE_KEYS if name in x}
    axes = {
        name: sharding.label_axes(a.shape, operand(name).axes, WHOLE, operand(name).argument)
        for name, a in x.items()
    }
    return sharding.align(x, axes)


def _repeat_heads(rows: jax.Array, copies: int) -> jax.Array:
    whole_heads = sharding.label_axes(rows.shape, "snh", "snh")
    return sharding.align({"rows": rows}, {"rows": whole_heads})["rows"].repeat(copies, -2)
