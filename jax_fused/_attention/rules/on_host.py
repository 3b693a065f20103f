"""What NumPy can tell of a rule while it is traced: the parts that are arithmetic on positions."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule

# Each gives what XLA does, also where it wraps.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "xor", *e.COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"abs": np.abs, "sign": np.sign, "min": np.minimum, "max": np.maximum},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
    "convert": lambda x: x,
}
# These do so if the second argument is a constant from 1 up to the bound.
_BY_A_CONSTANT: dict[str, tuple[Callable[..., Any], int]] = {
    "div": (lambda x, by: (x - np.fmod(x, by)) // by, 2**31),
    "rem": (np.fmod, 2**31),
    "shift_right_arithmetic": (operator.rshift, 32),
}


def arithmetic_nodes(root: Node) -> set[Node]:
    """The nodes that `evaluate` takes."""
    known: set[Node] = set()
    for node in e.walk(root):
        if node.dtype not in (e.INT32, e.BOOL) or not known.issuperset(node.args):
            continue
        if node.op in _BY_A_CONSTANT:
            by = node.args[1]
            is_known = by.op == "const" and 0 < by.param < _BY_A_CONSTANT[node.op][1]
        else:
            is_position = node.op == "input" and node.param in ("i", "j")
            is_known = is_position or node.op == "const" or node.op in _OPERATIONS
        if is_known:
            known.add(node)
    return known


def arithmetic_parts(root: Node) -> list[Node]:
    """The largest such nodes, through which alone `root` depends on the positions."""
    known = arithmetic_nodes(root)
    return [node for node in e.walk(root, stop=known.__contains__) if node in known and node.inputs]


def evaluate(root: Node, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    values: dict[Node, np.ndarray] = {}
    for node in e.walk(root):
        if node.op == "input":
            value = i if node.param == "i" else j
        elif node.op == "const":
            value = node.param
        else:
            function = _OPERATIONS.get(node.op) or _BY_A_CONSTANT[node.op][0]
            with np.errstate(all="ignore"):
                value = function(*map(values.__getitem__, node.args))
        values[node] = np.asarray(value).astype(node.dtype, copy=False)
    return values[root]


def unhoisted(rule: Rule, root: Node) -> Node:
    """A part of the rule, with the source in the place of each operand that has one."""
    sources = dict(rule.sources)
    return e.rewritten(root, lambda node: sources.get(node, node))[root]


def conjuncts(root: Node) -> list[Node]:
    """The terms that must all hold."""
    return [node for node in e.walk(root, stop=lambda own: own.op != "and") if node.op != "and"]
