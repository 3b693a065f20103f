"""Takes the arrays out of this package's ready-made rules, so that a pytree can hold them."""

import dataclasses
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jax_fused._core import by_value


@dataclasses.dataclass(frozen=True)
class _Rule:
    code: types.CodeType
    cells: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...]
    namespace: dict[str, Any] = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class _Sequence:
    kind: type
    entries: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Static:
    key: Hashable
    value: Any = dataclasses.field(compare=False)


def flattened(value: Any, leaves: list[Any], *, in_rule: bool = False) -> Hashable:
    """What is left of `value` once its arrays, and its `Partial`s, have gone to `leaves`.

    A rule may need the entries of its NumPy arrays while it is traced, so it keeps those.
    """
    if isinstance(value, jax.Array | jax.tree_util.Partial) or (
        isinstance(value, np.ndarray) and not in_rule
    ):
        leaves.append(value)
        return None
    if type(value) in (tuple, list):
        return _Sequence(
            type(value), tuple(flattened(own, leaves, in_rule=in_rule) for own in value)
        )
    if by_value.is_ready_made(value):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        own = tuple(flattened(cell, leaves, in_rule=True) for cell in cells)
        return _Rule(value.__code__, own, tuple(vars(value).items()), value.__globals__)
    return _Static(by_value.of_option(value), value)


def rebuilt(rest: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(rest, _Sequence):
        return rest.kind(rebuilt(own, leaves) for own in rest.entries)
    if isinstance(rest, _Rule):
        cells = tuple(types.CellType(rebuilt(own, leaves)) for own in rest.cells)
        rule = types.FunctionType(rest.code, rest.namespace, closure=cells)
        vars(rule).update(rest.attributes)
        return rule
    return next(leaves) if rest is None else rest.value
