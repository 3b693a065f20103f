"""How the plain back ends copy keys and values out of a pool."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fused._attention.layout import ROW_SCALES
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.problem import Options, reach_of_table
from jax_fused._core import logits, sharding
from jax_fused._core.sharding import Arrays

_OF_RAGGED_QUERIES = ("query_starts", "sequence_offsets", "sequence_lengths", "sequence_tables")


def keys_and_values(
    options: Options, x: Arrays, read: Callable[[str], jax.Array], dtype: DTypeLike
) -> Arrays:
    """Some rows of each, times their own scales. `read` takes those rows from a named operand."""

    def entries(name: str, scales: str) -> jax.Array:
        if scales not in x:
            return read(name).astype(dtype)
        return (read(name).astype(x[scales].dtype) * read(scales)).astype(dtype)

    key, size = entries("key", "key_row_scales"), options.value_size
    if size and Operands(x).value_row_scales is None:
        return {"key": key, "value": key[..., :size]}
    return {"key": key, "value": entries("value", "value_row_scales")[..., : size or None]}


def gathered(options: Options, x: Arrays) -> Arrays:
    """The same problem with each sequence's keys and values copied out of the pool.

    They then have the query's type, but are still to be multiplied by their heads' scales. Those
    that lie in no page are zeros, and are marked in `missing_keys`.
    """
    if Operands(x).block_tables is None:
        return x
    x = dict(x)
    ids = x.pop("block_tables")
    page_size, count = options.page_size, x["key"].shape[-3] // max(options.page_size, 1)
    capacity = ids.shape[-1] * page_size
    beyond = reach_of_table(capacity, x["query"].shape[-3]) - capacity
    is_missing = jnp.broadcast_to(((ids < 0) | (ids >= count))[..., None], (*ids.shape, page_size))
    widths = [(0, 0)] * (ids.ndim - 1) + [(0, beyond)]
    is_missing = jnp.pad(jax.lax.collapse(is_missing, ids.ndim - 1), widths, constant_values=True)
    x["missing_keys"] = is_missing

    def read(name: str) -> jax.Array:
        rows = _gather(x[name], ids, page_size)
        rows = rows.astype(x["query"].dtype) if rows.dtype.itemsize == 1 else rows
        return jnp.where(is_missing[..., None, None], 0, jnp.pad(rows, [*widths, (0, 0), (0, 0)]))

    rest = {name: a for name, a in x.items() if name not in ROW_SCALES}
    return rest | keys_and_values(options, x, read, x["query"].dtype)


def within_reach(options: Options, x: Arrays) -> Arrays:
    """For a device that has only some of the queries, and so fewer keys beyond the table: moves
    queries that all stand beyond it back to its end."""
    for tables, offsets in (("block_tables", "offset"), ("sequence_tables", "sequence_offsets")):
        if tables in x:
            capacity = min(x[tables].shape[-1] * options.page_size, logits.MAX_OFFSET)
            return x | {offsets: jnp.minimum(x[offsets], capacity)}
    return x


def _gather(pool: jax.Array, ids: jax.Array, page_size: int) -> jax.Array:
    def gather(pool: jax.Array, ids: jax.Array) -> jax.Array:
        count = pool.shape[-3] // max(page_size, 1)
        pages = pool.reshape(*pool.shape[:-3], count, page_size, *pool.shape[-2:])
        ids = ids.clip(0, count - 1)[..., None, None, None]
        rows = jnp.take_along_axis(pages, ids, -4, mode="promise_in_bounds")
        return jax.lax.collapse(rows, rows.ndim - 4, rows.ndim - 2)

    of_pool, of_ids = jax.typeof(pool).sharding, jax.typeof(ids).sharding
    if not any((*of_pool.spec, *of_ids.spec)):
        return gather(pool, ids)
    # On an explicit mesh, JAX wants to be told a gather's sharding.
    spec = jax.P(*of_ids.spec[:-1], None, of_pool.spec[-2], None)
    mesh = sharding.mesh_of(map(jax.typeof, (pool, ids)))
    with jax.sharding.use_abstract_mesh(mesh):
        rows: jax.Array = jax.sharding.auto_axes(
            gather, axes=mesh.explicit_axes, out_sharding=spec
        )(pool, ids)
    return rows


def as_batch(x: Arrays) -> Arrays:
    """Ragged queries as one more batch axis, on which each sequence has all the rows.

    No row moves, as the longest sequence could need them all. Those of other sequences are zero.
    """
    if not Operands(x).is_ragged:
        return x

    def with_sequences(name: str, array: jax.Array) -> jax.Array:
        if name.startswith("rule_") and operand(name).axes == "nb" and array.shape[-1] > 1:
            return array[..., :-1].mT[..., None]
        return jnp.expand_dims(array, array.ndim - len(operand(name).axes))

    batch = {
        name: with_sequences(name, a) for name, a in x.items() if name not in _OF_RAGGED_QUERIES
    }
    firsts, is_own = x["query_starts"][..., :-2], _owners(x)
    return batch | {
        "query": jnp.where(is_own[..., None, None], batch["query"], 0),
        "mask": is_own[..., None, :, None],
        "first_query": firsts,
        "offset": x["sequence_offsets"][..., :-1] - firsts,
        "key_lengths": x["sequence_lengths"][..., :-1],
        "block_tables": x["sequence_tables"],
    }


def as_ragged(out: Arrays, x: Arrays) -> Arrays:
    """The results for the operands `x`, from those for `as_batch(x)`."""
    if not Operands(x).is_ragged:
        return out
    is_own = _owners(x)

    def own_rows(name: str, fill: float) -> jax.Array:
        others = tuple(range(1 - len(operand(name).axes), 0))
        is_taken, axis = jnp.expand_dims(is_own, others), is_own.ndim - 2
        return jnp.where(is_taken.any(axis), jnp.where(is_taken, out[name], 0).sum(axis), fill)

    fills = {"output": 0.0} | dict.fromkeys(("lse", "split_lse", "max_logit"), -jnp.inf)
    return {name: own_rows(name, fill) for name, fill in fills.items() if name in out}


def _owners(x: Arrays) -> jax.Array:
    """`[..., B, total]`: whether a row is among a sequence's queries."""
    starts = x["query_starts"][..., None]
    row = logits.indices(x["query"].shape[-3], -1, starts.ndim)
    return (starts[..., :-2, :] <= row) & (row < starts[..., 1:-1, :])
