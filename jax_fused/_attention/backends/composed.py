"""Attention as two XLA products around a softmax, with the weights in memory."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._attention import paging, remainder
from jax_fused._attention.backends import pagewise, plain, running
from jax_fused._attention.backends.base import QUERY_TILE, Backend, time_in_tiles
from jax_fused._attention.backends.fused import why_too_wide, why_unsuited
from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Options, Problem
from jax_fused._core import logits
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.softmax import Softmax

# The most weights that it keeps.
_WEIGHTS_ON_A_CPU = 2**22
_WEIGHTS_ON_AN_ACCELERATOR = 2**26
_WEIGHTS_IN_PLACE_OF_A_KERNEL = 2**28  # where it is chosen for its speed

# Bytes of keys and values a microsecond, for a tile of queries. XLA's products are slow when thin.
_PACE = 9_000
_PACE_WITH_FEW_QUERIES = 2_000

Attend = Callable[[Options, Arrays], Arrays]


class Composed(Backend):
    name = "composed"
    has_tangents = True

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if problem.why_symbolic:
            return None
        if reason := pagewise.why_not_copied(problem, target):
            return reason
        if problem.tangents:
            return "it would keep the weights and their tangents in memory"
        if problem.options.rules:
            return "it would evaluate the rules for all T x S scores, hidden or not"
        most = _WEIGHTS_ON_A_CPU if target.platform == "cpu" else _WEIGHTS_ON_AN_ACCELERATOR
        if not (target.why_no_kernels or why_unsuited(problem) or why_too_wide(problem)):
            most = _WEIGHTS_IN_PLACE_OF_A_KERNEL
        if problem.sizes.scores > most:
            return f"it would keep {problem.sizes.scores:,} weights in memory"
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        sizes = problem.sizes
        # It skips nothing, and its passes over the weights cost as much as heads of 256 would.
        tile_bytes = sizes.keys * 2 * 256 * 4
        return time_in_tiles(
            problem,
            target,
            tile_bytes,
            _PACE if sizes.queries >= QUERY_TILE else _PACE_WITH_FEW_QUERIES,
        )

    def solve(self, problem: Problem, target: Target) -> Arrays:
        return solve(problem, in_plain_jax if target.why_no_kernels else with_softmax_kernel)


def in_plain_jax(options: Options, x: Arrays) -> Arrays:
    return _attend(options, x, _softmax(options).plain)


def with_softmax_kernel(options: Options, x: Arrays) -> Arrays:
    return _attend(options, x, _softmax(options).in_both_modes)


def _softmax(options: Options) -> Softmax:
    return Softmax(options.window, options.traced_scale, with_lse=True, is_within_attention=True)


def _attend(options: Options, x: Arrays, softmax: Callable[[Arrays], Arrays]) -> Arrays:
    """The forward results and, before dropout, `weights`. JAX can differentiate this as it is."""
    x = plain.unpacked(options, x)
    operands = plain.softmax_operands(options, x)
    out = softmax(operands)
    weights, lse = out["weights"], out["lse"]
    if (sinks := Operands(x).sinks) is not None:
        share, lse = plain.with_sinks(lse, sinks)
        weights *= share
    lengths, seen = Operands(x).query_lengths, plain.seen_keys(options, x, operands)
    output = plain.weighted_values(options, x, weights, seen).astype(x["value"].dtype)
    out = {
        "output": plain.zero_beyond(output, lengths),
        "lse": plain.by_query(x, lse),
        "weights": weights,
    }
    # XLA removes these second passes unless their results are asked for.
    x, operands, weights = jax.lax.stop_gradient((x, operands, weights))
    if remainder.is_kept(output.dtype):
        unrounded = dataclasses.replace(options, precision=jax.lax.Precision.HIGHEST)
        exact = plain.weighted_values(
            unrounded, x | {"value": x["value"].astype(weights.dtype)}, weights, seen
        )
        out |= remainder.beside(out["output"], plain.zero_beyond(exact, lengths))
    z = logits.logits(operands, options.window)
    row_max = z.max(-1, keepdims=True, initial=-jnp.inf)
    row_sum = jnp.exp(logits.less_row_max(z, row_max)).sum(-1, keepdims=True)
    return out | {
        "split_lse": running.split_lse(row_max, row_sum, x),
        "max_logit": plain.by_query(x, row_max).astype(jnp.float32),
    }


def solve(problem: Problem, attend: Attend = in_plain_jax) -> Arrays:
    if problem.is_backward:
        return gradients(problem, plain.unpacked(problem.options, problem.x), attend)
    query = problem.x["query"]
    x = problem.x | {"query": jnp.broadcast_to(query, problem.batch + query.shape[-3:])}
    return paging.as_ragged(attend(problem.options, paging.as_batch(x)), x)


def gradients(problem: Problem, x: Arrays, attend: Attend) -> Arrays:
    """A backward pass, by differentiating `attend` at `x`, which stands for the operands."""
    options, wanted = problem.options, problem.results
    factor = None
    if options.traced_scale:
        x, factor = plain.with_scale_apart(x)

    def outputs(moved: Arrays) -> Arrays:
        out = attend(options, x | moved)
        if options.is_partial:
            out = _share_of_the_whole(out, x)
        return {name: out[name] for name in ("output", "lse") if f"d_{name}" in x}

    # Under `vmap` every example has gradients of its own, also for a shared operand.
    moving = {name[2:]: jnp.broadcast_to(x[name[2:]], like.shape) for name, like in wanted.items()}
    if Operands(moving).bias is not None:
        moving["bias"] = moving["bias"].astype(wanted["d_bias"].dtype)
    out, pull = jax.vjp(outputs, moving)
    (grads,) = pull(
        {name: jnp.broadcast_to(x[f"d_{name}"], y.shape).astype(y.dtype) for name, y in out.items()}
    )
    if factor is not None:
        grads["query"] /= factor
    return {name: grads[name[2:]].astype(like.dtype) for name, like in wanted.items()}


def _share_of_the_whole(part: Arrays, whole: Arrays) -> Arrays:
    """Arrays whose derivatives are what these keys add to those of the results over all keys."""
    split = plain.split_lse(whole)
    # The split forms keep the digits, and the log-sum-exp has the derivative.
    ahead = jax.lax.stop_gradient(part["split_lse"] - running.base(split)).sum(-1)
    moving = running.base(part["lse"]) - running.base(whole["lse"])
    share = jnp.exp(jnp.minimum(ahead, 0) + (moving - jax.lax.stop_gradient(moving)))
    difference = remainder.exact_output(part) - remainder.exact_output(whole)
    return {"output": share[..., None] * difference, "lse": share}
