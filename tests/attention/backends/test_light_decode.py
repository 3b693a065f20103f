"""One token over a short cache, which takes the light decode kernel however its keys are split."""

import jax
import numpy as np
import pytest
from support import serving
from support.arrays import Random
from support.lowering import lowered_text
from support.strategies import attention_problem

import jax_fused
from jax_fused._attention.backends import Decode

LENGTHS = np.int32([700, 0, 1, 16, 257])
# The heads of a group, and the splits. Those up to 8 merge in a cluster on Hopper.
GROUPS_AND_SPLITS = [(1, 1), (8, 1), (1, 8), (3, 2), (4, 3), (8, 7), (7, 6), (5, 11)]


@pytest.fixture
def split(monkeypatch):
    """Gives the decode back end every problem that it can take, in so many splits."""

    def force(splits):
        monkeypatch.setattr(Decode, "cost", lambda *_: -1)
        monkeypatch.setattr(Decode, "splits", lambda *_: splits)
        monkeypatch.setattr(
            "jax_fused._attention.backends.serving.Serving.refusal", lambda *_: "no"
        )

    return force


def is_light(function, *arguments):
    return "light_decode = 1" in lowered_text(function, *arguments)


@pytest.mark.gpu
class TestResults:
    @pytest.mark.parametrize(("group", "splits"), GROUPS_AND_SPLITS)
    def test_a_contiguous_cache(self, group, splits, split, check_fused):
        split(splits)
        dtype, size, value_size = [("float16", 40, 24), ("bfloat16", 72, 128)][splits % 2]
        options = {
            "key_value_seq_lengths": LENGTHS,
            "query_seq_lengths": np.int32([1, 1, 1, 0, 1]),
            "query_offset": LENGTHS - 3,
            "local_window_size": (333, 1),
            "sinks": 3 * Random(1).normal(2 * group, "float32"),
            "scale": -0.2,
        }
        shapes = (5, 1, 2 * group, size), (5, 700, 2, value_size)
        problem = attention_problem(Random(), *shapes, dtype, return_residual=True, **options)
        assert is_light(problem.call, problem.arrays)
        check_fused(problem.replace(forward_only=group > 3))

    @pytest.mark.parametrize(("group", "splits"), GROUPS_AND_SPLITS)
    def test_pages_of_which_some_are_missing(self, group, splits, split):
        split(splits)
        sizes = {"heads": 2 * group, "head_size": [128, 64][group % 2], "page_size": 3 * splits}
        step = serving.case(1, [*LENGTHS, 300], ragged=False, heads_first=group > 4, **sizes)
        tables = step.arrays["block_tables"].copy()
        tables[-1, 2] = -1
        assert is_light(step.call, step.arrays)
        step.replace(block_tables=tables).check("cuda")

    @pytest.mark.parametrize("keys", [1, 63, 64, 100])
    def test_blocks_of_few_warps(self, keys, split, check_fused):
        split(1)
        shapes = (300, 1, 6, 128), (300, keys, 1, 128)
        check_fused(attention_problem(Random(), *shapes, "bfloat16", forward_only=True))


@pytest.mark.extension
@pytest.mark.parametrize(
    ("query", "options", "expected"),
    [
        ((2, 1, 16, 128), {"is_causal": True, "query_offset": 900}, True),
        ((2, 2, 2, 128), {}, False),
        ((2, 1, 32, 128), {}, False),
        ((2, 1, 2, 256), {}, False),
        ((2, 1, 2, 128), {"logits_soft_cap": 30.0}, False),
        ((2, 1, 2, 128), {"mask": np.ones((1, 1, 1, 1000), bool)}, False),
        ((2, 1, 2, 128), {"alibi_slopes": np.float32([1, 2])}, False),
    ],
)
def test_which_calls_take_it(query, options, expected, hopper):
    query, key = (jax.ShapeDtypeStruct(x, "bfloat16") for x in (query, (2, 1000, 2, query[-1])))
    attend = jax_fused.dot_product_attention
    assert is_light(lambda q, k: attend(q, k, k, **options), query, key) == expected
