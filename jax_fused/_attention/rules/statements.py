"""Writes an expression as C++ statements: for one entry, or as intervals over a tile of entries.

The functions that they call are those of ffi/kernels/attention/policy/rule_*.h. All text comes from
the tables here and from numbers, so none of a user's reaches the compiler.
"""

import abc
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules import hoist
from jax_fused._attention.rules.expression import Node

HALVES = ("float16", "bfloat16")
TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys((*HALVES, "float32"), "float"),
    "float64": "double",
    "bool": "bool",
}
_INPUTS = {"i": "at.i()", "j": "at.j()", "product": "product", "scale": "scale", "bias": "bias"}
_OPERATORS = {
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and": "&", "or": "|", "xor": "^"},
}
_OF_THE_C_LIBRARY = {*e.MATH - {"logistic", "rsqrt"}, "floor", "ceil", "fma"}
_OF_BOOLEANS = {"and": "min", "or": "max", "xor": "ne", "not": "logical_not"}
_MONOTONIC = {"add", "sub", "mul", "neg", "abs", "max", "min", "clamp", "sign", "floor", "ceil"}


def type_of(node: Node) -> str:
    return TYPES[node.dtype.name]


def _literal(value: Any, dtype: np.dtype[Any]) -> str:
    name = TYPES[dtype.name]
    if not jnp.issubdtype(dtype, jnp.floating):
        return f"static_cast<{name}>({int(value) % 2**64}ull)"
    if math.isfinite(value):
        return float(value).hex() + "f" * (name == "float")
    return f"static_cast<{name}>(rule::bitcast<float>({np.float32(value).view(np.uint32)}u))"


class _Statements(abc.ABC):
    """Calling it adds the statements that a node needs, and gives the name of its value."""

    def __init__(self, places: Mapping[Node, int]) -> None:
        self.places = places  # of the operands, among the kernel's
        self.lines: list[str] = []
        self._names: dict[Node, str] = {}

    def __call__(self, root: Node) -> str:
        plain = e.rewritten(root, self.simplified)[root]
        for node in e.walk(plain, stop=self._names.__contains__):
            if node not in self._names and not (node.op == "operand" and node.param[0] == "table"):
                name, args = f"v{len(self._names)}", [self._names.get(a, "") for a in node.args]
                self.lines.append(f"const {self.type(node)} {name} = {self.value(node, args)};")
                self._names[node] = name
        return self._names[plain]

    def simplified(self, node: Node) -> Node:
        return node.args[0] if node.op in ("custom", "bounded") else node

    @abc.abstractmethod
    def type(self, node: Node) -> str: ...

    @abc.abstractmethod
    def value(self, node: Node, args: list[str]) -> str: ...

    def load(self, node: Node) -> str:
        if node.op == "input":
            return _INPUTS[node.param]
        kind = {kind: kind for kind in e.KINDS}[node.param[0]]
        parameters = ", ".join([type_of(node), *(f"{bits:d}" for bits in node.param[3:])])
        return f"at.template of_{kind}<{parameters}>({self.places[node]})"


class Values(_Statements):
    def type(self, node: Node) -> str:
        return type_of(node)

    def index(self, read: Node) -> str:
        """Of the entry that a read takes from its table."""
        return _flat_index(read, list(map(self, read.args[1:])))

    def value(self, node: Node, args: list[str]) -> str:
        if node.op == "const":
            return _literal(node.param, node.dtype)
        if node.op in ("input", "operand"):
            return self.load(node)
        if node.op == "read":
            place, index = self.places[node.args[0]], _flat_index(node, args[1:])
            return f"at.template of_table<{type_of(node)}>({place}, {index})"
        text = _operation(node, args)
        return f"rule::round_to_{node.dtype.name}({text})" if node.dtype.name in HALVES else text


def _flat_index(read: Node, indices: list[str]) -> str:
    shape = read.args[0].param[2]
    terms = [
        f"clamped({index}, 0, {size - 1:d}) * {stride:d}"
        for index, size, stride in zip(indices, shape, hoist.strides(shape), strict=True)
    ]
    return " + ".join(terms) if terms and math.prod(shape) else "0"


def _operation(node: Node, args: list[str]) -> str:
    op, listed, suffix = node.op, ", ".join(args), "f" * (type_of(node) == "float")
    # As `&` and `|`, these would be made in integers, with several instructions for each term.
    if op in ("and", "or") and node.dtype == e.BOOL:
        return f"{args[0]} {2 * _OPERATORS[op]} {args[1]}"
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    if op == "not":
        return f"{'!' if node.dtype == e.BOOL else '~'}{args[0]}"
    if op == "select":
        return f"{args[0]} ? {args[2]} : {args[1]}"
    if op in ("convert", "bitcast"):
        return f"rule::{op}<{type_of(node)}>({listed})"
    if op == "round":
        return f"::{'rint' if node.param else 'round'}{suffix}({listed})"
    if op == "fast":
        return f"rule::fast::{node.param}({listed})"
    if op in _OF_THE_C_LIBRARY:
        return f"::{op}{suffix}({listed})"
    if op in e.ELEMENTWISE:
        return f"rule::{op}({listed})"
    raise ValueError(f"a rule has an unknown operation, {op!r}")


class Intervals(_Statements):
    """Whatever has no rule here is unknown, which costs only time."""

    def type(self, node: Node) -> str:
        return "Interval"

    def simplified(self, node: Node) -> Node:
        if node.op == "bounded":
            return Node("hull", node.dtype, node.args[1:])
        return super().simplified(node)

    def value(self, node: Node, args: list[str]) -> str:
        if node.op == "const":
            return f"interval::point({_literal(node.param, node.dtype)})"
        if node.op in ("input", "operand"):
            return self.load(node)
        if node.op == "read" and math.prod(shape := node.args[0].param[2]):
            indices, sizes = ", ".join(args[1:]), ", ".join(f"{size:d}" for size in shape)
            table = f"of_table<{type_of(node)}, {len(shape)}>"
            return f"at.template {table}({self.places[node.args[0]]}, {{{indices}}}, {{{sizes}}})"
        if node.op in ("select", "hull"):
            return _call(node.op, *args)
        if node.dtype == e.BOOL:
            return _truth(node, args)
        bounds = None if node.dtype.name in HALVES else _bounds(node, args)
        return _call(f"as<{type_of(node)}>", bounds) if bounds else _call("unknown")


def _call(function: str, *args: str) -> str:
    return f"interval::{function}({', '.join(args)})"


def _truth(node: Node, args: list[str]) -> str:
    if node.op in (*e.COMPARISONS, "max", "min", *_OF_BOOLEANS):
        return _call(_OF_BOOLEANS.get(node.op, node.op), *args)
    if node.op == "convert":
        return _call("ne", args[0], _call("point", "0"))
    return _call("truth", f"{args[0]}.is_known()" if node.op == "is_finite" else "false", "false")


def _bounds(node: Node, args: list[str]) -> str | None:
    """Of an operation's exact result."""
    op = node.op
    if op == "mul" and args[0] == args[1]:
        return _call("square", args[0])
    if op in _MONOTONIC or (node.is_float and op in ("div", "sqrt")):
        return _call(op, *args)
    if op == "convert":
        return args[0] if node.is_float else _call("trunc", args[0])
    if node.is_float or node.dtype.itemsize > 4:
        return None
    if op == "div":
        return _call("trunc", _call("div", *args))
    if op == "rem" or (op == "shift_right_arithmetic" and node.dtype == e.INT32):
        return _call(op, *args)
    return None
