"""A bias in the order of the Hopper backward kernel's registers.

ffi/kernels/attention/policy/bias_fragments.cuh has the layout, and reads it.
"""

import jax
import jax.numpy as jnp

from jax_fused._attention.problem import Problem
from jax_fused._core import custom_call
from jax_fused._core.logits import Window

_GROUP = 16
_LARGEST_HEAD = 128
# Rearranging reads and writes the bias once more, which so many readers of each entry earn back.
_LEAST_READERS = 4


def pays(problem: Problem) -> bool:
    bias, options, sizes = problem.given.bias, problem.options, problem.sizes
    has_others = options.soft_cap or options.dropout or options.rules or sizes.sequences
    if bias is None or has_others or problem.given.slopes is not None:
        return False
    return (
        bias.shape[-2:] == (sizes.queries, sizes.keys)
        and min(sizes.queries, sizes.keys) >= _GROUP
        and max(sizes.head_size, sizes.value_size) <= _LARGEST_HEAD
        and (problem.wanted.d_bias is not None or sizes.scores >= _LEAST_READERS * bias.size)
    )


def rearranged(problem: Problem) -> Problem:
    """The bias `[..., T, S]` becomes `[..., S, T]`, with both padded to whole groups."""
    bias, results = problem.x["bias"], dict(problem.results)
    padding = [(0, 0)] * (bias.ndim - 2) + [(0, -size % _GROUP) for size in bias.shape[-2:]]
    bias = _reordered(problem, jnp.pad(bias, padding), bias.dtype, is_gradient=False)
    if (like := results.get("d_bias")) is not None:
        results["d_bias"] = like.update(shape=(*like.shape[:-2], *bias.shape[-2:]))
    return problem.but(x=problem.x | {"bias": bias}, results=results)


def gradient_in_rows(problem: Problem, fragments: jax.Array) -> jax.Array:
    like, bias = problem.results["d_bias"], problem.x["bias"]
    # Unless it is yet to be summed or scaled, it is rounded here as it would be later.
    is_final = like.shape == bias.shape and not problem.options.reproducible
    is_final &= not problem.stands_in_for_float32
    rows = _reordered(problem, fragments, bias.dtype if is_final else like.dtype, is_gradient=True)
    return rows[..., : like.shape[-2], : like.shape[-1]].astype(like.dtype)


def _reordered(
    problem: Problem, table: jax.Array, dtype: jnp.dtype, is_gradient: bool
) -> jax.Array:
    window = problem.options.window if problem.options.has_zero_offset else Window()
    like = jax.ShapeDtypeStruct((*table.shape[:-2], table.shape[-1], table.shape[-2]), dtype)
    attributes = window.attributes() | {"is_gradient": is_gradient}
    return custom_call.call("reorder_bias", [table], {"table": like}, **attributes)["table"]
