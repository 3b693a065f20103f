"""Attention in plain JAX, one block of scores at a time, so that memory is linear in the lengths.

It is the fused kernels' algorithm with XLA's operations. The forward pass keeps a running maximum
and sum for each query. The backward pass makes each block's weights again from those:

    P = exp(z - row_max - log_sum);  dz = P * (dP - delta)
    delta = rowsum(output * d_output) - d_lse
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._attention import remainder
from jax_fused._attention.backends import pagewise, plain, running
from jax_fused._attention.backends.base import Backend, ceil_div
from jax_fused._attention.backends.fused import allows_tf32
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.problem import Options, Problem
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._core import checks, logits
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.softmax import Softmax

# The scores in a block, over the batch and the heads. A CPU wants them in its cache, and an
# accelerator wants products that fill it. Where blocks can be skipped, smaller ones waste less.
_SCORES_ON_A_CPU = 2**20
_SCORES_ON_AN_ACCELERATOR = 2**27
_SHRINKING_TO_SKIP = 4
_SHRINKING_TO_DIFFERENTIATE = 4  # A derivative keeps several times as many arrays for a block.
_LEAST_SIDE = 128


class Blockwise(Backend):
    name = "blockwise"
    has_tangents = True

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return problem.why_symbolic or pagewise.why_not_copied(problem, target)

    def cost(self, problem: Problem, target: Target) -> float:
        return math.inf  # It is the last resort.

    def solve(self, problem: Problem, target: Target) -> Arrays:
        x = _widened(problem)
        options = problem.options
        # Halves have been widened, so their products are TF32 too.
        is_tf32 = (
            target.is_gpu and x["query"].dtype == jnp.float32 and allows_tf32(options.precision)
        )
        grid = _Grid(options, *choose_sides(problem, target), is_tf32=is_tf32)
        x |= {name: grid.as_multiplied(x[name]) for name in ("value", "d_output") if name in x}
        # A backward pass needs the true maximum of logits that a bias or a rule may put far from 0.
        has_biases = options.score_rule or x.keys() & {"bias", "slopes"}
        needs_max = options.with_max_logit or (has_biases and problem.wanted.split_lse is not None)
        if problem.is_backward:
            out = _backward(grid, x, problem)
        elif target.why_no_kernels or is_tf32 or needs_max:
            out = _forward(grid, x, _absorb)
        else:
            out = _forward_by_kernel(grid, x)
        return plain.as_results(out, problem)


def solve_smoothly(problem: Problem, target: Target) -> Arrays:
    """A forward or backward pass that JAX can differentiate once, in linear memory in either mode.

    A backward pass makes its forward results again, unless they also cover other keys.
    """
    x = _widened(problem)
    sides = choose_sides(problem, target, _SHRINKING_TO_DIFFERENTIATE)
    grid = _Grid(problem.options, *sides, is_smooth=True)
    out = {} if problem.options.is_partial else _forward(grid, x, _absorb)
    return plain.as_results(
        _backward(grid, x | out, problem) if problem.is_backward else out, problem
    )


def _widened(problem: Problem) -> Arrays:
    x = plain.unpacked(problem.options, problem.x)
    compute = checks.compute_dtype(x["query"].dtype)
    x = x | {name: x[name].astype(compute) for name in ("query", "key", "value")}
    if Operands(x).output is not None:
        x["output"] = remainder.exact_output(x)
        x.pop(remainder.NAME, None)
    return x | {"query": jnp.broadcast_to(x["query"], problem.batch + x["query"].shape[-3:])}


class Side(NamedTuple):
    """Queries or keys, in blocks. The last block is moved back to fit, and so repeats some."""

    label: str
    length: int
    size: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.length, self.size)

    def start(self, block: Any) -> jax.Array:
        return jnp.minimum(jnp.asarray(block, jnp.int32) * self.size, self.length - self.size)

    def is_new(self, block: Any, axis: int, rank: int) -> jax.Array:
        return self.start(block) + logits.indices(self.size, axis, rank) >= block * self.size

    def axis(self, name: str, array: jax.Array) -> int | None:
        """The array's axis along this side, unless it has none or is broadcast."""
        axes = operand(name).axes
        axis = array.ndim - len(axes) + axes.find(self.label)
        return axis if self.label in axes and array.shape[axis] == self.length else None


def choose_sides(problem: Problem, target: Target, shrinking: int = 1) -> tuple[Side, Side]:
    sizes = problem.sizes
    budget = _SCORES_ON_A_CPU if target.platform == "cpu" else _SCORES_ON_AN_ACCELERATOR
    may_skip = problem.options.mask_rule or problem.x.keys() & {"query_starts", "query_segments"}
    if target.platform != "cpu" and (may_skip or not problem.options.window.is_open):
        budget //= _SHRINKING_TO_SKIP
    area = max(budget // (shrinking * sizes.batch * sizes.heads), _LEAST_SIDE**2)

    def even(length: int, most: int) -> int:
        # Products are faster on rows that start at a multiple of 16 bytes.
        return min(length, 4 * ceil_div(length, 4 * ceil_div(length, most)))

    queries = even(sizes.queries, max(math.isqrt(area), area // sizes.keys))
    return Side("t", sizes.queries, queries), Side(
        "s", sizes.keys, even(sizes.keys, area // queries)
    )


@dataclasses.dataclass(frozen=True)
class _Grid:
    options: Options
    queries: Side
    keys: Side
    is_smooth: bool = False
    is_tf32: bool = False

    def as_multiplied(self, factor: jax.Array) -> jax.Array:
        """Sums that must cancel with a product's have to be of the same rounded terms."""
        if not self.is_tf32 or factor.dtype != jnp.float32:
            return factor
        return jax.lax.reduce_precision(factor, exponent_bits=8, mantissa_bits=10)

    def corner(
        self, name: str, array: jax.Array, row: Any, column: Any
    ) -> tuple[list[Any], list[int]]:
        """Where a block's part of an array starts, and its shape. None is all rows or columns."""
        starts: list[Any] = [jnp.int32(0)] * array.ndim
        shape = list(array.shape)
        for side, block in ((self.queries, row), (self.keys, column)):
            if block is not None and (axis := side.axis(name, array)) is not None:
                starts[axis], shape[axis] = side.start(block), side.size
        return starts, shape

    def part(self, arrays: Arrays, row: Any, column: Any) -> Arrays:
        return {
            name: jax.lax.dynamic_slice(a, *self.corner(name, a, row, column))
            for name, a in arrays.items()
        }

    def put(self, arrays: Arrays, parts: Arrays, row: Any, column: Any) -> Arrays:
        return {
            name: jax.lax.dynamic_update_slice(a, parts[name], self.corner(name, a, row, column)[0])
            for name, a in arrays.items()
        }

    def operands(self, x: Arrays, row: Any, column: Any) -> Arrays:
        """One block as a problem of its own."""
        own = self.part(x, row, column)
        for name, start in (("query", self.queries.start(row)), ("key", self.keys.start(column))):
            own[f"first_{name}"] = x.get(f"first_{name}", jnp.zeros_like(x["offset"])) + start
            if f"{name}_lengths" in x:
                own[f"{name}_lengths"] -= start
        own["positions"] -= self.keys.start(column)
        return own

    def logits(self, operands: Arrays, column: Any) -> jax.Array:
        """Takes those of `plain.softmax_operands`."""
        z = logits.logits(operands, self.options.window)
        if self.keys.length % self.keys.size:
            z = jnp.where(self.keys.is_new(column, -1, z.ndim), z, -jnp.inf)
        return z

    def over_keys[State](
        self, x: Arrays, row: Any, step: Callable[[State, Arrays, Any], State], state: State
    ) -> State:
        """Folds `step` over the blocks of one row that may have a visible score."""

        def visit(column: Any, state: State) -> State:
            def run(state: State) -> State:
                return step(state, self.operands(x, row, column), column)

            if self.queries.blocks * self.keys.blocks == 1:
                return run(state)
            is_seen = self._may_be_seen(self.operands(x, row, column))
            return (
                run(state)
                if is_seen is None
                else jax.lax.cond(is_seen, run, lambda state: state, state)
            )

        return self.fold(self.keys.blocks, visit, state)

    def fold[State](self, count: int, visit: Callable[[Any, State], State], state: State) -> State:
        if count == 1:
            return visit(0, state)
        if self.is_smooth:
            # Reverse mode would otherwise keep every block's weights.
            step = jax.checkpoint(lambda state, i: (visit(i, state), None), prevent_cse=False)
            return jax.lax.scan(step, state, jnp.arange(count, dtype=jnp.int32))[0]
        folded: State = jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), visit, state)
        return folded

    def _may_be_seen(self, own: Arrays) -> jax.Array | None:
        """False only if all of a block is hidden. None if nothing can hide it."""
        (left, right), tests = self.options.window, []
        if left is not None:
            tests.append(own["positions"].min() - (self.keys.size - 1) <= left)
        if right is not None:
            tests.append(own["positions"].max() >= -right)
        tests += [(own[name] > 0).any() for name in ("query_lengths", "key_lengths") if name in own]
        if Operands(own).has_segments:
            of_queries, of_keys = own["query_segments"], own["key_segments"]
            tests.append(
                (
                    (of_queries.min(-1) <= of_keys.max(-1))
                    & (of_keys.min(-1) <= of_queries.max(-1))
                ).any()
            )
        if (mask := Operands(own).mask) is not None:
            tests.append(mask.astype(bool).any())
        if self.options.mask_rule:
            tests.append(rule_operands.on_scores(self.options.mask_rule, own, in_order=False).any())
        return logits.all_of(tests)


def _absorb(grid: _Grid, state: Arrays, own: Arrays, column: Any) -> Arrays:
    operands = plain.softmax_operands(grid.options, own)
    # No result depends on the maximum, so it needs no derivative.
    highest = grid.logits(jax.lax.stop_gradient(operands), column).max(-1, keepdims=True)
    row_max = jnp.maximum(state["row_max"], highest)
    # The barrier has XLA make the logits again from the scores, which is cheaper than storing.
    operands["scores"], row_max = jax.lax.optimization_barrier((operands["scores"], row_max))
    weights = jnp.exp(logits.less_row_max(grid.logits(operands, column), row_max))
    rounded, row_sum = grid.as_multiplied(weights), weights.sum(-1, keepdims=True)
    seen = plain.seen_keys(grid.options, own, operands)
    sums = plain.weighted_values(grid.options, own, rounded, seen)
    if grid.is_tf32:  # The output needs the rounded weights' sum, and the log-sum-exp the true one.
        rounded_sum = rounded.sum(-1, keepdims=True)
        sums *= jnp.where(rounded_sum > 0, row_sum / rounded_sum, 1).swapaxes(-2, -3)
    return running.added(state, row_max, row_sum, sums)


def _absorb_by_kernel(grid: _Grid, state: Arrays, own: Arrays, column: Any) -> Arrays:
    """A block's log-sum-exp stands in for its greatest logit."""
    softmax = Softmax(grid.options.window, False, with_lse=True, is_within_attention=True)
    operands = plain.softmax_operands(grid.options, own)
    if grid.keys.length % grid.keys.size:
        is_new = grid.keys.is_new(column, -1, operands["scores"].ndim)
        operands["second_mask"] = is_new & operands.get("second_mask", True)
    out = softmax(operands)
    row_max = jnp.maximum(state["row_max"], out["lse"])
    row_sum = jnp.exp(out["lse"] - running.base(row_max))
    sums = row_sum.swapaxes(-2, -3) * plain.weighted_values(grid.options, own, out["weights"])
    return running.added(state, row_max, row_sum, sums)


def _forward_by_kernel(grid: _Grid, x: Arrays) -> Arrays:
    """The softmax kernel passes over a block once, where XLA passes twice. It gives no greatest
    logit, so huge ones take the pass again. So does a NaN, which may be a hidden value's."""
    out = _forward(grid, x, _absorb_by_kernel)
    is_huge = (abs(running.base(out["lse"])) > logits.HUGE_LOGIT).any()
    again = is_huge | jnp.isnan(out["output"]).any()
    chosen: Arrays = jax.lax.cond(again, lambda: _forward(grid, x, _absorb), lambda: out)
    return chosen


def _has_sole_key(split_lse: jax.Array) -> jax.Array:
    """Whether huge logits give one key all of a row's weight. Its dP and delta are then equal but
    for their rounding, which a huge scale would blow up. So both count as zero."""
    return (split_lse[..., 1] == 0) & (abs(split_lse[..., 0]) > logits.HUGE_LOGIT)


def _forward(grid: _Grid, x: Arrays, absorb: Callable[..., Arrays]) -> Arrays:
    *batch, queries, heads, _ = x["query"].shape
    size, compute = x["value"].shape[-1], x["query"].dtype
    absorb = functools.partial(absorb, grid)

    def finish_row(row: Any, out: Arrays) -> Arrays:
        state = running.empty((*batch, grid.queries.size, heads, size), compute)
        state = grid.over_keys(x, row, absorb, state)
        return grid.put(out, running.finished(state, grid.operands(x, row, 0)), row, None)

    widths = {"output": size, "split_lse": 2}
    out = grid.fold(
        grid.queries.blocks,
        finish_row,
        {
            name: jnp.zeros((*batch, queries, heads, width), compute)
            for name, width in widths.items()
        },
    )
    return out | {"lse": out["split_lse"].sum(-1)}


def _backward(grid: _Grid, x: Arrays, problem: Problem) -> Arrays:
    options, compute, lengths = problem.options, x["query"].dtype, x.get("query_lengths")
    factor: Any = 1
    if options.traced_scale:
        x, factor = plain.with_scale_apart(x)
    d_output = plain.zero_beyond(x["d_output"].astype(compute), lengths)
    split = plain.split_lse(x)
    delta = jnp.where(_has_sole_key(split), 0, (x["output"] * d_output).sum(-1)) - x.get("d_lse", 0)
    delta = jnp.where(x["lse"] == -jnp.inf, 0, delta)
    # The rows' terms are sliced like the results whose shapes they have.
    d_output = jnp.broadcast_to(d_output, problem.batch + d_output.shape[-3:])
    x = x | {"d_output": d_output, "d_lse": delta, "split_lse": running.base(split)}
    wanted = {name: like for name, like in problem.results.items() if name != "d_sinks"}

    def add_row(row: Any, grads: Arrays) -> Arrays:
        def add_block(grads: Arrays, own: Arrays, column: Any) -> Arrays:
            before = grid.part(grads, row, column)
            # Under `vmap` every example has gradients of its own, also for a shared operand.
            moving = {
                name[2:]: jnp.broadcast_to(own[name[2:]].astype(compute), a.shape)
                for name, a in before.items()
            }
            value = moving.pop("value")
            z, pull_logits = jax.vjp(
                lambda moved: grid.logits(plain.softmax_operands(options, own | moved), column),
                moving,
            )
            row_max, log_sum, delta = (
                a.mT[..., None]
                for a in (own["split_lse"][..., 0], own["split_lse"][..., 1], own["d_lse"])
            )
            # A huge logit that is formed again may differ in its last bit, but no weight passes 1.
            weights = jnp.exp(logits.at_most(z, row_max + log_sum) - row_max - log_sum)
            if grid.queries.length % grid.queries.size:
                weights = jnp.where(grid.queries.is_new(row, -2, z.ndim), weights, 0)
            _, pull_values = jax.vjp(
                lambda weights, value: plain.weighted_values(
                    options, own | {"value": value}, weights
                ),
                weights,
                value,
            )
            d_weights, d_value = pull_values(own["d_output"])
            d_weights = jnp.where(_has_sole_key(own["split_lse"]).mT[..., None], 0, d_weights)
            parts = pull_logits(weights * (d_weights - delta))[0] | {"value": d_value}
            return grid.put(
                grads, {name: a + parts[name[2:]] for name, a in before.items()}, row, column
            )

        return grid.over_keys(x, row, add_block, grads)

    grads = grid.fold(
        grid.queries.blocks,
        add_row,
        {name: jnp.zeros(like.shape, compute) for name, like in wanted.items()},
    )
    grads["d_query"] /= factor
    if problem.wanted.d_sinks is not None:
        # An empty row's infinite weight would make NaN of a second derivative.
        lse = jnp.where(x["lse"] == -jnp.inf, jnp.inf, x["lse"])
        grads["d_sinks"] = plain.sinks_gradient(x["sinks"], lse, delta)
    return grads
