"""Values and gradients of pad_heads and unpad_heads."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import block_oracle
from support.arrays import FLOAT_TYPES, Random
from support.problem import Problem
from support.strategies import examples

import jax_fused

TYPES = [
    *["bool", "int8", "uint8", "float8_e4m3fn", "int16", "int32", "int64"],
    *[*FLOAT_TYPES, "complex64", "complex128"],
]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("dtype", TYPES)
@examples(5)
@given(
    leading=st.lists(st.integers(1, 9), max_size=3),
    size=st.integers(1, 70) | st.sampled_from([26, 64, 128, 1000]),
    extra=st.integers(0, 40),
)
def test_every_type_is_copied_bit_for_bit(dtype, leading, size, extra):
    real, imaginary = Random().uniform((2, *leading, size + extra), 1, 120, "float64")
    wide = (real + 1j * imaginary if "complex" in dtype else real.round() % 7 * 17).astype(dtype)
    narrow = block_oracle.resized(wide, size)
    with jax.enable_x64(wide.dtype.itemsize >= 8):
        assert_same_bits(jax_fused.unpad_heads(wide, size), narrow)
        padded = jax_fused.pad_heads(narrow, size + extra)
        assert_same_bits(padded, block_oracle.resized(narrow, size + extra))


@pytest.mark.parametrize("narrow_size", [1, 2, 4, 8, 16, 17, 18, 20, 24, 32])
def test_every_pair_of_byte_alignments(narrow_size):
    wide = [Random().integers((37, size), 1, 255, "uint8") for size in (33, 34, 36, 40, 48)]
    narrow = block_oracle.resized(wide[0], narrow_size)

    @jax.jit
    def resize(narrow, wide):
        return [
            (jax_fused.pad_heads(narrow, x.shape[-1]), jax_fused.unpad_heads(x, narrow_size))
            for x in wide
        ]

    for x, (padded, unpadded) in zip(wide, resize(narrow, wide), strict=True):
        assert_same_bits(padded, block_oracle.resized(narrow, x.shape[-1]))
        assert_same_bits(unpadded, block_oracle.resized(x, narrow_size))


def test_special_values_survive():
    x = np.float32([[np.nan, np.inf, -np.inf, -0.0, 1e-45]])
    assert_same_bits(jax_fused.unpad_heads(jax_fused.pad_heads(x, 8), 5), x)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("name", "size"), [("pad_heads", 32), ("unpad_heads", 19)])
def test_gradients(name, size, dtype):
    Problem(name, x=Random().normal((2, 5, 3, 26), dtype), size=size).check()


@pytest.mark.parametrize("shape", [(70000, 3), (3, 70001)])
def test_any_axis_may_pass_65535(shape):
    Problem("pad_heads", x=Random().normal(shape, "float16"), size=shape[-1] + 5).check()
