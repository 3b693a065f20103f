"""Holds a call to the sizes of the tables that its ready-made rules read.

A rule is not told the call's sizes. So it marks each index with the size of its table, and the
marks are collected when the rule is traced.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_fused._attention import places
from jax_fused._attention.operands import Operands
from jax_fused._core import checks, logits
from jax_fused._core.sharding import Arrays

SPOILT_ROWS = "spoilt_rows"  # `[*B, T]`: an operand that says which results must be NaN

_COUNTED = {"b": "examples", "h": "heads", "i": "query positions", "j": "key positions"}


class Table(NamedTuple):
    name: str  # of its argument
    shape: tuple[int, ...]
    covers: int  # values of the index, from 0
    why_not_packed: str | None = None


class Bound(NamedTuple):
    of: str  # The index: "b", "h", "i" or "j"
    table: Table


class Positions(NamedTuple):
    """Those that a call has. None stands for what is not known while tracing."""

    queries: tuple[int, int] | None = None  # the least, and one more than the greatest
    keys: int | None = None


BOUNDED = Primitive("jax_fused_bounded")
BOUNDED.def_impl(lambda index, *, table: index)
BOUNDED.def_abstract_eval(lambda index, *, table: index)
batching.defvectorized(BOUNDED)
mlir.register_lowering(BOUNDED, lambda ctx, index, *, table: [index])


def bounded(index: jax.Array, table: Table) -> jax.Array:
    """The same index. A call whose own index passes the table is refused."""
    marked: jax.Array = BOUNDED.bind(jnp.asarray(index), table=table)
    return marked


def of_index(nodes: np.ndarray, table: Table) -> list[Bound]:
    """An index that the user has computed is clamped like any, as a `where` may guard the read."""
    return [Bound(node.param, table) for node in nodes.flat if node.op == "input"]


def dense_positions(query_offset: Any, x: Arrays) -> Positions:
    queries, keys = x["query"].shape[-3], x["key"].shape[-3]
    if checks.is_symbolic((queries, keys)):
        return Positions()
    offsets = np.asarray(query_offset) if checks.on_host(query_offset) else None
    # Padding may stand beyond the table when real rows stand at its end.
    is_padded = Operands(x).query_lengths is not None
    if offsets is None or not offsets.size or (is_padded and offsets.any()):
        return Positions(keys=keys)
    return Positions((int(offsets.min()), int(offsets.max()) + queries), keys)


def packed_positions(cu_seqlens: Any, cu_seqlens_kv: Any) -> Positions:
    offsets = cu_seqlens, cu_seqlens if cu_seqlens_kv is None else cu_seqlens_kv
    if not checks.on_host(offsets):
        return Positions()
    queries, keys = (np.diff(own).astype(np.int64)[np.diff(cu_seqlens) > 0] for own in offsets)
    longest = int(keys.max(initial=0))
    return Positions((int((keys - queries).min(initial=0)), longest), longest)


def check_counts(bounds: Sequence[Bound], examples: int, heads: int, positions: Positions) -> None:
    counts = {"b": examples, "h": heads, "j": positions.keys}
    counts["i"] = positions.queries and positions.queries[1]  # type: ignore[assignment]
    for index, table in bounds:
        count = counts.get(index)
        if count is not None and not checks.is_symbolic((count,)) and count > table.covers:
            raise ValueError(
                f"{table.name} must cover the call's {count} {_COUNTED[index]}, got shape "
                f"{table.shape}, which covers {table.covers}"
            )


def enforce(
    bounds: Sequence[Bound], window: logits.Window, x: Arrays, positions: Positions
) -> Arrays:
    """Raises for what is known while tracing. For the rest it may give SPOILT_ROWS."""
    *batch, _, heads, _ = x["query"].shape
    examples = x["query_starts"].shape[-1] - 2 if Operands(x).is_packed else math.prod(batch)
    check_counts(bounds, examples, heads, positions)
    for index, table in bounds:
        if table.why_not_packed and Operands(x).key_starts is not None:
            raise ValueError(f"{table.name} of shape {table.shape} {table.why_not_packed}")
        # Under causality, a row before position 0 sees no key.
        if index == "i" and positions.queries and positions.queries[0] < 0 and window.right != 0:
            raise ValueError(
                f"{table.name} starts at position 0, and the call's queries start at "
                f"{positions.queries[0]}: set is_causal, so that the earlier ones see no key"
            )
    is_unknown = {"i": positions.queries is None, "j": positions.keys is None}
    unchecked = [bound for bound in bounds if is_unknown.get(bound.of)]
    return {SPOILT_ROWS: _rows_beyond(unchecked, window, x)} if unchecked else {}


def _rows_beyond(bounds: Sequence[Bound], window: logits.Window, x: Arrays) -> jax.Array:
    """Those that have keys in their window, and read outside a table for some of them."""
    _, position, keys, is_live = places.of_queries(x)
    reach = logits.MAX_OFFSET - 1  # A longer window could overflow.
    first = 0 if window.left is None else jnp.maximum(position - min(window.left, reach), 0)
    last = keys - 1
    if window.right is not None:
        last = position + jnp.minimum(last - position, min(window.right, reach))
    beyond = [
        (position < 0) | (position >= min(table.covers, checks.INT32_MAX))
        if index == "i"
        else last >= min(table.covers, checks.INT32_MAX)
        for index, table in bounds
    ]
    return is_live & (first <= last) & functools.reduce(jnp.logical_or, beyond)


def spoilt(results: Arrays, rows: jax.Array) -> Arrays:
    """Forward results with NaN in these rows."""
    flaws = jnp.where(rows, jnp.nan, 0)
    by_result = dict.fromkeys(("output", "key_weights"), flaws[..., None, None])
    by_result["weights"] = flaws[..., None, :, None]
    return {
        name: array + by_result.get(name, flaws[..., None]).astype(array.dtype)
        for name, array in results.items()
    }
