"""`paged_attention`: inference over a cache whose pages are read in place."""

import dataclasses
import functools
import itertools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention import dispatch
from jax_fused._attention.api import arguments, key_lists, page_format, page_table, results
from jax_fused._attention.api.page_format import PoolShape
from jax_fused._attention.layout import DEFAULT, LIKE_KEYS, ROW_SCALES, Layout
from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Options, reach_of_table
from jax_fused._attention.rules import bounds
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._attention.rules.trace import MaskMod, ScoreMod
from jax_fused._core import checks, logits
from jax_fused._core.eager import compiled_when_eager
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
    """The pools still have the caller's shapes."""
    rank, heads_first = x["query"].ndim, options.layout.keys_heads_first
    pools = {n: page_format.as_operand(x[n], rank, heads_first) for n in LIKE_KEYS if n in x}
    pools.setdefault("value", pools["key"])
    attend = _attend if implementation == "xla" else _attend_without_derivative
    out: Arrays = attend(options, implementation, x | pools)
    return out


def _check_scales(key_scale: Any, value_scale: Any, x: Arrays, heads_first: bool) -> Arrays:
    query, key = x["query"], x["key"]
    key_heads, real = PoolShape.of(key, heads_first).heads, checks.compute_dtype(query.dtype)
    each_token = (*key.shape[:-1], 1)
    axes = page_format.axes_of_pool(heads_first, "1", has_layers=key.ndim == 5)
    scales = {}
    for role, scale in present(key=key_scale, value=value_scale).items():
        name = f"{role}_scale"
        own = page_format.check_scale(name, scale, key_heads, real, each_token, axes)
        if own.ndim > 1:
            scales[f"{role}_row_scales"] = page_format.with_whole_pages(name, own, heads_first)
            continue
        if own.size > 1:
            own = jax.lax.collapse(jnp.tile(own[:, None], (1, query.shape[-2] // key_heads)), 0)
        scales[f"{role}_scales"] = checks.with_rank(own[:, None, None], query.ndim)
    if value_scale is None and Operands(x).value is None:
        # A latent cache's values are the same stored numbers as its keys.
        return scales | present(value_scales=scales.get("key_scales"))
    # The kernels take a pool of scales for both, or for neither.
    for name, other in itertools.permutations(ROW_SCALES):
        if name in scales and other not in scales:
            scales[other] = jnp.ones_like(scales[name])
    return scales


@results.typed_by_flags
@compiled_when_eager
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    is_causal: bool = True,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
    scale: ArrayLike | None = None,
    local_window_size: WindowSize = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_residual: bool = False,
    implementation: arguments.Implementation = None,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    layer: ArrayLike | None = None,
    return_max_logit: bool = False,
    key_indices: ArrayLike | None = None,
    block_size: int | tuple[int, int] = 1,
    return_key_weights: bool = False,
    heads_first: bool = False,
) -> results.Results:
    """Attention of each sequence's newest tokens over a paged cache, for inference.

    Key `j` of sequence `b` is `key_pages[block_tables[b, j // page_size], j % page_size]`. Write
    the new tokens' keys and values with `append_pages` first. Slots and table entries past a
    sequence's end, or wholly behind its window, may hold anything. A key whose entry names no page,
    or that lies beyond the table, reads as NaN for the rows that see it. Leading pages that
    sequences share are found from the tables, and read once. Only `implementation="xla"` has
    derivatives. The keywords not listed here are those of `dot_product_attention`.

    Args:
      query: `[*B, T, N, H]`: each sequence's last `T` positions. Under causality those before
        position 0 see no key, and a length of 0 marks an idle row. With `cu_seqlens`,
        `[total, N, H]`.
      key_pages: `[pages, page_size, K, H]`, with any page size, of the query's type or
        `float8_e4m3fn`.
      value_pages: `[pages, page_size, K, Hv]`, of the keys' type. None for a latent cache.
      block_tables: integers `[*B, max_pages]`: each sequence's pages, in order.
      seq_lengths: integers `[*B]`, counting the new tokens.
      query_seq_lengths: integers `[*B]`: how many of the `T` rows are new tokens, at most
        `seq_lengths`. Later rows get zeros.
      cu_seqlens: in place of `query_seq_lengths`, `[B + 1]` offsets of queries that are laid end to
        end, which mixes prefill with decoding without padding. `*B` is then `B`. The offsets, the
        rows past them, a rule's `batch` and `alibi_slopes` are as in `packed_attention`.
      is_causal: false lets every query see its whole sequence.
      key_scale: a scalar, `[K]`, or a float32 pool `[pages, page_size, K, 1]` with one for each
        token, traced or not. A true key is the stored one times this, in pages of any type.
      value_scale: the same for the values. A latent cache's default is `key_scale`.
      value_size: with `value_pages=None`, the values are the keys' first `value_size` entries,
        from 1 to `H` of them.
      reproducible: a decoded token's bits then don't depend on the rest of the batch, the batch's
        size or the table's width. `implementation="xla"` can't promise that, and ignores it.
      layer: an integer, traced or not. Every pool then has a leading axis of layers, and
        this layer is read, with no copy. A traced one that is out of range names no page.
      key_indices: `[*B, T, K or 1, C]` or `[total, K or 1, C]`, which count positions within the
        sequence. `block_size` is then `(1, keys)`, and `reproducible` needs the fused kernels.
      heads_first: every pool is `[pages, K, page_size, H]`. The query and the results are as above.

    Returns:
      The output `[*B, T, N, Hv]` or `[total, N, Hv]`, in the query's type. With `return_residual`,
      a pair of that and the log-sum-exp, which lacks the last axis. With `return_max_logit`, the
      greatest logits follow in that shape too, and with `return_key_weights` the lists' weights.
    """
    shared = arguments.shared(locals()) | {"query_seq_lengths": None}  # The table takes those.
    wanted = results.wanted(return_residual, return_max_logit, return_key_weights)
    key_lists.require_single_queries("paged_attention", block_size)
    heads_first = checks.flag("heads_first", heads_first)
    pools = {"key": key_pages} | present(value=value_pages)
    x = page_format.check_inputs(query, pools, layer, heads_first)
    pool = PoolShape.of(x["key"], heads_first)
    value_size = arguments.check_value_size(value_size, x["key"], value_pages, "_pages")
    page_table.check_rows("query", x["query"], cu_seqlens, "N")
    reach = logits.check_window(is_causal, local_window_size).left
    table = page_table.check(
        block_tables, seq_lengths, query_seq_lengths, cu_seqlens, pool, x["query"], reach
    )
    if (layer := page_format.check_layer(layer, pool.layers)) is not None:
        table = table.in_layer(layer, pool)
    options, others = arguments.check_options(x["query"], table.capacity, pool.heads, **shared)
    options = dataclasses.replace(
        options,
        page_size=pool.page_size,
        value_size=value_size,
        layout=Layout(keys_heads_first=True, is_paged=True) if heads_first else DEFAULT,
    )
    x |= others | table.places(x["query"].shape[-3])
    x |= _check_scales(key_scale, value_scale, x, heads_first)
    keys = reach_of_table(table.capacity, x["query"].shape[-3])
    options, x = rule_operands.attach(
        options, x, score_mod, mask_mod, bounds.Positions(), paged_keys=keys
    )
    dispatch.check_implementation(implementation)
    return results.returned(_attend_to_pages(dispatch.reusable(options), implementation, x), wanted)
