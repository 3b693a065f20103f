"""Checks how a cache stores its entries: the pages' type, layers and scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused._attention.api import arguments
from jax_fused._core import checks, sharding
from jax_fused._core.primitive import Arrays

FLOAT8 = np.dtype(jnp.float8_e4m3fn)


def check_inputs(query: Any, pools: dict[str, Any], layer: Any, suffix: str = "_pages") -> Arrays:
    """`pools` has `key`, and `value` unless that isn't read. Their arguments end in `suffix`."""
    query, name = checks.main_array("query", query, "[*B, T, N, H]", rank=3), f"key{suffix}"
    pools = {own: check_pages(own + suffix, pool, layer) for own, pool in pools.items()}
    key, value = pools["key"], pools.get("value", pools["key"])
    check_type(name, key, "query", query)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"{name} must be [pages, page_size, K, H] with the H of query {query.shape}, "
            f"got {key.shape}"
        )
    arguments.check_groups(name, query, key)
    if value.dtype != key.dtype:
        raise TypeError(
            f"value_pages must have the dtype of {name}, {key.dtype}, got {value.dtype}"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            "value_pages must be [pages, page_size, K, Hv] with all but the last size of "
            f"{name} {key.shape}, got {value.shape}"
        )
    # Any sequence may use any page.
    return {"query": query} | {
        own: sharding.gathered(own + suffix, pool, range(pool.ndim - 2))
        for own, pool in pools.items()
    }


def as_rows(pool: jax.Array, rank: int) -> jax.Array:
    """`[1, ..., rows, K, H]`. Outside `jit` this would copy the pool."""
    return checks.with_rank(jax.lax.collapse(pool, 0, pool.ndim - 2), rank)


def check_pages(name: str, pages: Any, layer: Any) -> jax.Array:
    x = checks.array(name, pages)
    if x.dtype not in (*checks.FLOATS, FLOAT8):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64 or {FLOAT8}, got {x.dtype}"
        )
    if layer is not None and x.ndim != 5:
        raise ValueError(
            f"with layer, {name} must have shape [layers, pages, page_size, K, H], got {x.shape}"
        )
    if layer is None and x.ndim != 4:
        hint = ": give layer for a pool with an axis of layers" * (x.ndim == 5)
        raise ValueError(f"{name} must have shape [pages, page_size, K, H], got {x.shape}{hint}")
    return x


def check_layer(layer: Any, pages: jax.Array) -> jax.Array | None:
    """On a device, one that is out of range becomes the number of layers."""
    if layer is None:
        return None
    if (shape := checks.integers("layer", layer).shape) != ():
        raise ValueError(f"layer must be one integer, got shape {shape}")
    count = pages.shape[0]
    if checks.on_host(layer):
        return checks.within("layer", layer, 0, count - 1)
    clamped = checks.within("layer", layer, -1, count)
    return jnp.where(clamped < 0, count, clamped)


def check_type(name: str, pages: jax.Array, rows_name: str, rows: jax.Array) -> None:
    if pages.dtype not in (rows.dtype, FLOAT8):
        raise TypeError(
            f"{name} must have the dtype of {rows_name}, {rows.dtype}, or be {FLOAT8}, "
            f"got {pages.dtype}"
        )


def check_scale(name: str, scale: Any, key_heads: int, dtype: DTypeLike) -> jax.Array:
    """The result is `[K]` or `[1]`."""
    x = checks.real(name, scale)
    if x.shape not in ((), (key_heads,)):
        raise ValueError(
            f"{name} must be a scalar or have shape [K] = ({key_heads},), got {x.shape}"
        )
    if checks.on_host(scale) and not np.isfinite(as_stored(scale, dtype)).all():
        raise ValueError(f"{name} must be finite in {np.dtype(dtype)}, got {scale}")
    return checks.with_rank(x.astype(dtype), 1)


def as_stored(scale: Any, dtype: DTypeLike) -> np.ndarray:
    """A scale on the host, rounded as the device will see it."""
    with np.errstate(over="ignore"):
        return np.asarray(scale).astype(dtype)
