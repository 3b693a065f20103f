"""Plain, causal, padded and packed calls, which on Hopper take the light forward kernel."""

import functools

import jax
import numpy as np
import pytest
from support.arrays import HALF_TYPES, Random
from support.lowering import handlers
from support.strategies import attention_problem, offsets_of, packed_problem

import jax_fused
from jax_fused._attention.backends import Light

LENGTHS = [5, 64, 0, 65, 300, 1, 0, 129]
OPTIONS = {
    "open": {},
    "causal": {"is_causal": True},
    # The first example's early queries see nothing, and the second's see all.
    "offsets": {"is_causal": True, "query_offset": np.int32([-70, 500])},
    "ahead": {"local_window_size": (None, 9), "query_offset": -3},
    "lengths": {"query_seq_lengths": np.int32([1, 70]), "key_value_seq_lengths": np.int32([65, 0])},
    "causal lengths": {"is_causal": True, "key_value_seq_lengths": np.int32([1, 100])},
    "negative scale": {"is_causal": True, "scale": np.float32(-0.2).reshape(())},
}


@pytest.fixture
def light_kernel(monkeypatch):
    """Gives the light kernel every problem that it can take."""
    monkeypatch.setattr(Light, "_is_faster", lambda *_: True)
    monkeypatch.setattr(Light, "cost", lambda *_: -1)


@pytest.mark.gpu
@pytest.mark.usefixtures("light_kernel")
class TestResults:
    @pytest.mark.parametrize("options", OPTIONS)
    @pytest.mark.parametrize(
        ("dtype", "queries", "keys", "size", "value_size"),
        [
            ("float16", 1, 1, 8, 8),
            ("bfloat16", 65, 64, 64, 64),
            ("float16", 130, 129, 40, 24),
            ("bfloat16", 197, 333, 128, 128),
            ("float16", 200, 200, 32, 72),
            ("bfloat16", 70, 130, 256, 200),
        ],
    )
    def test_tiles_and_their_edges(
        self, dtype, queries, keys, size, value_size, options, check_fused
    ):
        shapes = (2, queries, 4, size), (2, keys, 2, value_size)
        check_fused(
            attention_problem(Random(), *shapes, dtype, return_residual=True, **OPTIONS[options])
        )

    @pytest.mark.parametrize("dtype", HALF_TYPES)
    def test_more_blocks_than_run_at_a_time(self, dtype, check_fused):
        shapes = (40, 130, 6, 64), (40, 270, 3, 64)
        problem = attention_problem(Random(), *shapes, dtype, is_causal=True, query_offset=140)
        check_fused(problem.replace(forward_only=True))

    @pytest.mark.parametrize("is_causal", [False, True])
    @pytest.mark.parametrize("key_lengths", [LENGTHS, LENGTHS[::-1]], ids=["self", "cross"])
    @pytest.mark.parametrize(
        ("dtype", "size"),
        [("float16", 24), ("bfloat16", 40), ("bfloat16", 64), ("float16", 128), ("bfloat16", 160)],
    )
    def test_packed_sequences(self, dtype, size, key_lengths, is_causal, check_fused, stale_memory):
        rows = sum(LENGTHS) + 70
        problem = packed_problem(
            Random(),
            (rows, 4, size),
            (rows, 2, size),
            dtype,
            cu_seqlens=offsets_of(LENGTHS),
            cu_seqlens_kv=offsets_of(key_lengths),
            is_causal=is_causal,
            return_residual=True,
        )
        check_fused(problem)

    @pytest.mark.parametrize("other", [np.nan, 200])
    def test_a_packed_sequence_has_the_same_bits_beside_any_other(self, other):
        arrays = [Random(seed).normal((400, 2, 64), "float16") for seed in range(3)]
        attend = jax.jit(jax_fused.packed_attention)
        before = attend(*arrays, offsets_of([200, 200]))
        for rows in arrays:
            rows[200:] *= other
        np.testing.assert_array_equal(attend(*arrays, offsets_of([200, 200]))[:200], before[:200])

    def test_a_nan_stays_in_its_own_example(self):
        """The next example's rows follow in memory, where a last tile would find them."""
        random = Random()
        query, key, value = (random.normal((3, 70, 2, 64), "float16") for _ in range(3))
        key[1, 0] = value[1, 1] = np.nan
        spoiled = np.isnan(jax.jit(jax_fused.dot_product_attention)(query, key, value))
        assert spoiled[1].all()
        assert not spoiled[[0, 2]].any()


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("batch", "options", "handler"),
    [
        (2, {}, "light_forward"),
        (2, {"is_causal": True}, "light_forward"),
        (2, {"logits_soft_cap": 5.0}, "short_forward"),
        (2048, {}, "short_forward"),
    ],
)
def test_it_takes_the_short_sequences_that_fit_in_one_round(batch, options, handler):
    rows = jax.ShapeDtypeStruct((batch, 32, 12, 64), "bfloat16")
    attend = functools.partial(jax_fused.dot_product_attention, **options)
    assert handlers(attend, rows, rows, rows) == [handler]


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("total", "count", "size", "handler"),
    [
        (2000, 30, 128, "light_forward"),
        (32768, 128, 64, "light_forward"),
        (32768, 8, 64, "hopper_forward"),
        (32768, 256, 128, "hopper_forward"),
    ],
)
def test_which_packed_calls_take_it(total, count, size, handler):
    rows = jax.ShapeDtypeStruct((total, 12, size), "bfloat16")
    offsets = jax.ShapeDtypeStruct((count + 1,), "int32")
    assert handlers(jax_fused.packed_attention, rows, rows, rows, offsets) == [handler]
