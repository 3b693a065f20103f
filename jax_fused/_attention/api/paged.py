"""`paged_attention`: inference over a cache whose pages are read in place."""

import dataclasses
import functools
import math
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_fused._attention import fused, handlers, page_table, paths, problem
from jax_fused._attention.problem import Options
from jax_fused._core import checks, logits, sharding
from jax_fused._core.logits import WindowSize
from jax_fused._core.primitive import Arrays, Shapes, present
from jax_fused._ops.pad import resize_rows


@dataclasses.dataclass(frozen=True)
class PagedAttention(fused.FusedKernel, name="paged_attention"):
    """`key` and `value` are the pool, `[1, pages * page_size, K, H]`, which the batch shares.

    The page ids in `block_tables` and the lengths in `key_lengths` are clamped here.
    """

    page_size: int = dataclasses.field(kw_only=True)

    optional = frozenset({"lse"})

    def axes(self, name: str) -> str:
        return "b" if name == "block_tables" else super().axes(name)

    def argument(self, name: str) -> str | None:
        return f"{name}_pages" if name in ("key", "value") else super().argument(name)

    def all_results(self, x: Arrays) -> Shapes:
        rows = x["query"].shape[-3:-1]
        return {
            "output": ((*rows, x["value"].shape[-1]), x["query"].dtype),
            "lse": (rows, jnp.float32),
        }

    def through(self, attend: fused.Attend, x: Arrays) -> Arrays:
        query = jnp.broadcast_to(x["query"], self.batch(x) + x["query"].shape[-3:])
        return attend(self.options, _gathered(self.options, x | {"query": query}, self.page_size))

    def why_not_this_shard(self, x: Arrays) -> str | None:
        # The pool is shared, so its size doesn't count once for each sequence.
        sizes = handlers.sizes_of(x, self.batch(x))
        longest = max(sizes.queries, x["block_tables"].shape[-1] * self.page_size)
        rows = max(sizes.batch * sizes.heads * sizes.queries, math.prod(x["value"].shape[:-1]))
        if longest > fused.MAX_LENGTH or rows > fused.MAX_ROWS:
            return (
                "the fused kernel takes lengths up to 2^28, and both batch x heads x queries and "
                "pages x page_size x key heads up to 2^30"
            )
        return None

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        return handlers.forward(self.options, x, out, self.gpu, self.page_size)


def _gathered(options: Options, x: Arrays, page_size: int) -> Arrays:
    """The same problem with each sequence's keys and values copied out of the pool."""
    x = dict(x)
    ids = x.pop("block_tables")
    for name in ("key", "value"):
        x[name] = _gather(x[name], ids, page_size)
        if options.window.left is not None:
            # Pages behind the window may hold NaN, which a zero weight would not keep out.
            ahead = x["offset"][..., None, None, None] - logits.indices(
                x[name].shape[-3], -3, x[name].ndim
            )
            x[name] = jnp.where(ahead > options.window.left, 0, x[name])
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
    spec = PartitionSpec(*of_ids.spec[:-1], None, of_pool.spec[-2], None)
    mesh = sharding.mesh_of(map(jax.typeof, (pool, ids)))
    with jax.sharding.use_abstract_mesh(mesh):
        rows: jax.Array = jax.sharding.auto_axes(
            gather, axes=mesh.explicit_axes, out_sharding=spec
        )(pool, ids)
    return rows


def _attend(options: Options, page_size: int, implementation: Any, x: Arrays) -> Arrays:
    kernel = PagedAttention(options, implementation == "cuda", page_size=page_size)
    x = sharding.align(x, kernel.labelled(x))
    if implementation == "xla" or fused.why_unsuited(options, x):
        return paths.attend(
            options, _gathered(options, x, page_size), implementation, with_weights=False
        )
    out = kernel.bind(fused.with_padded_heads(x))
    return {"output": resize_rows(out["output"], x["value"].shape[-1]), "lse": out["lse"]}


def _refuse_derivative(*arguments: Any) -> NoReturn:
    raise TypeError(
        "paged_attention is for inference and has no derivative. Train with "
        "dot_product_attention, or pass implementation='xla', which copies the pages."
    )


_attend_without_derivative = jax.custom_jvp(_attend, nondiff_argnums=(0, 1, 2))
_attend_without_derivative.defjvp(_refuse_derivative)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _attend_to_pages(options: Options, implementation: Any, x: Arrays) -> Arrays:
    """`key` and `value` are still pages: flattening them outside `jit` would copy them."""
    page_size = x["key"].shape[1]
    pools = {
        name: checks.with_rank(jax.lax.collapse(x[name], 0, 2), x["query"].ndim)
        for name in ("key", "value")
    }
    attend = _attend if implementation == "xla" else _attend_without_derivative
    out: Arrays = attend(options, page_size, implementation, x | pools)
    return out


def _check_inputs(query: Any, key_pages: Any, value_pages: Any) -> Arrays:
    query = checks.main_array("query", query, "[*B, T, N, H]", rank=3)
    key = page_table.check_pages("key_pages", key_pages, "query", query)
    value = page_table.check_pages("value_pages", value_pages, "query", query)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"key_pages must be [pages, page_size, K, H] with the H of query {query.shape}, "
            f"got {key.shape}"
        )
    problem.check_groups("key_pages", query, key)
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            "value_pages must be [pages, page_size, K, Hv] with the first three sizes of "
            f"key_pages {key.shape}, got {value.shape}"
        )
    # Any sequence may use any page.
    key, value = (
        sharding.gathered("key_pages", key, [0, 1]),
        sharding.gathered("value_pages", value, [0, 1]),
    )
    return {"query": query, "key": key, "value": value}


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: WindowSize = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Literal["cuda", "xla"] | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> Any:
    """Causal attention of each sequence's newest tokens over a paged cache, for inference.

    Key `j` of sequence `b` is `key_pages[block_tables[b, j // page_size], j % page_size]`. Write
    the new tokens' keys and values with `append_pages` first. Slots and table entries past a
    sequence's end, or wholly behind its window, may hold anything. Only `implementation="xla"` has
    derivatives. The keywords not listed here are those of `dot_product_attention`.

    Args:
      query: `[*B, T, N, H]`: each sequence's last `T` positions. Those before position 0 see no
        key, so a length of 0 marks an idle row.
      key_pages: `[pages, page_size, K, H]`, with any page size.
      value_pages: `[pages, page_size, K, Hv]`.
      block_tables: integers `[*B, max_pages]`: each sequence's pages, in order.
      seq_lengths: integers `[*B]`, counting the new tokens.
      query_seq_lengths: integers `[*B]`: how many of the `T` rows are new tokens, which mixes
        prefill with decoding. Later rows get zeros.

    Returns:
      The output `[*B, T, N, Hv]`. With `return_residual`, a pair of that and the log-sum-exp
      `[*B, T, N]`.
    """
    return_residual = checks.flag("return_residual", return_residual)
    x = _check_inputs(query, key_pages, value_pages)
    reach = logits.check_window(True, local_window_size).left
    table = page_table.check(
        block_tables, seq_lengths, query_seq_lengths, x["key"], x["query"], reach
    )
    options, terms = problem.check_options(
        x["query"],
        table.capacity,
        scale=scale,
        is_causal=True,
        local_window_size=local_window_size,
        alibi_slopes=alibi_slopes,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        precision=precision,
    )
    lengths = jnp.minimum(table.lengths, table.capacity)
    new_lengths = x["query"].shape[-3] if table.new_lengths is None else table.new_lengths
    x |= terms | present(
        offset=lengths - new_lengths,
        key_lengths=lengths,
        query_lengths=table.new_lengths,
        block_tables=table.ids,
    )
    problem.check_implementation(implementation)
    out = _attend_to_pages(options, implementation, x)
    return (out["output"], out["lse"]) if return_residual else out["output"]
