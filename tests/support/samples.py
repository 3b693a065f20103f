"""One problem for each function, rich in arguments, for the tests of JAX's transformations."""

import numpy as np
import pytest

from support.arrays import Random
from support.lists import random_lists
from support.problem import Problem

# The axes of each argument and output: b for batch, n for heads, and a dot for any other.
AXES = {
    "masked_softmax": {
        "scores": "bn..",
        "bias": (".n..", "b..."),
        "mask": "b...",
        "alibi_slopes": "n",
        "query_offset": "b",
        "output": "bn..",
    },
    "reduce_split_k": {"partials": ".bn.", "source": "n.", "output": "bn."},
    "reduce_dkv_chunks": {"dqkv": "..n.", "dkv_chunks": "...n.", "output": "..n."},
    "norm_rope": {"x": "b.n.", "output": "b.n."},
    "pad_heads": {"x": "b.n.", "output": "b.n."},
    "unpad_heads": {"x": "b.n.", "output": "b.n."},
    "dot_product_attention": {
        **dict.fromkeys(["query", "key", "value"], "b.n."),
        **dict.fromkeys(["query_seq_lengths", "key_value_seq_lengths", "query_offset"], "b"),
        **dict.fromkeys(["alibi_slopes", "sinks"], "n"),
        "bias": ".n..",
        "mask": "b...",
        "key_indices": "b.n.",
        "segment_ids": ("b.", "b."),
        "output": ("b.n.", "b.n"),
    },
    "packed_attention": {
        **dict.fromkeys(["query", "key", "value"], ".n."),
        **dict.fromkeys(["alibi_slopes", "sinks"], "n"),
        "output": (".n.", ".n"),
    },
    "paged_attention": {
        **dict.fromkeys(["key_pages", "value_pages"], "..n."),
        **dict.fromkeys(["seq_lengths", "query_seq_lengths"], "b"),
        **dict.fromkeys(["alibi_slopes", "sinks"], "n"),
        "query": "b.n.",
        "block_tables": "b.",
        "output": ("b.n.", "b.n"),
    },
    "append_pages": dict.fromkeys(["pages", "new", "output"], "..n."),
    "merge_attention": {"outputs": ".b.n.", "residuals": ".b.n", "output": ("b.n.", "b.n")},
}


def softmax(dtype="float32"):
    random = Random()
    return Problem(
        "masked_softmax",
        scores=random.normal((2, 4, 6, 10), dtype),
        bias=(random.normal((1, 4, 1, 10), dtype), random.normal((2, 1, 6, 10), dtype)),
        mask=random.mask((2, 1, 6, 10)),
        scale=np.array(0.7, dtype),
        alibi_slopes=random.uniform(4, 0, 0.5, dtype),
        query_offset=np.int32([4, -1]),
        is_causal=True,
    )


def split_k(dtype="float32"):
    random = Random()
    return Problem(
        "reduce_split_k",
        partials=random.normal((6, 2, 4, 10), dtype),
        source=random.normal((4, 10), dtype),
        alpha=np.array(0.4, dtype),
        beta=np.array(-1.5, dtype),
        activation="gelu",
    )


def dkv_chunks(dtype="float32"):
    random = Random()
    return Problem(
        "reduce_dkv_chunks",
        dqkv=random.normal((6, 3, 4, 10), dtype),
        dkv_chunks=random.normal((6, 2, 2, 4, 10), dtype),
        cu_seqlens=np.int32([0, 2, 5]),
    )


def pad(dtype="float32"):
    return Problem("pad_heads", x=Random().normal((2, 3, 4, 10), dtype), size=16)


def unpad(dtype="float32"):
    return Problem("unpad_heads", x=Random().normal((2, 3, 4, 10), dtype), size=6)


def dense_attention(dtype="bfloat16", key_heads=2):
    """Only the options of a fused kernel's lean variant."""
    random = Random()
    return Problem(
        "dot_product_attention",
        query=random.normal((2, 6, 4, 8), dtype),
        key=random.normal((2, 10, key_heads, 8), dtype),
        value=random.normal((2, 10, key_heads, 16), dtype),
        query_seq_lengths=np.int32([6, 4]),
        key_value_seq_lengths=np.int32([7, 10]),
        query_offset=np.int32([4, -1]),
        is_causal=True,
        return_residual=True,
    )


def attention(dtype="float32", key_heads=2):
    """Every option but dropout. The precision keeps float32 on the composed path."""
    random = Random(1)
    return dense_attention(dtype, key_heads).replace(
        bias=random.normal((1, 4, 6, 10), dtype),
        mask=random.mask((2, 1, 1, 10), density=0.9),
        segment_ids=tuple(random.mask((2, size), density=0.8).astype("int32") for size in (6, 10)),
        scale=np.array(0.3, dtype),
        alibi_slopes=random.uniform(4, 0, 0.5, dtype),
        sinks=random.normal(4, dtype),
        logits_soft_cap=4.0,
        precision="highest",
    )


def fused_options():
    """The same, in a type that the fused kernel takes."""
    wide = attention().arrays
    terms = {name: wide[name] for name in ("bias", "scale", "alibi_slopes", "sinks")}
    return attention("bfloat16").replace(**terms)


def chosen_keys(dtype="bfloat16"):
    lists = random_lists(Random(6), (2, 3, 2, 3), 4)
    terms = {"alibi_slopes": Random().uniform(4, 0, 0.5), "sinks": Random().normal(4)}
    return dense_attention(dtype).replace(key_indices=lists, block_size=(2, 3), **terms)


def packed(dtype="bfloat16"):
    """Three sequences, of which one has no queries, and rows to spare."""
    random = Random(2)
    return Problem(
        "packed_attention",
        query=random.normal((9, 4, 8), dtype),
        key=random.normal((12, 2, 8), dtype),
        value=random.normal((12, 2, 16), dtype),
        cu_seqlens=np.int32([0, 3, 3, 8]),
        cu_seqlens_kv=np.int32([0, 5, 6, 10]),
        alibi_slopes=random.uniform(4, 0, 0.5),
        sinks=random.normal(4),
        is_causal=True,
        return_residual=True,
    )


def paged(dtype="bfloat16", key_heads=2):
    """One sequence decodes, and the other takes three tokens. They share their first page."""
    random = Random(3)
    return Problem(
        "paged_attention",
        query=random.normal((2, 3, 4, 8), dtype),
        key_pages=random.normal((7, 5, key_heads, 8), dtype),
        value_pages=random.normal((7, 5, key_heads, 16), dtype),
        block_tables=np.int32([[4, 0, 6], [4, 2, -1]]),
        seq_lengths=np.int32([13, 7]),
        query_seq_lengths=np.int32([1, 3]),
        scale=np.array(0.3, np.float32),
        alibi_slopes=random.uniform(4, 0, 0.5),
        sinks=random.normal(4),
        return_residual=True,
        forward_only=True,
    )


def append(dtype="float32"):
    """The places are constants, as random ones would collide."""
    random = Random(4)
    places = {
        "block_tables": np.int32([[4, 0, 6], [5, 2, -1]]),
        "seq_lengths": np.int32([13, 7]),
        "query_seq_lengths": np.int32([1, 3]),
    }
    return Problem(
        "append_pages",
        pages=random.normal((7, 5, 2, 8), dtype),
        new=random.normal((2, 3, 2, 8), dtype),
        constants=tuple(places),
        **places,
    )


def norm_rope(dtype="float32"):
    random = Random()
    angles = random.normal((6, 8))
    return Problem(
        "norm_rope",
        x=random.normal((2, 6, 4, 16), dtype),
        rope=(np.cos(angles), np.sin(angles)),
        weight=random.uniform(16, 0.5, 2, dtype),
        constants=("rope",),
    )


def merge(dtype="float32"):
    random = Random(5)
    residuals = random.normal((4, 2, 3, 4), dtype)
    residuals[1, 0] = -np.inf
    return Problem(
        "merge_attention", outputs=random.normal((4, 2, 3, 4, 10), dtype), residuals=residuals
    )


BLOCKS = [softmax, split_k, dkv_chunks, pad, unpad, norm_rope]
each_block = pytest.mark.parametrize("sample", BLOCKS)
each_sample = pytest.mark.parametrize(
    "sample",
    [*BLOCKS, attention, dense_attention, fused_options, chosen_keys, packed, paged, append, merge],
)
