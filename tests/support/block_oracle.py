"""The reductions, the padding and the rotation, in the manner of `oracle.py`."""

import numpy as np

from support.estimate import MARGIN, Estimate, exactly, unit_roundoff
from support.oracle import accumulator_for, within_lengths


def _activate(name, x, real):
    """Returns the activation and its derivative."""
    value, error = x.value, np.sqrt(x.variance)
    if name is None:
        return x, Estimate(1)
    if name == "relu":
        at_the_kink = np.abs(value) < MARGIN * error
        return x.where(at_the_kink | (value > 0)), Estimate(value > 0, 1.0 * at_the_kink)
    # Both are x * sigmoid(inner(x)); `jax.nn.gelu` defaults to this approximation.
    linear, cubic = (np.sqrt(8 / np.pi), 0.044715) if name == "gelu" else (1, 0)
    gate = (1 + np.tanh(linear * (value + cubic * value**3) / 2)) / 2
    inner_slope = linear * (1 + 3 * cubic * value**2)
    gate = Estimate(gate).noisy(gate * (1 - gate) * inner_slope * error)
    gate = gate.noisy(2 * unit_roundoff(real))
    return x * gate, gate + x * gate * (Estimate(1) - gate) * inner_slope


def reduce_split_k(partials, source=None, *, alpha=1.0, beta=1.0, activation=None, dtype=None):
    real = accumulator_for(partials.dtype)
    dtype = partials.dtype if dtype is None else dtype
    total = Estimate(partials).sum(0, real).rearranged(np.squeeze, 0)
    reads_source = source is not None and beta != 0
    if partials.dtype == np.int32:
        total = Estimate(total.value)
        if isinstance(alpha, float) and alpha == 1 and source is None and activation is None:
            return total.stored_as(dtype), lambda cotangent: {}
    combined = (total.rounded(real) * alpha).rounded(real)
    if reads_source:
        combined = combined + (Estimate(source).rounded(real) * beta).rounded(real)
    output, slope = _activate(activation, combined, real)

    def pullback(cotangent):
        d_combined = (slope * cotangent).rounded(real)
        d_partials = (d_combined * alpha).rearranged(np.broadcast_to, partials.shape)
        gradients = {
            "partials": d_partials.stored_as(partials.dtype),
            "alpha": (d_combined * total).gradient_of(np.asarray(alpha), real),
        }
        if source is not None:
            gradients["source"] = (d_combined * beta).gradient_of(source, real)
            gradients["beta"] = (d_combined * source).gradient_of(np.asarray(beta), real)
        return gradients

    return output.stored_as(dtype), pullback


def reduce_dkv_chunks(dqkv, dkv_chunks, cu_seqlens):
    real_rows = within_lengths(len(dqkv), cu_seqlens[-1])[:, None, None, None]
    is_query = (np.arange(3) == 0)[:, None, None]
    sums = Estimate(dkv_chunks).sum(1, accumulator_for(dkv_chunks.dtype)).rearranged(np.squeeze, 1)
    sums = sums.rearranged(np.pad, [(0, 0), (1, 0), (0, 0), (0, 0)])
    output = (Estimate(dqkv).where(is_query) + sums).where(real_rows)

    def pullback(cotangent):
        cotangent = Estimate(cotangent).where(real_rows)
        d_chunks = cotangent.rearranged(lambda x: np.broadcast_to(x[:, None, 1:], dkv_chunks.shape))
        return {
            "dqkv": cotangent.where(is_query).stored_as(dqkv.dtype),
            "dkv_chunks": d_chunks.stored_as(dkv_chunks.dtype),
        }

    return output.stored_as(dqkv.dtype), pullback


def resized(x, size):
    """`x` with its last axis cut, or filled with zeros, to `size`."""
    result = np.zeros((*x.shape[:-1], size), x.dtype)
    result[..., : x.shape[-1]] = x[..., :size]
    return result


def pad_heads(x, size):
    return exactly(resized(x, size)), lambda g: {"x": exactly(resized(g, x.shape[-1]))}


unpad_heads = pad_heads


def norm_rope(x, rope, weight, epsilon=1e-6):
    """With tables that turn the whole head, and one row of weights."""
    cos, sin = (np.float64(table)[..., None, :] for table in rope)
    real = accumulator_for(x.dtype)

    def turned(rows, sense):
        a, b = np.split(rows, 2, -1)
        return np.concatenate([a * cos - sense * b * sin, b * cos + sense * a * sin], -1)

    def stored(value, dtype):
        error = 4 * unit_roundoff(real) * np.abs(value).max(initial=0)
        return Estimate(value).noisy(error).stored_as(dtype)

    factor = 1 / np.sqrt((np.float64(x) ** 2).mean(-1, keepdims=True) + epsilon)
    normed, gain = np.float64(x) * factor, np.float64(weight)

    def pullback(cotangent):
        back = turned(np.float64(cotangent), -1)
        d_x = (back * gain - normed * (back * gain * normed).mean(-1, keepdims=True)) * factor
        d_weight = (back * normed).reshape(-1, x.shape[-1]).sum(0)
        return {"x": stored(d_x, x.dtype), "weight": stored(d_weight, weight.dtype)}

    return stored(turned(normed * gain, 1), x.dtype), pullback
