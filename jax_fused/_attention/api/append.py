"""`append_pages`."""

import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.api import page_format, page_table
from jax_fused._attention.api.page_format import PoolShape
from jax_fused._attention.appending import Append
from jax_fused._core import checks
from jax_fused._core.primitive import Arrays, present


@overload
def append_pages(
    pages: ArrayLike,
    new: ArrayLike,
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    heads_first: bool = False,
) -> jax.Array: ...


@overload
def append_pages(
    pages: tuple[ArrayLike, ...],
    new: tuple[ArrayLike, ...],
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | tuple[ArrayLike | None, ...] | None = None,
    layer: ArrayLike | None = None,
    heads_first: bool = False,
) -> tuple[jax.Array, ...]: ...


def append_pages(
    pages: ArrayLike | tuple[ArrayLike, ...],
    new: ArrayLike | tuple[ArrayLike, ...],
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | tuple[ArrayLike | None, ...] | None = None,
    layer: ArrayLike | None = None,
    heads_first: bool = False,
) -> jax.Array | tuple[jax.Array, ...]:
    """Writes each sequence's newest keys or values where `paged_attention` will read them.

    It takes the tables and lengths of the `paged_attention` call that follows, and works in place
    when `pages` is donated. A token whose position, page id or layer is out of range on the device
    is written nowhere. No two tokens of one call may share a slot.

    `pages`, `new` and `scale` may be tuples with an entry for each pool. The pools have the same
    pages, and those with equally many heads are written in one launch.

    Args:
      pages: `[pages, page_size, K, H]`, of the type of `new` or `float8_e4m3fn`. With `scale`, of
        any float type.
      new: `[*B, T, K, H]`: each sequence's last `T` positions. With `cu_seqlens`, `[total, K, H]`.
        It is of a float type, or of the pages' own.
      block_tables: integers `[*B, max_pages]`: each sequence's pages, in order.
      seq_lengths: integers `[*B]`, counting the new tokens.
      query_seq_lengths: integers `[*B]`: how many of the `T` rows are new tokens. Later rows
        write nothing.
      cu_seqlens: `[B + 1]` offsets of sequences laid end to end, from 0. Rows from the last offset
        on write nothing.
      scale: a scalar, `[K]`, or one for each token, shaped like `new` with `H = 1`. `new` is
        divided by it in float32 (float64 for float64). What is scaled or converted saturates at the
        greatest finite number of the pages' type. NaN stays NaN, and an infinity stays one, or
        becomes NaN in a type that has none. In a tuple, None leaves its pool unscaled.
      layer: an integer, traced or not. Every pool then has a leading axis of layers, and this layer
        is written.
      heads_first: every pool is `[pages, K, page_size, H]`. `new` is as above.

    Returns:
      The updated pages, as a tuple if they came as one.
    """
    written: jax.Array | tuple[jax.Array, ...] = append(False, **locals())
    return written


def append(
    is_plain: bool,
    /,
    *,
    pages: Any,
    new: Any,
    block_tables: Any,
    seq_lengths: Any,
    query_seq_lengths: Any,
    cu_seqlens: Any,
    scale: Any,
    layer: Any,
    heads_first: Any,
) -> Any:
    heads_first, is_tuple = checks.flag("heads_first", heads_first), isinstance(pages, tuple)
    given = _by_pool(pages, new, scale) if is_tuple else {"": (pages, new, scale)}
    pools = [_check_pool(label, *own, layer, heads_first) for label, own in given.items()]
    _check_alike(pools, heads_first)
    shape, rows = PoolShape.of(pools[0]["pages"], heads_first), pools[0]["new"]
    page_table.check_rows("new", rows, cu_seqlens, "K")
    table = page_table.check(
        block_tables, seq_lengths, query_seq_lengths, cu_seqlens, shape, rows, reach=0
    )
    places = present(
        ids=table.ids,
        lengths=table.lengths,
        new_lengths=table.new_lengths,
        starts=table.starts,
        layer=page_format.check_layer(layer, shape.layers),
    )
    written = _append(is_plain, heads_first, pools, places)
    return tuple(written) if is_tuple else written[0]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _append(
    is_plain: bool, heads_first: bool, pools: Sequence[Arrays], places: Arrays
) -> list[jax.Array]:
    written = [pool["pages"] for pool in pools]
    # A mesh splits all the pools of one primitive alike, which needs equally many heads.
    groups: dict[int, list[int]] = {}
    for index, pool in enumerate(pools):
        if not any(array.size == 0 for array in (*pool.values(), places["ids"])):
            groups.setdefault(pool["new"].shape[-2], []).append(index)
    for group in groups.values():
        kernel = Append(
            len(group), heads_first, "layer" in places, places["ids"].ndim - 1, "starts" in places
        )
        x = {f"{name}_{at}": a for at, i in enumerate(group) for name, a in pools[i].items()}
        x = dict(sorted(x.items(), key=lambda item: not item[0].startswith("pages"))) | places
        out = kernel.plain(x) if is_plain else kernel.bind(kernel.aligned(x))
        for index, pages in zip(group, out.values(), strict=True):
            own = jax.typeof(written[index]).sharding
            is_moved = own.spec != jax.typeof(pages).sharding.spec and not own.mesh.empty
            written[index] = jax.sharding.reshard(pages, own) if is_moved else pages
    return written


def _by_pool(pages: tuple[Any, ...], new: Any, scale: Any) -> dict[str, tuple[Any, Any, Any]]:
    """Each pool's three arguments, by what follows their names in messages."""
    if not pages:
        raise ValueError("pages must hold at least one pool, got an empty tuple")
    scale = scale if isinstance(scale, tuple) else (scale,) * len(pages)
    for name, own in (("new", new), ("scale", scale)):
        if not isinstance(own, tuple) or len(own) != len(pages):
            came = f"{len(own)} entries" if isinstance(own, tuple) else type(own).__name__
            raise ValueError(
                f"{name} must be a tuple with an entry for each of the {len(pages)} pools in "
                f"pages, got {came}"
            )
    return {f"[{i}]": own for i, own in enumerate(zip(pages, new, scale, strict=True))}


def _check_pool(
    label: str, pages: Any, new: Any, scale: Any, layer: Any, heads_first: bool
) -> Arrays:
    of_pages, of_new = f"pages{label}", f"new{label}"
    pages = page_format.check_pages(of_pages, pages, layer, heads_first)
    new = checks.array(of_new, new)
    # Entries that are quantised already may be moved from one cache to another.
    if new.dtype != pages.dtype or new.ndim < 3:
        new = checks.main_array(of_new, new, "[*B, T, K, H]", rank=3)
    if scale is None:
        page_format.check_type(of_pages, pages, of_new, new)
    if new.shape[-2:] != PoolShape.of(pages, heads_first)[-2:]:
        raise ValueError(
            f"{of_new} must be [*B, T, K, H] with the K and H of {of_pages} {pages.shape}, which "
            f"is {page_format.axes_of_pool(heads_first, has_layers=layer is not None)}, "
            f"got {new.shape}"
        )
    divisor = None if scale is None else _check_scale(f"scale{label}", scale, new)
    return present(pages=pages, new=new, scale=divisor)


def _check_scale(name: str, scale: Any, new: jax.Array) -> jax.Array:
    real, each_token = checks.compute_dtype(new.dtype), (*new.shape[:-1], 1)
    x = page_format.check_scale(name, scale, new.shape[-2], real, each_token, "[*B, T, K, 1]")
    if x.ndim > 1:
        return x
    least = jnp.finfo(real).tiny  # XLA may flush anything less to zero.
    if checks.on_host(scale) and (abs(page_format.as_stored(scale, real)) < least).any():
        raise ValueError(f"{name} must not be zero or subnormal in {real}, got {scale}")
    return checks.with_rank(x[:, None], new.ndim)


def _check_alike(pools: Sequence[Arrays], heads_first: bool) -> None:
    first = pools[0]
    for index, pool in enumerate(pools):
        ours, theirs = (PoolShape.of(own["pages"], heads_first) for own in (pool, first))
        if ours[:3] != theirs[:3]:
            raise ValueError(
                f"pages[{index}] must have the layers, pages and page_size of pages[0] "
                f"{first['pages'].shape}, got {pool['pages'].shape}"
            )
        if pool["new"].shape[:-2] != first["new"].shape[:-2]:
            raise ValueError(
                f"new[{index}] must have the tokens of new[0] {first['new'].shape}, "
                f"got {pool['new'].shape}"
            )
