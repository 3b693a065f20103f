"""Empty arrays give empty results, and empty sums give zeros."""

import numpy as np
import pytest
from support.arrays import Random
from support.problem import Problem
from support.strategies import attention_problem, dkv_problem, softmax_problem


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0), (0,)])
def test_masked_softmax(shape):
    random = Random()
    softmax_problem(random, shape, "float16", bias=random.normal(shape[-1:])).check()


@pytest.mark.parametrize("dtype", ["float16", "int32"])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3, 0, 4)])
def test_reduce_split_k(shape, dtype):
    source = Random().normal(shape[1:])
    Problem("reduce_split_k", partials=np.zeros(shape, dtype), source=source).check()


@pytest.mark.parametrize("shape", [(0, 2, 2, 4), (3, 0, 2, 4), (3, 2, 0, 4), (3, 2, 2, 0)])
def test_reduce_dkv_chunks(shape):
    dkv_problem(Random(), shape, "float16", [0, shape[0]]).check()


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [("pad_heads", (0, 3), 8), ("pad_heads", (3, 0), 8), ("unpad_heads", (3, 8), 0)],
)
def test_padding(name, shape, size):
    Problem(name, x=Random().normal(shape), size=size).check()


@pytest.mark.parametrize(
    ("query_shape", "value_shape"),
    [
        ((0, 3, 2, 8), (0, 5, 2, 8)),
        ((2, 0, 2, 8), (2, 5, 2, 8)),
        ((2, 3, 2, 8), (2, 0, 2, 8)),
        ((2, 3, 0, 8), (2, 5, 1, 8)),
        ((2, 3, 2, 0), (2, 5, 2, 8)),
        ((2, 3, 2, 8), (2, 5, 2, 0)),
    ],
    ids=["batch", "queries", "keys", "heads", "head-size", "value-size"],
)
def test_attention(query_shape, value_shape):
    options = {"scale": 1.0, "is_causal": True, "return_residual": True}
    attention_problem(Random(), query_shape, value_shape, "bfloat16", **options).check()
