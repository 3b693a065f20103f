"""`paged_attention`: inference over a cache whose pages are read in place."""

import dataclasses
import functools
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention import dispatch
from jax_fused._attention.api import arguments, page_table
from jax_fused._attention.problem import Options
from jax_fused._core import checks, logits, sharding
from jax_fused._core.logits import WindowSize
from jax_fused._core.primitive import Arrays, present


def _attend(options: Options, implementation: Any, x: Arrays) -> Arrays:
    return dispatch.attend(options, x, implementation)


def _refuse_derivative(*arguments: Any) -> NoReturn:
    raise TypeError(
        "paged_attention is for inference and has no derivative. Train with "
        "dot_product_attention, or pass implementation='xla', which copies the pages."
    )


_attend_without_derivative = jax.custom_jvp(_attend, nondiff_argnums=(0, 1))
_attend_without_derivative.defjvp(_refuse_derivative)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _attend_to_pages(options: Options, implementation: Any, x: Arrays) -> Arrays:
    """`key` and `value` are still pages: flattening them outside `jit` would copy them."""
    options = dataclasses.replace(options, page_size=x["key"].shape[1])
    pools = {
        name: checks.with_rank(jax.lax.collapse(x[name], 0, 2), x["query"].ndim)
        for name in ("key", "value")
    }
    attend = _attend if implementation == "xla" else _attend_without_derivative
    out: Arrays = attend(options, implementation, x | pools)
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
    arguments.check_groups("key_pages", query, key)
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
    options, terms = arguments.check_options(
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
    dispatch.check_implementation(implementation)
    out = _attend_to_pages(options, implementation, x)
    return (out["output"], out["lse"]) if return_residual else out["output"]
