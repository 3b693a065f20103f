"""Which attention kernel is lowered for a card, a type, a precision, a size and the switch."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision
from support import samples
from support.arrays import FUSED_TYPES, HALF_TYPES
from support.lowering import handlers, lowered_text

import jax_fused
from jax_fused._core import extension

pytestmark = pytest.mark.usefixtures("hopper")

SWITCH = "JAX_FUSED_KERNEL"
HOPPER = ["hopper_forward", "hopper_backward"]
PORTABLE = ["portable_forward", "portable_backward"]
COMPOSED = ["softmax", "softmax_backward"]

AS_TF32 = [
    *("default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32"),
    *(Precision.DEFAULT, Precision.HIGH, DotAlgorithmPreset.DEFAULT),
    *(DotAlgorithmPreset.TF32_TF32_F32, ("default", "high"), [Precision.HIGH, Precision.DEFAULT]),
]
BEYOND_TF32 = [
    *("highest", "float32", "F32_F32_F32", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6"),
    *(Precision.HIGHEST, DotAlgorithmPreset.F32_F32_F32, DotAlgorithmPreset.BF16_BF16_F32_X3),
    *(("default", "highest"), [Precision.HIGHEST, Precision.HIGH]),
    DotAlgorithm(np.float32, np.float32, np.float32),
]


def heads(dtype, queries, keys=4096):
    shapes = (2, queries, 8, 64), (2, keys, 2, 64), (2, keys, 2, 64)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def training(dtype, queries=256, **options):
    def step(*arrays):
        attend = functools.partial(jax_fused.dot_product_attention, **options)
        output, pullback = jax.vjp(attend, *arrays)
        return pullback(output)

    return handlers(step, *heads(dtype, queries))


def inference(dtype, queries, **options):
    attend = functools.partial(jax_fused.dot_product_attention, **options)
    return handlers(attend, *heads(dtype, queries))


def paged_text(dtype, queries, page_size=16, **options):
    query = jax.ShapeDtypeStruct((2, queries, 8, 64), dtype)
    pages = jax.ShapeDtypeStruct((999, page_size, 2, 64), dtype)
    tables, lengths = np.zeros((2, 256), "int32"), np.zeros(2, "int32")
    attend = functools.partial(jax_fused.paged_attention, **options)
    return lowered_text(attend, query, pages, pages, tables, lengths)


# test_cudnn.py has the cards that prefer cuDNN.
@pytest.mark.parametrize("dtype", FUSED_TYPES)
@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "12.0"])
def test_every_card_and_type_is_fused(capability, dtype, lower_for, recwarn):
    lower_for(capability)
    expected = HOPPER if capability == "9.0" and dtype in HALF_TYPES else PORTABLE
    assert training(dtype) == training(dtype, implementation="cuda") == expected
    assert inference(dtype, 1) == ["decode_forward"]
    assert not recwarn.list


def test_a_card_before_ampere_is_refused(lower_for):
    lower_for("7.5")
    with pytest.raises(ValueError, match=r"implementation='cuda'.*sm_80 or newer"):
        training("float16", implementation="cuda")


def test_a_build_without_the_hopper_kernel_takes_the_portable_one(monkeypatch):
    built = dict.fromkeys(f"jax_fused_{name}" for name in PORTABLE)
    monkeypatch.setattr(extension._extension, "handlers", built)
    assert training("bfloat16") == PORTABLE


def test_float64_is_composed():
    with jax.enable_x64(True), pytest.warns(UserWarning, match="composed path.*float64"):
        assert training("float64") == COMPOSED


class TestPrecision:
    @pytest.mark.parametrize("precision", AS_TF32, ids=str)
    def test_tf32_is_fused(self, precision, recwarn):
        assert inference("float32", 256, precision=precision) == PORTABLE[:1]
        assert not recwarn.list

    @pytest.mark.parametrize("precision", BEYOND_TF32, ids=str)
    def test_more_is_composed_or_refused(self, precision):
        with pytest.warns(UserWarning, match="composed path.*TF32.*precision"):
            assert inference("float32", 256, precision=precision) == COMPOSED[:1]
        with pytest.raises(ValueError, match=r"implementation='cuda'.*TF32.*precision"):
            inference("float32", 256, precision=precision, implementation="cuda")

    @pytest.mark.parametrize("setting", [x for x in AS_TF32 + BEYOND_TF32 if isinstance(x, str)])
    def test_the_default_counts_as_the_argument_does(self, setting):
        with jax.default_matmul_precision(setting):
            assert training("float32") == (PORTABLE if setting in AS_TF32 else COMPOSED)

    def test_the_argument_wins_over_the_default(self):
        with jax.default_matmul_precision("highest"):
            assert training("float32", precision="default") == PORTABLE

    def test_the_default_is_read_while_tracing(self):
        with jax.default_matmul_precision("highest"):
            traced = jax.jit(jax_fused.dot_product_attention).trace(*heads("float32", 256))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("precision = [HIGHEST, HIGHEST]") == 2

    @pytest.mark.parametrize("dtype", HALF_TYPES)
    def test_half_types_stay_fused(self, dtype):
        assert training(dtype, precision="highest") == HOPPER


class TestSwitch:
    @pytest.mark.parametrize(
        ("value", "expected"), [("", HOPPER), ("fastest", HOPPER), ("portable", PORTABLE)]
    )
    def test_it_chooses_between_the_kernels_with_large_tiles(self, value, expected, monkeypatch):
        monkeypatch.setenv(SWITCH, value)
        assert training("bfloat16") == expected
        assert training("float32") == PORTABLE
        assert inference("bfloat16", 1) == ["decode_forward"]

    def test_it_is_read_while_lowering(self, monkeypatch):
        attend = functools.partial(jax_fused.dot_product_attention)
        traced = jax.jit(attend).trace(*heads("bfloat16", 256))
        monkeypatch.setenv(SWITCH, "portable")
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "@jax_fused_portable_forward_v3(" in text

    @pytest.mark.parametrize("capability", ["8.0", "9.0"])
    @pytest.mark.parametrize("value", ["hopper", "1", "Portable"])
    def test_a_bad_value_is_named(self, value, capability, lower_for, monkeypatch):
        lower_for(capability)
        monkeypatch.setenv(SWITCH, value)
        with pytest.raises(ValueError, match=f"{SWITCH}.*'portable' or 'cudnn'.*'{value}'"):
            training("bfloat16")

    def test_the_fixtures_of_other_tests_reach_the_lowering(self, request):
        assert training("bfloat16", 1) == ["decode_forward", HOPPER[1]]
        request.getfixturevalue("large_tiles")
        assert training("bfloat16", 1) == HOPPER
        request.getfixturevalue("portable")
        assert training("bfloat16", 1) == PORTABLE


class TestFewQueries:
    @pytest.mark.parametrize(
        ("queries", "expected"),
        [(1, "decode_forward"), (4, "decode_forward"), (129, "hopper_forward")],
    )
    def test_the_number_of_queries_decides(self, queries, expected):
        assert inference("bfloat16", queries) == [expected]

    @pytest.mark.usefixtures("long_kernels")
    def test_decoding_takes_every_option_but_dropout(self):
        problem = samples.fused_options()
        assert handlers(problem.call, problem.arrays) == ["tile_map", "decode_forward"]
        problem = problem.replace(dropout_rate=0.1, dropout_rng=np.uint32([1, 2]))
        assert handlers(problem.call, problem.arrays) == ["tile_map", "hopper_forward"]

    @pytest.mark.parametrize(("dtype", "expected"), [("bfloat16", HOPPER), ("float32", PORTABLE)])
    def test_packed_sequences_never_decode(self, dtype, expected):
        problem = samples.packed(dtype)
        assert handlers(problem.call, problem.arrays) == expected[:1]


class TestPages:
    @pytest.mark.parametrize("dtype", FUSED_TYPES)
    @pytest.mark.parametrize("page_size", [1, 16, 100])
    @pytest.mark.parametrize(
        ("queries", "expected"), [(1, "decode_forward_v3"), (300, "portable_serving")]
    )
    def test_one_kernel_reads_them_in_place(self, queries, expected, page_size, dtype):
        text = paged_text(dtype, queries, page_size)
        if queries > 1 and dtype != "float32":
            expected = "hopper_serving"
        assert re.findall(r"custom_call @jax_fused_(\w+)", text) == [expected]
        assert f"page_size = {page_size} " in text
        assert "gather" not in text

    def test_more_than_tf32_gathers_them(self):
        with pytest.warns(UserWarning, match="composed path.*TF32"):
            assert "gather" in paged_text("float32", 1, precision="highest")


@pytest.mark.parametrize(
    ("length", "size", "options", "expected"),
    [
        (1024, 192, {}, ["softmax"]),
        (1024, 128, {}, PORTABLE[:1]),
        (1024, 192, {"implementation": "cuda"}, PORTABLE[:1]),
        (1024, 192, {"local_window_size": 64}, PORTABLE[:1]),
        (8192, 192, {}, PORTABLE[:1]),
    ],
)
def test_wide_float32_heads_are_composed_while_the_weights_are_small(
    length, size, options, expected, lower_for
):
    lower_for("8.0")
    x = jax.ShapeDtypeStruct((2, length, 8, size), "float32")
    attend = functools.partial(jax_fused.dot_product_attention, **options)
    assert handlers(attend, x, x, x) == expected


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("length", "expected"), [(256, ["softmax"]), (1024, ["portable_forward", "hopper_forward"])]
)
def test_on_hopper_only_small_ones_are(length, expected):
    x = jax.ShapeDtypeStruct((2, length, 8, 192), "float32")
    assert handlers(jax_fused.dot_product_attention, x, x, x) == expected
