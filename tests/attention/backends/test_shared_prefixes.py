"""Sequences that share their leading pages, which the serving kernels then read once."""

import jax
import numpy as np
import pytest
from support import serving
from support.lowering import lowered_text
from support.serving import case, with_prefixes
from support.strategies import Choices, scaled

from jax_fused._attention.backends.serving import Serving
from jax_fused._core import target


def random_family(seed, **fixed):
    """A step whose sequences share prefixes within prefixes, in no order. Some end inside one."""
    choose = Choices(seed=f"family {seed}")
    count, page_size = choose.one_of([2, 5, 12, 40]), choose.one_of([1, 7, 16, 16, 64, 256])
    most = choose.one_of([400, 900])
    lengths = np.int32([choose.one_of([choose.between(0, most), most]) for _ in range(count)])
    kinds = choose.one_of([[1], [1], [1, 1, 4, 0], [1, 1, 1, 3, 0, 70]])
    new = np.minimum([choose.one_of(kinds) for _ in lengths], lengths)
    groups = []

    def branch(members, depth):
        leader = max(members, key=lambda member: lengths[member] * (new[member] > 0))
        full = lengths[leader] // page_size * (new[leader] > 0)
        if len(members) > 1 and depth < full:
            depth = choose.between(depth + 1, full)
            groups.append((depth, [leader, *(m for m in members if m != leader)]))
            parts = [choose.between(0, 2) for _ in members]
            for part in set(parts):
                branch([m for m, own in zip(members, parts, strict=True) if own == part], depth)

    for root in range(2):
        if members := [m for m in range(count) if (m % 5 == 4) == root]:
            branch(members, 0)
    key_heads, group = choose.one_of([1, 2]), choose.one_of([1, 3, 4, 8])
    form = choose.one_of(["narrow", "middle", "middle", "wide", "latent"])
    head_size, value_size = choose.one_of(serving.HEAD_FORMS[form])
    float8, ragged = choose.chance(0.4), choose.chance(0.5)
    batch, heads = () if ragged else lengths.shape, key_heads * group
    options = serving.draw_options(choose, batch, heads, most, head_size, "bfloat16")
    window = {"local_window_size": options.pop("local_window_size", None)}
    options |= {
        "reproducible": False,
        "ragged": ragged,
        "heads": heads,
        "key_heads": key_heads,
        "head_size": head_size,
        "value_size": value_size,
        "latent": form == "latent",
        "page_size": page_size,
        "float8": float8,
        "scales": choose.one_of(["heads", "tokens" if float8 else None]),
        "heads_first": choose.chance(0.25),
    }
    # The window comes last, so that the pages behind one sequence's are there for the others.
    return with_prefixes(case(new, lengths, **options | fixed), *groups).replace(**window)


def samples(count=6, length=700, shared=40, **options):
    """Answers to one prompt."""
    lengths = length + np.arange(count) % 50
    return with_prefixes(case(1, lengths, head_size=64, **options), (shared, range(count)))


@pytest.mark.parametrize("seed", range(scaled(2)))
def test_plain_jax_agrees(seed):
    random_family(seed, head_size=16, value_size=16).check("xla")


@pytest.mark.usefixtures("hopper", "uncompiled")
class TestLowering:
    def looks_for_prefixes(self, function, *arrays):
        return "shares_prefixes = 1" in lowered_text(function, *arrays)

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, True),
            ({"rules": ("distance",)}, True),
            ({"reproducible": True}, False),
            ({"rules": ("stripes",)}, False),
            ({"count": 1}, False),
            ({"length": 20, "shared": 1}, False),
        ],
    )
    def test_when_the_plan_looks_for_them(self, options, expected):
        step = samples(**options)
        assert self.looks_for_prefixes(step.call, step.arrays) == expected

    @pytest.mark.parametrize(("name", "expected"), [("query", True), ("key_pages", False)])
    def test_mapped_pools_share_nothing(self, name, expected):
        step = samples()
        mapped = jax.vmap(lambda own: step.call(step.arrays | {name: own}))
        assert self.looks_for_prefixes(mapped, np.stack([step.arrays[name]] * 2)) == expected


@pytest.fixture(params=["fastest", "portable"])
def each_family(request, monkeypatch):
    """These steps are too small to be worth a plan, so they are given one."""
    monkeypatch.setenv(target.SWITCH, request.param)
    monkeypatch.setattr(Serving, "cost", lambda *_: 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_family")
class TestResults:
    @pytest.mark.parametrize("seed", range(scaled(24)))
    def test_sweep(self, seed):
        random_family(seed).check("cuda")

    @pytest.mark.parametrize("rule", ["distance", "every_index"])
    @pytest.mark.parametrize("ragged", [False, True])
    def test_each_sharer_has_its_own_indices_in_a_rule(self, rule, ragged):
        samples(rules=(rule,), ragged=ragged).check("cuda")

    def test_float32(self):
        samples(dtype="float32", alibi_slopes=np.float32([0.01, 0.02, 0, 0.1])).check("cuda")

    def test_more_sequences_than_the_plan_has_threads(self):
        samples(count=1100, length=270, shared=16, heads=2, key_heads=1).check("cuda")

    def test_more_nested_prefixes_than_are_kept(self):
        step = case(1, [1500] * 12, head_size=64)
        with_prefixes(step, *((8 * n + 8, range(n, 12)) for n in range(11))).check("cuda")

    def test_two_batch_axes(self):
        step = case(1, np.full((2, 3), 600), ragged=False, head_size=128)
        with_prefixes(step, (32, [0, 2, 3, 5])).check("cuda")

    @pytest.mark.parametrize("window", [None, 300])
    @pytest.mark.parametrize("wild", [-1, 2**31 - 1])
    def test_a_missing_page_spoils_only_the_rows_that_see_it(self, wild, window):
        step = with_prefixes(case(1, [900, 600, 500, 250, 900], head_size=64), (37, range(4)))
        tables = step.arrays["block_tables"].copy()
        tables[:4, 20] = wild
        step.replace(block_tables=tables, local_window_size=window).check("cuda")

    @pytest.mark.parametrize("float8", [False, True])
    def test_equal_tables_and_their_lengths_may_be_anything(self, float8):
        step = samples(count=8, float8=float8, scales="tokens" if float8 else None)
        finite = {
            name: np.where(np.isnan(array), 1, array).astype(array.dtype)
            for name, array in step.arrays.items()
            if name in serving.POOLS
        }
        tables = step.arrays["block_tables"].copy()
        tables[:3], tables[3:5, ::7] = -(2**31), 2**31 - 1
        lengths = np.int32([700, 2**31 - 1, 650, 2**30, 700, -(2**31), 9, 700])
        step.replace(**finite, block_tables=tables, seq_lengths=lengths).check("cuda")

    def test_a_reproducible_token_has_the_same_bits_beside_its_family(self):
        step = samples(ragged=False, reproducible=True, implementation="cuda")
        alone = {x: step.arrays[x][:1] for x in ("query", "seq_lengths", "block_tables")}
        run = jax.jit(step.call)
        for crowded, own in zip(run(step.arrays), run(step.arrays | alone), strict=True):
            np.testing.assert_array_equal(crowded[:1], own)
