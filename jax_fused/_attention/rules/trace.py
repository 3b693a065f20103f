"""Traces a user's function, and checks that it is a rule."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.interpret import Interpreter
from jax_fused._attention.rules.values import entries, scalar
from jax_fused._core import _compat

ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]

INDICES = tuple(e.input_node(name) for name in "bhij")
_GRID = "_jax_fused_grid"
_FORMS = {
    "score_mod": "score_mod(score, batch, head, q_idx, kv_idx) -> a real scalar",
    "mask_mod": "mask_mod(batch, head, q_idx, kv_idx) -> a bool scalar",
}


def on_grid(rule: MaskMod, shape: tuple[int, ...]) -> MaskMod:
    """The same function, which now tells a call the grid that its tokens lie on."""
    setattr(rule, _GRID, shape)
    return rule


def grid_of(rule: Any) -> tuple[int, ...]:
    return getattr(rule, _GRID, ())


def score_rule(interpreter: Interpreter, function: Any, score: Node) -> Node:
    return e.convert(_traced(interpreter, "score_mod", function, [score, *INDICES]), score.dtype)


def mask_rule(interpreter: Interpreter, function: Any) -> Node:
    return _traced(interpreter, "mask_mod", function, list(INDICES))


def _traced(interpreter: Interpreter, name: str, function: Any, inputs: list[Node]) -> Node:
    _check_signature(name, function, len(inputs))

    # JAX caches traces by the function's identity, and would miss a change in what it closes over.
    def fresh(*arguments: jax.Array) -> jax.Array:
        with _compat.reading_sharded_arrays():
            return _checked_result(name, function(*arguments))

    try:
        closed = jax.make_jaxpr(fresh)(*(jax.ShapeDtypeStruct((), node.dtype) for node in inputs))
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} gave a traced index to NumPy. Close over JAX arrays (jnp.asarray), and call "
            "the functions of jax.numpy."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} is traced, so Python can't branch on its arguments or index a list by them. "
            "Use jnp.where for `if`, & and | for `and` and `or`, and a JAX array for a list."
        ) from error
    if closed.effects:
        raise TypeError(
            f"{name} must have no side effects, got {', '.join(map(str, closed.effects))}"
        )
    try:
        (result,) = interpreter.run(closed, list(map(scalar, inputs)), is_users=True)
    except TypeError as error:
        raise TypeError(f"{name} can't be used: {error}") from error
    root: Node = entries(result).item()
    return root


def _check_signature(name: str, function: Callable[..., Any], count: int) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, {_FORMS[name]}, got {function!r}")
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise TypeError(f"{name} must take {count} arguments, {_FORMS[name]}: {error}") from error


def _checked_result(name: str, result: Any) -> jax.Array:
    if isinstance(result, str | bytes) or not jnp.isscalar(result):
        got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise TypeError(f"{name} must return one scalar, {_FORMS[name]}, got {got}")
    value = jnp.asarray(result)
    kinds = [jnp.bool_] if name == "mask_mod" else [jnp.floating, jnp.integer]
    if not any(jnp.issubdtype(value.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} returns the wrong type: {_FORMS[name]}, got {value.dtype}")
    return value
