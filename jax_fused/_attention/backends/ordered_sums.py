"""The gradients of slopes and of a broadcast bias, summed in a fixed order.

A kernel adds to them atomically, so their rounding is fixed only while no two threads share an
entry. Here each example and head gets entries of its own, a slice of them at a time, and XLA sums
those.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._attention import remainder
from jax_fused._attention.backends import plain
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.problem import Problem
from jax_fused._core import broadcast
from jax_fused._core.sharding import Arrays

# A slice's gradient has at most so many entries, or as many as the summed one.
_MOST_ENTRIES = 2**26
_ALWAYS_MADE = ("d_query", "d_key", "d_value")

Launch = Callable[[Problem], Arrays]


def names(problem: Problem) -> list[str]:
    """The wanted gradients that need this."""
    d_bias = problem.wanted.d_bias
    if not problem.options.reproducible:
        return []
    is_shared = d_bias is not None and d_bias.size < problem.sizes.scores
    return ["d_slopes"] * (problem.wanted.d_slopes is not None) + ["d_bias"] * is_shared


def sums_over_queries(problem: Problem) -> bool:
    """Whether one thread must take all queries of a key."""
    return any(problem.results[name].shape[-2] < problem.sizes.queries for name in names(problem))


def sums_over_keys(problem: Problem) -> bool:
    """Whether a bias has one entry for all of a row's keys."""
    return "d_bias" in names(problem) and problem.results["d_bias"].shape[-1] == 1


def gradient(name: str, problem: Problem, launch: Launch) -> jax.Array:
    """`launch` must not split a key's queries between blocks."""
    like = problem.results[name]
    if name == "d_bias" and sums_over_keys(problem):
        return broadcast.summed_to(_sums_of_rows(problem), like.shape)
    # The queries' gradient is thrown away, so it needn't wait for its turn.
    options = dataclasses.replace(problem.options, reproducible=False)
    results = {own: problem.results[own] for own in (*_ALWAYS_MADE, name)}
    return _summed(name, Problem(options, problem.x, results), launch)


def _sums_of_rows(problem: Problem) -> jax.Array:
    """What is added to all of a row's logits moves only its log-sum-exp and its sink's share."""
    x = problem.x
    lse = x["lse"]
    sums = d_lse = x.get("d_lse", jnp.zeros_like(lse))
    if (sinks := Operands(x).sinks) is not None:
        delta = (remainder.exact_output(x) * x["d_output"].astype(lse.dtype)).sum(-1) - d_lse
        sums += plain.sinks_weights(sinks, lse) * delta
    sums = jnp.where(lse == -jnp.inf, 0, sums).swapaxes(-1, -2)[..., None]
    return jnp.broadcast_to(sums, (*problem.batch, *sums.shape[-3:]))


def _summed(name: str, problem: Problem, launch: Launch) -> jax.Array:
    like, sizes = problem.results[name], problem.sizes
    apart = like.update(shape=(*problem.batch, sizes.heads, like.shape[-2], sizes.keys))
    shared = [axis for axis in range(like.ndim - 2) if like.shape[axis] < apart.shape[axis]]
    if not shared or apart.size <= _MOST_ENTRIES:
        each = launch(Problem(problem.options, problem.x, problem.results | {name: apart}))[name]
        return broadcast.summed_to(each, like.shape)
    axis, group = shared[0], sizes.heads // sizes.key_heads
    length, is_heads = apart.shape[axis], axis == len(problem.batch)
    most = max(1, _MOST_ENTRIES * length // apart.size)
    size = max(
        size
        for size in range(1, most + 1)
        if length % size == 0 and (not is_heads or math.gcd(size, group) in (size, group))
    )

    def add_slice(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + _summed(name, _sliced(problem, axis, index * size, size), launch)

    return jax.lax.fori_loop(0, length // size, add_slice, jnp.zeros_like(like))


def _sliced(problem: Problem, axis: int, start: jax.Array, size: int) -> Problem:
    """`axis` is a batch axis, or the one after them, which stands for the heads."""
    rank, heads = len(problem.batch), problem.sizes.heads

    def part(name: str, array: jax.Array) -> jax.Array:
        labels = operand(name).axes
        if axis == rank and "n" not in labels:
            return array
        own = axis if axis < rank else rank + labels.index("n")
        if array.shape[own] == 1:
            return array
        group = 1 if axis < rank else heads // array.shape[own]
        return jax.lax.dynamic_slice_in_dim(array, start // group, max(size // group, 1), own)

    def parts(arrays: Arrays) -> Arrays:
        return {name: part(name, array) for name, array in arrays.items()}

    return Problem(problem.options, parts(problem.x), jax.eval_shape(parts, problem.results))
