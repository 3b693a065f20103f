"""A softmax that takes its keys a block at a time, in plain JAX.

Its state has each row's `top` and `total`, as `[*B, N, T, 1]`, and its `sums` of weighted values,
as `[*B, T, N, Hv]`. A block with no visible key leaves all three exactly as they were.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fused._attention.backends import plain
from jax_fused._core.sharding import Arrays


def empty(output_shape: tuple[int, ...], dtype: DTypeLike) -> Arrays:
    *batch, queries, heads, _ = output_shape
    zeros = jnp.zeros((*batch, heads, queries, 1), dtype)
    return {"top": zeros - jnp.inf, "total": zeros, "sums": jnp.zeros(output_shape, dtype)}


def base(top: jax.Array) -> jax.Array:
    """What to subtract from logits whose maximum is `top`: -inf - -inf would be NaN."""
    return jnp.where(top == -jnp.inf, 0, top)


def added(state: Arrays, top: jax.Array, total: jax.Array, sums: jax.Array) -> Arrays:
    """The state with one more block, whose `total` and `sums` are relative to the new `top`."""
    decay = jnp.exp(state["top"] - base(top))
    return {
        "top": top,
        "total": decay * state["total"] + total,
        "sums": decay.swapaxes(-2, -3) * state["sums"] + sums,
    }


def finished(state: Arrays, x: Arrays) -> Arrays:
    """`output` and `split_lse`, with the sinks and the query lengths of these rows' operands."""
    top, total, decay = state["top"], state["total"], jnp.ones_like(state["top"])
    if "sinks" in x:
        top = jnp.maximum(top, jax.lax.stop_gradient(x["sinks"]))
        decay = jnp.exp(state["top"] - base(top))
        total = decay * total + jnp.exp(x["sinks"] - base(top))
    # Dividing by an empty row's total would make NaN of its derivatives.
    is_empty = total == 0
    total = jnp.where(is_empty, 1, total)
    factor = jnp.where(is_empty, 0, decay / total)
    rest = jnp.where(is_empty, -jnp.inf, jnp.log(total))
    split = jnp.stack([plain.by_query(x, top), plain.by_query(x, rest)], -1)
    output = plain.zero_beyond(factor.swapaxes(-2, -3) * state["sums"], x.get("query_lengths"))
    return {"output": output, "split_lse": split}
