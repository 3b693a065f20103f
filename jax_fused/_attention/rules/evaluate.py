"""Evaluates an expression in JAX, on arrays that broadcast against each other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fused._attention.rules import derivative, hoist, replay
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node


class Evaluator:
    """`look_up` gives the inputs, operands and arrays. `read` gives the entry that a read takes."""

    def __init__(
        self, look_up: Callable[[Node], jax.Array], read: Callable[["Evaluator", Node], jax.Array]
    ) -> None:
        self._look_up, self._read = look_up, read
        self._values: dict[Node, jax.Array] = {}

    def __call__(self, root: Node) -> jax.Array:
        # Reads come first, in order, so that the recursion stays shallow however long a rule is.
        known = self._values.__contains__
        reads = [node for node in e.walk(root, stop=known) if node.op in ("read", "call")]
        for node in e.walk(*reads, root, stop=lambda n: known(n) or n.is_source or n.moves):
            if not known(node):
                self._values[node] = self._evaluate(node)
        return self._values[root]

    def _evaluate(self, root: Node) -> jax.Array:
        # A backward pass gives floating operands in the type of their gradients' sums.
        if root.op in ("input", "operand", "array"):
            return self._look_up(root).astype(root.dtype)
        if root.op == "read":
            return self._read(self, root).astype(root.dtype)
        if root.op == "call":
            return _call(root, list(map(self, root.args)))
        if not root.moves:
            return _operation(root, [self._values[arg] for arg in root.args])
        leaves = tuple(node for node in e.walk(root, stop=lambda n: n.is_source) if node.is_source)
        value: jax.Array = _of_leaves(root, leaves, *map(self, leaves))
        return value


def plainly(root: Node, values: dict[Node, jax.Array]) -> jax.Array:
    """From the values of all its leaves, with JAX's own derivatives."""
    for node in e.walk(root, stop=values.__contains__):
        if node not in values:
            values[node] = _operation(node, [values[arg] for arg in node.args])
    return values[root]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _of_leaves(root: Node, leaves: tuple[Node, ...], *values: jax.Array) -> jax.Array:
    return plainly(root, dict(zip(leaves, values, strict=True)))


def _tangent_of_leaves(
    root: Node, leaves: tuple[Node, ...], values: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """Where a key is hidden its cotangent is 0, which JAX's own rules would multiply by a NaN."""
    out = _of_leaves(root, leaves, *values)
    total = jnp.zeros_like(out)
    for leaf, tangent in zip(leaves, tangents, strict=True):
        is_moving = leaf.is_float and not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        if is_moving and (partial := derivative.derivative(root, leaf)):
            term = tangent.astype(out.dtype)
            if not partial.equals(1):
                factor = _of_leaves(partial, leaves, *values)
                # Adding gives both the full shape and type, and a transpose that sums the term.
                term = _ABSORBING_PRODUCT.bind(
                    jnp.zeros_like(out) + factor, jnp.zeros_like(out) + term
                )
            total += term
    return out, total


_of_leaves.defjvp(_tangent_of_leaves, symbolic_zeros=True)

# This is factor * tangent, but 0 wherever the tangent is 0. It is its own transpose.
_ABSORBING_PRODUCT = Primitive("jax_fused_absorbing_product")


def _absorbing_product(factor: jax.Array, tangent: jax.Array) -> jax.Array:
    return jnp.where(tangent == 0, 0, factor * tangent)


_ABSORBING_PRODUCT.def_impl(_absorbing_product)
_ABSORBING_PRODUCT.def_abstract_eval(lambda factor, tangent: tangent)
ad.defjvp(
    _ABSORBING_PRODUCT,
    lambda d_factor, factor, tangent: _absorbing_product(d_factor, tangent),
    lambda d_tangent, factor, tangent: _ABSORBING_PRODUCT.bind(factor, d_tangent),
)
ad.primitive_transposes[_ABSORBING_PRODUCT] = lambda cotangent, factor, _: [
    None,
    _ABSORBING_PRODUCT.bind(factor, ad.instantiate_zeros(cotangent)),
]
mlir.register_lowering(
    _ABSORBING_PRODUCT, mlir.lower_fun(_absorbing_product, multiple_results=False)
)


def _batch_product(
    arrays: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int]:
    size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    return _ABSORBING_PRODUCT.bind(
        *(batching.bdim_at_front(a, axis, size) for a, axis in zip(arrays, axes, strict=True))
    ), 0


batching.primitive_batchers[_ABSORBING_PRODUCT] = _batch_product


def _operation(node: Node, args: list[jax.Array]) -> jax.Array:
    if node.op == "const":
        return jnp.asarray(node.param, node.dtype)
    if node.op == "convert":
        return jax.lax.convert_element_type(args[0], node.dtype)
    if node.op == "bitcast":
        return jax.lax.bitcast_convert_type(args[0], node.dtype)
    if node.op == "custom":
        return args[0]
    if node.op == "select":
        return jnp.where(args[0], args[2], args[1])
    if node.op == "clamp":
        args = list(jnp.broadcast_arrays(*args))
    return derivative.lax_function(node.op, node.param)(*args)


def _call(node: Node, args: list[jax.Array]) -> jax.Array:
    call, entry = node.param
    is_scalar = [
        arg.op != "array" and not (arg.op == "operand" and arg.param[0] == "table")
        for arg in node.args
    ]
    shape = jnp.broadcast_shapes(*(a.shape for a, own in zip(args, is_scalar, strict=True) if own))
    args = [
        jnp.broadcast_to(a, shape) if own else a.reshape(aval.shape)
        for a, own, aval in zip(args, is_scalar, call.jaxpr.in_avals, strict=True)
    ]

    def function(*arguments: jax.Array) -> jax.Array:
        value: jax.Array = replay.run(call.jaxpr, arguments)[0][entry]
        return value

    for _ in shape:
        function = jax.vmap(function, [0 if own else None for own in is_scalar])  # type: ignore[assignment]
    return function(*args)


def flat_index(indices: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """Of an array's entry, with each index clamped to its axis."""
    terms = (
        jnp.clip(index, 0, size - 1) * stride
        for index, size, stride in zip(indices, shape, hoist.strides(shape), strict=True)
    )
    return sum(terms, jnp.int32(0))
