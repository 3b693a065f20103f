"""Float32 on the Hopper kernels, as float16.

Float16 has the 11 bits to which TF32 rounds its factors, but a far smaller range. So the device
checks that the data fit that range, and takes the portable kernel if they don't. Padding and
non-finite entries count for nothing in the check. Sums and results stay float32.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention import packing, remainder
from jax_fused._attention.backends import block_masks, ordered_sums, plain
from jax_fused._attention.backends.base import Backend, Launch, keys_in_reach
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.backends.light import Light
from jax_fused._attention.backends.lists import first_able
from jax_fused._attention.backends.portable import Portable
from jax_fused._attention.layout import HEADS
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules.instance import MOST_BOOST_BITS
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# The check makes the host wait for the device, and the conversions pass over every array.
_LEAST_TERMS = 2**31
_LEAST_SCORES_OF_A_ROW = 128
# The portable kernel is slow on larger heads than these, so they pay at a quarter of both.
_SMALL_HEAD = 128

# Float16's steps are no finer than 2^-24, and it ends at 2^16. The largest entry of each row of
# the queries, keys and values must be zero or lie between these.
_LEAST_ENTRY, _MOST_ENTRY = 2.0**-8, 2.0**15
# Those steps must not show in a logit, whatever the other side's entries.
_MOST_SCALED_ENTRY = 2.0**7
# Beyond these, a forward and a backward pass must round their factors exactly alike.
_MOST_LOGIT_TERM, _MOST_LSE = 2.0**10, 2.0**9
# The same bound for the largest entry of a sequence's cotangent, once that is scaled.
_LEAST_COTANGENT = 2.0**-8
_RULE_HEADROOM = 16  # for the derivative of a score_mod


class HopperFloat32(Backend):
    name = "hopper_float32"
    is_fused = True
    log_of_base = math.log(2)

    def is_offered(self, problem: Problem, target: Target) -> bool:
        """Only where it is faster than the portable kernel."""
        if problem.x["query"].dtype != jnp.float32 or problem.is_paged or problem.why_symbolic:
            return False
        # These two make the gradients in other ways, which have no float32 results.
        if ordered_sums.names(problem) or block_masks.block_size(problem):
            return False
        return (
            _pays(problem)
            and Portable().refusal(problem, target) is None
            and _in_half(problem, target) is not None
        )

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        return 0

    def launch(self, problem: Problem, target: Target) -> Launch | None:
        backend = _in_half(problem, target)
        return backend.launch(_half_types(problem), target) if backend else None

    def solve(self, problem: Problem, target: Target) -> Arrays:
        problem = problem.but(views=None)
        backend, half = _in_half(problem, target), _half_types(problem)
        assert backend is not None
        x = half.x | {name: problem.x[name].astype(jnp.float16) for name in HEADS}
        fits = _heads_fit(problem)

        def in_tf32() -> Arrays:
            return problem.wanted_of(Portable().solve(problem, target))

        def forward() -> Arrays:
            out = backend.solve(half.but(x=x), target)
            return problem.wanted_of(out | {"output": remainder.exact_output(out)})

        if not problem.is_backward:
            return _either(fits, forward, in_tf32)
        scaled = _Cotangent(problem)
        x |= scaled.operands()

        def backward() -> Arrays:
            return problem.wanted_of(scaled.undone(backend.solve(half.but(x=x), target)))

        grads = _either(fits & scaled.fits(), backward, in_tf32)
        if problem.options.score_rule is None:
            return grads
        return _either(scaled.has_fitted(grads["d_query"]), lambda: grads, in_tf32)


def _either(
    is_first: jax.Array, first: Callable[[], Arrays], second: Callable[[], Arrays]
) -> Arrays:
    out: Arrays = jax.lax.cond(is_first, first, second)
    return out


def _pays(problem: Problem) -> bool:
    sizes = problem.sizes
    seen = min(keys_in_reach(problem), sizes.keys // max(sizes.sequences - 1, 1))
    scores = sizes.queries * sizes.heads * seen
    rows = sizes.queries * sizes.heads + sizes.keys * sizes.key_heads
    size = max(sizes.head_size, sizes.value_size)
    gain = scores * (1 if size <= _SMALL_HEAD else 4)
    return sizes.batch * gain * size >= _LEAST_TERMS and gain >= _LEAST_SCORES_OF_A_ROW * rows


def _in_half(problem: Problem, target: Target) -> Backend | None:
    return first_able((Light(), Hopper()), _half_types(problem), target)


def _half_types(problem: Problem) -> Problem:
    """The problem for the kernels, with mere shapes for what is converted."""

    def half(like: jax.Array | jax.ShapeDtypeStruct) -> Any:
        return jax.ShapeDtypeStruct(like.shape, jnp.float16)

    x = {name: array for name, array in problem.x.items() if name not in ("output", "split_lse")}
    x |= {name: half(x[name]) for name in (*HEADS, "d_output") if name in x}
    if not problem.is_backward:
        outputs = dict.fromkeys(("output", remainder.NAME), half(problem.results["output"]))
        return Problem(problem.options, x, problem.results | outputs)
    # With a traced scale the kernels give a float32 d_query.
    results = {name: like for name, like in problem.results.items() if name != "d_sinks"}
    return Problem(dataclasses.replace(problem.options, traced_scale=True), x, results)


def _magnitudes(rows: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(rows), abs(rows), 0)


def _within_lengths(x: Arrays, side: str, each: jax.Array) -> jax.Array:
    """`[*B, T, N]`, with zeros for the padding."""
    starts = x.get(f"{side}_starts")
    lengths = x.get(f"{side}_lengths") if starts is None else starts[..., -2]
    return plain.zero_beyond(each[..., None], lengths)[..., 0]


def _heads_fit(problem: Problem) -> jax.Array:
    x, sides = problem.x, ("query", "key", "key")
    largest = [_magnitudes(x[name]).max(-1) for name in HEADS]
    # The barrier leaves these maxima to the passes that convert the rows.
    largest = jax.lax.optimization_barrier(largest)
    each = [_within_lengths(x, *own).ravel() for own in zip(sides, largest, strict=True)]
    # Each maximum takes XLA two launches, so there is one. A row that is too small counts in it as
    # too large.
    each = [jnp.where((own > 0) & (own < _LEAST_ENTRY), jnp.inf, own) for own in each]
    rows = [jnp.pad(own, (0, max(map(len, each)) - len(own))) for own in each]
    zeros = [np.float32(0)] * len(rows)
    most = jax.lax.reduce(rows, zeros, lambda a, b: list(map(jnp.maximum, a, b)), (0,))
    scale = abs(x["scale"]).max()
    return (
        (jnp.maximum(jnp.maximum(most[0], most[1]), most[2]) <= _MOST_ENTRY)
        & (scale * jnp.maximum(most[0], most[1]) <= _MOST_SCALED_ENTRY)
        & (scale * most[0] * most[1] <= _MOST_LOGIT_TERM)
    )


class _Cotangent:
    """Scales a backward pass by powers of two, so that its rounded factors fit float16.

    Those are `d_output`, the weights P, and dS = P * (d_output . value - delta). The weights get
    their `boost` through the log-sum-exp, and the others follow `d_output`'s `factor`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, x, options = problem, problem.x, problem.options
        # The kernel's dP cancels against delta only if both round d_output alike.
        self.d_output = jax.lax.reduce_precision(x["d_output"], 8, 10)
        self.delta = (self.d_output * x["output"]).sum(-1) - x.get("d_lse", 0)
        self.boost = 2.0 ** min(max(keys_in_reach(problem).bit_length() - 11, 4), MOST_BOOST_BITS)
        self.largest = _within_lengths(x, "query", _magnitudes(self.d_output).max(-1)).max(-1)
        values = _within_lengths(x, "key", _magnitudes(x["value"]).sum(-1)).max((-2, -1))
        values *= options.dropout.boost if options.dropout else 1
        deltas = _within_lengths(x, "query", _magnitudes(self.delta)).max((-2, -1))
        headroom = self.boost * (_RULE_HEADROOM if options.score_rule else 1)
        largest = self.largest.max(-1)
        bound = jnp.maximum(headroom * (largest * values + deltas), largest)
        # A gradient that is summed over the batch needs one factor for all of it.
        if problem.results.keys() - {"d_query", "d_key", "d_value", "d_sinks"}:
            bound = bound.max(keepdims=True)
        self.bound = bound
        exponent = jnp.clip(15 - jnp.frexp(bound)[1], -100, 100)
        self.factor = jnp.ldexp(jnp.ones_like(bound), exponent)

    def fits(self) -> jax.Array:
        x, largest = self.problem.x, self.largest
        if self.problem.given.is_packed:
            sequence, _ = packing.numbering(x, "query", largest.shape[-1])
            of_sequences = jnp.zeros((*largest.shape[:-1], self.problem.sizes.sequences), "float32")
            examples = jnp.indices(largest.shape, sparse=True)[:-1]
            largest = of_sequences.at[*examples, sequence].max(largest)
        else:
            largest = largest.max(-1, keepdims=True)
        is_resolved = (largest == 0) | (largest * self.factor[..., None] >= _LEAST_COTANGENT)
        is_bounded = self.bound * self.factor <= _MOST_ENTRY
        return is_resolved.all() & is_bounded.all() & (_magnitudes(x["lse"]).max() <= _MOST_LSE)

    def has_fitted(self, d_query: jax.Array) -> jax.Array:
        """Nothing bounds a rule's derivative, so only dQ = dS K tells whether dS kept in range."""
        x, options = self.problem.x, self.problem.options
        keys = _within_lengths(x, "key", _magnitudes(x["key"]).max(-1)).max((-2, -1))
        keys *= 1 if options.traced_scale else abs(x["scale"])
        largest = abs(d_query).max((-3, -2, -1)) * self.factor * self.boost
        is_resolved = (largest >= _LEAST_COTANGENT * keys) | (self.largest.max(-1) == 0)
        return (is_resolved & jnp.isfinite(largest)).all()

    def operands(self) -> Arrays:
        factor = self.factor[..., None, None]
        return {
            "d_output": (self.d_output * factor[..., None]).astype(jnp.float16),
            "d_lse": -self.delta * factor,
            "lse": self.problem.x["lse"] - math.log(self.boost),
        }

    def undone(self, grads: Arrays) -> Arrays:
        """The true gradients, from the kernels'."""
        problem, x, out = self.problem, self.problem.x, {}
        for name in problem.results.keys() - {"d_sinks"}:
            factor = 1 / (self.factor * self.boost)
            factor = factor.reshape(factor.shape + (1,) * (grads[name].ndim - factor.ndim))
            out[name] = grads[name] * factor
        if not problem.options.traced_scale:
            out["d_query"] *= x["scale"][..., None, None, None]
        if problem.wanted.d_sinks is not None:
            delta = _within_lengths(x, "query", self.delta)
            out["d_sinks"] = plain.sinks_gradient(x["sinks"], x["lse"], delta)
        return out
