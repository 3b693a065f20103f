"""A rule as a graph of operations on scalars."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np

BOOL, INT32, FLOAT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)

# What each kind of operand varies with, beside the example and the head.
KINDS = {"head": "", "query": "i", "key": "j", "diagonal": "ij", "table": ""}

# Each has the name and the meaning of a function in jax.lax.
MATH = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "sqrt", "rsqrt", "cbrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "pow"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
ELEMENTWISE = {
    *MATH,
    *COMPARISONS,
    *("neg", "abs", "sign", "floor", "ceil", "round", "is_finite", "max", "min", "clamp"),
    *("add", "sub", "mul", "div", "rem", "not", "and", "or", "xor", "population_count", "clz"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
}

_FOLDED: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)
}


class Node:
    """One value. Nodes that compute the same in the same way are equal, in every process.

    Beside the ELEMENTWISE operations there are:

      const          `param` is the value
      input          `param` is "score", "bias", "scale", an index ("b", "h", "i" or "j"), or one of
                     the origins of hoist.py
      array          a closed-over array, which only `read` and `call` take; `param` is its number
                     and its shape
      operand        a hoisted value; `param` is its kind, its number and, for a table, its shape.
                     A vector that repeats within a tile then has the bits of the index that matter
      read           an entry of the first argument, at clamped indices
      select         the third argument where the first holds, and else the second
      convert        to the node's type
      bitcast        the same bits, as the node's type
      custom         the first argument, with a derivative of its own: the others are pairs of a
                     value and the partial derivative by it
      bounded        the first argument, which lies between the other two
      call           anything else, as a jaxpr; `param` is a values.Call and an entry of its result
    """

    def __init__(self, op: str, dtype: Any, args: Iterable["Node"] = (), param: Any = None) -> None:
        self.op, self.dtype, self.args, self.param = op, np.dtype(dtype), tuple(args), param
        text = repr((op, self.dtype.name, [arg.digest for arg in self.args], param))
        self.digest: str = hashlib.sha256(text.encode()).hexdigest()[:32]
        own = [param] if op == "input" else KINDS[param[0]] if op == "operand" else []
        # The inputs that it varies with.
        self.inputs: frozenset[str] = frozenset(own).union(*(arg.inputs for arg in self.args))
        self.slopes: tuple[int, int] | None = self._slopes()
        self.is_diagonal: bool = self._is_diagonal()
        # Whether it is made of constants alone, and whether it may have a derivative.
        self.is_constant: bool = op == "const" or (
            op != "call" and bool(self.args) and all(arg.is_constant for arg in self.args)
        )
        self.moves: bool = self.is_float and (self.is_source or any(a.moves for a in self.args))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Node({self.digest})"

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def is_source(self) -> bool:
        """Whether it comes from outside the expression, as far as derivatives go."""
        return self.op in ("input", "operand", "read", "call")

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same for all entries of one head of one example."""
        return self.inputs <= {"b", "h", "scale"}

    def equals(self, value: Any) -> bool:
        return self.op == "const" and self.param == value

    def _slopes(self) -> tuple[int, int] | None:
        """`(a, b)` if this is `a * i + b * j` plus a uniform value. Wrapping keeps that true."""
        if self.is_uniform:
            return 0, 0
        if self.op == "input":
            return {"i": (1, 0), "j": (0, 1)}.get(self.param)
        slopes = [arg.slopes for arg in self.args if arg.slopes is not None]
        if self.dtype != INT32 or len(slopes) < len(self.args):
            return None
        weights = {"add": [1, 1], "sub": [1, -1], "neg": [-1]}.get(self.op)
        if self.op == "mul" and any(arg.op == "const" for arg in self.args):
            weights = [arg.param if arg.op == "const" else 0 for arg in reversed(self.args)]
        if weights is None:
            return None
        of_i, of_j = (
            sum(w * own[axis] for w, own in zip(weights, slopes, strict=True)) for axis in (0, 1)
        )
        return of_i, of_j

    def _is_diagonal(self) -> bool:
        """Whether the two positions matter only through their difference."""
        if self.slopes is not None:
            return self.slopes[0] == -self.slopes[1]
        if self.op == "operand":
            return self.param[0] == "diagonal"
        return bool(self.args) and all(arg.is_diagonal for arg in self.args)


def const(value: Any, dtype: Any) -> Node:
    with np.errstate(all="ignore"):
        return Node("const", dtype, param=np.asarray(value).astype(dtype).item())


def input_node(name: str, dtype: Any = INT32) -> Node:
    return Node("input", dtype, param=name)


def apply(op: str, *args: Node, param: Any = None) -> Node:
    """An ELEMENTWISE operation, folded where that changes no result."""
    dtype = BOOL if op in COMPARISONS or op == "is_finite" else args[0].dtype
    if op in _FOLDED and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(_FOLDED[op](*(np.asarray(arg.param, arg.dtype) for arg in args)), dtype)
    if op == "mul" and any(arg.equals(1) for arg in args):
        return args[args[0].equals(1)]
    # Indexing asks this of every index, in order to wrap a negative one.
    if (
        op == "lt"
        and args[0].op == "input"
        and args[0].param in ("b", "h", "j")
        and args[1].equals(0)
    ):
        return const(False, BOOL)
    return Node(op, dtype, args, param)


def select(condition: Node, if_true: Node, if_false: Node) -> Node:
    if condition.op == "const" or if_true == if_false:
        return if_true if condition.param else if_false
    return Node("select", if_true.dtype, (condition, if_false, if_true))


def convert(node: Node, dtype: Any) -> Node:
    if node.dtype == dtype:
        return node
    # NumPy and XLA differ on floats that an integer can't hold.
    if node.op == "const" and not (node.is_float and jnp.issubdtype(dtype, jnp.integer)):
        return const(node.param, dtype)
    return Node("convert", dtype, [node])


def with_args(node: Node, args: Iterable[Node]) -> Node:
    return Node(node.op, node.dtype, args, node.param)


class _HasArgs(Protocol):
    @property
    def args(self) -> tuple[Self, ...]: ...


def walk[Vertex: _HasArgs](
    *roots: Vertex, stop: Callable[[Vertex], bool] = lambda node: False
) -> Iterator[Vertex]:
    """Each node once, after its arguments. Those of a node that `stop` holds for are left out."""
    seen: set[Vertex] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [] if stop(node) else [(arg, False) for arg in reversed(node.args)]


def rewritten(root: Node, change: Callable[[Node], Node]) -> dict[Node, Node]:
    """Each node of `root` with `change` applied to it, once its arguments have been changed."""
    new: dict[Node, Node] = {}
    for node in walk(root):
        args = tuple(map(new.__getitem__, node.args))
        new[node] = change(node if args == node.args else with_args(node, args))
    return new
