"""Splits a rule into vectors that XLA computes beforehand, and what is left for each score.

A value that depends only on the example and the head, on those and one position, or on those and
the distance between the positions, takes memory that is linear in the lengths. Hoisting it takes
divisions, logarithms and most reads of tables out of the kernel's inner loop, and leaves its
gradient to JAX.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node

Role = Literal["score", "mask"]

# Loading a value costs about as much as these integer operations do.
_CHEAP = {"add", "sub", "neg", "abs", "max", "min", "and", "or", "not", "select", *e.COMPARISONS}
_MOST_CHEAP_OPERATIONS = 6

# A diagonal's vector has the entry for `j - i` at `j - i + DIAGONAL_ORIGIN`.
DIAGONAL_ORIGIN = Node("input", e.INT32, param="diagonal_origin")
# On a ring, the position of a block's first key. The kernels count from there.
KEY_ORIGIN = Node("input", e.INT32, param="key_origin")


class Geometry(NamedTuple):
    examples: int | None  # None for packed sequences, whose number is no axis of the operands
    heads: int
    is_on_ring: bool = False
    is_paged: bool = False


@dataclasses.dataclass(frozen=True)
class Rule:
    """What is left for each score: an expression in `score`, `bias`, `i`, `j` and `operands`."""

    role: Role
    root: Node
    operands: tuple[Node, ...]
    diagonal_origin: Node | None  # the operand, if there are diagonals
    # What vectors are made from, where entry n is surely that of query or key n of its sequence.
    sources: tuple[tuple[Node, Node], ...] = ()

    def name_of(self, operand: Node) -> str:
        return f"rule_{self.role}_{operand.param[0]}_{operand.param[1]}"

    @staticmethod
    def new_operand(kind: str, dtype: Any, others: list[Node], shape: tuple[int, ...] = ()) -> Node:
        number = max((other.param[1] for other in others), default=-1) + 1
        return Node("operand", dtype, param=(kind, number, shape))

    def with_nodes(self, changes: dict[Node, Node], operands: tuple[Node, ...]) -> "Rule":
        """With some nodes replaced, none of which lies within another."""
        root = e.rewritten(self.root, lambda node: changes.get(node, node))[self.root]
        return dataclasses.replace(self, root=root, operands=operands)

    @property
    def why_uncompilable(self) -> str | None:
        for node in e.walk(self.root):
            if node.op == "call":
                return f"{self.role}_mod has {node.param[0].obstacle}"
        return None


class TableSource(NamedTuple):
    """A closed-over array, with the axes that are indexed by the example and by the head."""

    array: Node
    example_axis: int | None
    head_axis: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the other axes."""
        taken = self.example_axis, self.head_axis
        return tuple(size for axis, size in enumerate(self.array.param[1]) if axis not in taken)


@dataclasses.dataclass(frozen=True)
class Hoisted:
    rule: Rule
    sources: tuple[Node | TableSource, ...]  # what each operand is made from
    geometry: Geometry


def split_read(read: Node, geometry: Geometry) -> tuple[TableSource, list[Node]]:
    """A read's array, and its indices other than those that are just the example or the head.

    Those axes then are the batch and head axes of an operand, and can be sharded like any.
    """
    array, *indices = read.args

    def axis_of(name: str, size: int | None) -> int | None:
        pairs = enumerate(zip(indices, array.param[1], strict=True))
        return next(
            (a for a, (index, n) in pairs if index == e.input_node(name) and n == size), None
        )

    taken = axis_of("b", geometry.examples), axis_of("h", geometry.heads)
    return TableSource(array, *taken), [
        index for axis, index in enumerate(indices) if axis not in taken
    ]


def hoist(role: Role, root: Node, geometry: Geometry) -> Hoisted:
    operands: dict[Node | TableSource, Node] = {}
    placed: dict[Node, Node] = {}

    def operand(source: Node | TableSource, kind: str) -> Node:
        if source not in operands:
            dtype, shape = (
                (source.dtype, ())
                if isinstance(source, Node)
                else (source.array.dtype, source.shape)
            )
            operands[source] = Node("operand", dtype, param=(kind, len(operands), shape))
        return operands[source]

    def kind_of(node: Node) -> str | None:
        return None if node.op == "array" else _kind(node, geometry)

    def is_leaf(node: Node) -> bool:
        return kind_of(node) is not None

    def place(node: Node) -> Node:
        if kind := kind_of(node):
            return operand(node, kind)
        if node.op == "read":
            source, indices = split_read(node, geometry)
            return e.with_args(node, [operand(source, "table"), *map(placed.__getitem__, indices)])
        if node.op == "input" and node.param in ("i", "j") and geometry.is_on_ring:
            return e.apply("add", node, operand(KEY_ORIGIN, "head"))
        whole = [
            operand(TableSource(arg, None, None), "table") if arg.op == "array" else placed[arg]
            for arg in node.args
        ]
        return e.with_args(node, whole)

    for node in e.walk(root, stop=is_leaf):
        if node.op != "array":
            placed[node] = place(node)
    # A read leaves out the example and the head, which may then be used by nothing.
    used = set(e.walk(placed[root]))
    origin = None
    if any(node.op == "operand" and node.param[0] == "diagonal" for node in used):
        used.add(origin := operand(DIAGONAL_ORIGIN, "head"))
    kept = {source: node for source, node in operands.items() if node in used}
    is_dense = geometry.examples is not None and not (geometry.is_on_ring or geometry.is_paged)
    sources = tuple((node, own) for own, node in kept.items() if is_dense and isinstance(own, Node))
    rule = Rule(role, placed[root], tuple(kept.values()), origin, sources)
    return Hoisted(rule, tuple(kept), geometry)


def _kind(node: Node, geometry: Geometry) -> str | None:
    """The kind of operand that a value is best hoisted to, if any."""
    if node.inputs & {"score", "bias"}:
        return None
    if node.is_uniform:
        return None if node.is_constant else "head"
    if _is_cheap(node):
        return None
    positions = node.inputs & {"i", "j"}
    if positions == {"i"}:
        return "query"
    # Over pages, a vector for each sequence would take time by the table's width, not by the live
    # keys. A padded batch's diagonals are such vectors, as they start from each example's offset.
    if positions == {"j"}:
        return None if geometry.is_paged and "b" in node.inputs else "key"
    if geometry.is_paged and geometry.examples is not None:
        return None
    # A diagonal for each packed sequence would not be linear in the number of tokens.
    return (
        "diagonal"
        if node.is_diagonal and (geometry.examples is not None or "b" not in node.inputs)
        else None
    )


def _is_cheap(node: Node) -> bool:
    steps, pending = set(), [node]
    while pending:
        step = pending.pop()
        if not (step.is_uniform or step.op == "input" or step in steps):
            steps.add(step)
            pending += step.args
            if step.op not in _CHEAP or step.is_float or len(steps) > _MOST_CHEAP_OPERATIONS:
                return False
    return True


def strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
