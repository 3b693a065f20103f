"""What heads lose before they are rounded to 8 bits: ffi/kernels/attention/core/codes.h.

Keys and values lose their means (Zhang et al., 2025, "SageAttention2"). A channel that is outsized
in the queries or the keys is shared between them (Xiao et al., 2023, "SmoothQuant"). Any mean and
any balance leave the results as they were, so a sample of the rows is enough to choose them.
"""

import jax
import jax.numpy as jnp

from jax_fused._attention.layout import HEADS
from jax_fused._core.sharding import Arrays

_SAMPLE = 256
# Beside a typical row's largest entry: the rows that the mean takes in, and the entries' limit.
_ORDINARY, _OUTSIZED = 4, 16
_SIGNIFICANT = 4
_LEAST_SIZE = 1e-35  # Smaller ones have no reciprocal.


def statistics(x: Arrays, batch: tuple[int, ...]) -> Arrays:
    """Each channel's means, balance and unit, as `[*B, sequences or 1, K, H or Hv]`."""
    query, key, value = (jnp.broadcast_to(x[name], batch + x[name].shape[-3:]) for name in HEADS)
    # A key head's statistics are those of its whole group of query heads.
    query = query.reshape(*query.shape[:-2], key.shape[-2], -1, key.shape[-1])
    samples = [
        _sample(x, "query", query),
        *(_sample(x, "key", y[..., None, :]) for y in (key, value)),
    ]
    # Without the barrier, XLA gathers the rows again for each sum.
    queries, keys, values = jax.lax.optimization_barrier(samples)
    key_means, value_means = _ordinary_mean(keys, keys), _value_means(values)
    made = {
        "key_means": key_means,
        "balances": _balances(queries, keys - key_means),
        "value_means": value_means,
        "value_units": _value_units(values, value_means),
    }
    return {name: each[..., 0, :, 0, :] for name, each in made.items()}


def _sample(x: Arrays, side: str, rows: jax.Array) -> jax.Array:
    """`[*B, sequences, sample, K, group, H]`, evenly spaced from each sequence's first row on."""
    batch, count = rows.shape[:-4], rows.shape[-4]
    if (starts := x.get(f"{side}_starts")) is not None:
        firsts, lengths = starts[..., :-1], jnp.diff(starts)
    else:
        lengths = x.get(f"{side}_lengths", jnp.full((1,) * len(batch), count, jnp.int32))[..., None]
        firsts = jnp.zeros_like(lengths)
    size = max(_SAMPLE // rows.shape[-2], 16)
    steps = jax.lax.broadcasted_iota(jnp.int32, (*lengths.shape, size), lengths.ndim)
    whole, left = jnp.divmod(lengths[..., None], size)
    places = firsts[..., None] + steps * whole + steps * left // size
    flat = places.reshape(*places.shape[:-2], -1, 1, 1, 1)
    taken = jnp.take_along_axis(rows, flat, -4, mode="clip").astype(jnp.float32)
    taken = taken.reshape(*batch, *places.shape[-2:], *rows.shape[-3:])
    is_live = (lengths > 0)[..., None, None, None, None]
    return jnp.where(is_live & jnp.isfinite(taken), taken, 0)


def _typical(sizes: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The geometric mean of the positive ones, or 1. A few huge ones hardly move it."""
    counts = (sizes > 0).sum(axes, keepdims=True, dtype=jnp.float32)
    logs = jnp.log(jnp.where(sizes > 0, sizes, 1)).sum(axes, keepdims=True)
    return jnp.exp(logs / jnp.maximum(counts, 1))


def _ordinary_mean(terms: jax.Array, rows: jax.Array) -> jax.Array:
    """Hidden slots of a cache may hold anything, so outsized rows' terms are left out."""
    largest = abs(rows).max(-1, keepdims=True)
    is_ordinary = largest <= _ORDINARY * _typical(largest, (-4,))
    count = jnp.maximum(is_ordinary.sum(-4, keepdims=True, dtype=jnp.float32), 1)
    return jnp.where(is_ordinary, terms / count, 0).sum(-4, keepdims=True)


def _balances(queries: jax.Array, keys: jax.Array) -> jax.Array:
    of_queries, of_keys = _channel_sizes(queries), _channel_sizes(keys)
    # Neither side's channel is made smaller than a typical one, or rounding would lose it.
    return jnp.clip(
        jnp.sqrt(of_keys / of_queries), 1 / jnp.maximum(of_queries, 1), jnp.maximum(of_keys, 1)
    )


def _value_means(values: jax.Array) -> jax.Array:
    """A long row's output is far smaller than the sample's noise, which therefore counts as 0."""
    means = _ordinary_mean(values, values)
    noise = _ordinary_mean(abs(values - means), values) / values.shape[-4] ** 0.5
    return jnp.where(abs(means) > _SIGNIFICANT * noise, means, 0)


def _value_units(values: jax.Array, means: jax.Array) -> jax.Array:
    """A usual entry's code is under 1. Float8 keeps its precision from 2^-6 to 448."""
    distances = abs(values - means)
    sizes = _ordinary_mean(distances, values)
    # A channel that is constant in the sample need not be so in the other rows.
    least = jnp.maximum(_typical(sizes, (-1,)), _LEAST_SIZE)
    units = 2 * jnp.maximum(sizes, least)
    # Many rows give the first key most of their weight, so its code is made a power of two: exact.
    fractions, _ = jnp.frexp(distances[..., :1, :, :, :] / units)
    return units * jnp.clip(2 * fractions, 1, 2)


def _channel_sizes(rows: jax.Array) -> jax.Array:
    """Over a typical channel's. Fourth powers give a say to one outsized row, like a first key."""
    typical_row = _typical(abs(rows).max(-1, keepdims=True), (-4, -2))
    limited = jnp.minimum(abs(rows) / typical_row, _OUTSIZED)
    sizes = jnp.sqrt(jnp.sqrt((limited**4).mean((-4, -2), keepdims=True)))
    return jnp.maximum(sizes / _typical(sizes, (-1,)), 1e-9)
