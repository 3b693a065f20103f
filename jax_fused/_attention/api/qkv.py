"""`qkv_attention`."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_fused._attention import dispatch, packing
from jax_fused._attention.api import arguments, dense, key_lists, packed, results
from jax_fused._attention.layout import Layout
from jax_fused._attention.problem import Options
from jax_fused._attention.rules import bounds
from jax_fused._attention.rules.trace import MaskMod, ScoreMod
from jax_fused._core import checks, sharding
from jax_fused._core.eager import compiled_when_eager
from jax_fused._core.logits import WindowSize
from jax_fused._core.sharding import Arrays
from jax_fused._ops import norm_rope
from jax_fused._ops.norm_rope.passes import NormRope, WithPreparedTangent

_DENSE = inspect.signature(dense.dot_product_attention).parameters
_PACKED = inspect.signature(packed.packed_attention).parameters


@results.typed_by_flags
@compiled_when_eager
def qkv_attention(
    qkv: ArrayLike,
    num_kv_heads: int | None = None,
    *,
    grouped: bool = False,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    norm_weights: tuple[ArrayLike, ArrayLike] | None = None,
    epsilon: float = 1e-6,
    interleaved: bool = False,
    cu_seqlens: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: WindowSize = None,
    implementation: arguments.Implementation = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_max_logit: bool = False,
    key_indices: ArrayLike | None = None,
    block_size: int | tuple[int, int] = 1,
    return_key_weights: bool = False,
    grid: int | Sequence[int] | None = None,
    quantized: bool = False,
) -> results.Results:
    """Self-attention straight from one fused projection, whose gradient is one array like it.

    The kernels read and write the heads where they lie, so nothing is sliced or concatenated. The
    keywords not listed here are those of `dot_product_attention`, or with `cu_seqlens` those of
    `packed_attention`.

    Args:
      qkv: `[*B, T, N + 2K, H]`: the query heads, then the keys', then the values'.
        `[*B, T, 3, N, H]` reshapes to that for free. With `cu_seqlens`, `[total, N + 2K, H]`.
      num_kv_heads: `K`, which divides `N`. By default it is `N`.
      grouped: each key head's queries, key and value lie together, as in Megatron. Only then can a
        mesh split the heads.
      rope: `(cos, sin)` for the queries and the keys, as in `norm_rope`.
      norm_weights: a pair, `[H]` or `[N, H]` for the queries and `[H]` or `[K, H]` for the keys, as
        `weight` in `norm_rope`.
      epsilon: that of the norm.
      interleaved: as in `norm_rope`.
      cu_seqlens: `[B + 1]` offsets of sequences that are laid end to end.

    Returns:
      The output `[*B, T, N, H]` or `[total, N, H]`, and any other results that are asked for.
    """
    given = dict(locals())
    wanted = results.wanted(return_residual, return_max_logit, return_key_weights)
    rows = checks.main_array("qkv", qkv, "[*B, T, N + 2K, H]", rank=3)
    heads, key_heads = _count_heads(rows, num_kv_heads)
    groups = key_heads if checks.flag("grouped", grouped) else 1
    layout = Layout(group_key_heads=key_heads // groups)
    tables = norm_rope.check_rope(rope, rows) | _check_weights(norm_weights, rows, heads, key_heads)
    op = NormRope(*norm_rope.check_settings(epsilon, interleaved), *[layout.group_key_heads] * 2)
    rows = _in_whole_groups(rows, groups)
    # The projection is reshaped only inside `jit`, where that copies nothing.
    x = {"qkv": _in_groups.eval_shape(rows, groups)}
    seen = arguments.as_seen(layout, x)
    if cu_seqlens is not None:
        _check_packed(rows, given)
    options, others = arguments.check_options(
        seen["query"], rows.shape[-3], key_heads, **arguments.shared(given)
    )
    options, x = dataclasses.replace(options, layout=layout), x | others
    if cu_seqlens is None:
        options, x = dense.with_grid_and_rules(options, x, query_offset, grid, score_mod, mask_mod)
    else:
        x |= packing.check(cu_seqlens, None, seen)
        positions = bounds.packed_positions(cu_seqlens, None)
        options, x = arguments.with_rules(options, x, score_mod, mask_mod, positions)
    dispatch.check_implementation(implementation)
    out = _attend(dispatch.reusable(options), implementation, op, groups, x | {"qkv": rows}, tables)
    return results.returned(out, wanted)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _attend(
    options: Options,
    implementation: Any,
    op: NormRope,
    groups: int,
    x: Arrays,
    tables: Arrays,
) -> Arrays:
    raw = {"rows": _in_groups(x["qkv"], groups)} | tables
    if not tables:
        heads = {"qkv": raw["rows"]}
    elif implementation == "xla":
        heads = {"qkv": op.safely(op.aligned(raw))}
    else:
        fixed = {name: jax.lax.stop_gradient(array) for name, array in raw.items()}
        heads = {
            "qkv": WithPreparedTangent(*op.settings()).in_both_modes(raw)["rows"],
            "qk": op.bind(op.aligned(fixed))["rows"],
        }
    return dispatch.attend(options, x | heads, implementation)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _in_groups(rows: jax.Array, groups: int) -> jax.Array:
    *leading, heads, size = rows.shape
    return rows.reshape(*leading, groups, heads // groups, size)


def _in_whole_groups(rows: jax.Array, groups: int) -> jax.Array:
    """Gathers the heads if an explicit mesh splits them within a group."""
    layout = jax.typeof(rows).sharding
    shards = math.prod(layout.mesh.shape[name] for name in sharding.mesh_axes(layout.spec[-2]))
    return sharding.gathered("qkv", rows, [rows.ndim - 2]) if groups % shards else rows


def _count_heads(rows: jax.Array, num_kv_heads: Any) -> tuple[int, int]:
    total = rows.shape[-2]
    key_heads = total // 3 if num_kv_heads is None else checks.count("num_kv_heads", num_kv_heads)
    heads = total - 2 * key_heads
    if (
        key_heads == 0
        or heads < key_heads
        or heads % key_heads
        or (num_kv_heads is None and total % 3)
    ):
        wanted = (
            "3N heads, as num_kv_heads is None"
            if num_kv_heads is None
            else f"N a positive multiple of K = num_kv_heads = {key_heads}"
        )
        raise ValueError(f"qkv must be [*B, T, N + 2K, H] with {wanted}, got shape {rows.shape}")
    return heads, key_heads


def _check_weights(weights: Any, rows: jax.Array, heads: int, key_heads: int) -> Arrays:
    if weights is None:
        return {}
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        came = (
            f"{len(weights)} entries"
            if isinstance(weights, tuple | list)
            else type(weights).__name__
        )
        raise TypeError(
            f"norm_weights must be a pair of arrays, for the queries and the keys, got {came}"
        )
    return {
        "query_weights": norm_rope.check_weight("norm_weights[0]", weights[0], rows, heads),
        "key_weights": norm_rope.check_weight("norm_weights[1]", weights[1], rows, key_heads, "K"),
    }


def _check_packed(rows: jax.Array, given: dict[str, Any]) -> None:
    if rows.ndim != 3:
        raise ValueError(
            f"with cu_seqlens, qkv must have shape [total, N + 2K, H], got {rows.shape}"
        )
    key_lists.require_single_queries("qkv_attention with cu_seqlens", given["block_size"])
    for name, parameter in _DENSE.items():
        if name in given and name not in _PACKED and given[name] is not parameter.default:
            raise TypeError(
                f"with cu_seqlens, qkv_attention takes the keywords of packed_attention, "
                f"and no {name}"
            )
