"""A softmax that takes its keys a block at a time, in plain JAX.

Its state has each row's `row_max` and `row_sum`, as `[*B, N, T, 1]`, and its `sums` of weighted
values, as `[*B, T, N, Hv]`. A block with no visible key leaves all three exactly as they were.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fused._attention.backends import plain
from jax_fused._attention.operands import Operands
from jax_fused._core.sharding import Arrays


def empty(output_shape: tuple[int, ...], dtype: DTypeLike) -> Arrays:
    *batch, queries, heads, _ = output_shape
    zeros = jnp.zeros((*batch, heads, queries, 1), dtype)
    return {"row_max": zeros - jnp.inf, "row_sum": zeros, "sums": jnp.zeros(output_shape, dtype)}


def base(row_max: jax.Array) -> jax.Array:
    """What to subtract from logits whose maximum is `row_max`: -inf - -inf would be NaN."""
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def added(state: Arrays, row_max: jax.Array, row_sum: jax.Array, sums: jax.Array) -> Arrays:
    """Adds a block, whose `row_sum` and `sums` are relative to the new `row_max`."""
    decay = jnp.exp(state["row_max"] - base(row_max))
    return {
        "row_max": row_max,
        "row_sum": decay * state["row_sum"] + row_sum,
        "sums": decay.swapaxes(-2, -3) * state["sums"] + sums,
    }


def _with_sinks(row_max: jax.Array, row_sum: jax.Array, x: Arrays) -> tuple[jax.Array, ...]:
    """The maximum and the sum with any sinks, and what the keys' weights are multiplied by."""
    if Operands(x).sinks is None:
        return row_max, row_sum, jnp.ones_like(row_max)
    higher = jnp.maximum(row_max, jax.lax.stop_gradient(x["sinks"]))
    decay = jnp.exp(row_max - base(higher))
    return higher, decay * row_sum + jnp.exp(x["sinks"] - base(higher)), decay


def split_lse(row_max: jax.Array, row_sum: jax.Array, x: Arrays) -> jax.Array:
    """`[*B, T, N, 2]`, with the sinks and the query lengths of these rows' operands."""
    row_max, row_sum, _ = _with_sinks(row_max, row_sum, x)
    # The logarithm of an empty row's sum would make NaN of its derivatives.
    log_sum = jnp.where(row_sum == 0, -jnp.inf, jnp.log(jnp.where(row_sum == 0, 1, row_sum)))
    return jnp.stack([plain.by_query(x, row_max), plain.by_query(x, log_sum)], -1)


def finished(state: Arrays, x: Arrays) -> Arrays:
    """`output` and `split_lse`, likewise."""
    _, row_sum, decay = _with_sinks(state["row_max"], state["row_sum"], x)
    factor = jnp.where(row_sum == 0, 0, decay / jnp.where(row_sum == 0, 1, row_sum))
    output = plain.zero_beyond(factor.swapaxes(-2, -3) * state["sums"], Operands(x).query_lengths)
    return {"output": output, "split_lse": split_lse(state["row_max"], state["row_sum"], x)}
