"""The contract in float64 NumPy, with gradients derived by hand. Shares no code with jax_fused.

Each function takes the arguments of its namesake, and returns the expected outputs and a pullback
from their cotangents to the expected gradients, by argument name.
"""

import itertools
import operator

import jax
import numpy as np

from support import lists
from support.estimate import Estimate, Expected, exactly, unit_roundoff

HIDING_BIAS = -1e30
TF32_ROUNDOFF = 2.0**-10  # XLA's products may truncate to ten bits; the kernels' round.
FAST_TANH_ERROR = 2.0**-11  # PTX's bound on the relative error of tanh.approx.


def accumulator_for(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def _per_batch(values):
    return np.asarray(values, np.int64)[..., None, None, None]


def _pair(value):
    return value if isinstance(value, tuple) else (value, value)


def _biases(bias):
    return () if bias is None else bias if isinstance(bias, tuple) else (bias,)


def _distances(shape, query_offset):
    """`p - j`, broadcastable to `shape`, which is `[*B, N, T, S]`."""
    return np.arange(shape[-2])[:, None] + _per_batch(query_offset) - np.arange(shape[-1])


def within_lengths(size, lengths):
    """`[*B, size]`: which positions are real."""
    return np.arange(size) < np.asarray(size if lengths is None else lengths)[..., None]


def visible_keys(
    shape,
    *,
    bias=None,
    mask=None,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    segment_ids=None,
    **_,
):
    """Which entries of scores of this shape, `[*B, N, T, S]` or shorter, are visible."""
    full_shape = (1,) * (3 - len(shape)) + shape
    visible = np.ones(full_shape, bool)
    distances = _distances(full_shape, query_offset)
    left, right = _pair(local_window_size)
    if mask is not None:
        visible &= mask.astype(np.float64) != 0
    for term in _biases(bias):
        visible &= ~(term.astype(np.float64) <= HIDING_BIAS)
    if is_causal:
        visible &= distances >= 0
    if left is not None:
        visible &= distances <= left
    if right is not None:
        visible &= -distances <= right
    if segment_ids is not None:
        query_ids, key_ids = _pair(segment_ids)
        visible &= query_ids[..., None, :, None] == key_ids[..., None, None, :]
    visible &= within_lengths(full_shape[-2], query_seq_lengths)[..., None, :, None]
    visible &= within_lengths(full_shape[-1], key_value_seq_lengths)[..., None, None, :]
    return visible.reshape(shape)


def _logits(scores, visible, real, scale, cap, bias, alibi_slopes, query_offset, fast_tanh=False):
    """Returns the logits, zero where hidden, and their pullback to the scores and the options."""
    scores = scores.where(visible)
    factor = Estimate(scale).rounded(real)
    logits = (scores * factor).rounded(real)
    cap_slope = 1.0
    if cap is not None:
        tanh = np.tanh(logits.value / cap)
        tanh = Estimate(tanh, logits.variance * ((1 - tanh**2) / cap) ** 2)
        # Both errors are relative, or a huge cap would excuse anything.
        tanh = tanh.noisy(4 * unit_roundoff(real) * tanh.value)
        tanh = tanh.noisy(fast_tanh * FAST_TANH_ERROR * tanh.value)
        logits, cap_slope = tanh * cap, Estimate(1) - tanh * tanh
    for term in _biases(bias):
        logits = logits + Estimate(term).where(visible).rounded(real)
    if alibi_slopes is not None:
        distances = np.abs(_distances(visible.shape, query_offset))
        slopes = alibi_slopes[..., None, None]
        logits = logits - (Estimate(slopes) * distances).rounded(real)

    def pullback(d_logits):
        d_scaled = d_logits * cap_slope
        gradients = {"scale": (d_scaled * scores).gradient_of(np.asarray(scale), real)}
        if bias is not None:
            gradients["bias"] = jax.tree.map(lambda term: d_logits.gradient_of(term, real), bias)
        if alibi_slopes is not None:
            d_slopes = (d_logits * -distances).sum((-2, -1), real)
            d_slopes = d_slopes.rearranged(np.squeeze, (-2, -1))
            gradients["alibi_slopes"] = d_slopes.gradient_of(alibi_slopes, real)
        return d_scaled * factor, gradients

    return logits.where(visible), pullback


def _through(function, x, real):
    """An elementwise function, whose terms may be as large as its argument or its result."""
    value = function(x.value)
    carried = function(x.value + np.sqrt(x.variance)) - value
    own = 4 * unit_roundoff(real) * (np.abs(value) + np.abs(x.value))
    return Estimate(value).noisy(carried).noisy(own)


def _softmax(logits, visible, real):
    """Returns the weights and the log-sum-exp, which keeps the last axis."""
    occupied = visible.any(-1, keepdims=True)
    values = np.where(visible, logits.value, -np.inf)
    peak = np.where(occupied, values.max(-1, keepdims=True, initial=-np.inf), 0)
    powers = np.exp(values - peak)
    total = np.where(occupied, powers.sum(-1, keepdims=True), 1)
    weights, log_total = powers / total, peak + np.log(total)

    # An error in an exponent is a relative error in its power.
    roundoff = unit_roundoff(real) ** 2
    power_variance = logits.variance + roundoff * (4 + 2 * logits.value**2 + 2 * peak**2)
    total_variance = (weights**2 * power_variance).sum(-1, keepdims=True) + 16 * roundoff
    return (
        Estimate(weights, weights**2 * (power_variance + total_variance)).rounded(real),
        Estimate(np.where(occupied, log_total, -np.inf), total_variance + roundoff * log_total**2),
    )


def masked_softmax(scores, *, scale=1.0, alibi_slopes=None, in_place=False, **rules):
    dtype, real = scores.dtype, accumulator_for(scores.dtype)
    visible = visible_keys(scores.shape, **rules) & (scores != -np.inf)
    bias, query_offset = rules.get("bias"), rules.get("query_offset", 0)
    logits, logits_pullback = _logits(
        Estimate(scores), visible, real, scale, None, bias, alibi_slopes, query_offset
    )
    weights, _ = _softmax(logits, visible, real)

    def pullback(cotangent):
        saved, d_weights = weights.rounded(dtype), Estimate(cotangent).where(visible)
        d_logits = saved * (d_weights - (saved * d_weights).sum(-1, real))
        d_scores, gradients = logits_pullback(d_logits.rounded(dtype))
        return {"scores": d_scores.stored_as(dtype), **gradients}

    return weights.stored_as(dtype), pullback


def rounded_to_tf32(x):
    return ((x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)


def dot_product_attention(query, key, value, *, precision=None, **options):
    """`dropout_factors`, `[*B, N, T, S]`, multiply the weights.

    `final_logits` is an elementwise function of logits of that shape. The pullback ignores it.
    Given `tangents` of some arguments by name, the expected outputs are the results' tangents.
    """
    scores = (query.shape[-2], query.shape[-3], key.shape[-3])
    options = lists.as_options(scores, **options)
    uses_tf32 = query.dtype == np.float32 and precision is None and jax.default_backend() != "cpu"
    expected, pullback = _attention(query, key, value, uses_tf32, **options)
    if not uses_tf32:
        return expected, pullback
    # All of a row's scores share the rounding of its query, so many keys don't average that out.
    if "query" in (tangents := options.get("tangents") or {}):
        options["tangents"] = tangents | {"query": rounded_to_tf32(tangents["query"])}
    moved, moved_pullback = _attention(rounded_to_tf32(query), key, value, False, **options)

    def admitting(*trees):
        return jax.tree.map(Expected.admitting, *trees)

    return admitting(expected, moved), lambda x: admitting(pullback(x), moved_pullback(x))


def _attention(
    query,
    key,
    value,
    uses_tf32,
    *,
    scale=None,
    alibi_slopes=None,
    logits_soft_cap=None,
    sinks=None,
    return_residual=False,
    dropout_factors=1.0,
    final_logits=None,
    tangents=None,
    **rules,
):
    dtype, real = query.dtype, accumulator_for(query.dtype)
    *batch, queries, heads, head_size = query.shape
    keys, key_heads = key.shape[-3:-1]
    group = heads // key_heads
    scale = head_size**-0.5 if scale is None else scale
    may_be_fused = (dtype.itemsize == 2 or uses_tf32) and rules.get("implementation") != "xla"
    fast_tanh = may_be_fused and jax.default_backend() == "gpu"
    real_queries = within_lengths(queries, rules.get("query_seq_lengths"))[..., None, :, None]
    real_keys = within_lengths(keys, rules.get("key_value_seq_lengths"))[..., None, :, None]

    def swap_heads(x):
        return Estimate.of(x).rearranged(np.swapaxes, -2, -3)

    def transpose(x):
        return x.rearranged(np.swapaxes, -1, -2)

    def product(left, right):
        if uses_tf32:
            left, right = (x.noisy(TF32_ROUNDOFF * x.value) for x in (left, right))
        return left.matmul(right, real)

    def group_product(left, right):
        """`right` has one matrix for each key head, which its group's heads share."""
        rows, inner = left.value.shape[-2:]
        stacked = left.rearranged(np.reshape, (*batch, key_heads, group * rows, inner))
        shape = (*batch, heads, rows, right.value.shape[-1])
        return product(stacked, right).rearranged(np.reshape, shape)

    def sum_over_groups(x):
        grouped = x.rearranged(np.reshape, (*batch, key_heads, group, *x.value.shape[-2:]))
        total = grouped.rounded(dtype).sum(-3, real).rearranged(np.squeeze, -3)
        return swap_heads(total).stored_as(dtype)

    def key_columns(x):
        return x.rearranged(lambda array: array[..., :keys])

    q = swap_heads(query).where(real_queries)
    k, v = (swap_heads(x).where(real_keys) for x in (key, value))
    visible = visible_keys((*batch, heads, queries, keys), **rules)
    bias, query_offset = rules.get("bias"), rules.get("query_offset", 0)
    scores = group_product(q, transpose(k))
    logits, logits_pullback = _logits(
        scores, visible, real, scale, logits_soft_cap, bias, alibi_slopes, query_offset, fast_tanh
    )
    if final_logits is not None:
        logits = _through(final_logits, logits, real).where(visible)
    if sinks is not None:  # One more key, which every real query sees.
        widths = [(0, 0)] * (visible.ndim - 1) + [(0, 1)]
        is_sink = np.arange(keys + 1) == keys
        logits = logits.rearranged(np.pad, widths) + Estimate(sinks[:, None, None]).where(is_sink)
        visible = np.pad(visible, widths) | (is_sink & real_queries)
    weights, residual = _softmax(logits, visible, real)
    saved = weights.rounded(dtype)
    applied = (key_columns(saved) * dropout_factors).rounded(dtype)
    output = group_product(applied, v)

    def pullback(cotangent):
        d_output, d_residual = cotangent if return_residual else (cotangent, np.zeros((1, 1)))
        d_output = swap_heads(d_output).where(real_queries)
        d_residual = swap_heads(d_residual[..., None]).where(real_queries)
        d_weights = (group_product(d_output, transpose(v)) * dropout_factors).rounded(dtype)
        # The same number can be had from the weights or from the rounded output.
        mean = (key_columns(saved) * d_weights).sum(-1, real)
        mean = mean.noisy(np.sqrt((output.rounded(dtype) * d_output).sum(-1, real).variance))
        d_logits = key_columns(saved) * (d_weights - mean + d_residual)
        d_scores, gradients = logits_pullback(d_logits.rounded(dtype))
        d_scores = d_scores.rounded(dtype)
        if sinks is not None:
            d_sinks = saved.rearranged(lambda array: array[..., keys:]) * (d_residual - mean)
            d_sinks = d_sinks.sum(-2, real).rearranged(np.squeeze, (-2, -1))
            gradients["sinks"] = d_sinks.gradient_of(sinks, real)
        return {
            "query": swap_heads(group_product(d_scores, k)).stored_as(dtype),
            "key": sum_over_groups(product(transpose(d_scores), q)),
            "value": sum_over_groups(product(transpose(applied), d_output)),
            **gradients,
        }

    def pushforward():
        dq, dk, dv = (
            swap_heads(tangents.get(name, np.zeros_like(x))).where(is_real)
            for name, x, is_real in (
                ("query", query, real_queries),
                ("key", key, real_keys),
                ("value", value, real_keys),
            )
        )
        d_scores = group_product(dq, transpose(k)) + group_product(q, transpose(dk))
        if "scale" in tangents:
            d_scores = d_scores + scores * (float(tangents["scale"]) / float(scale))
        # Each logit has one score, so that pullback is also the derivative.
        d_logits = logits_pullback(d_scores)[0].rounded(real) + tangents.get("bias", 0.0)
        if "alibi_slopes" in tangents:
            distances = np.abs(_distances(scores.value.shape, query_offset))
            slopes = Estimate(tangents["alibi_slopes"][..., None, None])
            d_logits = d_logits - (slopes * distances).rounded(real)
        d_logits = d_logits.where(visible[..., :keys])
        d_residual = (key_columns(saved) * d_logits).sum(-1, real)
        if "sinks" in tangents:
            of_sink = saved.rearranged(lambda array: array[..., keys:])
            d_residual = d_residual + of_sink * tangents["sinks"][:, None, None]
        moved = group_product((applied * d_logits).rounded(dtype), v) + group_product(applied, dv)
        return moved - d_residual * output, d_residual

    if tangents is not None:
        output, residual = pushforward()
    expected = swap_heads(output).stored_as(dtype)
    if return_residual:
        expected = expected, swap_heads(residual).rearranged(np.squeeze, -1).stored_as(real)
    return expected, pullback


def sequence_rows(offsets, total):
    """A slice for each packed sequence. Offsets are clamped to rise from 0 to at most `total`."""
    ends = np.maximum.accumulate(np.clip(offsets[1:], 0, total))
    return [slice(*pair) for pair in itertools.pairwise([0, *map(int, ends)])]


def packed_rows(query, key, cu_seqlens, cu_seqlens_kv=None, **_):
    """The rows of each sequence's queries, and those of its keys."""
    of_keys = cu_seqlens if cu_seqlens_kv is None else cu_seqlens_kv
    return sequence_rows(cu_seqlens, len(query)), sequence_rows(of_keys, len(key))


def _end_to_end(parts, total, fill=0.0):
    """The rows that are left over must be exactly `fill`."""
    rest = (total - sum(len(part.value) for part in parts), *parts[0].value.shape[1:])
    values = np.concatenate([*(part.value for part in parts), np.full(rest, fill)])
    tolerances = np.concatenate([*(part.tolerance for part in parts), np.zeros(rest)])
    return Expected(values, tolerances, parts[0].dtype)


def packed_attention(
    query,
    key,
    value,
    cu_seqlens,
    cu_seqlens_kv=None,
    *,
    dropout_factors=None,
    tangents=None,
    key_indices=None,
    **options,
):
    """Each sequence on its own. `dropout_factors` are those of a padded batch."""
    query_rows, key_rows = packed_rows(query, key, cu_seqlens, cu_seqlens_kv)
    solutions = []
    for index, (rows, columns) in enumerate(zip(query_rows, key_rows, strict=True)):
        q, k, v = query[rows], key[columns], value[columns]
        own = {"query_offset": len(k) - len(q)}
        if key_indices is not None:
            own["key_indices"] = key_indices[rows]
        if dropout_factors is not None:
            own["dropout_factors"] = dropout_factors[index, :, : len(q), : len(k)]
        if tangents is not None:
            parts = {"query": rows, "key": columns, "value": columns}
            own["tangents"] = {name: x[parts.get(name, ...)] for name, x in tangents.items()}
        solutions.append(dot_product_attention(q, k, v, **own, **options))
    outputs, pullbacks = zip(*solutions, strict=True)

    def pullback(cotangent):
        each = [
            pull(jax.tree.map(operator.itemgetter(rows), cotangent))
            for pull, rows in zip(pullbacks, query_rows, strict=True)
        ]
        totals = {"query": len(query), "key": len(key), "value": len(key)}
        parts = {name: [gradients[name] for gradients in each] for name in each[0]}
        return {
            name: _end_to_end(x, totals[name]) if name in totals else Expected.joined(x, None)
            for name, x in parts.items()
        }

    if not options.get("return_residual"):
        return _end_to_end(outputs, len(query)), pullback
    outputs, residuals = zip(*outputs, strict=True)
    fill = -np.inf if tangents is None else 0.0
    return (_end_to_end(outputs, len(query)), _end_to_end(residuals, len(query), fill)), pullback


def _per_sequence(lengths, batch, limit):
    return np.broadcast_to(np.clip(np.asarray(lengths, np.int64), 0, limit), batch)


def read_pages(pages, table, length, missing):
    """The first `length` rows that tables name, with `missing` in those that lie in no page."""
    count, page_size = pages.shape[:2]
    entry, slot = np.divmod(np.arange(length), max(page_size, 1))
    widths = [(0, 0)] * (table.ndim - 1) + [(0, length)]
    ids = np.pad(table.astype(np.int64), widths, constant_values=-1)[..., entry]
    exists = (ids >= 0) & (ids < count) & (page_size > 0)
    rows = np.full((*ids.shape, *pages.shape[2:]), missing, pages.dtype)
    rows[exists] = pages[ids[exists], np.broadcast_to(slot, ids.shape)[exists]]
    return rows


def paged_attention(
    query, key_pages, value_pages, block_tables, seq_lengths, *, query_seq_lengths=None, **options
):
    """The pullback leaves out the pages."""
    batch, queries = query.shape[:-3], query.shape[-3]
    # In any longer sequence too, all queries would stand beyond the table.
    lengths = _per_sequence(
        seq_lengths, batch, block_tables.shape[-1] * key_pages.shape[1] + queries
    )
    new = _per_sequence(queries if query_seq_lengths is None else query_seq_lengths, batch, queries)
    longest = lengths.max(initial=0)
    expected, pullback = dot_product_attention(
        query,
        read_pages(key_pages, block_tables, longest, np.nan),
        read_pages(value_pages, block_tables, longest, 0),
        is_causal=True,
        query_offset=lengths - new,
        query_seq_lengths=new,
        key_value_seq_lengths=lengths,
        **options,
    )
    is_missing = read_pages(np.zeros(key_pages.shape[:2], bool), block_tables, longest, True)
    for result in jax.tree.leaves(expected):
        result.has_nans = (is_missing & within_lengths(longest, lengths)).any()
    return expected, pullback


def append_pages(pages, new, block_tables, seq_lengths, *, query_seq_lengths=None):
    """Token by token. One that has no place in a real page is dropped."""
    batch, tokens, (count, page_size) = new.shape[:-3], new.shape[-3], pages.shape[:2]
    ends = _per_sequence(seq_lengths, batch, None)
    counts = _per_sequence(
        tokens if query_seq_lengths is None else query_seq_lengths, batch, tokens
    )
    moves = []
    for row in np.ndindex(batch):
        table = block_tables[row]
        for token, position in enumerate(range(ends[row] - counts[row], ends[row])):
            if 0 <= position < len(table) * page_size and 0 <= table[position // page_size] < count:
                moves.append(((*row, token), (table[position // page_size], position % page_size)))
    written = pages.copy()
    for source, place in moves:
        written[place] = new[source]

    def pullback(cotangent):
        d_pages, d_new = cotangent.copy(), np.zeros_like(new)
        for source, place in moves:
            d_new[source], d_pages[place] = cotangent[place], 0
        return {"pages": exactly(d_pages), "new": exactly(d_new)}

    return exactly(written), pullback


def merge_attention(outputs, residuals):
    dtype, real = outputs.dtype, accumulator_for(outputs.dtype)
    sums = np.moveaxis(residuals.astype(np.float64), 0, -1)
    is_live = sums != -np.inf
    shares, residual = _softmax(Estimate(sums).where(is_live).rounded(real), is_live, real)
    shares = shares.rearranged(lambda array: np.moveaxis(array, -1, 0)[..., None])
    parts = Estimate(outputs).where(np.moveaxis(is_live, -1, 0)[..., None])
    output = (shares * parts).sum(0, real)

    def pullback(cotangent):
        d_output, d_residual = Estimate(cotangent[0]), Estimate(cotangent[1][..., None])
        own, mean = ((x * d_output).sum(-1, real) for x in (parts, output))
        d_sums = (shares * (own - mean + d_residual)).rounded(real).rearranged(np.squeeze, -1)
        return {
            "outputs": (shares * d_output).rounded(real).stored_as(dtype),
            "residuals": d_sums.stored_as(residuals.dtype),
        }

    merged = output.rearranged(np.squeeze, 0).stored_as(dtype)
    return (merged, residual.rearranged(np.squeeze, -1).stored_as(real)), pullback
