"""Attention as two XLA products around a softmax, with the weights in memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._attention.backends import plain
from jax_fused._attention.backends.base import QUERY_TILE, Backend, time_in_tiles
from jax_fused._attention.backends.fused import why_unsuited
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

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if problem.why_symbolic:
            return None
        if problem.options.rules:
            return "it would evaluate the rules for all T x S scores, hidden or not"
        most = _WEIGHTS_ON_A_CPU if target.platform == "cpu" else _WEIGHTS_ON_AN_ACCELERATOR
        if not (target.why_no_kernels or why_unsuited(problem)):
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
    return _attend(options, x, _softmax(options))


def _softmax(options: Options) -> Softmax:
    return Softmax(options.window, options.traced_scale, with_lse=True, is_within_attention=True)


def _attend(options: Options, x: Arrays, softmax: Callable[[Arrays], Arrays]) -> Arrays:
    """The forward results and, before dropout, `weights`. JAX can differentiate this as it is."""
    x = plain.unpacked(options, x)
    operands = plain.softmax_operands(options, x)
    out = softmax(operands)
    weights, lse = out["weights"], out["lse"]
    if "sinks" in x:
        share, lse = plain.with_sinks(lse, x["sinks"])
        weights *= share
    output = plain.weighted_values(options, x, weights).astype(x["value"].dtype)
    lse = plain.by_query(x, lse)
    # XLA removes this second pass over the scores unless the top is asked for.
    top = logits.logits(jax.lax.stop_gradient(operands), options.window).max(
        -1, keepdims=True, initial=-jnp.inf
    )
    top = plain.by_query(x, top)
    return {
        "output": plain.zero_beyond(output, x.get("query_lengths")),
        "lse": lse,
        "split_lse": jnp.stack([top, lse - jnp.where(top == -jnp.inf, 0, top)], -1),
        "max_logit": top.astype(jnp.float32),
        "weights": weights,
    }


def solve(problem: Problem, attend: Attend = in_plain_jax) -> Arrays:
    if problem.is_backward:
        return _backward(problem, attend)
    query = problem.x["query"]
    return attend(
        problem.options,
        problem.x | {"query": jnp.broadcast_to(query, problem.batch + query.shape[-3:])},
    )


def _backward(problem: Problem, attend: Attend) -> Arrays:
    options, x, wanted = (
        problem.options,
        plain.unpacked(problem.options, problem.x),
        problem.results,
    )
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
    if "bias" in moving:
        moving["bias"] = moving["bias"].astype(wanted["d_bias"].dtype)
    out, pull = jax.vjp(outputs, moving)
    (grads,) = pull(
        {name: jnp.broadcast_to(x[f"d_{name}"], y.shape).astype(y.dtype) for name, y in out.items()}
    )
    if factor is not None:
        grads["query"] /= factor
    return {name: grads[name[2:]].astype(like.dtype) for name, like in wanted.items()}


def _share_of_the_whole(part: Arrays, whole: Arrays) -> Arrays:
    """An array whose derivative is what these keys add to that of the output over all keys."""
    lse = jnp.where(whole["lse"] == -jnp.inf, 0, whole["lse"])
    difference = part["output"].astype(lse.dtype) - whole["output"].astype(lse.dtype)
    return {"output": jnp.exp(part["lse"] - lse)[..., None] * difference}
