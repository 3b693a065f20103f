"""Packed sequences that two kernels share out by their lengths."""

import functools

import jax
import numpy as np
import pytest
from support import layouts
from support.arrays import FUSED_TYPES, Random
from support.lowering import handlers, launches
from support.problem import with_gradients
from support.strategies import offsets_of, packed_problem, random_packed_problem

import jax_fused
from jax_fused._attention.backends import short_packed
from jax_fused._attention.backends.base import Tile

JUNK = 2**30
LENGTHS = [5, 64, 0, 65, 17, 300, 16, 1, 33, 129, 48, *range(2, 30, 3)]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(short_packed, "_pays", lambda *_: True)


def mixed(dtype="bfloat16", lengths=LENGTHS, key_lengths=None, size=64, **options):
    queries, keys = offsets_of(lengths), offsets_of(key_lengths or lengths)
    shapes = (int(queries[-1]) + 9, 4, size), (int(keys[-1]) + 9, 2, size)
    options |= {"cu_seqlens_kv": keys} if key_lengths else {}
    return packed_problem(Random(), *shapes, dtype, cu_seqlens=queries, **options)


def check(problem, function=None):
    names = handlers(with_gradients(function or problem.call), problem.arrays, problem.cotangent)
    assert {"short_forward", "short_backward"} <= set(names)
    problem.check(function)


@pytest.mark.gpu
@pytest.mark.usefixtures("always")
class TestResults:
    @pytest.mark.parametrize("dtype", FUSED_TYPES)
    @pytest.mark.parametrize("seed", range(4))
    def test_sweep_of_options(self, seed, dtype):
        random_packed_problem(f"short {seed}", dtype, 64).check()

    @pytest.mark.parametrize("switch", ["fastest", "portable"])
    @pytest.mark.parametrize("lengths", [LENGTHS, [9, 64, 0, 3], [65, 200], [129] * 5], ids=len)
    def test_each_mix(self, lengths, switch, monkeypatch):
        monkeypatch.setenv("JAX_FUSED_KERNEL", switch)
        check(mixed(lengths=lengths, is_causal=True, return_residual=True))

    @pytest.mark.parametrize("switch", ["fastest", "portable"])
    def test_tiles_smaller_than_a_long_sequence(self, switch, monkeypatch):
        monkeypatch.setenv("JAX_FUSED_KERNEL", switch)
        mixed(lengths=[65, 129, 7, 65, 130], size=128).check()
        mixed(lengths=[65, 129, 7, 65, 130], size=200).check()

    @pytest.mark.parametrize("switch", ["fastest", "portable"])
    @pytest.mark.parametrize("last", [3, 200])
    def test_no_unused_rows_in_stale_memory(self, last, switch, monkeypatch, stale_memory):
        """With no long sequence either, the tiled kernels have no tile at all."""
        monkeypatch.setenv("JAX_FUSED_KERNEL", switch)
        offsets = offsets_of([*range(1, 64), last])
        shapes = (int(offsets[-1]), 4, 64), (int(offsets[-1]), 4, 64)
        check(packed_problem(Random(), *shapes, "bfloat16", cu_seqlens=offsets, reproducible=True))

    @pytest.mark.parametrize("stale_memory", [JUNK], indirect=True)
    def test_no_tile_is_counted_from_junk(self, stale_memory, monkeypatch):
        """Where such a count leads depends on the memory around the arrays. So this looks at the
        workspace itself, and spoils the gradients if a word of it has been counted up."""
        call, words = short_packed.call_by_name, []

        def watched(kernel, *arguments, **keywords):
            out = call(kernel, *arguments, **keywords)
            if kernel == "short_backward":
                is_counted = ((words[-1] > JUNK) & (words[-1] < JUNK + 2**16)).any()
                return out | {"d_key": jax.numpy.where(is_counted, np.nan, out["d_key"])}
            if kernel.endswith("backward"):
                words.append(out["workspace"].view("int32"))
            return out

        monkeypatch.setattr(short_packed, "call_by_name", watched)
        offsets = offsets_of(range(1, 65))
        shapes = (int(offsets[-1]), 4, 64), (int(offsets[-1]), 4, 64)
        check(packed_problem(Random(), *shapes, "bfloat16", cu_seqlens=offsets, reproducible=True))

    def test_one_long_side_makes_a_sequence_long(self):
        terms = {"sinks": Random().normal(4), "alibi_slopes": Random().uniform(4, 0, 0.1)}
        check(mixed("float16", key_lengths=LENGTHS[::-1], scale=np.array(0.1, "float32"), **terms))

    def test_dropout_and_ordered_sums(self):
        dropout = {"dropout_rate": 0.25, "dropout_rng": np.uint32([1, 2])}
        check(mixed(size=40, reproducible=True, **dropout))

    def test_a_projection(self):
        problem = mixed()
        check(problem, layouts.through("grouped", problem))

    def test_rules_and_the_gradients_of_what_they_read(self):
        problem = mixed(is_causal=True, alibi_slopes=Random().uniform(4, 0, 0.1))

        def by_rules(arrays):
            slopes = arrays["alibi_slopes"]
            return jax_fused.packed_attention(
                **{name: x for name, x in arrays.items() if name != "alibi_slopes"},
                mask_mod=lambda b, h, i, j: j <= i,
                score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j).astype(s.dtype),
            )

        check(problem, by_rules)

    def test_a_hidden_nan(self):
        problem = mixed(is_causal=True)
        arrays = problem.arrays | {"value": problem.arrays["value"].copy()}
        last_rows = offsets_of(LENGTHS)[[1, 2, 6]] - 1
        arrays["value"][last_rows] = np.nan
        output = np.float32(jax.jit(problem.call)(arrays))
        assert np.isnan(output[last_rows]).all()
        output[last_rows] = problem.expected.value[last_rows]
        np.testing.assert_allclose(output, problem.expected.value, atol=0.03)


@pytest.mark.extension
def test_only_long_sequences_and_unused_rows_are_counted():
    starts = {"query_starts": [0, 64, 129, 130, 140, 150], "key_starts": [0, 3, 5, 105, 106, 106]}
    counted = short_packed.long_sequences(
        {name: np.int32(x) for name, x in starts.items()}, Tile(64, 128, 64, 64)
    )
    assert counted["long_queries"].tolist() == [0, 0, 128, 192, 192, 256]
    assert counted["long_keys"].tolist() == [0, 0, 128, 256, 256, 256]


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("total", "count", "size", "expected"),
    [
        (130_000, 4096, 64, [("hopper_forward", False), ("short_forward", True)]),
        (300_000, 4096, 64, [("light_forward", False)]),
        (1000, 30, 64, [("light_forward", False)]),
        (130_000, 4096, 512, [("hopper_forward", False)]),
    ],
)
def test_the_choice(total, count, size, expected):
    rows = jax.ShapeDtypeStruct((total, 8, size), "bfloat16")
    attend = functools.partial(jax_fused.packed_attention, is_causal=True)
    calls = launches(attend, rows, rows, rows, jax.ShapeDtypeStruct((count + 1,), "int32"))
    assert [(call.handler, call.in_place) for call in calls] == expected
