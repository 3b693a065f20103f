"""Attention as two XLA products around a softmax, with the weights in memory."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._attention import dropout, packing
from jax_fused._attention.problem import Options
from jax_fused._core import checks, logits
from jax_fused._core.primitive import Arrays, present
from jax_fused._ops.softmax import Softmax


def plain(options: Options, x: Arrays) -> Arrays:
    return _attend(options, x, Softmax(options.window, options.traced_scale, with_lse=True).plain)


def with_softmax_kernel(options: Options, x: Arrays, reason: str) -> Arrays:
    """`reason` says why the fused kernel isn't used, in a warning given on a GPU."""
    warning = f"attention takes the composed path, which keeps T x S weights in memory: {reason}."
    softmax = Softmax(options.window, options.traced_scale, with_lse=True, warning=warning)
    return _attend(options, x, softmax)


def _attend(options: Options, x: Arrays, softmax: Callable[[Arrays], Arrays]) -> Arrays:
    """`output` `[*B, T, N, Hv]`, `lse` `[*B, T, N]` and, before dropout, `weights`."""
    x = packing.as_segments(x)
    query = zero_beyond(x["query"], x.get("query_lengths"))
    key, value = (zero_beyond(x[name], x.get("key_lengths")) for name in ("key", "value"))
    queries, heads = query.shape[-3:-1]
    keys, key_heads = key.shape[-3:-1]
    group = (key_heads, heads // max(key_heads, 1))

    def product(equation: str, *arrays: jax.Array) -> jax.Array:
        compute = checks.compute_dtype(query.dtype)
        einsum = functools.partial(
            jnp.einsum, equation, precision=options.precision, preferred_element_type=compute
        )
        if query.dtype == compute:
            return einsum(*arrays)
        # XLA's CPU back end lacks half-precision products with float32 sums for some layouts.
        return jax.lax.platform_dependent(
            *arrays,
            cpu=lambda *halves: einsum(*(a.astype(compute) for a in halves)),
            default=einsum,
        )

    scores = _merge(product("...tkgh,...skh->...kgts", _split(query, -2, group), key), -4)
    scale = x["scale"][..., None, None, None]
    if options.soft_cap is not None:
        scores = jnp.tanh(scores * (scale / options.soft_cap))
        scale = jnp.full((1,) * scores.ndim, options.soft_cap, scores.dtype)
    positions = None
    if "slopes" in x or not options.window.is_open:
        positions = x.get("positions", logits.query_positions(x["offset"], queries))
    out = softmax(
        present(
            scores=scores,
            scale=scale,
            bias=x.get("bias"),
            mask=x.get("mask"),
            second_mask=_same_sequence(x, queries, keys),
            slopes=x.get("slopes"),
            positions=positions,
        )
    )
    weights, lse = out["weights"], out["lse"]
    if "sinks" in x:
        pair = jnp.where(logits.indices(2, -1, lse.ndim) == 0, lse, x["sinks"])
        shares, lse = logits.normalise(pair)
        weights *= shares[..., :1]
    dropped = weights
    if options.dropout is not None:
        dropped = dropout.apply(weights, x, options.dropout)
    grouped = _split(dropped.astype(value.dtype), -3, group)
    output = _merge(product("...kgts,...skh->...tkgh", grouped, value), -3).astype(value.dtype)
    return {
        "output": zero_beyond(output, x.get("query_lengths")),
        "lse": _fill_beyond(lse.swapaxes(-2, -3), x.get("query_lengths"), -math.inf)[..., 0],
        "weights": weights,
    }


def _split(x: jax.Array, axis: int, sizes: tuple[int, int]) -> jax.Array:
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _merge(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.collapse(x, x.ndim + axis, x.ndim + axis + 2)


def _below(lengths: jax.Array, size: int, axis: int) -> jax.Array:
    return logits.indices(size, axis, lengths.ndim + 3) < lengths[..., None, None, None]


def _fill_beyond(rows: jax.Array, lengths: jax.Array | None, fill: float) -> jax.Array:
    return rows if lengths is None else jnp.where(_below(lengths, rows.shape[-3], -3), rows, fill)


def zero_beyond(rows: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """A zero weight would not keep a NaN out of a product."""
    return _fill_beyond(rows, lengths, 0)


def _same_sequence(x: Arrays, queries: int, keys: int) -> jax.Array | None:
    """Lengths and segments as one mask, shared by the heads."""
    rules = []
    if "query_lengths" in x:
        rules.append(_below(x["query_lengths"], queries, -2))
    if "key_lengths" in x:
        rules.append(_below(x["key_lengths"], keys, -1))
    if "query_segments" in x:
        rules.append(
            x["query_segments"][..., None, :, None] == x["key_segments"][..., None, None, :]
        )
    return logits.all_of(rules)
