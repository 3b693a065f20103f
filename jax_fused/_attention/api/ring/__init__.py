"""`ring_attention`: attention over a sequence that is split between devices."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention import dispatch, problem
from jax_fused._attention.api import arguments, results
from jax_fused._attention.api.ring import passes
from jax_fused._attention.api.ring.schedule import Ring
from jax_fused._attention.operands import Operands
from jax_fused._attention.primitives import Attention, named_for_checkpoint
from jax_fused._attention.rules import bounds
from jax_fused._attention.rules.hoist import Hoisted
from jax_fused._attention.rules.operands import trace_rules
from jax_fused._attention.rules.trace import MaskMod, ScoreMod
from jax_fused._core import sharding
from jax_fused._core.linear import linear_map
from jax_fused._core.logits import MAX_OFFSET, Window, WindowSize
from jax_fused._core.primitive import Arrays, nonzero, with_zeros
from jax_fused._ops.pad import resize_rows


@results.typed_by_flags
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    implementation: arguments.Implementation = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
) -> results.Results:
    """Exact attention over a sequence split along a mesh axis. Call it inside `jax.shard_map`.

    The keys and values travel round the devices, and the queries stay. The other keywords are
    those of `dot_product_attention`, with positions counted over the whole sequence.

    Args:
      query: this device's `[*B, T, N, H]`.
      key: this device's `[*B, S, K, H]`.
      value: this device's `[*B, S, K, Hv]`.
      axis_name: the mesh axis that the sequence is split along, or a tuple in the mesh's order.
      layout: "contiguous" if device `d` of `n` holds the `d`-th piece of the sequence; "zigzag"
        if it holds pieces `d` and `2n - 1 - d` of `2n`, as `to_zigzag` arranges them, which
        balances causal work. A device's lengths must then be even.
      segment_ids: this device's integers `[*B, T]`, or a pair with `[*B, S]` for the keys. A
        device skips the blocks that they hide in all of its examples.
      score_mod: as for `dot_product_attention`. Its positions are those of the whole sequence in
        either layout, and its batch and head are this device's. The arrays that it closes over
        don't travel: a device reads its own for its queries, against all keys.
      mask_mod: likewise. It doesn't shorten the keys' way, as `local_window_size` does.
      dropout_rng: one key will do for all devices. The pattern depends on the number of devices
        and on the layout, so it is not that of `dot_product_attention`.

    Returns:
      The output for this device's queries, `[*B, T, N, Hv]`. `return_residual` and
      `return_max_logit` add theirs over all keys, each `[*B, T, N]`.
    """
    options, x = arguments.check(query, key, value, **arguments.shared(locals()))
    wanted = results.wanted(return_residual, return_max_logit)
    dispatch.check_implementation(implementation)
    # Each block has an offset of its own.
    options = dataclasses.replace(options, has_zero_offset=False, implementation=implementation)
    ring = _check_ring(axis_name, layout, x, options.window)
    options, x, traced = trace_rules(options, x, score_mod, mask_mod, is_on_ring=True)
    queries, keys = (ring.devices * x[name].shape[-3] for name in ("query", "key"))
    bounds.enforce(traced.bounds, options.window, x, bounds.Positions((0, queries), keys))
    return results.returned(_attend(options, ring, traced.rules, x, traced.arrays), wanted)


def _check_ring(axis_name: Any, layout: Any, x: Arrays, window: Window) -> Ring:
    if not isinstance(layout, str) or layout not in ("contiguous", "zigzag"):
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', got {layout!r}")
    devices = _count_devices(axis_name)
    for name in ("query", "key"):
        length = x[name].shape[-3]
        if layout == "zigzag" and length % 2:
            raise ValueError(
                f"{name} must have an even length on each device for layout='zigzag', "
                f"got {length} in {x[name].shape}"
            )
        if devices * length > MAX_OFFSET:
            raise ValueError(
                f"{name} must have at most 2^30 positions in all, "
                f"got {length} on each of {devices} devices"
            )
    # The two pieces of a lone device are neighbours.
    slots = 2 if layout == "zigzag" and devices > 1 else 1
    queries, keys = (x[name].shape[-3] // slots for name in ("query", "key"))
    return Ring(axis_name, devices, slots, queries, keys, window)


def _count_devices(axis_name: Any) -> int:
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not names or not all(name is not None and isinstance(name, Hashable) for name in names):
        raise TypeError(f"axis_name must be a mesh axis or a tuple of them, got {axis_name!r}")
    try:
        devices = jax.lax.axis_size(axis_name)
    except NameError as error:
        raise ValueError(
            f"axis_name must name an axis of a jax.shard_map around this call, got {axis_name!r}"
        ) from error
    # ppermute numbers the devices in the mesh's order, and axis_index in the tuple's.
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    if len(names) > 1 and names != tuple(name for name in mesh_axes if name in names):
        raise ValueError(
            f"axis_name must list mesh axes in the mesh's order, {mesh_axes}, got {axis_name!r}"
        )
    return devices


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _attend(
    options: problem.Options,
    ring: Ring,
    rules: tuple[Hoisted, ...],
    x: Arrays,
    closed_over: list[jax.Array],
) -> Arrays:
    if 0 in x["query"].shape[:-1] or ring.keys == 0:
        return _with_nothing_visible(x)
    value_size = x["value"].shape[-1]
    if options.implementation != "xla":
        x = dispatch.with_padded_heads(x)
    # Aligned with the device's index, every operand varies along the ring, so that JAX sums the
    # gradients of those that the devices share.
    operands = {"query": x["query"]} | x
    axes = Attention(options, required=False).labelled(operands)
    index = jax.lax.axis_index(ring.axis_name)
    varying = sharding.varying_axes(map(jax.typeof, [index, *x.values(), *closed_over]))
    operands = sharding.align(
        operands | {"index": _varying_along(varying, index)},
        axes | {"index": sharding.Axes((), ())},
    )
    index = operands.pop("index")
    # The rules' arrays have no labels to align, and keep their sharding.
    operands |= passes.closed_over([_varying_along(varying, array) for array in closed_over])
    out = _differentiable(options, ring, rules, operands, index)
    return out | {"output": resize_rows(out["output"], value_size)}


def _with_nothing_visible(x: Arrays) -> Arrays:
    """Reads no empty array, as XLA can crash on one inside a `shard_map`."""
    query = x["query"]
    hidden = jnp.full_like(query, -jnp.inf, x["scale"].dtype, query.shape[:-1])
    has_sinks = Operands(x).sinks is not None and hidden.size
    return {
        "output": jnp.zeros_like(query, shape=(*hidden.shape, x["value"].shape[-1])),
        "lse": jnp.zeros_like(hidden) + x["sinks"][..., None, :, 0, 0] if has_sinks else hidden,
        "max_logit": hidden.astype(jnp.float32),
    }


def _varying_along(axes: frozenset[str], x: jax.Array) -> jax.Array:
    if missing := axes - sharding.varying_axes([jax.typeof(x)]):
        x = jax.lax.pcast(x, tuple(sorted(missing)), to="varying")
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable(
    options: problem.Options, ring: Ring, rules: tuple[Hoisted, ...], x: Arrays, index: jax.Array
) -> Arrays:
    return passes.forward(options, ring, rules, x, index)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(
    options: problem.Options,
    ring: Ring,
    rules: tuple[Hoisted, ...],
    primals: tuple[Arrays, jax.Array],
    tangents: tuple[Arrays, Any],
) -> tuple[Arrays, dict[str, Any]]:
    """JAX's own transpose of the forward pass would keep the keys of every step."""
    x, index = primals
    names = tuple(x)

    def push(saved: Arrays, moving: Arrays) -> Arrays:
        def forward(moved: Arrays) -> Arrays:
            operands = {name: saved[name] for name in names} | moved
            return passes.forward(options, ring, rules, operands, saved["index"])

        d_out: Arrays = jax.jvp(forward, ({name: saved[name] for name in moving},), (moving,))[1]
        return d_out

    def pull(saved: Arrays, d_out: Arrays) -> Arrays:
        d_out = {"output": jnp.zeros_like(saved["output"])} | d_out
        operands = saved | {f"d_{name}": cotangent for name, cotangent in d_out.items()}
        return passes.backward(options, ring, rules, operands, operands.pop("index"))

    out, moving = _differentiable(options, ring, rules, x, index), nonzero(tangents[0])
    if not moving:
        return out, with_zeros({}, out)
    out = named_for_checkpoint(out)
    like = {name: out[name] for name in ("output", "lse")}
    saved = x | {name: a for name, a in out.items() if name != "max_logit"} | {"index": index}
    return out, with_zeros(linear_map(push, pull, saved, moving, like), out)
