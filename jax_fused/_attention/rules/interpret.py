"""Turns a jaxpr into an expression of scalars.

A value in the jaxpr becomes one of three things. A small one is a NumPy array of nodes. A part of a
closed-over array is a `View`, until single entries are read from it. Any other is `Deferred`: it is
kept as a JAX function, which becomes a `call` node as soon as it gives something small again.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules import replay
from jax_fused._attention.rules.expression import Node
from jax_fused._core import _compat

_SMALL = 32  # the most entries of a value that is taken apart into scalars
_IDENTITIES = {"copy", "name", "pvary", "reshard", "mesh_cast", "sharding_constraint"}
_INLINED = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """Operations that have no node of their own."""

    jaxpr: Any
    operation: str  # the first of them, and the user's line that has it
    line: str

    @functools.cached_property
    def _digest(self) -> str:
        constants = b"".join(np.asarray(constant).tobytes() for constant in self.jaxpr.consts)
        return hashlib.sha256(str(self.jaxpr).encode() + constants).hexdigest()

    def __repr__(self) -> str:
        return self._digest


@dataclasses.dataclass(frozen=True)
class View:
    array: Node
    starts: tuple[Node, ...]  # on each axis of the array
    axes: tuple[int, ...]  # the array's axes that are left
    shape: tuple[int, ...]
    whole: Any = None  # the JAX array, while this is all of it


@dataclasses.dataclass(frozen=True)
class Deferred:
    leaves: tuple[Node, ...]
    compute: Callable[[dict[Node, jax.Array]], jax.Array]
    origin: tuple[str, str] | None = None  # as in Call


Value = np.ndarray | View | Deferred


def scalar(node: Node) -> np.ndarray:
    return np.array(node, object)


def _each(function: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _is_small(aval: Any) -> bool:
    is_number = (
        not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) and aval.dtype.kind != "c"
    )
    return is_number and 0 < math.prod(aval.shape) <= _SMALL


def _index(value: int) -> Node:
    return e.const(value, e.INT32)


def _plus(start: Node, step: Node) -> Node:
    return step if start.equals(0) else start if step.equals(0) else e.apply("add", start, step)


def _clamped(index: Node, high: int) -> Node:
    """As int32, in [0, high]."""
    if index.op == "const":
        return _index(min(max(index.param, 0), high))
    if not np.can_cast(index.dtype, e.INT32):
        return e.convert(
            e.apply("clamp", e.const(0, index.dtype), index, e.const(high, index.dtype)), e.INT32
        )
    return e.apply("clamp", _index(0), e.convert(index, e.INT32), _index(high))


def _sliced(view: View, starts: Sequence[Node], sizes: Sequence[int]) -> View:
    moved = list(view.starts)
    for axis, start, size, full in zip(view.axes, starts, sizes, view.shape, strict=True):
        # A read clamps its indices itself. Leaving one bare shows if it is just the head, say.
        is_bare = size == 1 and full == view.array.param[1][axis] and start.dtype == e.INT32
        if size != full:
            moved[axis] = _plus(moved[axis], start if is_bare else _clamped(start, full - size))
    return View(view.array, tuple(moved), view.axes, tuple(sizes))


def _squeezed(view: View, dropped: Sequence[int]) -> View:
    kept = [axis for axis in range(len(view.shape)) if axis not in dropped]
    return View(
        view.array,
        view.starts,
        tuple(view.axes[a] for a in kept),
        tuple(view.shape[a] for a in kept),
    )


def entries(value: Value) -> np.ndarray:
    """A small value as an array of nodes."""
    if isinstance(value, np.ndarray):
        return value
    assert isinstance(value, View)
    nodes = np.empty(value.shape, object)
    for place in np.ndindex(value.shape):
        steps = dict(zip(value.axes, place, strict=True))
        indices = [
            _plus(start, _index(steps.get(axis, 0))) for axis, start in enumerate(value.starts)
        ]
        nodes[place] = Node("read", value.array.dtype, [value.array, *indices])
    return nodes


def _deferred(value: Value) -> Deferred:
    if isinstance(value, Deferred):
        return value
    if isinstance(value, np.ndarray):
        nodes = value
        return Deferred(
            tuple(nodes.flat),
            lambda at: jnp.stack([at[node] for node in nodes.flat]).reshape(nodes.shape),
        )
    view = value

    def compute(at: dict[Node, jax.Array]) -> jax.Array:
        sizes = dict(zip(view.axes, view.shape, strict=True))
        starts = [jnp.maximum(at[start], 0) for start in view.starts]
        part = jax.lax.dynamic_slice(
            at[view.array], starts, [sizes.get(a, 1) for a in range(len(starts))]
        )
        return part.reshape(view.shape)

    return Deferred((view.array, *view.starts), compute)


def _elementwise(name: str, params: dict[str, Any], dtype: Any, *args: Node) -> Node | None:
    if name == "convert_element_type":
        return e.convert(args[0], dtype)
    if name == "stop_gradient":
        return Node("custom", dtype, args) if args[0].is_float else args[0]
    if name == "select_n":
        which, chosen, *others = args
        for number, other in enumerate(others, 1):
            is_it = (
                which
                if which.dtype == e.BOOL
                else e.apply("ge", which, e.const(number, which.dtype))
            )
            chosen = e.select(is_it, other, chosen)
        return chosen
    if name in ("integer_pow", "square"):
        power, one = params.get("y", 2), e.const(1, dtype)
        # JAX squares and multiplies in this order, which decides the last bit.
        product, square = one, args[0]
        for bit in reversed(f"{abs(power):b}"):
            product = e.apply("mul", product, square) if bit == "1" else product
            square = e.apply("mul", square, square)
        return e.apply("div", one, product) if power < 0 else product
    if name == "bitcast_convert_type":
        is_whole = args[0].dtype.itemsize == dtype.itemsize >= 4
        return Node("bitcast", dtype, args) if is_whole else None
    if (spelled := _spelled_out(name, dtype, *args)) is not None:
        return spelled
    if name in ("pow", "mul"):
        args = tuple(e.convert(arg, dtype) for arg in args)
    name = "add" if name == "add_any" else name
    method = int(params["rounding_method"]) if name == "round" else None
    return e.apply(name, *args, param=method) if name in e.ELEMENTWISE else None


def _spelled_out(name: str, dtype: Any, *args: Node) -> Node | None:
    """Operations that only some versions of JAX have, in terms of the others."""
    add, mul = (functools.partial(e.apply, op) for op in ("add", "mul"))
    if name == "one_minus_square":
        return e.apply("sub", e.const(1, dtype), mul(args[0], args[0]))
    if name in ("fma", "fmuladd"):
        return add(mul(args[0], args[1]), args[2])
    if name == "log2":
        return mul(e.apply("log", args[0]), e.const(math.log2(math.e), dtype))
    if name == "polynomial":
        x, *coefficients = args
        return functools.reduce(lambda sum_, own: add(mul(sum_, x), own), reversed(coefficients))
    return None


def _rearranged(
    name: str, params: dict[str, Any], out: Any, *args: np.ndarray
) -> np.ndarray | None:
    """The operations on small arrays that only move or fold their entries."""
    if name == "iota":
        return _each(lambda n: e.const(n, out.dtype), np.indices(out.shape)[params["dimension"]])
    if name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], args[0].shape, strict=True))
        return np.broadcast_to(
            args[0].reshape([sizes.get(a, 1) for a in range(out.ndim)]), out.shape
        )
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return args[0].reshape(out.shape)
    if name == "transpose":
        return args[0].transpose(params["permutation"])
    if name == "slice":
        steps = params["strides"] or [1] * out.ndim
        cuts: Any = (*map(slice, params["start_indices"], params["limit_indices"], steps), ...)
        return np.asarray(args[0][cuts])
    if name == "concatenate":
        return np.concatenate(args, params["dimension"])
    if name == "stack":
        return np.stack(args, params["axis"])
    if name == "dynamic_slice":
        part = args[0]
        for axis, (start, size) in enumerate(zip(args[1:], params["slice_sizes"], strict=True)):
            whole, first = part, start.item()
            part = whole.take(range(size), axis)
            for shift in range(1, whole.shape[axis] - size + 1):
                is_it = e.apply("ge", first, e.const(shift, first.dtype))
                part = _each(
                    functools.partial(e.select, is_it),
                    whole.take(range(shift, shift + size), axis),
                    part,
                )
        return part
    if name == "dot_general" and args[0].ndim == args[1].ndim == 1 and out.ndim == 0:
        products = _each(
            lambda *pair: e.apply("mul", *(e.convert(x, out.dtype) for x in pair)), *args
        )
        return _rearranged("reduce_sum", {"axes": (0,)}, out, products)
    if name == "argmax" and args[0].ndim == 1 and args[0][0].dtype == e.BOOL:  # as in jnp.select
        first = e.const(0, out.dtype)
        for place, holds in reversed(list(enumerate(args[0]))):
            first = e.select(holds, e.const(place, out.dtype), first)
        return scalar(first)
    if name in _REDUCTIONS:
        combine, folded = (
            np.frompyfunc(functools.partial(e.apply, _REDUCTIONS[name]), 2, 1),
            args[0],
        )
        for axis in sorted(params["axes"], reverse=True):
            folded = np.asarray(combine.reduce(folded, axis), object)
        return folded
    return None


class Interpreter:
    """`arrays` collects the closed-over arrays, which `array` nodes name by their places in it."""

    def __init__(self, *, keeps_custom_derivatives: bool = True) -> None:
        self.arrays: list[jax.Array] = []
        self._keeps_custom_derivatives = keeps_custom_derivatives
        self._line = ""

    def close_over(self, array: Any) -> View:
        if not any(array is known for known in self.arrays):
            self.arrays.append(array)
        number = next(n for n, known in enumerate(self.arrays) if known is array)
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            raise TypeError("a random key can't be closed over: pass jax.random.key_data of it")
        node = Node("array", jax.typeof(array).dtype, param=(number, tuple(array.shape)))
        return View(node, (_index(0),) * array.ndim, tuple(range(array.ndim)), array.shape, array)

    def run(
        self, closed: Any, arguments: Sequence[Value], *, is_users: bool = False
    ) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*map(self.close_over, constants), *arguments], strict=True))

        def value_of(atom: Any) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            aval: Any = atom.aval
            return (
                self.close_over(atom.val) if aval.shape else scalar(e.const(atom.val, aval.dtype))
            )

        for equation in jaxpr.eqns:
            if is_users:
                self._line = _compat.source_line(equation)
            results = self._apply(equation, [value_of(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [value_of(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, args: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        outs = [var.aval for var in equation.outvars]
        if (computed := self._computed_now(equation, args)) is not None:
            return computed
        if name in _IDENTITIES:
            return args
        if name in _INLINED:
            return self.run(params[_INLINED[name]], args)
        if name == "cond" and all(map(_is_small, outs)):
            # Every branch is computed, which is safe as reads are clamped and nothing traps.
            choose = functools.partial(_elementwise, "select_n", {}, None)
            branches = [map(entries, self.run(own, args[1:])) for own in params["branches"]]
            return [_each(choose, entries(args[0]), *own) for own in zip(*branches, strict=True)]  # type: ignore[arg-type]
        if (
            isinstance(args[0] if args else None, View)
            and (part := self._part(equation, args)) is not None
        ):
            return [part]
        if all(_is_small(var.aval) for var in [*equation.invars, *equation.outvars]):
            small = [entries(arg) for arg in args]
            if name in _CUSTOM and (results := self._custom(equation, small)) is not None:
                return results
            if name == "unstack":
                parts = np.moveaxis(small[0], params["axis"], 0)
                return [parts[number, ...] for number in range(len(parts))]
            if name == "split":
                return [*np.split(small[0], np.cumsum(params["sizes"])[:-1], params["axis"])]
            if (
                len(outs) == 1
                and (result := _rearranged(name, params, outs[0], *small)) is not None
            ):
                return [result]
            apply = functools.partial(_elementwise, name, params, outs[0].dtype)
            if small and len(outs) == 1 and apply(*(arg.flat[0] for arg in small)) is not None:
                return [_each(apply, *small)]  # type: ignore[arg-type]
        return self._defer(equation, args)

    def _computed_now(self, equation: Any, args: list[Value]) -> list[Value] | None:
        """Work on whole arrays, with no index in it, is left to JAX."""
        name = equation.primitive.name
        wholes = [arg for arg in args if isinstance(arg, View) and arg.whole is not None]
        constants = [
            a for a in args if isinstance(a, np.ndarray) and a.ndim == 0 and a.item().op == "const"
        ]
        is_large = not all(_is_small(var.aval) for var in equation.outvars)
        if len(wholes) + len(constants) < len(args) or not (wholes or is_large):
            return None
        if name in _INLINED or name == "dynamic_slice":
            return None
        values = [
            arg.whole if isinstance(arg, View) else np.asarray(arg.item().param, arg.item().dtype)  # type: ignore[union-attr]
            for arg in args
        ]
        results = replay.bind(equation, values)
        if name in _IDENTITIES and wholes:
            # Reads go on using the array as it came, sharding and all.
            return [dataclasses.replace(wholes[0], whole=results[0])]
        return [self.close_over(result) for result in results]

    def _part(self, equation: Any, args: list[Any]) -> Value | None:
        name, params, view = equation.primitive.name, equation.params, args[0]
        if name == "squeeze":
            return _squeezed(view, params["dimensions"])
        if name == "dynamic_slice":
            return _sliced(
                view, [entries(start).item() for start in args[1:]], params["slice_sizes"]
            )
        if name == "slice" and params["strides"] is None:
            return _sliced(
                view, list(map(_index, params["start_indices"])), equation.outvars[0].aval.shape
            )
        if name != "gather" or equation.invars[1].aval.ndim != 1:
            return None
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        given = dict(zip(numbers.start_index_map, entries(args[1]), strict=True))
        starts = [given.get(axis, _index(0)) for axis in range(len(sizes))]
        part = _squeezed(_sliced(view, starts, sizes), numbers.collapsed_slice_dims)
        if not _asks_for_a_fill(params, view.array.dtype):
            return part
        if math.prod(part.shape) > _SMALL:
            return None
        inside = e.const(True, e.BOOL)
        for axis, start in given.items():
            limit = _clamped(start, view.shape[axis] - sizes[axis])
            inside = e.apply("and", inside, e.apply("eq", e.convert(limit, start.dtype), start))
        fill = e.const(params["fill_value"], view.array.dtype)
        return _each(lambda entry: e.select(inside, entry, fill), entries(part))

    def _custom(self, equation: Any, args: list[np.ndarray]) -> list[Value] | None:
        """A function with a derivative of its own, such as `jax.nn.relu`."""
        avals = [var.aval for var in equation.invars]
        if not self._keeps_custom_derivatives:
            return self.run(equation.params["call_jaxpr"], args)
        if len(equation.outvars) > 1 or any(
            var.aval.ndim for var in [*equation.invars, *equation.outvars]
        ):
            return None
        value = entries(self.run(equation.params["call_jaxpr"], args)[0]).item()
        # JAX can't differentiate such a function by what it closes over.
        closed_over = equation.params.get("num_consts", 0)
        moving = [n for n, arg in enumerate(args) if arg.item().is_float and n >= closed_over]
        if not value.is_float or not moving:
            return [scalar(value)]
        gradient = jax.grad(lambda *xs: _compat.bind_again(equation, xs)[0], moving)
        self._keeps_custom_derivatives = False  # A derivative often calls its function again.
        partials = self.run(jax.make_jaxpr(gradient)(*avals), args)
        self._keeps_custom_derivatives = True
        pairs = [
            node
            for n, partial in zip(moving, partials, strict=True)
            for node in (args[n].item(), entries(partial).item())
        ]
        return [scalar(Node("custom", value.dtype, [value, *pairs]))]

    def _defer(self, equation: Any, args: list[Value]) -> list[Value]:
        inputs = [_deferred(arg) for arg in args]
        leaves = tuple(dict.fromkeys(leaf for own in inputs for leaf in own.leaves))
        origin = next(
            (own.origin for own in inputs if own.origin), (equation.primitive.name, self._line)
        )

        def compute(number: int, at: dict[Node, jax.Array]) -> jax.Array:
            result: jax.Array = replay.bind(equation, [own.compute(at) for own in inputs])[number]
            return result

        results: list[Value] = []
        for number, var in enumerate(equation.outvars):
            own = Deferred(leaves, functools.partial(compute, number), origin)
            results.append(_as_call(own, var.aval) if _is_small(var.aval) else own)
        return results


def _asks_for_a_fill(params: dict[str, Any], dtype: Any) -> bool:
    """Whether a gather has a fill value of the user's own. With JAX's default one, reads clamp."""
    fill = params["fill_value"]
    if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP or fill is None or fill != fill:
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(fill != (jnp.iinfo(dtype).min or jnp.iinfo(dtype).max))
    return dtype != e.BOOL or not fill


def _as_call(value: Deferred, aval: Any) -> np.ndarray:
    shapes = [
        jax.ShapeDtypeStruct(leaf.param[1] if leaf.op == "array" else (), leaf.dtype)
        for leaf in value.leaves
    ]
    jaxpr = jax.make_jaxpr(
        lambda *leaves: value.compute(dict(zip(value.leaves, leaves, strict=True))).ravel()
    )(*shapes)
    assert value.origin is not None
    call = Call(jaxpr, *value.origin)
    places = np.arange(math.prod(aval.shape)).reshape(aval.shape)
    return _each(lambda place: Node("call", aval.dtype, value.leaves, (call, int(place))), places)
