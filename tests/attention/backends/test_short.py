"""The kernels for short sequences: their results on a GPU, and when they are chosen."""

import functools

import jax
import numpy as np
import pytest
from support import rules
from support.arrays import FUSED_TYPES, Random
from support.lowering import handlers, launches
from support.problem import with_gradients
from support.strategies import attention_problem, scaled, short_problem

import jax_fused

SHORT = ["short_forward", "short_backward"]
SWEEP = [(seed, dtype) for dtype in FUSED_TYPES for seed in range(scaled(16))]


def attention_handlers(problem):
    names = handlers(with_gradients(problem.call), problem.arrays, problem.cotangent)
    return [name for name in names if name.endswith(("_forward", "_backward"))]


@pytest.mark.usefixtures("short_kernels")
@pytest.mark.parametrize(
    ("seed", "dtype"),
    [pytest.param(*x, marks=[pytest.mark.gpu] if x[0] > 1 else []) for x in SWEEP],
)
def test_sweep_of_all_options(seed, dtype, check_fused):
    check_fused(short_problem(seed, dtype))


@pytest.mark.usefixtures("hopper", "short_kernels")
@pytest.mark.parametrize("dtype", FUSED_TYPES)
def test_the_sweep_reaches_the_kernels(dtype):
    for seed in range(4):
        assert set(attention_handlers(short_problem(seed, dtype))) == set(SHORT)


@pytest.mark.gpu
@pytest.mark.usefixtures("short_kernels")
class TestManySequences:
    """Only in a batch this large does a block take several entries."""

    @pytest.mark.parametrize(
        ("batch", "queries", "keys", "heads", "key_heads"),
        [(30011, 3, 5, 3, 3), (40009, 2, 3, 4, 2), (7001, 2, 49, 2, 2), (17011, 33, 2, 2, 1)],
    )
    def test_with_a_shared_bias(self, batch, queries, keys, heads, key_heads, check_fused):
        random = Random()
        options = {
            "bias": random.normal((heads, queries, keys)),
            "mask": random.mask((batch, 1, queries, keys)),
            "query_seq_lengths": random.integers(batch, 0, 2 * queries),
            "key_value_seq_lengths": random.integers(batch, 0, 2 * keys),
            "return_residual": True,
        }
        shapes = (batch, queries, heads, 8), (batch, keys, key_heads, 8)
        check_fused(attention_problem(random, *shapes, "float16", **options))

    @pytest.mark.parametrize(
        "bias_shape",
        [(1, 7, 2, 3, 4), (7001, 1, 2, 3, 4), (7001, 7, 1, 3, 4), (1, 1, 1, 1, 4)],
        ids=["recurring", "neighbours", "own", "one row"],
    )
    def test_with_a_bias_that_some_entries_share(self, bias_shape, check_fused):
        random = Random()
        shapes = (7001, 7, 3, 2, 8), (7001, 7, 4, 2, 8)
        check_fused(attention_problem(random, *shapes, "float16", bias=random.normal(bias_shape)))


@pytest.mark.gpu
@pytest.mark.usefixtures("short_kernels")
class TestNan:
    @pytest.mark.parametrize("name", ["query", "key", "value", "bias"])
    def test_a_visible_one_shows_in_its_own_sequence_only(self, name):
        random, shape = Random(), (5, 9, 2, 24)
        problem = attention_problem(
            random, shape, shape, "bfloat16", bias=random.normal((5, 2, 9, 9))
        )
        problem.arrays[name][3, 1, 1, 1] = np.nan
        cotangent = random.normal(shape, "bfloat16")
        output, gradients = jax.jit(with_gradients(problem.call))(problem.arrays, cotangent)
        for result in (output, gradients["query"], gradients["key"], gradients["bias"]):
            assert np.isnan(np.float32(result)).any((1, 2, 3)).tolist() == [0, 0, 0, 1, 0]

    def test_none_comes_from_the_other_side_of_an_empty_sequence(self):
        lengths = {"query_seq_lengths": np.int32([0, 9]), "key_value_seq_lengths": np.int32([9, 0])}
        rows = np.full((2, 9, 2, 8), np.nan, np.float16)
        attend = functools.partial(jax_fused.dot_product_attention, **lengths)
        output, pullback = jax.vjp(attend, rows, rows, rows)
        for result in (output, *pullback(np.ones_like(rows))):
            np.testing.assert_array_equal(result, 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("short_kernels")
@pytest.mark.parametrize(
    ("dtype", "size", "queries", "keys", "learned", "fixed"),
    [
        ("float16", 32, 49, 37, {"bias": rules.normal(20, 1, rules.HEADS, 49, 37)}, {}),
        ("bfloat16", 72, 13, 64, {}, {"query_offset": np.array([51, -3])}),
        ("float32", 16, 20, 9, {}, {"dropout_rate": 0.25, "dropout_rng": np.uint32([1, 2])}),
    ],
)
def test_rules(dtype, size, queries, keys, learned, fixed):
    def is_visible(b, h, i, j):
        """It hides all of one head, and nothing of another."""
        return (h != 1) & ((h == 2) | ((i - j + b) % 5 != 0))

    def by_rules(tables, **arguments):
        return jax_fused.dot_product_attention(
            **arguments,
            score_mod=lambda s, *at: s + rules.term(tables, *at),
            mask_mod=is_visible,
            implementation="cuda",
        )

    arrays = rules.heads(dtype, size, queries, keys) | learned | {"tables": rules.tables()}
    functions = by_rules, functools.partial(rules.by_arrays, is_visible=is_visible)
    results = (rules.with_gradients(functools.partial(f, **fixed), arrays) for f in functions)
    rules.assert_agree(*results, dtype)


def training(shape, keys=None, key_heads=None, dtype="bfloat16", **options):
    batch, queries, heads, size = shape
    query = jax.ShapeDtypeStruct(shape, dtype)
    key = query.update(shape=(batch, keys or queries, key_heads or heads, size))

    def step(*arrays):
        attend = functools.partial(jax_fused.dot_product_attention, **options)
        output, pullback = jax.vjp(attend, *arrays)
        return pullback(output)

    return launches(step, query, key, key)


@pytest.mark.usefixtures("hopper")
class TestChoice:
    @pytest.mark.parametrize("capability", ["8.0", "8.6", "9.0", "12.0"])
    @pytest.mark.parametrize("dtype", FUSED_TYPES)
    def test_every_card_and_type_takes_them(self, dtype, capability, lower_for):
        lower_for(capability)
        assert [call.handler for call in training((4096, 49, 4, 32), dtype=dtype)] == SHORT

    def test_the_switch_leaves_them_on(self, monkeypatch):
        monkeypatch.setenv("JAX_FUSED_KERNEL", "portable")
        assert [call.handler for call in training((16384, 8, 8, 32))] == SHORT

    def test_they_need_no_workspace_even_for_a_group(self):
        forward, backward = training((2048, 24, 8, 64), keys=40, key_heads=2, reproducible=True)
        residuals = "lse", "split_lse", "output_remainder"
        assert (forward.handler, *forward.results) == (SHORT[0], "output", *residuals)
        assert (backward.handler, *sorted(backward.results)) == (
            SHORT[1],
            *("d_key", "d_query", "d_value"),
        )

    @pytest.mark.parametrize(("queries", "keys"), [(65, 64), (64, 65)])
    def test_longer_sequences_leave_them(self, queries, keys):
        calls = training((4096, queries, 4, 32), keys)
        assert [call.handler for call in calls] == ["light_forward", "hopper_backward"]

    def test_each_pass_takes_only_what_it_has_room_for(self):
        calls = training((1024, 64, 8, 128), key_heads=2)
        assert [call.handler for call in calls] == ["short_forward", "hopper_backward"]

    def test_rows_that_are_too_wide_leave_them(self):
        rows = jax.ShapeDtypeStruct((32, 64, 8, 256), "float32")
        attend = functools.partial(jax_fused.dot_product_attention, implementation="cuda")
        assert handlers(attend, rows, rows, rows) == ["portable_forward"]
