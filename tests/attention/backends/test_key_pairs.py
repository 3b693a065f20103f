"""On Hopper, two blocks share 128 keys in the backward pass of large heads."""

import numpy as np
import pytest
from support.arrays import Random
from support.strategies import attention_problem, offsets_of, packed_problem

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("large_tiles", "stale_memory")]

OPTIONS = {
    "open": {},
    "causal": {"is_causal": True, "query_offset": 100},
    "window": {"local_window_size": (300, 0), "query_offset": -70},
    "cap": {"logits_soft_cap": 5.0, "is_causal": True},
    # The first example's keys end before the second block's, and too early for the TMA.
    "lengths": {
        "query_seq_lengths": np.int32([197, 70, 9]),
        "key_value_seq_lengths": np.int32([30, 0, 193]),
    },
    "mask": {"mask": (np.arange(440) // 128 != 1) & (np.arange(197)[:, None] % 5 > 0)},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [("bfloat16", 256, 256), ("float16", 200, 72), ("bfloat16", 136, 192)],
)
def test_options(dtype, size, value_size, options, check_fused):
    shapes = (3, 197, 4, size), (3, 440, 2, value_size)
    check_fused(attention_problem(Random(), *shapes, dtype, **OPTIONS[options]))


@pytest.mark.parametrize("queries", [9, 130])
def test_each_pair_takes_many_tiles(queries, check_fused):
    """A tile has one step, or three."""
    shapes = (20, queries, 4, 256), (20, 600, 4, 256)
    check_fused(attention_problem(Random(), *shapes, "bfloat16"))


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences(is_causal, check_fused):
    offsets = offsets_of([20, 1100, 0, 65, 129, 400])
    shapes = (1750, 4, 256), (1750, 1, 256)
    check_fused(
        packed_problem(Random(), *shapes, "bfloat16", cu_seqlens=offsets, is_causal=is_causal)
    )
