"""Chooses the path that computes an attention problem."""

import functools
import math
from typing import Any

import jax

from jax_fused._attention import composed, fused
from jax_fused._attention.problem import ARGUMENTS, AXES, WHOLE, Options, check_implementation
from jax_fused._core import sharding
from jax_fused._core.primitive import Arrays


def attend(options: Options, x: Arrays, implementation: Any, *, with_weights: bool) -> Arrays:
    """`output` and `lse`, and `weights` if asked for."""
    check_implementation(implementation)
    out: Arrays = _attend(options, x, implementation, with_weights)
    return out


@functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
def _attend(options: Options, x: Arrays, implementation: str | None, with_weights: bool) -> Arrays:
    reason = fused.why_unsuited(options, x)
    if implementation is None:
        reason = reason or fused.why_slower(options, x)
    if with_weights:
        reason = "sow_weights needs the weights in memory"
    if implementation == "xla":
        out = composed.plain(options, _aligned(x))
    elif reason is None:
        return fused.attend(options, x, required=implementation == "cuda")
    elif implementation == "cuda":
        raise fused.refusal(reason)
    else:
        out = composed.with_softmax_kernel(options, _aligned(x), reason)
    if not with_weights:
        del out["weights"]
    return fused.named_for_checkpoint(out)


def _aligned(x: Arrays) -> Arrays:
    """On an explicit mesh, gives all operands the sharding of the query's batch and heads."""
    layout = jax.typeof(x["query"]).sharding
    shards = math.prod(layout.mesh.shape[name] for name in sharding.mesh_axes(layout.spec[-2]))
    key_heads = x["key"].shape[-2]
    if key_heads > 1 and key_heads % shards:
        # Every shard needs key heads of its own.
        copies = math.lcm(key_heads, shards) // key_heads
        x = x | {name: _repeat_heads(x[name], copies) for name in ("key", "value")}
    axes = {
        name: sharding.label_axes(a.shape, AXES[name], WHOLE, ARGUMENTS.get(name))
        for name, a in x.items()
    }
    return sharding.align(x, axes)


def _repeat_heads(rows: jax.Array, copies: int) -> jax.Array:
    whole_heads = sharding.label_axes(rows.shape, "snh", "snh")
    return sharding.align({"rows": rows}, {"rows": whole_heads})["rows"].repeat(copies, -2)
