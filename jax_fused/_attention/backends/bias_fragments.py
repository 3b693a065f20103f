"""A bias in the order of the Hopper backward kernel's registers.

ffi/kernels/attention/policy/bias_fragments.cuh has the layout, and reads it.
"""

import jax
import jax.numpy as jnp

from jax_fused._attention.problem import Problem

_GROUP = 16
_LARGEST_HEAD = 128
# Rearranging reads and writes the bias once more, which so many readers of each entry earn back.
_LEAST_READERS = 4

# A group of queries is (piece, lane, parity), and a group of keys (half, lane). The kernel wants
# the keys' group, the piece, the keys' lane, the queries' lane, the half, and the parity.
_ORDER = (3, 0, 5, 1, 4, 2)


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
    bias, results = in_fragments(problem.x["bias"]), dict(problem.results)
    if (like := results.get("d_bias")) is not None:
        results["d_bias"] = like.update(shape=(*like.shape[:-2], *bias.shape[-2:]))
    return problem.but(x=problem.x | {"bias": bias}, results=results)


def in_fragments(bias: jax.Array) -> jax.Array:
    """`[..., T, S]` becomes `[..., S, T]`, with both padded to whole groups."""
    padding = [(0, 0)] * (bias.ndim - 2) + [(0, -size % _GROUP) for size in bias.shape[-2:]]
    bias = jnp.pad(bias, padding)
    *leading, queries, keys = bias.shape
    split = bias.reshape(*leading, queries // 8, 4, 2, keys // _GROUP, 2, 8)
    return jnp.moveaxis(split, [axis - 6 for axis in _ORDER], range(-6, 0)).reshape(
        *leading, keys, queries
    )


def in_rows(fragments: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    *leading, keys, queries = fragments.shape
    split = fragments.reshape(*leading, keys // _GROUP, queries // 8, 8, 4, 2, 2)
    rows = jnp.moveaxis(split, range(-6, 0), [axis - 6 for axis in _ORDER])
    return rows.reshape(*leading, queries, keys)[..., : like.shape[-2], : like.shape[-1]]
