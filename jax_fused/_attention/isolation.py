"""Keeps a NaN from the rows that don't see it, in plain JAX.

The products there run over hidden keys too, and zero times NaN is NaN. So a product takes only the
finite entries of its rows. The others come back as a term that is 0 or NaN, which a mask can stop.
Between packed sequences that also holds in all derivatives.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Product = Callable[[jax.Array, jax.Array], jax.Array]

# With `filters` it zeroes what isn't finite, and its transpose is the identity. Without, it is the
# other way round.
_FINITE = Primitive("jax_fused_finite")


def _finite(x: jax.Array, *, filters: bool) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0) if filters else x


_FINITE.def_impl(_finite)
_FINITE.def_abstract_eval(lambda x, *, filters: x)
ad.deflinear2(
    _FINITE, lambda cotangent, _, *, filters: [_FINITE.bind(cotangent, filters=not filters)]
)
batching.defvectorized(_FINITE)
mlir.register_lowering(_FINITE, mlir.lower_fun(_finite, multiple_results=False))


def _finite_entries(rows: jax.Array) -> jax.Array:
    finite: jax.Array = _FINITE.bind(rows, filters=True)
    return finite


def _flaws(rows: jax.Array, heads: int, like: jax.Array) -> jax.Array:
    """`[..., heads, rows]`: NaN for a row of `[..., rows, K, H]` that isn't finite, and else 0."""
    flaws = (0 * rows.astype(like.dtype)).sum(-1).mT[..., None, :]
    *leading, own_heads, _, count = flaws.shape
    each = jnp.broadcast_to(flaws, (*leading, own_heads, heads // max(own_heads, 1), count))
    return jax.lax.collapse(each, each.ndim - 3, each.ndim - 1)


def scores(product: Product, query: jax.Array, key: jax.Array, together: jax.Array) -> jax.Array:
    """`product(query, key)`, which is `[..., N, T, S]`, with 0 where they aren't `together`."""
    finite, heads = product(_finite_entries(query), _finite_entries(key)), query.shape[-2]
    flaws = _flaws(query, heads, finite)[..., None] + _flaws(key, heads, finite)[..., None, :]
    return jnp.where(together, finite + flaws, 0)


def seen_sums(product: Product, weights: jax.Array, value: jax.Array, seen: jax.Array) -> jax.Array:
    """`sums`, for less work, where a NaN may reach the gradients of keys that aren't `seen`."""
    flaws = _flaws(jax.lax.stop_gradient(value), weights.shape[-3], weights)[..., None, :]
    finite = product(weights, _finite(value, filters=True))
    return finite * (1 + jnp.where(seen, flaws, 0).sum(-1).mT[..., None]).astype(finite.dtype)


def sums(product: Product, weights: jax.Array, value: jax.Array, together: jax.Array) -> jax.Array:
    """`product(weights, value)`, which is `[..., T, N, Hv]`, over the keys that are `together`."""
    weights = jnp.where(together, weights, 0)
    finite: jax.Array = _FINITE.bind(product(weights, _finite_entries(value)), filters=False)
    flaws = jnp.where(together, _flaws(value, weights.shape[-3], weights)[..., None, :], 0)
    return finite + (weights * flaws).sum(-1).mT[..., None].astype(finite.dtype)
