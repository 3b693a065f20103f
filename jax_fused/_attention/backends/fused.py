"""Turns the fused kernels' operands into calls of ffi/handlers/attention.cc."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention import decode_plan, plan, tile_map
from jax_fused._attention.problem import Options
from jax_fused._attention.tile_map import TILE
from jax_fused._core import broadcast, custom_call
from jax_fused._core.primitive import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.pad import ResizeRows

Types = dict[str, jax.ShapeDtypeStruct]

_SIDE = ("lengths", "starts", "segments", "ranges")
_FORWARD_INPUTS = (
    *("query", "key", "value", "scale", "offset"),
    *(f"{side}_{name}" for side in ("query", "key") for name in _SIDE),
    *("mask_classes", "mask_bits", "bias", "slopes", "sinks", "seed", "examples", "head_ids"),
    "block_tables",
)
_BACKWARD_INPUTS = (*_FORWARD_INPUTS, "output", "lse", "split_lse", "d_output", "d_lse")
_TERMS = ("d_bias", "d_slopes")


def sizes_of(x: Arrays, batch: tuple[int, ...]) -> plan.Sizes:
    queries, heads, size = x["query"].shape[-3:]
    keys, key_heads, value_size = x["value"].shape[-3:]
    sequences = x["query_starts"].shape[-1] - 1 if "query_starts" in x else 0
    larger, entry_bytes = max(size, value_size), x["query"].dtype.itemsize
    return plan.Sizes(
        math.prod(batch), queries, keys, heads, key_heads, larger, sequences, entry_bytes
    )


def _family(sizes: plan.Sizes, target: Target) -> str:
    return "attention" if target.takes_hopper(sizes.entry_bytes) else "portable_attention"


def forward(options: Options, x: Arrays, out: Types, target: Target, page_size: int = 0) -> Arrays:
    batch = out["output"].shape[:-3]
    sizes = sizes_of(x, batch)
    if page_size:
        sizes = sizes._replace(keys=x["block_tables"].shape[-1] * page_size)
        target = dataclasses.replace(target, why_not_hopper="it can't follow a page table")
    splits = None
    if options.dropout is None:
        is_ragged = any(name in x for name in ("key_lengths", "mask_classes", "key_segments"))
        splits = decode_plan.choose_splits(sizes, options.window, target, is_ragged)
    operands = _laid_out(x, batch)
    results = {name: out.get(name) for name in ("output", "lse", "split_lse")}
    return custom_call.call(
        "decode" if splits else _family(sizes, target),
        [operands.get(name) for name in _FORWARD_INPUTS],
        results | {"workspace": _floats(decode_plan.workspace_words(sizes, splits or 1))},
        **_attributes(options),
        page_size=page_size,
        splits=splits or 1,
    )


def backward(options: Options, x: Arrays, out: Types, target: Target) -> Arrays:
    others = {name: like for name, like in out.items() if name not in _TERMS}
    if options.soft_cap is None or others == out:
        return _launch_backward(options, x, out, target)
    # One launch can't give the gradients on both sides of the cap.
    terms = _launch_backward(options, x, out, target)
    return terms | _launch_backward(options, x, others, target)


def _launch_backward(options: Options, x: Arrays, out: Types, target: Target) -> Arrays:
    batch = out["d_query"].shape[:-3]
    sizes = sizes_of(x, batch)
    chunks = plan.choose_chunks(sizes, options.window, target)
    results = {name: out.get(name) for name in ("d_query", "d_key", "d_value", *_TERMS)}
    if "d_bias" in out:
        results["d_bias"] = jax.eval_shape(
            lambda like: broadcast.indexable(_tiled(like), batch), out["d_bias"]
        )
    results["delta"] = _floats(*batch, sizes.queries, sizes.heads) if "d_sinks" in out else None
    results["chunks"] = None
    if chunks.parts > 1:
        # The chunk reduction wants dK and dV of one width.
        row = (sizes.key_heads, sizes.head_size)
        wide = jax.ShapeDtypeStruct((*batch, sizes.keys, *row), x["key"].dtype)
        partial = _floats(*batch, sizes.keys, chunks.parts, 2, *row)
        results |= {"d_key": wide, "d_value": wide, "chunks": partial}
    operands = _laid_out(x, batch)
    grads = custom_call.call(
        f"{_family(sizes, target)}_backward",
        [operands.get(name) for name in _BACKWARD_INPUTS],
        results | {"workspace": _floats(plan.workspace_words(sizes))},
        **_attributes(options),
        reproducible=options.reproducible,
        unscaled_d_query=options.traced_scale,
        head_chunks=chunks.heads,
        query_chunks=chunks.queries,
    )
    for name in ("d_key", "d_value"):
        if grads[name].shape != out[name].shape:
            narrow = ResizeRows(out[name].shape[-1])
            grads[name] = narrow.cuda({"rows": grads[name]}, {"rows": out[name]})["rows"]
    if "d_bias" in out:
        grads["d_bias"] = _untiled(grads["d_bias"], out["d_bias"].shape)
    if "d_sinks" in out:
        grads["d_sinks"] = _d_sinks(x["sinks"], x["lse"], grads["delta"])
    return grads


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _attributes(options: Options) -> dict[str, Any]:
    return options.window.attributes() | {
        "soft_cap": np.float32(options.soft_cap or 0),
        "dropout_threshold": options.dropout.threshold if options.dropout else 256,
    }


def _laid_out(x: Arrays, batch: tuple[int, ...]) -> Arrays:
    x = dict(x)
    if "bias" in x:
        x["bias"] = _tiled(x["bias"])
    for side in ("query", "key") if "query_segments" in x else ():
        padded = tile_map.in_whole_tiles(x[f"{side}_segments"], 1, "edge")
        ids = padded.reshape(*padded.shape[:-1], -1, TILE)
        x |= {f"{side}_segments": ids, f"{side}_ranges": jnp.stack([ids.min(-1), ids.max(-1)], -1)}
    return broadcast.batch_indexable(x, batch)


def _tiled(bias: jax.Array) -> jax.Array:
    """The kernels read a bias in groups of 16 keys."""
    if bias.shape[-1] == 1:
        return jnp.broadcast_to(bias, (*bias.shape[:-1], 16))
    extra = -bias.shape[-1] % 16
    return jnp.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, extra)]) if extra else bias


def _untiled(d_bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return broadcast.summed_to(d_bias if shape[-1] == 1 else d_bias[..., : shape[-1]], shape)


def _d_sinks(sinks: jax.Array, lse: jax.Array, delta: jax.Array) -> jax.Array:
    weights = jnp.exp(sinks[..., None, :, 0, 0] - lse)
    return -jnp.where(lse == -jnp.inf, 0, weights * delta).sum(-2)[..., None, None]
