"""A plain `jax.numpy` twin of each function, with the same name, arguments and checks.

The twins use no kernel and no custom derivative, so `jax.jvp` works on them too. `explain`,
`export_checks`, `install`, the three functions for rings and those of `mods` have none.
"""

from typing import Any, cast

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fused._attention.api import append, dense, packed, paged, qkv
from jax_fused._attention.api import top_keys as choosing
from jax_fused._attention.api.results import AttentionFunction, Results
from jax_fused._core.logits import WindowSize, alibi_slopes
from jax_fused._ops import dkv_chunks as chunk_sums
from jax_fused._ops import merge, pad, softmax, split_k
from jax_fused._ops import norm_rope as preparing

__all__ = [
    "alibi_slopes",
    "append_pages",
    "dot_product_attention",
    "masked_softmax",
    "merge_attention",
    "norm_rope",
    "packed_attention",
    "pad_heads",
    "paged_attention",
    "qkv_attention",
    "reduce_dkv_chunks",
    "reduce_split_k",
    "top_keys",
    "unpad_heads",
]


def masked_softmax(
    scores: ArrayLike,
    bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    alibi_slopes: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    query_offset: ArrayLike = 0,
    in_place: bool = False,
) -> jax.Array:
    """See `jax_fused.masked_softmax`. `in_place` has no effect."""
    scores = softmax.check_scores(scores)
    op, x = softmax.prepare(
        scores,
        bias,
        mask,
        scale,
        alibi_slopes,
        is_causal,
        local_window_size,
        query_offset,
        in_place,
    )
    return softmax.without_added_axes(op.plain(x)["weights"], scores)


def reduce_split_k(
    partials: ArrayLike,
    source: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    activation: str | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """See `jax_fused.reduce_split_k`."""
    op, x = split_k.prepare(partials, source, alpha, beta, activation, dtype)
    return op.plain(x)["out"]


def reduce_dkv_chunks(dqkv: ArrayLike, dkv_chunks: ArrayLike, cu_seqlens: ArrayLike) -> jax.Array:
    """See `jax_fused.reduce_dkv_chunks`."""
    op, x = chunk_sums.prepare(dqkv, dkv_chunks, cu_seqlens)
    return op.plain(x)["dqkv"]


def pad_heads(x: ArrayLike, size: int) -> jax.Array:
    """See `jax_fused.pad_heads`."""
    op, operands = pad.prepare(x, size, widen=True)
    return op.plain(operands)["rows"]


def unpad_heads(x: ArrayLike, size: int) -> jax.Array:
    """See `jax_fused.unpad_heads`."""
    op, operands = pad.prepare(x, size, widen=False)
    return op.plain(operands)["rows"]


def norm_rope(
    x: ArrayLike,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    weight: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    interleaved: bool = False,
) -> jax.Array:
    """See `jax_fused.norm_rope`."""
    result: jax.Array = preparing.apply(
        *preparing.prepare(x, rope, weight, epsilon, interleaved), True
    )
    return result


def merge_attention(outputs: ArrayLike, residuals: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """See `jax_fused.merge_attention`."""
    op, x = merge.prepare(outputs, residuals)
    out = op.plain(x)
    return out["output"], out["residual"]


def append_pages(
    pages: Any,
    new: Any,
    block_tables: ArrayLike,
    seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    scale: Any = None,
    layer: ArrayLike | None = None,
    heads_first: bool = False,
) -> Any:
    """See `jax_fused.append_pages`."""
    return append.append(True, **locals())


def top_keys(
    query: ArrayLike, key: ArrayLike, count: int, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """See `jax_fused.top_keys`."""
    return choosing.choose("xla", query, key, count, **options)


def _in_plain_jax[**P](function: AttentionFunction[P]) -> AttentionFunction[P]:
    def twin(*arguments: Any, **options: Any) -> Results:
        if options.get("implementation") in (None, "cuda", "cudnn"):
            options["implementation"] = "xla"
        results: Results = function(*arguments, **options)
        return results

    twin.__name__ = twin.__qualname__ = function.__name__
    twin.__doc__ = f'`jax_fused.{function.__name__}`, always with `implementation="xla"`.'
    return cast(AttentionFunction[P], twin)


dot_product_attention = _in_plain_jax(dense.dot_product_attention)
packed_attention = _in_plain_jax(packed.packed_attention)
paged_attention = _in_plain_jax(paged.paged_attention)
qkv_attention = _in_plain_jax(qkv.qkv_attention)
