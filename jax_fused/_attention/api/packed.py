"""`packed_attention`."""

import jax
from jax.typing import ArrayLike

from jax_fused._attention import dispatch, packing
from jax_fused._attention.api import arguments, key_lists, results
from jax_fused._attention.rules import bounds
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._attention.rules.trace import MaskMod, ScoreMod
from jax_fused._core import checks
from jax_fused._core.eager import compiled_when_eager
from jax_fused._core.logits import WindowSize


@results.typed_by_flags
@compiled_when_eager
def packed_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens: ArrayLike,
    cu_seqlens_kv: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    implementation: arguments.Implementation = None,
    return_residual: bool = False,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_max_logit: bool = False,
    key_indices: ArrayLike | None = None,
    block_size: int | tuple[int, int] = 1,
    return_key_weights: bool = False,
    value_size: int | None = None,
    quantized: bool = False,
) -> results.Results:
    """Attention within each of several sequences that are laid end to end.

    No maximum length is asked for. Positions count within a sequence, and its queries are its last
    positions. Rows from the last offset on reach nothing, even if they are NaN; they get zeros,
    and a log-sum-exp of `-inf`.

    The keywords are those of `dot_product_attention`, with `alibi_slopes` of shape `[N]`. A rule's
    `batch` is the sequence's number. Dropout gives each sequence the pattern that it would have as
    an example of a padded batch.

    Args:
      query: `[total, N, H]`, of a float type.
      key: `[total_kv, K, H]`, of the same type.
      value: `[total_kv, K, Hv]`, of the same type. None with `value_size`.
      cu_seqlens: `[B + 1]` offsets of the queries, from 0. They may be traced, and repeat for an
        empty sequence. Those in a JAX array are clamped: the first counts as 0, and each other
        lies between the one before it and the number of rows.
      cu_seqlens_kv: those of the keys and values; by default the same.
      key_indices: `[total, K or 1, C]`, which count positions within the sequence. `block_size` is
        then `(1, keys)`.

    Returns:
      The output `[total, N, Hv]`. With `return_residual`, a pair of that and the log-sum-exp
      `[total, N]`. With `return_max_logit`, the greatest logits `[total, N]` follow, and with
      `return_key_weights` the lists' weights `[total, K, C]`.
    """
    shared = arguments.shared(locals())
    wanted = results.wanted(return_residual, return_max_logit, return_key_weights)
    if (shape := checks.array("query", query).shape)[3:]:
        raise ValueError(f"query must have shape [total, N, H], got {shape}")
    key_lists.require_single_queries("packed_attention", block_size)
    options, x = arguments.check(query, key, value, value_size=value_size, **shared)
    x |= packing.check(cu_seqlens, cu_seqlens_kv, x)
    positions = bounds.packed_positions(cu_seqlens, cu_seqlens_kv)
    options, x = rule_operands.attach(options, x, score_mod, mask_mod, positions)
    return results.returned(dispatch.attend(options, x, implementation), wanted)
