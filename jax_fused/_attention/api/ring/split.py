"""A block's log-sum-exp in two parts, since a huge one has no digits left for the number of keys.

It is `row_max * log_of_base + log_sum`. The maximum stays in the back end's own base, because
converting would round it, and `log_sum` is a natural logarithm. Which back end that is, only the
lowering knows.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._attention import remainder
from jax_fused._attention.backends.base import Backend
from jax_fused._attention.primitives import Attention, AttentionBackward, AttentionPass
from jax_fused._attention.problem import Options, Problem, forward_problem
from jax_fused._core.primitive import Arrays, Shapes, present
from jax_fused._core.target import Target


def attend(options: Options, x: Arrays) -> Arrays:
    """One block's unrounded `output`, each row's `row_max`, `log_sum` and `log_of_base`, and any
    `max_logit`."""
    required = options.requires_fused
    out = Attention(options, required).bind(x)
    log_of_base = _LogOfBase(options, required).bind(x)["lse"]
    row_max, log_sum = jnp.unstack(jax.lax.stop_gradient(out["split_lse"]), axis=-1)
    # A row without a maximum may still have a sink, or a NaN.
    has_max, is_empty = row_max != -jnp.inf, out["lse"] == -jnp.inf
    log_sum = jnp.where(has_max, log_sum * log_of_base, jax.lax.stop_gradient(out["lse"]))
    return {
        "output": remainder.exact_output(out),
        "row_max": jnp.where(is_empty, -jnp.inf, jnp.where(has_max, row_max, 0)),
        "log_sum": _moving_as(log_sum, out["lse"]),
        "log_of_base": log_of_base,
    } | present(max_logit=jax.lax.stop_gradient(out.get("max_logit")))


@jax.custom_jvp
def _moving_as(log_sum: jax.Array, lse: jax.Array) -> jax.Array:
    """The maximum counts as a constant, so `log_sum` has the derivatives of the log-sum-exp."""
    return log_sum


_moving_as.defjvp(lambda primals, tangents: (_moving_as(*primals), tangents[1]))


@dataclasses.dataclass(frozen=True)
class _LogOfBase(AttentionPass, name="attention_base"):
    """That of the back end which takes a forward pass, in the shape of its `lse`."""

    is_a_call = False

    def all_results(self, x: Arrays) -> Shapes:
        return {"lse": (x["query"].shape[-3:-1], x["scale"].dtype)}

    def moves(self, name: str) -> bool:
        return False

    def lower(self, x: Arrays, target: Target) -> Arrays:
        is_empty = any(array.size == 0 for array in x.values())
        backend = (
            Backend if is_empty else self.plan(forward_problem(self.options, x), target).backend
        )
        like = self.shapes(x)["lse"]
        return {"lse": jnp.full(like.shape, backend.log_of_base, like.dtype)}


@dataclasses.dataclass(frozen=True)
class SplitAttentionBackward(AttentionBackward):
    """Takes the `row_max` and `log_sum` over all keys as `split_lse`."""

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        row_max, log_sum = jnp.unstack(problem.x["split_lse"], axis=-1)
        x = problem.x | {"split_lse": jnp.stack([row_max, log_sum / backend.log_of_base], -1)}
        return super().solve(problem.but(x=x), backend, target)
