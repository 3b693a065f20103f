"""All that decides a generated kernel, in a form that an exported program can store."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Role, Rule

MOST_BOOST_BITS = 14  # Boosted weights must still fit float16.


@dataclasses.dataclass(frozen=True)
class Instance:
    """Exported programs hold these fields by name, so a new one needs a default."""

    family: str  # "hopper", "portable", "decode", "short", or "map" for a mask's map
    is_backward: bool
    dtype: str
    head_size: int  # as the kernel pads it, like the next
    value_size: int
    score: Rule | None = None
    mask: Rule | None = None
    is_packed: bool = False
    has_map: bool = False  # of a mask or of segment ids
    has_cap: bool = False
    has_slopes: bool = False
    has_dropout: bool = False
    bias_dtype: str | None = None
    wants_bias_gradient: bool = False
    wanted_gradients: tuple[int, ...] = ()  # by their operands' places
    is_paged: bool = False  # Without lists, it is then the family's serving kernel.
    is_tangent: bool = False
    has_large_cap: bool = False  # Only the kernels for any options take one.
    columns: int = 0  # of a short kernel's scores; its head sizes are then 0, as it takes any
    # A kernel over lists is compiled even without rules.
    has_lists: bool = False
    keeps_logits: bool = False
    is_by_key: bool = False
    indexer: int = 0  # a KeyScores of ffi/kernels/attention/backward/list_traits.h
    in_boxes: bool = False  # It then reads a grid's queries, keys and values in place.
    is_quantized: bool = False
    has_boosted_weights: bool = False  # in a backward pass that stands in for float32

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule in (self.mask, self.score) if rule]

    def places(self, rule: Rule) -> dict[Node, int]:
        """Of a rule's operands among the kernel's, where the mask's come first."""
        first = len(self.mask.operands) if self.mask and rule.role == "score" else 0
        return {node: place for place, node in enumerate(rule.operands, first)}

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {rule.role: _stored(rule) for rule in self.rules}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Instance":
        roles: tuple[Role, ...] = ("score", "mask")
        restored = {name: _frozen(value) for name, value in fields.items()}
        for role in filter(fields.get, roles):
            restored[role] = _restored(role, fields[role])
        return cls(**restored)


def _stored(rule: Rule) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate(e.walk(*rule.operands, rule.root))}
    return {
        "nodes": [[n.op, n.dtype.name, [numbers[arg] for arg in n.args], n.param] for n in numbers],
        "root": numbers[rule.root],
        "operands": [numbers[node] for node in rule.operands],
        "diagonal_origin": rule.diagonal_origin and numbers[rule.diagonal_origin],
    }


def _restored(role: Role, stored: dict[str, Any]) -> Rule:
    nodes: list[Node] = []
    for op, dtype, args, param in stored["nodes"]:
        nodes.append(Node(op, jnp.dtype(dtype), [nodes[arg] for arg in args], _frozen(param)))
    origin = stored["diagonal_origin"]
    operands = tuple(nodes[number] for number in stored["operands"])
    return Rule(role, nodes[stored["root"]], operands, None if origin is None else nodes[origin])


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
