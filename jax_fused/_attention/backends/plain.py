"""The steps of attention in plain JAX, for all of the scores or for one block of them."""

import functools
import math

import jax
import jax.numpy as jnp

from jax_fused._attention import dropout, isolation, packing, paging, remainder, tile_map
from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Options, Problem
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._core import checks, logits
from jax_fused._core.primitive import present
from jax_fused._core.sharding import Arrays


def unpacked(options: Options, x: Arrays) -> Arrays:
    """The operands with no map, pages or packed sequences, and with each query's position."""
    x = packing.as_segments(tile_map.with_mask(paging.gathered(options, x)))
    if Operands(x).positions is None:
        positions = logits.query_positions(x["offset"], x["query"].shape[-3])
        x = x | {
            "positions": positions,
            "query_positions": positions[..., 0, :, 0],
            "key_positions": logits.indices(x["key"].shape[-3], -1, positions.ndim - 2),
        }
    return x


def product(options: Options, equation: str, *arrays: jax.Array) -> jax.Array:
    compute = checks.compute_dtype(arrays[0].dtype)
    einsum = functools.partial(
        jnp.einsum, equation, precision=options.precision, preferred_element_type=compute
    )
    if arrays[0].dtype == compute:
        return einsum(*arrays)
    # XLA's CPU back end lacks half-precision products with float32 sums for some layouts.
    sums: jax.Array = jax.lax.platform_dependent(
        *arrays, cpu=lambda *halves: einsum(*(a.astype(compute) for a in halves)), default=einsum
    )
    return sums


def _groups(x: Arrays) -> tuple[int, int]:
    heads, key_heads = x["query"].shape[-2], x["key"].shape[-2]
    return key_heads, heads // max(key_heads, 1)


def softmax_operands(options: Options, x: Arrays) -> Arrays:
    """The scores `[*B, N, T, S]`, and the other operands of `logits.logits`."""
    given = Operands(x)
    query = zero_beyond(x["query"], given.query_lengths)
    key = zero_beyond(x["key"], given.key_lengths)

    def multiply(query: jax.Array, key: jax.Array) -> jax.Array:
        grouped = split_axis(query, -2, *_groups(x))
        return _merge(product(options, "...tkgh,...skh->...kgts", grouped, key), -4)

    is_packed, scale = given.query_places is not None, x["scale"][..., None, None, None]
    scores = (
        isolation.scores(multiply, query, key, together(x)) if is_packed else multiply(query, key)
    )
    if given.key_scales is not None:
        scores *= given.key_scales
    if options.soft_cap is not None:
        scores = jnp.tanh(scores * (scale / options.soft_cap))
        scale = jnp.full((1,) * scores.ndim, options.soft_cap, scores.dtype)
    bias = given.bias
    if options.score_rule:
        # The rule says what it hides of finite scores, and only the others' NaN comes back.
        scores *= scale
        finite = jnp.where(jnp.isfinite(scores), scores, 0)
        ruled = rule_operands.on_scores(options.score_rule, x, options.reproducible, finite)
        ruled = jnp.where(ruled <= logits.HIDING_BIAS, -jnp.inf, ruled + 0 * scores)
        scores, scale, bias = ruled, jnp.ones_like(scale), None
    if given.missing_keys is not None:
        is_read = given.missing_keys[..., None, None, :] & (scores != -jnp.inf)
        scores = jnp.where(is_read, jnp.nan, scores)
    return present(
        scores=scores,
        scale=scale,
        bias=bias,
        mask=given.mask,
        second_mask=logits.all_of(_other_masks(options, x)),
        slopes=given.slopes,
        positions=None if given.slopes is None and options.window.is_open else given.positions,
    )


def seen_keys(options: Options, x: Arrays, operands: Arrays) -> jax.Array | None:
    """Of the scores in `softmax_operands`. None if only the lengths can hide a key."""
    hiding = Operands(x).mask, Operands(x).bias, Operands(x).query_segments
    if options.window.is_open and not options.rules and all(array is None for array in hiding):
        return None
    # Only a rule leaves what it hides in the scores, which are costly to read again.
    scores = operands["scores"] if options.score_rule else jnp.zeros_like(operands["scores"])
    z = logits.logits(jax.lax.stop_gradient(operands | {"scores": scores}), options.window)
    return z != -jnp.inf


def weighted_values(
    options: Options, x: Arrays, weights: jax.Array, seen: jax.Array | None = None
) -> jax.Array:
    """`[*B, T, N, Hv]` in the type of the sums, after dropout. `seen` is of `seen_keys`."""
    if options.dropout is not None:
        weights = dropout.apply(weights, x, options.dropout)
    value = zero_beyond(x["value"], Operands(x).key_lengths)

    def multiply(weights: jax.Array, value: jax.Array) -> jax.Array:
        grouped = split_axis(weights.astype(value.dtype), -3, *_groups(x))
        return _merge(product(options, "...kgts,...skh->...tkgh", grouped, value), -3)

    if Operands(x).query_places is not None:
        sums = isolation.sums(multiply, weights, value, together(x) if seen is None else seen)
    elif seen is not None:
        sums = isolation.seen_sums(multiply, weights, value, seen)
    else:
        sums = multiply(weights, value)
    if options.dropout is not None:
        sums *= options.dropout.boost
    scales = Operands(x).value_scales
    return sums if scales is None else sums * scales.swapaxes(-2, -3)


def with_sinks(lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The share of a row's weight that its keys keep, and its new log-sum-exp, as `[..., 1]`."""
    shares, total = logits.normalise(jnp.where(logits.indices(2, -1, lse.ndim) == 0, lse, sinks))
    return shares[..., :1], total


def sinks_weights(sinks: jax.Array, lse: jax.Array) -> jax.Array:
    """`[*B, T, N]`. A huge log-sum-exp may have been rounded to under its sink."""
    return jnp.exp(logits.at_most(sinks[..., None, :, 0, 0] - lse, jnp.zeros_like(lse)))


def sinks_gradient(sinks: jax.Array, lse: jax.Array, delta: jax.Array) -> jax.Array:
    """`lse` and `delta`, which is `rowsum(output * d_output) - d_lse`, are `[*B, T, N]`."""
    weights = sinks_weights(sinks, lse)
    return -jnp.where(lse == -jnp.inf, 0, weights * delta).sum(-2)[..., None, None]


def split_lse(x: Arrays) -> jax.Array:
    """Of a backward pass's operands, which may have only `lse`."""
    split = Operands(x).split_lse
    return unsplit(x["lse"], 1) if split is None else split


def unsplit(lse: jax.Array, log_of_base: float) -> jax.Array:
    """A `split_lse` that is all `log_sum`, for a backward pass that has no maximum of its own."""
    return jnp.stack([jnp.zeros_like(lse), lse / log_of_base], -1)


def by_query(x: Arrays, statistic: jax.Array) -> jax.Array:
    """Turns `[*B, N, T, 1]` into `[*B, T, N]`, with `-inf` beyond the length."""
    return _fill_beyond(statistic.swapaxes(-2, -3), Operands(x).query_lengths, -math.inf)[..., 0]


def as_results(out: Arrays, problem: Problem) -> Arrays:
    """Those that are wanted, in their types, from results that may be wider."""
    if (output := Operands(out).output) is not None:
        exact = output.astype(checks.compute_dtype(output.dtype))
        out = out | remainder.beside(output.astype(problem.x["query"].dtype), exact)
    return {name: out[name].astype(like.dtype) for name, like in problem.results.items()}


def with_scale_apart(x: Arrays) -> tuple[Arrays, jax.Array]:
    """Operands whose query's gradient, over the factor that comes with them, lacks the scale.

    Moving all of the scale into the queries would round the scores differently from those behind
    the log-sum-exp, so only a scale of 0 is moved.
    """
    unit = jax.lax.stop_gradient(jnp.where(x["scale"] == 0, 1, x["scale"]))
    factor = unit[..., None, None, None]
    query = zero_beyond(x["query"], Operands(x).query_lengths).astype(unit.dtype)
    widened = {name: x[name].astype(unit.dtype) for name in ("key", "value")}
    return x | widened | {
        "query": query * (x["scale"][..., None, None, None] / factor),
        "scale": unit,
    }, factor


def split_axis(x: jax.Array, axis: int, *sizes: int) -> jax.Array:
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _merge(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.collapse(x, x.ndim + axis, x.ndim + axis + 2)


def _below(lengths: jax.Array, size: int, axis: int) -> jax.Array:
    return logits.indices(size, axis, lengths.ndim + 3) < lengths[..., None, None, None]


def _fill_beyond(rows: jax.Array, lengths: jax.Array | None, fill: float) -> jax.Array:
    return rows if lengths is None else jnp.where(_below(lengths, rows.shape[-3], -3), rows, fill)


def zero_beyond(rows: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """A zero weight would not keep a NaN out of a product."""
    return _fill_beyond(rows, lengths, 0)


def together(x: Arrays) -> jax.Array:
    return x["query_segments"][..., None, :, None] == x["key_segments"][..., None, None, :]


def _other_masks(options: Options, x: Arrays) -> list[jax.Array]:
    """Those of the lengths, the segments, `mask_mod`, and a bias, which can't hide a NaN."""
    queries, keys = x["query"].shape[-3], x["key"].shape[-3]
    rules = []
    if (query_lengths := Operands(x).query_lengths) is not None:
        rules.append(_below(query_lengths, queries, -2))
    if (key_lengths := Operands(x).key_lengths) is not None:
        rules.append(_below(key_lengths, keys, -1))
    if Operands(x).has_segments:
        rules.append(together(x))
    if (bias := Operands(x).bias) is not None:
        rules.append(~(bias.astype(x["scale"].dtype) <= logits.HIDING_BIAS))
    if options.mask_rule:
        rules.append(rule_operands.on_scores(options.mask_rule, x, in_order=False))
    return rules
