"""An identity that marks an attention call which is traced as plain JAX, with no primitive."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fused._attention.plan import Plan
from jax_fused._attention.problem import Problem
from jax_fused._core import target

MARKER = Primitive("jax_fused_attention_marker")


def marked(output: jax.Array, problem: Problem, choice: Plan, *, warns: bool) -> jax.Array:
    """`explain` finds the choice here, and a GPU's lowering warns of it."""
    shapes = problem.x["query"].shape, problem.x["key"].shape
    result: jax.Array = MARKER.bind(output, choice=choice, shapes=shapes, warns=warns)
    return result


def _lower_for_gpu(
    ctx: mlir.LoweringRuleContext, output: Any, *, choice: Plan, warns: bool, **_: Any
) -> list[Any]:
    if warns:
        choice.warn_unless_fused(target.of_lowering(ctx, cuda=True))
    return [output]


MARKER.def_impl(lambda output, **_: output)
MARKER.def_abstract_eval(lambda output, **_: output)
ad.primitive_jvps[MARKER] = lambda primals, tangents, **params: (
    MARKER.bind(*primals, **params),
    tangents[0],
)
batching.defvectorized(MARKER)
mlir.register_lowering(MARKER, lambda ctx, output, **_: [output])
mlir.register_lowering(MARKER, _lower_for_gpu, platform="cuda")
