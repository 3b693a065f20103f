"""Checks the arguments of `dot_product_attention`, and turns them into a problem's operands."""

import dataclasses
import inspect
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention import dropout
from jax_fused._attention.api import key_lists
from jax_fused._attention.layout import DEFAULT, HEADS, Layout
from jax_fused._attention.problem import Options
from jax_fused._attention.rules import bounds, trace
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._core import checks, logits, sharding, static_sizes
from jax_fused._core.primitive import Arrays

type Implementation = Literal["cuda", "cudnn", "xla"] | None


def check(
    query: Any,
    key: Any,
    value: Any,
    *terms: Any,
    value_size: Any = None,
    heads_first: Any = False,
    **keywords: Any,
) -> tuple[Options, Arrays]:
    """The operands are those of `Operands`. The other arguments go to `check_options`."""
    is_swapped = checks.flag("heads_first", heads_first)
    layout = Layout(is_swapped, is_swapped)
    x = check_inputs(query, key, key if value is None else value, layout)
    value_size = check_value_size(value_size, x["key"], value)
    seen = as_seen(layout, x)
    options, others = check_options(seen["query"], *seen["key"].shape[-3:-1], *terms, **keywords)
    return dataclasses.replace(options, value_size=value_size, layout=layout), x | others


def as_seen(layout: Layout, x: Arrays) -> Arrays:
    """`x` with the types of its views, sharding included, in place of its heads."""
    if layout.is_default:
        return x
    heads = {name: x[name] for name in (*HEADS, "qkv") if name in x}
    others = {name: array for name, array in x.items() if name not in heads}
    return others | dict(_types_of_views.eval_shape(layout, heads))


_types_of_views = jax.jit(Layout.views, static_argnums=0)


def with_rules(
    options: Options,
    x: Arrays,
    score_mod: Any,
    mask_mod: Any,
    positions: bounds.Positions,
    **paged: Any,
) -> tuple[Options, Arrays]:
    """`rule_operands.attach`, for any layout."""
    if score_mod is None and mask_mod is None:
        return options, x
    heads = {name: x[name] for name in (*HEADS, "qkv") if name in x}
    options, ruled = rule_operands.attach(
        options, as_seen(options.layout, x), score_mod, mask_mod, positions, **paged
    )
    return options, heads | {name: array for name, array in ruled.items() if name not in HEADS}


def check_options(
    query: jax.Array,
    keys: int,
    key_heads: int,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    query_offset: Any = 0,
    segment_ids: Any = None,
    alibi_slopes: Any = None,
    logits_soft_cap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    broadcast_dropout: Any = False,
    precision: Any = None,
    reproducible: Any = False,
    return_max_logit: Any = False,
    key_indices: Any = None,
    block_size: Any = 1,
    return_key_weights: Any = False,
    quantized: Any = False,
) -> tuple[Options, Arrays]:
    """The options, and the operands other than the query, key and value."""
    batch, (queries, heads, size) = query.shape[:-3], query.shape[-3:]
    compute, scores = checks.compute_dtype(query.dtype), (*batch, heads, queries, keys)

    x: Arrays = {}
    scale = max(size, 1) ** -0.5 if scale is None else scale
    x["scale"] = checks.with_rank(checks.scalar("scale", scale, compute), len(batch))
    x["offset"] = logits.check_offset(query_offset, batch)
    if query_seq_lengths is not None:
        x["query_lengths"] = _lengths("query_seq_lengths", query_seq_lengths, batch, queries)
    if key_value_seq_lengths is not None:
        x["key_lengths"] = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
    if bias is not None:
        x["bias"] = logits.check_bias(_of_one_example("bias", bias, batch), scores, compute)
    if mask is not None:
        x["mask"] = logits.check_mask(_of_one_example("mask", mask, batch), scores)
    if alibi_slopes is not None:
        x["slopes"] = logits.check_slopes(alibi_slopes, (*batch, heads), compute)
    if sinks is not None:
        x["sinks"] = checks.with_rank(_sinks(sinks, heads).astype(compute), len(scores))
    if segment_ids is not None:
        x["query_segments"], x["key_segments"] = _segments(segment_ids, batch, queries, keys)
    dropping, counters = dropout.check(dropout_rate, dropout_rng, broadcast_dropout, batch, heads)
    options = Options(
        logits.check_window(is_causal, local_window_size),
        checks.is_traced(scale),
        _soft_cap(logits_soft_cap),
        dropping,
        _precision(precision),
        checks.flag("reproducible", reproducible),
        checks.flag("return_max_logit", return_max_logit),
        checks.flag("return_key_weights", return_key_weights),
        key_lists.check_block_size(block_size),
        quantized=checks.flag("quantized", quantized),
        known_scale=checks.number("scale", scale) if checks.on_host(scale) else None,
        has_zero_offset=checks.on_host(query_offset) and not np.any(query_offset),
    )
    x |= key_lists.check(
        key_indices, options.block_size, options.with_key_weights, query, key_heads
    )
    return options, x | counters


# The one set of options. Each attention function has those that make sense for it.
OPTIONS = tuple(inspect.signature(check_options).parameters)[3:]


def shared(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that go to `check_options`."""
    return {name: arguments[name] for name in OPTIONS if name in arguments}


def check_inputs(query: Any, key: Any, value: Any, layout: Layout = DEFAULT) -> Arrays:
    of_queries, of_keys = ("N, T", "K, S") if layout.keys_heads_first else ("T, N", "S, K")
    query = checks.main_array("query", query, f"[*B, {of_queries}, H]", rank=3)
    key = checks.main_array("key", key, f"[*B, {of_keys}, H]", rank=3)
    value = checks.main_array("value", value, f"[*B, {of_keys}, Hv]", rank=3)
    for name, array in (("key", key), ("value", value)):
        if array.dtype != query.dtype:
            raise TypeError(
                f"{name} must have the dtype of query, {query.dtype}, got {array.dtype}"
            )
    if key.shape[:-3] != query.shape[:-3] or key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"key must be [*B, {of_keys}, H] with the *B and H of query {query.shape}, "
            f"got {key.shape}"
        )
    axis = -3 if layout.keys_heads_first else -2
    check_groups("key", query.shape[axis], key, axis)
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value must be [*B, {of_keys}, Hv] with the *B, S and K of key {key.shape}, "
            f"got {value.shape}"
        )
    return {"query": query, "key": key, "value": value}


def check_value_size(value_size: Any, key: jax.Array, value: Any, suffix: str = "") -> int:
    """0 unless the values are part of the keys. Their arguments' names end in `suffix`."""
    if value is not None:
        if value_size is not None:
            raise ValueError(
                "value_size is for latent attention, whose values are part of its keys, so "
                f"value{suffix} must be None, got value{suffix} of shape {np.shape(value)}"
            )
        return 0
    if value_size is None:
        raise TypeError(
            f"value{suffix} must be an array, got None. Latent attention needs value_size."
        )
    size, most = checks.count("value_size", value_size), key.shape[-1]
    if not 1 <= size <= most:
        raise ValueError(f"value_size must lie in [1, {most}], the H of key{suffix}, got {size}")
    return size


def check_grid(grid: Any, mask_mod: Any, keys: int) -> tuple[int, ...]:
    if grid is None:
        return trace.grid_of(mask_mod)
    sizes = static_sizes.grid(grid, "grid")
    if not checks.is_symbolic((keys,)) and math.prod(sizes) > keys:
        raise ValueError(f"grid must have no more points than the {keys} keys, got {grid!r}")
    return sizes


def check_groups(name: str, heads: int, key: jax.Array, axis: int = -2) -> None:
    key_heads = key.shape[axis]
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        hint = ", whose heads come first" * (axis == -3)
        raise ValueError(
            f"the heads of {name} must divide query's {heads}, got {key_heads} in {key.shape}{hint}"
        )


def _of_one_example(name: str, table: Any, batch: tuple[int, ...]) -> jax.Array:
    """jax.nn gives inputs with no batch axis one of size 1, which their mask and bias may have."""
    x = checks.array(name, table)
    return x[0] if not batch and x.ndim == 4 and x.shape[0] == 1 else x


def _lengths(name: str, lengths: Any, batch: tuple[int, ...], limit: int) -> jax.Array:
    x = checks.within(name, lengths, 0, limit)
    # jax.nn wants the shape [1] for inputs with no batch axis.
    return checks.broadcastable(name, x[0] if not batch and x.shape == (1,) else x, batch, "[*B]")


def _sinks(sinks: Any, heads: int) -> jax.Array:
    x = checks.floating("sinks", sinks)
    if x.shape != (heads,):
        raise ValueError(f"sinks must have shape [N] = ({heads},), got {x.shape}")
    return x[:, None, None]


def _segments(ids: Any, batch: tuple[int, ...], queries: int, keys: int) -> list[jax.Array]:
    is_pair = isinstance(ids, tuple) or (
        isinstance(ids, list) and any(hasattr(side, "shape") for side in ids)
    )
    sides = ids if is_pair else (ids, ids)
    if len(sides) != 2:
        raise ValueError(f"segment_ids must be an array or a pair of them, got {len(sides)}")
    checked = []
    for side, size, axes in zip(sides, (queries, keys), ("[*B, T]", "[*B, S]"), strict=True):
        x = checks.integers("segment_ids", side)
        if x.shape[-1:] != (size,):
            raise ValueError(
                f"segment_ids must be {axes} = {(*batch, size)} (a pair for queries and keys "
                f"where T and S differ), got shape {x.shape}"
            )
        is_wide = isinstance(x, np.ndarray) and x.dtype.itemsize == 8
        # Without x64, JAX would wrap ids that don't fit, and so merge segments.
        if is_wide and (
            jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype or (x == x.astype(np.int32)).all()
        ):
            x = checks.within("segment_ids", x, -checks.INT32_MAX - 1, checks.INT32_MAX)
        checked.append(checks.broadcastable("segment_ids", jnp.asarray(x), (*batch, size), axes))
    if any(x.dtype.itemsize == 8 for x in checked):
        return _renumbered(*(x.astype(jnp.int64) for x in checked))
    return [x.astype(jnp.int32) for x in checked]


def _renumbered(of_queries: jax.Array, of_keys: jax.Array) -> list[jax.Array]:
    """64-bit ids as 32-bit ones that are equal in the same places: their ranks among the keys'."""
    if of_keys.shape[-1] == 0:
        return [jnp.zeros_like(ids, jnp.int32) for ids in (of_queries, of_keys)]

    def ranks(ids: jax.Array, known: jax.Array) -> jax.Array:
        rank = jnp.searchsorted(known, ids, method="sort").astype(jnp.int32)
        return jnp.where(jnp.take(known, rank, mode="clip") == ids, rank, -1)

    def ranks_in_each_example(ids: jax.Array, of_keys: jax.Array) -> jax.Array:
        return jnp.vectorize(ranks, signature="(t),(s)->(t)")(ids, jnp.sort(of_keys))

    return [
        sharding.like_first(ranks_in_each_example, ids, of_keys) for ids in (of_queries, of_keys)
    ]


def _soft_cap(cap: Any) -> float | None:
    if cap is None:
        return None
    value = checks.number("logits_soft_cap", cap)
    if value <= 0:
        raise ValueError(f"logits_soft_cap must be positive, got {value}")
    # The kernels hold the cap and its reciprocal in float32, where 0 stands for no cap.
    if not 1e-30 <= value <= 1e30:
        raise ValueError(f"logits_soft_cap must be in [1e-30, 1e30], got {value}")
    return value


def _precision(precision: Any) -> Any:
    precision = tuple(precision) if isinstance(precision, list) else precision
    if precision is None:
        # Read now, as the path depends on it and lowering may come after the setting has ended.
        return jax.config.jax_default_matmul_precision
    probe = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        jax.eval_shape(lambda x: jax.lax.dot(x, x, precision=precision), probe)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"precision must be one that jax.lax.dot takes, such as 'highest', got {precision!r}"
        ) from error
    return precision
