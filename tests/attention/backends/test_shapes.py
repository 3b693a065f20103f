"""The paths for particular shapes: latent and wide heads, split keys, and a whole shared bias."""

import jax
import numpy as np
import pytest
from support.arrays import HALF_TYPES, Random
from support.lowering import handlers, largest_array, launches, lowered_text
from support.problem import with_gradients
from support.strategies import (
    SPECIAL_SIZES,
    attention_problem,
    random_packed_problem,
    scaled,
    tiled_problem,
)

import jax_fused
from jax_fused._attention.backends import ordered_sums
from jax_fused._core import target


@pytest.fixture(params=["fastest", "portable"])
def each_family(request, large_tiles, monkeypatch):
    monkeypatch.setenv(target.SWITCH, request.param)


def training(problem):
    return with_gradients(problem.call), problem.arrays, problem.cotangent


def assert_repeatable(problem):
    step, *arguments = training(problem.replace(implementation="cuda"))
    run = jax.jit(step)
    first, *others = (jax.tree.leaves(run(*arguments)) for _ in range(4))
    for other in others:
        for ours, theirs in zip(first, other, strict=True):
            assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


class TestHeads:
    @pytest.mark.parametrize("sizes", [(192, 128), (264, 8), (8, 264), (576, 512)], ids=str)
    @pytest.mark.parametrize(("capability", "family"), [("9.0", "hopper"), ("8.0", "portable")])
    @pytest.mark.usefixtures("persistent_kernel")
    def test_both_passes_are_fused(self, sizes, capability, family, lower_for, recwarn):
        lower_for(capability)
        problem = attention_problem(Random(), *((1, 200, 2, size) for size in sizes), "bfloat16")
        assert handlers(*training(problem))[:2] == [f"{family}_forward", f"{family}_backward"]
        assert not recwarn.list

    @pytest.mark.gpu
    @pytest.mark.usefixtures("each_family")
    @pytest.mark.parametrize("kind", SPECIAL_SIZES)
    @pytest.mark.parametrize("seed", range(scaled(6)))
    def test_sweep(self, seed, kind, check_fused):
        draw = random_packed_problem if seed % 3 == 2 else tiled_problem
        check_fused(draw(seed, HALF_TYPES[seed % 2], kind))

    @pytest.mark.gpu
    @pytest.mark.usefixtures("each_family")
    @pytest.mark.parametrize("sizes", [(192, 128), (576, 512)], ids=str)
    @pytest.mark.parametrize("reproducible", [False, True])
    def test_more_tiles_than_multiprocessors(self, reproducible, sizes, check_fused):
        shapes = (24, 270, 2, sizes[0]), (24, 270, 2, sizes[1])
        options = {"is_causal": True, "reproducible": reproducible}
        problem = attention_problem(Random(), *shapes, "float16", **options)
        check_fused(problem)
        if reproducible:
            assert_repeatable(problem)


@pytest.mark.gpu
class TestPairsOfBlocks:
    """On Hopper, two blocks share the backward pass of heads of 512."""

    @pytest.mark.parametrize("chunks", [(1, 1), (2, 2)], ids=str)
    @pytest.mark.parametrize("dtype", HALF_TYPES)
    def test_tiles_that_are_whole_mixed_and_empty(self, dtype, chunks, force_chunks, check_fused):
        force_chunks(*chunks)
        options = {
            "segment_ids": np.int32([np.arange(333) // 140] * 3),
            "query_seq_lengths": np.int32([333, 0, 70]),
            "key_value_seq_lengths": np.int32([200, 333, 5]),
            "return_residual": True,
        }
        check_fused(
            attention_problem(Random(), (3, 333, 2, 512), (3, 333, 1, 512), dtype, **options)
        )

    def test_more_tiles_than_run_at_a_time(self, check_fused):
        shape = 10, 270, 2, 512
        check_fused(attention_problem(Random(), shape, shape, "bfloat16", is_causal=True))


def few_queries(queries=200, keys=4100, size=32, dtype="float16", **options):
    return attention_problem(Random(), (2, queries, 2, size), (2, keys, 1, size), dtype, **options)


class TestSplitKeys:
    @pytest.mark.parametrize(
        ("batch", "queries", "keys", "is_split"),
        [(1, 256, 65536, True), (64, 256, 65536, False), (1, 256, 256, False)],
    )
    def test_only_scarce_long_tiles_are_split(self, batch, queries, keys, is_split, hopper):
        shapes = [
            jax.ShapeDtypeStruct((batch, n, 8, 64), "bfloat16") for n in (queries, keys, keys)
        ]
        text = lowered_text(jax_fused.dot_product_attention, *shapes)
        assert ("splits = 1 :" not in text) == is_split

    @pytest.mark.gpu
    @pytest.mark.usefixtures("each_family")
    @pytest.mark.parametrize("tiling", [64, 256, "wide"])
    @pytest.mark.parametrize("splits", [2, 5])
    @pytest.mark.parametrize("seed", range(scaled(2)))
    def test_sweep(self, seed, splits, tiling, check_fused, force_splits):
        """Five splits are more than most of these have tiles of keys."""
        force_splits(splits)
        dtype = "float32" if (seed, tiling) == (1, 64) else HALF_TYPES[seed % 2]
        check_fused(tiled_problem(f"split {splits} {seed}", dtype, tiling))

    @pytest.mark.gpu
    @pytest.mark.usefixtures("each_family")
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"sinks": np.float32([3, 9]), "key_value_seq_lengths": np.int32([0, 3000])},
            {"is_causal": True, "query_offset": 3900, "reproducible": True},
        ],
        ids=["open", "sinks", "causal"],
    )
    def test_few_queries_over_many_keys(self, options, check_fused):
        check_fused(few_queries(return_residual=True, **options))


class TestWholeBias:
    @pytest.mark.gpu
    @pytest.mark.usefixtures("large_tiles")
    @pytest.mark.parametrize("offset", [0, 140])
    def test_tiles_outside_a_window_get_a_gradient_of_zero(self, offset, check_fused):
        random, shapes = Random(), [(2, 530, 2, 64)] * 2
        options = {"bias": random.normal((1, 2, 530, 530), "bfloat16"), "query_offset": offset}
        check_fused(
            attention_problem(random, *shapes, "bfloat16", local_window_size=(129, 1), **options)
        )

    def test_only_the_backward_pass_gets_fragments(self, hopper):
        problem = few_queries(200, 300, bias=Random().normal((1, 2, 200, 300)))
        forward, _, backward, _ = launches(*training(problem))
        assert forward.operands["bias"] == (1, 2, 200, 304)
        assert backward.operands["bias"] == backward.results["d_bias"] == (1, 2, 304, 208)

    @pytest.mark.gpu
    @pytest.mark.usefixtures("large_tiles")
    @pytest.mark.parametrize("size", [32, 128])
    @pytest.mark.parametrize("bias_type", ["bfloat16", "float16", "float32"])
    @pytest.mark.parametrize("leading", [(1, 4), (5, 1)], ids=str)
    def test_values(self, leading, bias_type, size, check_fused):
        random = Random()
        bias = random.normal((*leading, 150, 333), bias_type)
        options = {
            "bias": np.where(random.mask(bias.shape), bias, np.array(-np.inf, bias_type)),
            "mask": random.mask((5, 1, 1, 333)),
            "query_seq_lengths": np.int32([150, 3, 0, 129, 150]),
        }
        shapes = (5, 150, 4, size), (5, 333, 2, size)
        check_fused(attention_problem(random, *shapes, "float16", **options))

    @pytest.mark.gpu
    @pytest.mark.parametrize("size", [16, 72])
    def test_more_tiles_than_multiprocessors(self, size, check_fused):
        shape, bias = (100, 260, 2, size), Random().normal((1, 2, 260, 260))
        check_fused(
            attention_problem(Random(), shape, shape, "bfloat16", bias=bias, is_causal=True)
        )


BROADCASTS = [(1, 4, 150, 270), (3, 1, 150, 270), (1, 1, 1, 270), (1, 4, 150, 1)]


def summing(bias_shape, size=32, dtype="float16"):
    random = Random()
    options = {
        "bias": random.normal(bias_shape),
        "alibi_slopes": np.float32([0.01, 0.02, 0.04, 0.08]),
        "sinks": np.float32([0, 1, 2, 3]),
        "query_seq_lengths": np.int32([150, 77, 150]),
        "return_residual": True,
        "reproducible": True,
    }
    return attention_problem(random, (3, 150, 4, size), (3, 270, 2, size), dtype, **options)


class TestOrderedSums:
    @pytest.fixture
    def small_slices(self, monkeypatch):
        monkeypatch.setattr(ordered_sums, "_MOST_ENTRIES", 150 * 270)

    @pytest.mark.usefixtures("hopper", "small_slices")
    @pytest.mark.parametrize("bias_shape", BROADCASTS, ids=str)
    def test_they_stay_fused_with_no_array_for_each_score(self, bias_shape, recwarn):
        problem = summing(bias_shape, size=8)
        assert set(handlers(*training(problem))) == {"hopper_forward", "hopper_backward"}
        assert largest_array(lowered_text(*training(problem))) < 3 * 4 * 150 * 270
        assert not recwarn.list

    @pytest.mark.gpu
    @pytest.mark.usefixtures("each_family", "small_slices")
    @pytest.mark.parametrize("size", [32, 256])
    @pytest.mark.parametrize("bias_shape", BROADCASTS, ids=str)
    def test_they_are_right_and_repeatable(self, bias_shape, size, check_fused):
        check_fused(summing(bias_shape, size))
        assert_repeatable(summing(bias_shape, size))
