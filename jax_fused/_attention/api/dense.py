"""`dot_product_attention`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_fused._attention import dispatch
from jax_fused._attention.api import arguments, results
from jax_fused._attention.problem import Options
from jax_fused._attention.rules import bounds
from jax_fused._attention.rules.trace import MaskMod, ScoreMod
from jax_fused._core.eager import compiled_when_eager
from jax_fused._core.logits import WindowSize
from jax_fused._core.sharding import Arrays


@results.typed_by_flags
@compiled_when_eager
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: WindowSize = None,
    implementation: arguments.Implementation = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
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
    grid: int | Sequence[int] | None = None,
    heads_first: bool = False,
    quantized: bool = False,
) -> results.Results:
    """Scaled dot-product attention: a drop-in for `jax.nn.dot_product_attention`.

    For query `i` at position `p = i + query_offset`, the logit of key `j` is
    `cap(scale * query @ key) + bias - alibi_slopes * |p - j|`. All options combine. A query that
    sees no key gets zeros, and its output never depends on a hidden key or value, even a NaN.

    Args:
      query: `[*B, T, N, H]`, in float16, bfloat16, float32 or float64.
      key: `[*B, S, K, H]`, of the same type. Query head `n` uses key head `n // (N // K)`.
      value: `[*B, S, K, Hv]`, of the same type. None with `value_size`.
      bias: floating or integer, broadcast to `[*B, N, T, S]` and added to the logits. -1e30 or
        less hides a key.
      mask: of any dtype, broadcast to `[*B, N, T, S]`. Zero hides a key.
      scale: a number, traced or not; by default `H ** -0.5`.
      is_causal: hides the keys after `p`.
      query_seq_lengths: integers `[*B]`. Later queries get zeros.
      key_value_seq_lengths: integers `[*B]`. Later keys are hidden.
      local_window_size: `(left, right)`, or one int for both. Hides the keys outside
        `[p - left, p + right]`; a side that is None is open.
      implementation: "cuda" runs this package's fused kernel or says why it can't, "xla" is plain
        JAX, and None takes the fastest that fits, which on Blackwell may be cuDNN's. "cudnn", for
        code that was written for `jax.nn`, takes the fastest fused one or says why none can run.
      return_residual: also returns the log-sum-exp of the logits.
      query_offset: an int or integers `[*B]`, traced or not, and up to 2^30 in size with either
        sign. `S - T` makes the queries the last positions.
      segment_ids: integers `[*B, T]`, or a pair with `[*B, S]` for the keys. A query sees only
        keys with its own id. The ids need not be sorted.
      alibi_slopes: `[N]` or `[*B, N]`: the penalty for each step of distance.
      logits_soft_cap: a number `c` from 1e-30 to 1e30, for `cap(z) = c * tanh(z / c)`.
      sinks: `[N]`: for each head, one more logit that has no value.
      dropout_rate: the share of weights to drop: a static number in [0, 1).
      dropout_rng: a typed or raw random key.
      broadcast_dropout: shares one dropout pattern over the batch and the heads.
      precision: of float32 products, as for `jax.lax.dot`.
      reproducible: makes the gradients bit-identical from run to run.
      score_mod: `score_mod(logit, batch, head, p, j)`, a JAX function of scalars that gives the
        final logit. `batch` is the flat index over `*B`, and `head` the query's. The function may
        read arrays that it closes over, and the floating ones get gradients.
      mask_mod: `mask_mod(batch, head, p, j)`, which says whether the key is visible. Tiles that it
        hides are skipped.
      return_max_logit: also returns each query's greatest visible logit, as QK-clip needs it.
      key_indices: integers `[*B, ceil(T / queries), K or 1, C]`: for each block of queries and each
        key head, the blocks of keys that it attends to, in any order. An entry that is negative or
        beyond the keys is padding, and one that is listed twice counts twice. `top_keys` makes
        such lists.
      block_size: `(queries, keys)` in those blocks, or one int for both. The last may be short.
      return_key_weights: also returns the weight that each entry of `key_indices` got, summed over
        its keys and its key head's query heads, before dropout.
      value_size: with `value=None`, the values are the keys' first `value_size` entries.
      grid: one to three sizes, such as `(frames, rows, columns)`. It says that the keys start with
        such a grid in row-major order, so that the tiles which `mask_mod` hides can be boxes. It
        changes only the speed. `mods.neighbourhood` brings its own.
      heads_first: `query`, `key`, `value` and the output are then `[*B, heads, length, H]`, and the
        log-sum-exp and the greatest logit `[*B, N, T]`. The kernels read them as they lie.
      quantized: lets both products be of 8 bits where that is faster, for sampling and long
        prefill. The output may then be off by a few percent, and has no derivative.

    Returns:
      The output `[*B, T, N, Hv]`, in the inputs' type. With `return_residual`, a pair of that and
      the differentiable log-sum-exp `[*B, T, N]`, in float32 (float64 for float64). With
      `return_max_logit`, float32 `[*B, T, N]` follows, which leaves out the sinks and is `-inf`
      where no key is visible. With `return_key_weights`, the tuple ends with float32
      `[*B, T, K, C]`. These two have no gradient.
    """
    shared = arguments.shared(locals())
    options, x = arguments.check(
        query, key, value, value_size=value_size, heads_first=heads_first, **shared
    )
    wanted = results.wanted(return_residual, return_max_logit, return_key_weights)
    options, x = with_grid_and_rules(options, x, query_offset, grid, score_mod, mask_mod)
    return results.returned(dispatch.attend(options, x, implementation), wanted)


def with_grid_and_rules(
    options: Options, x: Arrays, query_offset: Any, grid: Any, score_mod: Any, mask_mod: Any
) -> tuple[Options, Arrays]:
    seen = options.layout.types(x)
    options = dataclasses.replace(
        options, grid=arguments.check_grid(grid, mask_mod, seen["key"].shape[-3])
    )
    positions = bounds.dense_positions(query_offset, seen)
    return arguments.with_rules(options, x, score_mod, mask_mod, positions)
