"""Lets a JVP rule give each result in two ways, and leaves the choice to the transformation.

Reverse mode needs results that don't depend on the tangents. Forward mode is faster with one kernel
for both. A rule can't know which it serves, so it binds both, and the other becomes dead code.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_fused._core import _compat


def either(primal: jax.Array, apart: jax.Array, joint: jax.Array) -> jax.Array:
    """`joint`, which equals `apart`, unless JAX separates the tangents from the primals.

    That shows in `joint` being unknown or mapped where `primal`, which needs no tangent, is not.
    """
    result: jax.Array = _EITHER.bind(primal, apart, joint)
    return result


def _is_separated(unknown: Sequence[bool]) -> bool:
    """An equation that has made its choice keeps only the chosen operand."""
    return len(unknown) == 3 and unknown[2] and not unknown[0]


def _partial_eval(trace: Any, *tracers: Any) -> Any:
    if _is_separated([not tracer.is_known() for tracer in tracers]):
        return tracers[1]
    return trace.default_process_primitive(_EITHER, tracers, {})


def _partial_eval_under_checkpoint(
    policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any
) -> tuple[Any, ...]:
    """An identity costs nothing to repeat, so the policy isn't asked."""
    places = [1] if _is_separated(unknown) else range(len(unknown))
    residuals = [eqn.invars[i] for i in places if type(eqn.invars[i]) is Var and not at_hand[i]]
    eqn = eqn.replace(invars=[eqn.invars[i] for i in places])
    is_unknown = any(unknown[i] for i in places)
    return None if is_unknown else eqn, eqn, [is_unknown], [True], residuals


def _batch(arrays: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, int | None]:
    if len(arrays) == 1:
        return arrays[0], dims[0]
    (primal, apart, joint), (_, of_apart, of_joint) = arrays, dims
    # `jacfwd` maps only the tangents, and wants results that aren't mapped.
    if of_apart is None or of_joint is None:
        return apart, of_apart
    return either(primal, jnp.moveaxis(apart, of_apart, of_joint), joint), of_joint


def _remove_dead_operands(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
    others = [False] * (len(eqn.invars) - 1)
    return [*others, used[0]], eqn.replace(invars=eqn.invars[-1:]) if used[0] else None


_EITHER = Primitive("jax_fused_either")
_EITHER.def_impl(lambda *arrays: arrays[-1])
_EITHER.def_abstract_eval(lambda *types: types[-1])
ad.primitive_jvps[_EITHER] = lambda primals, tangents: (_EITHER.bind(*primals), tangents[-1])
ad.primitive_transposes[_EITHER] = lambda cotangent, *arrays: [
    *(None for _ in arrays[1:]),
    cotangent,
]
batching.primitive_batchers[_EITHER] = _batch
partial_eval.custom_partial_eval_rules[_EITHER] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[_EITHER] = _partial_eval_under_checkpoint
_compat.define_dead_result_rule(_EITHER, _remove_dead_operands)
mlir.register_lowering(_EITHER, lambda ctx, *values: values[-1:])
