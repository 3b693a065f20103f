"""Sequences laid end to end: their offsets for the kernels, and as segments for plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._attention.operands import Operands
from jax_fused._core import checks, logits
from jax_fused._core.primitive import Arrays


def check(cu_seqlens: Any, cu_seqlens_kv: Any, x: Arrays) -> Arrays:
    of_keys = (
        ("cu_seqlens", cu_seqlens) if cu_seqlens_kv is None else ("cu_seqlens_kv", cu_seqlens_kv)
    )
    queries = check_starts("cu_seqlens", cu_seqlens, x["query"].shape[0])
    keys = check_starts(*of_keys, x["key"].shape[0])
    if keys.shape != queries.shape:
        raise ValueError(
            f"cu_seqlens_kv must have as many offsets as cu_seqlens, {queries.size - 1}, "
            f"got {keys.size - 1}"
        )
    return {"query_starts": queries, "key_starts": keys}


def check_starts(name: str, offsets: Any, total: int) -> jax.Array:
    """`[B + 2]`: offsets that surely rise from 0, with the unused rows as one more sequence."""
    checked = checks.offsets(name, offsets, total)
    later = jnp.where(logits.indices(checked.size, 0, 1) == 0, 0, checked)
    return jnp.pad(jax.lax.cummax(later), (0, 1), constant_values=total)


def numbering(x: Arrays, side: str, rows: int) -> tuple[jax.Array, jax.Array]:
    """The sequence of each query or key, and its position among that sequence's keys."""
    starts = x[f"{side}_starts"]
    row = logits.indices(rows, -1, starts.ndim)
    sequence = _last_start_up_to(starts[..., :-1], row)
    firsts = starts[..., :-1] - (_offsets(x) if side == "query" else 0)
    return sequence, row - jnp.take_along_axis(firsts, sequence, -1)


def _last_start_up_to(starts: jax.Array, rows: jax.Array) -> jax.Array:
    """By bisection, as comparing every row with every start would take their product in memory."""
    count = starts.shape[-1]
    bits = 31 if checks.is_symbolic((count,)) else (count - 1).bit_length()
    found = jnp.zeros_like(starts[..., :1] + rows)
    for bit in reversed(range(bits)):
        later = jnp.minimum(found + 2**bit, jnp.asarray(count - 1, jnp.int32))
        start = jnp.take_along_axis(starts, later, -1, mode="promise_in_bounds")
        found = jnp.where(start <= rows, later, found)
    return found


def _offsets(x: Arrays) -> jax.Array:
    """The position of each sequence's first query. By default its last stands at its last key."""
    if (sequence_offsets := Operands(x).sequence_offsets) is not None:
        return sequence_offsets
    return jnp.diff(x["key_starts"]) - jnp.diff(x["query_starts"])


def from_query(x: Arrays, first: jax.Array) -> Arrays:
    """The operands of a device whose queries start at row `first` of the packed ones."""
    starts = x["query_starts"] - first
    return x | {
        "query_starts": jnp.clip(starts, 0, x["query"].shape[-3]),
        "sequence_offsets": _offsets(x) + jnp.maximum(-starts[..., :-1], 0),
    }


def query_lengths(x: Arrays) -> jax.Array | None:
    """The number of rows before the padding, if there may be any."""
    return x["query_starts"][..., -2] if Operands(x).is_packed else x.get("query_lengths")


def as_segments(x: Arrays) -> Arrays:
    """The same problem as one long sequence, with `positions` among all of its keys.

    `query_places` and `key_places` count within each packed sequence, for dropout.
    """
    if not Operands(x).is_packed:
        return x
    more = {}
    for side in ("query", "key"):
        starts, rows = x[f"{side}_starts"], x[side].shape[-3]
        sequence, more[f"{side}_positions"] = numbering(x, side, rows)
        more[f"{side}_segments"] = sequence
        more[f"{side}_lengths"] = starts[..., -2]
        more[f"{side}_places"] = logits.indices(rows, -1, starts.ndim) - jnp.take_along_axis(
            starts, sequence, -1
        )
    shifts = (x["key_starts"] - x["query_starts"])[..., :-1] + _offsets(x)
    shift = jnp.take_along_axis(shifts, more["query_segments"], -1)
    positions = shift + logits.indices(shift.shape[-1], -1, shift.ndim)
    packed = ("query_starts", "key_starts", "sequence_offsets")
    return (
        {name: a for name, a in x.items() if name not in packed}
        | more
        | {"positions": positions[..., None, :, None]}
    )
