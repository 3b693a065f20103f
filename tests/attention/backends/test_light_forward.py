"""Plain, causal and padded calls, which on Hopper take the light forward kernel."""

import functools

import jax
import numpy as np
import pytest
from support.arrays import HALF_TYPES, Random
from support.lowering import handlers
from support.strategies import attention_problem

import jax_fused
from jax_fused._attention.backends import Light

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
