"""A wrong shape, dtype or option raises while tracing, and the error says what to change."""

import jax
import numpy as np
import pytest
from support import samples
from support.lowering import lowered_text

import jax_fused


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


# Each case: the argument, its bad value, and what else the message has to show.
LOGIT_CASES = [
    ("bias", zeros(2, 4, 6, 9), "(2, 4, 6, 9)", "(2, 4, 6, 10)"),
    ("bias", zeros(3, 2, 4, 6, 10), "(3, 2, 4, 6, 10)", "broadcast"),
    ("bias", zeros(10, dtype="bool"), "bool", "floating or integer"),
    ("bias", zeros(10, dtype="complex64"), "complex64", "floating or integer"),
    ("mask", zeros(3, 6, 10, dtype="bool"), "(3, 6, 10)", "broadcast"),
    ("mask", "causal", "str", "array"),
    ("scale", zeros(2), "real"),
    ("scale", "auto", "auto", "number"),
    ("scale", 1j, "1j", "real"),
    ("scale", float("nan"), "nan", "finite"),
    ("alibi_slopes", zeros(3), "(3,)", "[N]"),
    ("alibi_slopes", zeros(3, 4), "(3, 4)", "[*B, N]"),
    ("alibi_slopes", zeros(4, dtype="int32"), "int32", "float"),
    ("is_causal", "yes", "yes", "bool"),
    ("local_window_size", -1, "-1", "negative"),
    ("local_window_size", (2, -1), "(2, -1)", "None"),
    ("local_window_size", (1, 2, 3), "(1, 2, 3)", "pair"),
    ("local_window_size", 2.5, "2.5", "int"),
    ("query_offset", 0.5, "float", "integer"),
    ("query_offset", zeros(3, dtype="int32"), "(3,)", "[*B]"),
    ("query_offset", 2**40, str(2**40)),
]
TABLE_CASES = [
    ("block_tables", zeros(2, 3), "float32", "integer"),
    ("block_tables", zeros(3, 3, dtype="int32"), "(3, 3)", "[*B, max_pages]"),
    ("block_tables", zeros(3, dtype="int32"), "(3,)", "(2,)"),
    ("block_tables", [[4, 0, 7], [5, 2, 0]], "7", "[0, 6]"),
    ("block_tables", np.int32([[4, 0, 6], [5, -1, 0]]), "-1", "[0, 6]"),
    ("block_tables", np.int64([[4, 0, 2**32], [5, 2, 0]]), str(2**32), "[0, 6]"),
    ("seq_lengths", [16, 7], "16", "[0, 15]"),
    ("seq_lengths", np.int32([13, -1]), "-1", "[0, 15]"),
    ("seq_lengths", [13, 2], "2", "query_seq_lengths, 3"),
    ("seq_lengths", [13, 7, 7], "(3,)", "[*B]"),
    ("seq_lengths", zeros(2), "float32", "integer"),
    ("query_seq_lengths", [1, 4], "4", "[0, 3]"),
    ("query_seq_lengths", [[1, 3]], "(1, 2)", "[*B]"),
]
CASES = {
    samples.softmax: [
        *LOGIT_CASES,
        ("scores", zeros(2, 4, 6, 10, dtype="int32"), "int32", "float32"),
        ("scores", zeros(2, 4, 6, 10, dtype="complex64"), "complex64", "float32"),
        ("scores", zeros(), "()", "[*B, N, T, S]"),
        ("scores", None, "None", "array"),
        ("bias", (zeros(10),) * 3, "3", "pair"),
        ("in_place", "yes", "yes", "bool"),
    ],
    samples.split_k: [
        ("partials", zeros(), "()"),
        ("partials", zeros(6, 2, 4, 10, dtype="int8"), "int8", "int32"),
        ("source", zeros(3, 10), "(3, 10)", "(2, 4, 10)"),
        ("source", zeros(1, 2, 4, 10), "(1, 2, 4, 10)", "broadcast"),
        ("source", zeros(10, dtype="complex64"), "complex64", "real"),
        ("alpha", zeros(2), "real"),
        ("beta", None, "None", "number"),
        ("activation", "tanh", "tanh", "gelu"),
        ("activation", jax.nn.relu, "silu"),
        ("dtype", "complex64", "complex64", "float"),
        ("dtype", "half-ish", "half-ish", "float"),
        ("dtype", "float64", "float64", "x64"),
    ],
    samples.dkv_chunks: [
        ("dqkv", zeros(6, 2, 4, 10), "(6, 2, 4, 10)", "[total, 3, N, H]"),
        ("dqkv", zeros(6, 3, 40), "(6, 3, 40)", "[total, 3, N, H]"),
        ("dqkv", zeros(6, 3, 4, 10, dtype="int32"), "int32", "float"),
        ("dkv_chunks", zeros(5, 2, 2, 4, 10), "(5, 2, 2, 4, 10)", "[total, chunks, 2, N, H]"),
        ("dkv_chunks", zeros(6, 2, 3, 4, 10), "(6, 2, 3, 4, 10)", "[total, chunks, 2, N, H]"),
        ("cu_seqlens", [0, 7], "7", "6"),
        ("cu_seqlens", np.int64([0, 2**32 + 1]), str(2**32 + 1), "6"),
        ("cu_seqlens", [1, 5], "[1 5]", "start at 0"),
        ("cu_seqlens", [0, 4, 2], "[0 4 2]", "decrease"),
        ("cu_seqlens", zeros(2), "float32", "integer"),
        ("cu_seqlens", zeros(0, dtype="int32"), "(0,)", "[B + 1]"),
        ("cu_seqlens", [[0, 5]], "(1, 2)", "[B + 1]"),
    ],
    samples.pad: [
        ("size", 9, "9", "at least", "10"),
        ("size", 16.0, "16.0", "int"),
        ("x", zeros(), "()"),
        ("x", zeros(3, 10, dtype="int4"), "int4", "byte"),
    ],
    samples.unpad: [("size", 11, "11", "at most", "10"), ("size", -1, "-1", "negative")],
    samples.attention: [
        *LOGIT_CASES,
        ("query", zeros(6, 8), "(6, 8)", "[*B, T, N, H]"),
        ("query", zeros(2, 6, 4, 8, dtype="int32"), "int32", "float"),
        ("key", zeros(2, 10, 2, 7), "(2, 10, 2, 7)", "(2, 6, 4, 8)"),
        ("key", zeros(1, 10, 2, 8), "(1, 10, 2, 8)", "(2, 6, 4, 8)"),
        ("key", zeros(2, 10, 3, 8), "3", "divide"),
        ("key", zeros(2, 10, 2, 8, dtype="float16"), "float16", "float32"),
        ("value", zeros(2, 9, 2, 8), "(2, 9, 2, 8)", "(2, 10, 2, 8)"),
        ("value", zeros(2, 10, 4, 8), "(2, 10, 4, 8)", "(2, 10, 2, 8)"),
        ("value", zeros(2, 10, 2, 8, dtype="bfloat16"), "bfloat16", "float32"),
        ("query_seq_lengths", [6, 7], "7", "[0, 6]"),
        ("query_seq_lengths", zeros(2), "float32", "integer"),
        ("key_value_seq_lengths", np.int32([-1, 3]), "-1", "[0, 10]"),
        ("key_value_seq_lengths", [1, 2, 3], "(3,)", "[*B]"),
        ("segment_ids", zeros(2, 6, dtype="int32"), "(2, 6)", "pair"),
        ("segment_ids", (zeros(2, 6), zeros(2, 10)), "float32", "integer"),
        ("sinks", zeros(2), "(2,)", "(4,)"),
        ("sinks", zeros(4, dtype="int32"), "int32", "float"),
        ("logits_soft_cap", 0, "0", "positive"),
        ("logits_soft_cap", float("inf"), "inf", "finite"),
        ("logits_soft_cap", 1e-50, "1e-50", "[1e-30, 1e30]"),
        ("logits_soft_cap", 1e39, "1e+39", "[1e-30, 1e30]"),
        ("dropout_rate", 1.0, "1.0", "[0, 1)"),
        ("dropout_rate", -0.1, "-0.1", "[0, 1)"),
        ("dropout_rate", 0.1, "dropout_rng", "None"),
        ("implementation", "triton", "triton", "'xla'"),
        ("precision", "best", "best", "highest"),
        ("return_residual", "yes", "yes", "bool"),
        ("reproducible", None, "None", "bool"),
    ],
    samples.paged: [
        *TABLE_CASES,
        # This page is read, though no new token is written to it.
        ("block_tables", [[9, 0, 6], [5, 2, 0]], "9", "[0, 6]"),
        ("query", zeros(4, 8), "(4, 8)", "[*B, T, N, H]"),
        ("key_pages", zeros(35, 2, 8), "(35, 2, 8)", "[pages, page_size, K, H]"),
        ("key_pages", zeros(1, 7, 5, 2, 8), "(1, 7, 5, 2, 8)", "[pages, page_size, K, H]"),
        ("key_pages", zeros(7, 5, 2, 8), "float32", "bfloat16"),
        ("key_pages", zeros(7, 5, 2, 9, dtype="bfloat16"), "(7, 5, 2, 9)", "(2, 3, 4, 8)"),
        ("key_pages", zeros(7, 5, 3, 8, dtype="bfloat16"), "3", "divide"),
        ("value_pages", zeros(5, 7, 2, 8, dtype="bfloat16"), "(5, 7, 2, 8)", "(7, 5, 2, 8)"),
        ("value_pages", zeros(7, 5, 2, 8, dtype="int8"), "int8", "float"),
        ("scale", "auto", "auto", "number"),
        ("local_window_size", (-1, 0), "(-1, 0)", "negative"),
        ("alibi_slopes", zeros(3), "(3,)", "[N]"),
        ("sinks", zeros(2), "(2,)", "(4,)"),
        ("logits_soft_cap", -1, "-1", "positive"),
        ("implementation", "triton", "triton", "'cuda'"),
        ("precision", "best", "best", "highest"),
        ("return_residual", "yes", "yes", "bool"),
    ],
    samples.append: [
        *TABLE_CASES,
        ("pages", zeros(35, 2, 8), "(35, 2, 8)", "[pages, page_size, K, H]"),
        ("new", zeros(2, 8), "(2, 8)", "[*B, T, K, H]"),
        ("new", zeros(2, 3, 1, 8), "(2, 3, 1, 8)", "(7, 5, 2, 8)"),
        ("new", zeros(2, 3, 2, 8, dtype="float16"), "float16", "float32"),
    ],
    samples.merge: [
        ("outputs", zeros(4), "(4,)", "[P, ..., H]"),
        ("outputs", zeros(4, 2, 3, 4, 10, dtype="int32"), "int32", "float"),
        ("residuals", zeros(4, 2, 4, 3), "(4, 2, 4, 3)", "(4, 2, 3, 4)"),
        ("residuals", zeros(4, 2, 3, 4, dtype="int32"), "int32", "float"),
        ("residuals", None, "None", "array"),
    ],
}


def assert_raises_naming(name, fragments, function, *arguments):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b") as raised:
        jax.eval_shape(function, *arguments)
    assert [text for text in fragments if text not in str(raised.value)] == [], raised.value


@pytest.mark.parametrize(
    ("sample", "name", "value", "fragments"),
    [
        pytest.param(sample, name, value, fragments, id=f"{sample.__name__}-{name}-{fragments[0]}")
        for sample, cases in CASES.items()
        for name, value, *fragments in cases
    ],
)
def test_errors_name_the_argument_what_came_and_what_is_wanted(sample, name, value, fragments):
    problem = sample().replace(**{name: value})
    for library in (jax_fused, jax_fused.reference):
        assert_raises_naming(name, fragments, lambda x=library: problem.call(problem.arrays, x))


@pytest.mark.parametrize(
    ("sample", "name", "value"),
    [
        (samples.softmax, "is_causal", True),
        (samples.softmax, "local_window_size", 3),
        (samples.pad, "size", 16),
        (samples.attention, "logits_soft_cap", 3.0),
        (samples.attention, "dropout_rate", 0.5),
    ],
)
def test_a_static_option_cannot_be_traced(sample, name, value):
    problem = sample().replace(**{name: np.array(value)})
    assert_raises_naming(name, [], problem.call, problem.arrays)


@pytest.mark.parametrize(
    "rng", [0, zeros(2), zeros(3, dtype="uint32"), zeros(3, 2, dtype="uint32")], ids=str
)
def test_dropout_needs_exactly_one_key(rng):
    problem = samples.attention().replace(dropout_rate=0.5, dropout_rng=rng)
    assert_raises_naming("dropout_rng", ["one random key"], problem.call, problem.arrays)


@pytest.mark.parametrize(
    ("name", "value", "shape"),
    [("is_causal", True, (5,)), ("local_window_size", 2, (5,)), ("alibi_slopes", zeros(1), (3, 5))],
)
def test_an_option_that_needs_a_missing_axis(name, value, shape):
    assert_raises_naming(
        name, [str(shape)], lambda x: jax_fused.masked_softmax(x, **{name: value}), zeros(*shape)
    )


@pytest.mark.parametrize("num_heads", [0, -2, 2.0, True])
def test_alibi_slopes_needs_a_positive_int(num_heads):
    assert_raises_naming("num_heads", [str(num_heads)], lambda: jax_fused.alibi_slopes(num_heads))


@pytest.mark.parametrize(
    ("sample", "platform"),
    [(samples.attention, "cuda"), (samples.dense_attention, "cpu"), (samples.paged, "cpu")],
)
def test_the_cuda_implementation_refuses_rather_than_falls_back(sample, platform):
    problem = sample().replace(implementation="cuda")
    with pytest.raises(ValueError, match="implementation='cuda'"):
        lowered_text(problem.call, problem.arrays, platform=platform)
