"""Checks how a cache stores its entries: the pages' type, layers and scales."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused._attention.api import arguments
from jax_fused._core import checks, sharding
from jax_fused._core.primitive import Arrays

FLOAT8 = np.dtype(jnp.float8_e4m3fn)


class PoolShape(NamedTuple):
    layers: int  # 1 without that axis
    pages: int
    page_size: int
    heads: int
    size: int

    @classmethod
    def of(cls, pool: jax.Array, heads_first: bool = False) -> "PoolShape":
        layers, pages, first, second, size = (1, *pool.shape)[-5:]
        return cls(layers, pages, *((second, first) if heads_first else (first, second)), size)


def axes_of_pool(heads_first: bool, size: str = "H", has_layers: bool = False) -> str:
    """For messages."""
    page = "K, page_size" if heads_first else "page_size, K"
    return f"[{'layers, ' * has_layers}pages, {page}, {size}]"


def check_inputs(
    query: Any, pools: dict[str, Any], layer: Any, heads_first: bool = False, suffix: str = "_pages"
) -> Arrays:
    """`pools` has `key`, and `value` unless that isn't read. Their arguments end in `suffix`."""
    query, name = checks.main_array("query", query, "[*B, T, N, H]", rank=3), f"key{suffix}"
    pools = {
        own: check_pages(own + suffix, pool, layer, heads_first) for own, pool in pools.items()
    }
    key, value = pools["key"], pools.get("value", pools["key"])
    check_type(name, key, "query", query)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"{name} must be {axes_of_pool(heads_first)} with the H of query {query.shape}, "
            f"got {key.shape}"
        )
    arguments.check_groups(name, query.shape[-2], key, -2 - heads_first)
    if value.dtype != key.dtype:
        raise TypeError(
            f"value_pages must have the dtype of {name}, {key.dtype}, got {value.dtype}"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value_pages must be {axes_of_pool(heads_first, 'Hv')} with all but the last size of "
            f"{name} {key.shape}, got {value.shape}"
        )
    return {"query": query} | {
        own: with_whole_pages(own + suffix, pool, heads_first) for own, pool in pools.items()
    }


def with_whole_pages(name: str, pool: jax.Array, heads_first: bool) -> jax.Array:
    """Any sequence may use any page, so devices can share out only the heads."""
    heads = pool.ndim - 2 - heads_first
    return sharding.gathered(name, pool, [axis for axis in range(pool.ndim - 1) if axis != heads])


def as_operand(pool: jax.Array, rank: int, heads_first: bool = False) -> jax.Array:
    """`[1, ..., rows, K, H]`, or `[1, ..., pages, K, page_size, H]`, for queries of this rank.

    Outside `jit` this would copy the pool.
    """
    merged = jax.lax.collapse(pool, 0, pool.ndim - 2 - heads_first)
    return checks.with_rank(merged, rank + heads_first)


def check_pages(name: str, pages: Any, layer: Any, heads_first: bool) -> jax.Array:
    x = checks.array(name, pages)
    if x.dtype not in (*checks.FLOATS, FLOAT8):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64 or {FLOAT8}, got {x.dtype}"
        )
    axes = axes_of_pool(heads_first, has_layers=layer is not None)
    if layer is not None and x.ndim != 5:
        raise ValueError(f"with layer, {name} must have shape {axes}, got {x.shape}")
    if layer is None and x.ndim != 4:
        hint = ": give layer for a pool with an axis of layers" * (x.ndim == 5)
        raise ValueError(f"{name} must have shape {axes}, got {x.shape}{hint}")
    return x


def check_layer(layer: Any, layers: int) -> jax.Array | None:
    """On a device, it may be out of range."""
    if layer is None:
        return None
    if (shape := checks.integers("layer", layer).shape) != ():
        raise ValueError(f"layer must be one integer, got shape {shape}")
    return checks.unclamped("layer", layer, layers - 1)


def check_type(name: str, pages: jax.Array, rows_name: str, rows: jax.Array) -> None:
    if pages.dtype not in (rows.dtype, FLOAT8):
        raise TypeError(
            f"{name} must have the dtype of {rows_name}, {rows.dtype}, or be {FLOAT8}, "
            f"got {pages.dtype}"
        )


def check_scale(
    name: str,
    scale: Any,
    key_heads: int,
    dtype: DTypeLike,
    each_token: tuple[int, ...],
    axes: str,
) -> jax.Array:
    """The result is `[K]` or `[1]`, or has the shape `each_token`, which `axes` describes."""
    x = checks.real(name, scale)
    if x.shape not in ((), (key_heads,), each_token):
        raise ValueError(
            f"{name} must be a scalar, or have shape [K] = ({key_heads},) or {axes} = "
            f"{each_token}, got {x.shape}"
        )
    # The scale of a slot or a row that isn't in use may be anything.
    if x.ndim < 2 and checks.on_host(scale) and not np.isfinite(as_stored(scale, dtype)).all():
        raise ValueError(f"{name} must be finite in {np.dtype(dtype)}, got {scale}")
    return checks.with_rank(x.astype(dtype), 1)


def as_stored(scale: Any, dtype: DTypeLike) -> np.ndarray:
    """A scale on the host, rounded as the device will see it."""
    with np.errstate(over="ignore"):
        return np.asarray(scale).astype(dtype)
