"""The primitives for blocks with a score rule, whose logits may be of any size.

A log-sum-exp of -1e9 has no digits left for the number of keys. So these blocks keep it split, as
`top * log_of_base + rest`. The top stays in the back end's own base, because converting would round
it, and the rest is a natural logarithm. Which back end that is, only the lowering knows.
"""

import dataclasses

import jax.numpy as jnp

from jax_fused._attention.backends.base import Backend
from jax_fused._attention.backends.blockwise import Blockwise
from jax_fused._attention.higher_order import Solver
from jax_fused._attention.primitives import Attention, AttentionBackward
from jax_fused._attention.problem import Problem, forward_problem
from jax_fused._core.primitive import Arrays, Shapes, present
from jax_fused._core.target import Target

_ROWS = ("top", "rest", "log_of_base")


@dataclasses.dataclass(frozen=True)
class SplitAttention(Attention):
    """Gives `output`, and each row's `top`, `rest` and `log_of_base`."""

    def axes(self, name: str) -> str:
        return super().axes("lse" if name in _ROWS else name)

    def argument(self, name: str) -> str | None:
        return None if name in _ROWS else super().argument(name)

    def results(self, x: Arrays) -> Shapes:
        rows = x["query"].shape[-3:-1], x["scale"].dtype
        return self.used({"output": super().results(x)["output"]} | dict.fromkeys(_ROWS, rows))

    def problem(self, x: Arrays) -> Problem:
        return forward_problem(self.options, x)

    def smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        return _in_parts(super().smoothly(x, solve), Blockwise.log_of_base)

    def jvp(self, x: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The top counts as a constant, so the rest moves as the log-sum-exp does."""
        _, d_out = Attention(self.options, self.required).jvp(x, tangents)
        return self.bind(x), present(output=d_out.get("output"), rest=d_out.get("lse"))

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        return _in_parts(backend.solve(problem, target), backend.log_of_base)


def _in_parts(out: Arrays, log_of_base: float) -> Arrays:
    top, rest = jnp.unstack(out["split_lse"], axis=-1)
    # A row without a top may still have a sink, or a NaN.
    has_top, is_empty = top != -jnp.inf, out["lse"] == -jnp.inf
    return {
        "output": out["output"],
        "top": jnp.where(is_empty, -jnp.inf, jnp.where(has_top, top, 0)),
        "rest": jnp.where(has_top, rest * log_of_base, out["lse"]),
        "log_of_base": jnp.full_like(top, log_of_base),
    }


@dataclasses.dataclass(frozen=True)
class SplitAttentionBackward(AttentionBackward):
    """Takes the `top` and `rest` over all keys as `split_lse`."""

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        top, rest = jnp.unstack(problem.x["split_lse"], axis=-1)
        if self.choose(problem.forward_pass(), target).backend.log_of_base != backend.log_of_base:
            top, rest = problem.x["lse"] / backend.log_of_base, jnp.zeros_like(rest)
        x = problem.x | {"split_lse": jnp.stack([top, rest / backend.log_of_base], -1)}
        # The blockwise back end would set the `split_lse` of a partial problem aside.
        options = dataclasses.replace(self.options, is_partial=not isinstance(backend, Blockwise))
        return backend.solve(Problem(options, x, problem.results), target)
