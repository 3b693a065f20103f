"""The primitive of `append_pages`, whose kernel is ffi/kernels/append."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._attention import packing
from jax_fused._attention.api.page_format import FLOAT8, PoolShape
from jax_fused._attention.api.page_table import PageTable, capacity_of
from jax_fused._core import broadcast, checks, custom_call, extension, logits
from jax_fused._core.primitive import Arrays, Kernel, Shapes
from jax_fused._core.target import Target

_MOST_ENTRIES = 1 << 30  # on any axis that the kernel counts


@dataclasses.dataclass(frozen=True)
class Append(Kernel, name="append_pages"):
    """Pool `i` has the operands `pages_i`, `new_i` and perhaps `scale_i`, all for as many heads.

    The other operands are the arrays of a `PageTable`, and `layer`.
    """

    pools: int
    heads_first: bool
    has_layers: bool
    sequence_axes: int  # of the tables
    is_ragged: bool  # The new rows then lack that axis.

    whole = "lpsbthw"

    def axes(self, name: str) -> str:
        of_sequences, kind = "b" * self.sequence_axes, name.rstrip("0123456789_")
        if kind == "pages":
            return "l" * self.has_layers + ("pnsh" if self.heads_first else "psnh")
        if kind in ("new", "scale"):
            return "tnh" if self.is_ragged else of_sequences + "tnh"
        return {"ids": of_sequences + "w", "starts": "w", "layer": ""}.get(kind, of_sequences)

    def results(self, x: Arrays) -> Shapes:
        names = [f"pages_{index}" for index in range(self.pools)]
        return {name: (self.trailing(name, x[name]), x[name].dtype) for name in names}

    def plain(self, x: Arrays) -> Arrays:
        if not (batch := self.batch(x)):
            return self._of_one_example(x)
        mapped = {name: array for name, array in x.items() if array.shape[0] == batch[0]}
        shared = {name: array[0] for name, array in x.items() if name not in mapped}
        return jax.vmap(lambda own: self.plain(own | shared))(mapped)

    def lower(self, x: Arrays, target: Target) -> Arrays:
        if any(a.dtype == jnp.float64 or checks.is_symbolic(a.shape) for a in x.values()):
            return self.plain(x)
        counted = x["ids"].size, math.prod(self.batch(x)) * math.prod(x["new_0"].shape[:-2])
        return self.plain(x) if max(counted) > _MOST_ENTRIES else super().lower(x, target)

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        batch, most = self.batch(x), extension.module().max_appended_pools
        rank, sequences = len(batch), x["ids"].shape[len(batch) : -1]

        def flat(name: str, full: tuple[int, ...]) -> jax.Array | None:
            """With its first own axes broadcast to `full`, and merged."""
            if name not in x:
                return None
            array = broadcast.indexable(x[name], batch)
            rest = array.shape[rank + len(full) :]
            array = jnp.broadcast_to(array, (*array.shape[:rank], *full, *rest))
            return array.reshape(*array.shape[:rank], -1, *rest)

        def rows_and_scale(index: int) -> list[jax.Array | None]:
            tokens, name = x[f"new_{index}"].shape[rank:-2], f"scale_{index}"
            scale = flat(name, x[name].shape[rank:-2]) if name in x else None
            return [flat(f"new_{index}", tokens), None if scale is None else scale[..., 0]]

        places = [flat(name, sequences) for name in ("ids", "lengths", "new_lengths")]
        places += [
            broadcast.indexable(x[n], batch) if n in x else None for n in ("starts", "layer")
        ]
        written: Arrays = {}
        for first in range(0, self.pools, most):
            indices = range(first, min(first + most, self.pools))
            pools = {
                name: jnp.broadcast_to(x[name], out[name].shape).reshape(
                    *batch, -1, *x[name].shape[-4:]
                )
                for name in (f"pages_{index}" for index in indices)
            }
            written |= custom_call.call(
                "append_pages",
                [*pools.values(), *(a for i in indices for a in rows_and_scale(i)), *places],
                {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in pools.items()},
                in_place=len(pools),
                heads_first=self.heads_first,
            )
        return {name: written[name].reshape(like.shape) for name, like in out.items()}

    def _of_one_example(self, x: Arrays) -> Arrays:
        pool, rows = PoolShape.of(x["pages_0"], self.heads_first), x["new_0"].shape[-3]
        table = PageTable(
            x["ids"],
            jnp.maximum(x["lengths"], 0),
            x.get("new_lengths"),
            x.get("starts"),
            capacity_of(x["ids"].shape[-1], pool.page_size),
        )
        locate = _locate_padded if table.starts is None else _locate_ragged
        page, position, is_new = locate(table, rows, pool.page_size)
        is_live = is_new & (position >= 0) & (position < table.capacity) & (page >= 0)
        layer = [jnp.where(x["layer"] < 0, pool.layers, x["layer"])] if self.has_layers else []
        places = (*layer, jnp.where(is_live, page, pool.pages), position % pool.page_size)
        out = {}
        for index in range(self.pools):
            pages, new, scale = x[f"pages_{index}"], x[f"new_{index}"], x.get(f"scale_{index}")
            if scale is not None or new.dtype != pages.dtype:
                new = _quantised(new, scale, pages.dtype)
            write = _write_float8 if pages.dtype == FLOAT8 else _write
            out[f"pages_{index}"] = write(self.heads_first, pages, new, *places)
        return out


def _write(heads_first: bool, pages: jax.Array, new: jax.Array, *places: jax.Array) -> jax.Array:
    sharding = jax.typeof(pages).sharding
    return pages.at[(*places[:-1], *[slice(None)] * heads_first, places[-1])].set(
        new,
        mode="drop",
        unique_indices=True,  # or JAX's derivative settles ties in an unsharded array
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _write_float8(heads_first: bool, *arrays: jax.Array) -> jax.Array:
    """On a CPU, XLA would convert the whole pool to float16 and back. Bytes it merely copies."""
    write = functools.partial(_write, heads_first)

    def as_bytes(pages: jax.Array, new: jax.Array, *places: jax.Array) -> jax.Array:
        return write(pages.view(jnp.uint8), new.view(jnp.uint8), *places).view(pages.dtype)

    written: jax.Array = jax.lax.platform_dependent(*arrays, cpu=as_bytes, default=write)
    return written


@_write_float8.defjvp
def _tangent_of_float8(heads_first: bool, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_write, heads_first), primals, tangents)


def _quantised(new: jax.Array, scale: jax.Array | None, dtype: Any) -> jax.Array:
    compute = checks.compute_dtype(new.dtype)
    wide = new.astype(compute)
    is_infinite = jnp.isinf(wide)
    if scale is not None:
        # A head of zeros that is measured on the device gets a scale of 0, and mustn't become NaN.
        is_blank = (wide == 0) & (scale == 0)
        # XLA would multiply by the reciprocal of a mere broadcast, which rounds differently.
        wide /= jnp.where(jnp.isnan(wide) | is_blank, 1, scale)
    most = min(float(jnp.finfo(dtype).max), float(jnp.finfo(compute).max))
    infinity = jnp.nan if dtype == FLOAT8 else wide
    return jnp.where(is_infinite, infinity, jnp.clip(wide, -most, most)).astype(dtype)


# Each gives every row's page and position, and whether the row is a new token.


def _locate_padded(table: PageTable, rows: int, page_size: int) -> tuple[jax.Array, ...]:
    counts = table.new_tokens(rows)
    new_lengths: Any = rows if counts is None else counts[..., None]
    token = logits.indices(rows, -1, table.ids.ndim)
    position = table.lengths[..., None] - new_lengths + token
    page = jnp.take_along_axis(table.ids, position // page_size, -1, mode="clip")
    return page, position, token < new_lengths


def _locate_ragged(table: PageTable, rows: int, page_size: int) -> tuple[jax.Array, ...]:
    sequence, position = packing.numbering(table.ragged_operands(table.lengths), "query", rows)
    page = table.ids.at[sequence, position // page_size].get(mode="clip")
    return page, position, sequence < table.ids.shape[0]
