"""The kernels over lists: each main loop forward, and the backward pass by query and by key."""

import functools
import re

import jax
import numpy as np
import pytest
from support import lists, rules, serving
from support.arrays import Random, with_nans
from support.lists import random_lists, with_lists
from support.lowering import handlers, largest_array, launches, lowered_text
from support.problem import Problem, with_gradients
from support.strategies import (
    Choices,
    attention_problem,
    offsets_of,
    packed_problem,
    scaled,
    tiled_problem,
)

import jax_fused
from jax_fused._attention.backends import list_order, lists_as_mask
from jax_fused._attention.backends import lists as backends
from jax_fused._core import target

spec = jax.ShapeDtypeStruct
gpu = pytest.mark.gpu


@pytest.fixture(params=["fastest", "portable"])
def each_family(request, monkeypatch):
    monkeypatch.setenv(target.SWITCH, request.param)


@pytest.fixture
def short_runs(monkeypatch):
    """A small problem then has several chunks, and segments that cross from one run to the next."""
    monkeypatch.setattr(list_order, "_CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(list_order, "_STEPS_OF_A_SEGMENT", 1)
    monkeypatch.setattr(list_order, "_STEPS_OF_A_RUN", (3, 3))


@gpu
@pytest.mark.usefixtures("each_family", "short_runs")
@pytest.mark.parametrize("seed", range(scaled(20)))
def test_sweep_of_all_options(seed, check_fused):
    choose = Choices(seed=f"list kernels {seed}")
    dtype = choose.one_of(["bfloat16", "bfloat16", "float16", "float32"])
    problem = tiled_problem(seed, dtype, choose.one_of([64, 128, 256]))
    if problem.arrays.keys() & {"bias", "alibi_slopes"}:
        problem = problem.replace(reproducible=False, cotangent=problem.cotangent)
    block_size = choose.one_of([1, 1, 3, 16, 64, 130, 1000]), choose.one_of([1, 7, 16, 64, 150])
    count = choose.between(2, max(300 // block_size[1], 4))
    check_fused(with_lists(problem, block_size, count, is_shared=choose.chance(0.3), seed=seed))


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize(
    ("queries", "heads", "sizes", "block_size", "count"),
    [
        (2, 16, (128, 128), (1, 32), 24),
        (2, 40, (128, 128), (1, 1), 700),
        (3, 130, (64, 64), (1, 64), 3),
        (5, 20, (512, 448), (1, 8), 20),
    ],
    ids=["few rows, split", "split", "several tiles", "wide"],
)
def test_shapes(queries, heads, sizes, block_size, count, check_fused):
    shapes = (2, queries, heads, sizes[0]), (2, 256, 1, sizes[1])
    problem = attention_problem(Random(), *shapes, "bfloat16", sinks=Random().normal(heads))
    check_fused(with_lists(problem, block_size, count))


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("sizes", [(576, 512), (320, 256), (128, 64)])
def test_latent(sizes):
    query, key = (
        Random(n).normal((1, n, own, sizes[0]), "float16") for n, own in ((9, 70), (90, 1))
    )
    options = {"key_indices": random_lists(Random(), (1, 9, 1, 80), 90), "scale": -0.05}
    apart = Problem(
        "dot_product_attention", query=query, key=key, value=key[..., : sizes[1]], **options
    )
    attend = functools.partial(
        jax_fused.dot_product_attention, value=None, value_size=sizes[1], implementation="cuda"
    )
    output, pull = jax.vjp(jax.jit(functools.partial(attend, **options)), query, key)
    apart.expected.check(output)
    (d_query, d_key), expected = pull(apart.cotangent), apart.expected_gradients(apart.cotangent)
    expected["query"].check(d_query)
    expected["key"].value[..., : sizes[1]] += expected["value"].value
    rules.assert_agree(d_key, expected["key"].value)


@gpu
@pytest.mark.usefixtures("each_family", "short_runs")
@pytest.mark.parametrize(
    ("heads", "block", "reproducible"), [(4, 1, False), (40, 24, False), (8, 32, True)]
)
def test_packed(heads, block, reproducible, check_fused):
    problem = packed_problem(
        Random(),
        (150, heads, 64),
        (300, 2, 64),
        "float16",
        cu_seqlens=offsets_of([39, 0, 65, 41]),
        cu_seqlens_kv=offsets_of([100, 3, 65, 127]),
        key_indices=random_lists(Random(), (150, 2, 128 // block), 128 // block),
        block_size=(1, block),
        is_causal=True,
        reproducible=reproducible,
    )
    check_fused(problem)


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize(
    ("block", "form"),
    [
        (1, {"heads": 16, "float8": True, "scales": "heads"}),
        (64, {"heads": 64, "float8": True, "scales": "scalar", "ragged": False}),
        (32, {"heads": 64, "page_size": 48, "local_window_size": 200}),
        (5, {"heads": 8, "page_size": 7, "rules": ("every_index", "stripes")}),
        (1, {"heads": 32, "latent": True, "head_size": 576, "value_size": 512, "float8": True}),
    ],
)
def test_paged(block, form):
    step = serving.case([7, 0, 1, 3], [400, 5, 333, 3], **{"head_size": 128} | form)
    shape = (*step.arrays["query"].shape[:-2], 2, 600 // block)
    chosen = random_lists(Random(), shape, 400 // block)
    step.replace(key_indices=chosen, block_size=(1, block), implementation="cuda").check()


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("block_size", [(4, 5), (20, 50)])
def test_rules_and_their_gradients(block_size):
    arrays = rules.heads("float16", 64, 40, 150) | {"tables": rules.tables()}
    chosen = random_lists(Random(), (2, 40 // block_size[0], 2, 6), 150 // block_size[1])
    counts = lists.listed_keys(chosen, block_size, (4, 40, 150)).sum(-2)
    offset = {"query_offset": np.int32([100, 7])}
    as_arrays = {"mask": counts > 0, "bias": np.log(np.maximum(counts, 1), dtype=np.float32)}
    as_lists = {"key_indices": chosen, "block_size": block_size, "implementation": "cuda"}
    rules.assert_agree(
        rules.with_gradients(functools.partial(rules.by_rules, **as_lists, **offset), arrays),
        rules.with_gradients(functools.partial(rules.by_arrays, **as_arrays, **offset), arrays),
    )


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize(("heads", "block_size"), [(4, (1, 1)), (40, (3, 20)), (4, (16, 64))])
def test_key_weights_in_several_slabs(heads, block_size, monkeypatch):
    monkeypatch.setattr(backends, "_MOST_KEPT_LOGITS", 1)
    sinks, shapes = Random().normal(heads), ((2, 35, heads, 64), (2, 200, 2, 64))
    problem = attention_problem(Random(), *shapes, "float16", is_causal=True, query_offset=100)
    problem = with_lists(problem, block_size, 9)
    flags = {"return_key_weights": True, "return_max_logit": True, "implementation": "cuda"}
    *_, weights = jax.jit(lambda x: problem.call(x | flags))(problem.arrays | {"sinks": sinks})
    query, key = (np.float64(problem.arrays[name]) for name in ("query", "key"))
    logits = np.einsum("btnh,bsnh->bnts", query, key.repeat(heads // 2, 2))[..., None, :] / 8
    is_seen = lists.listed_keys(problem.arrays["key_indices"], block_size, (heads, 35, 200))
    powers = (np.exp(logits) * (is_seen & np.tri(35, 200, 100, bool)[:, None])).sum(-1)
    shares = powers / (powers.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None])
    expected = shares.reshape(2, 2, -1, 35, 9).sum(2).swapaxes(1, 2)
    np.testing.assert_allclose(weights, expected, rtol=2e-3, atol=1e-5)


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("heads", [2, 32])
def test_a_nan_reaches_only_the_rows_that_see_it(heads):
    problem = attention_problem(
        Random(), (1, 70, heads, 64), (1, 70, 1, 64), "float16", is_causal=True
    )
    problem = problem.replace(key_indices=np.int32([1, 0]) + np.zeros((1, 35, 1, 1), np.int32))
    problem = problem.replace(block_size=(2, 64), implementation="cuda")
    is_spoilt = np.arange(70)[:, None, None] == 51
    poisoned = {name: with_nans(problem.arrays[name], is_spoilt) for name in ("key", "value")}
    output = jax.jit(problem.call)(problem.arrays | poisoned)
    np.testing.assert_allclose(output[:, :51], problem.expected.value[:, :51], atol=3e-3)
    assert np.isnan(output[:, 51:]).all()


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("block_size", [(1, 1), (1, 32)])
def test_reproducible_gradients_have_the_same_bits(block_size):
    shapes = (1, 2000, 16, 64), (1, 256, 1, 64)
    problem = attention_problem(
        Random(), *shapes, "float32", reproducible=True, implementation="cuda"
    )
    problem = with_lists(problem, block_size, 6)
    step = jax.jit(with_gradients(problem.call))
    first, *others = (step(problem.arrays, problem.cotangent) for _ in range(4))
    problem.check_results(*first)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)


@gpu
@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize(
    ("heads", "block_size", "keys", "repeats"),
    [
        (4, (1, 1), 7000, False),
        (2, (3, 50), 650, False),
        (2, (200, 128), 512, False),
        (4, (1, 5), 650, True),
    ],
)
def test_as_a_mask(heads, block_size, keys, repeats, monkeypatch):
    """The last block is in no list, and so may hold NaN."""
    monkeypatch.setattr(lists_as_mask, "_LEAST_GAIN", -np.inf)
    problem = attention_problem(Random(), (2, 200, heads, 64), (2, keys, 2, 64), "float16")
    blocks = keys // block_size[1] - 1
    draws = Random().uniform((2, -(-200 // block_size[0]), 2, blocks), 0, 1)
    chosen = np.int32(draws.argsort(-1)[..., :3]) // (1 + repeats)
    problem = problem.replace(
        key_indices=np.where(chosen == 1, 2**30, chosen), block_size=block_size
    )
    is_last = np.arange(keys)[:, None, None] == keys - 1
    poisoned = {name: with_nans(problem.arrays[name], is_last) for name in ("key", "value")}
    assert jax_fused.explain(problem.call, problem.arrays).on("H100")[0].backend == "lists_as_mask"
    problem.check()
    problem.check(lambda x: problem.call(x | {n: x[n] + 0 * a for n, a in poisoned.items()}))


@gpu
def test_a_reproducible_token_does_not_depend_on_its_batch():
    query, pages = (
        Random().normal((9, 1, 32, 128), "bfloat16"),
        Random(1).normal((64, 16, 1, 128), "bfloat16"),
    )
    tables, chosen = Random().integers((9, 64), 0, 63), random_lists(Random(), (9, 1, 1, 900), 640)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def first_token(batch, width):
        given = query[:batch], pages, pages, tables[:batch, :width], np.full(batch, 600)
        return jax_fused.paged_attention(*given, key_indices=chosen[:batch], reproducible=True)[0]

    np.testing.assert_array_equal(first_token(1, 40), first_token(9, 64))


@pytest.mark.usefixtures("hopper", "uncompiled")
class TestThePlan:
    @staticmethod
    def training(heads, size, block_size, **options):
        query, key = (spec((1, 2**14, own, size), "bfloat16") for own in (heads, 1))
        chosen = spec((1, 2**14 // block_size[0], 1, 1024 // block_size[1]), "int32")

        def loss(query, key, chosen):
            value = None if "value_size" in options else key
            return jax_fused.dot_product_attention(
                query, key, value, key_indices=chosen, block_size=block_size, **options
            ).sum()

        return jax.grad(loss, (0, 1)), query, key, chosen

    def test_blocks_of_keys_go_by_key(self):
        forward, backward = launches(*self.training(16, 128, (1, 64)))
        assert (forward.handler, backward.handler) == ("decode_lists", "hopper_lists_backward")
        assert backward.operands["key_indices"] == (1, 16, 1, 2**14)

    def test_lists_of_one_row_become_a_mask_unless_they_have_repeats(self):
        found = handlers(*self.training(1, 128, (1, 1)))
        assert {"list_map", "hopper_backward", "hopper_lists_backward"} <= set(found)

    def test_a_latent_cache_is_read_in_place(self):
        step = self.training(64, 576, (1, 1), value_size=512)
        assert handlers(*step) == ["hopper_lists", "hopper_lists_backward"]
        assert not any(
            "value" in own.operands or "d_value" in own.results for own in launches(*step)
        )

    @pytest.mark.parametrize(
        ("size", "options", "run"), [(576, {"value_size": 512}, 512), (64, {}, 1024)]
    )
    def test_a_run_by_query_spans_keys_that_fit_in_the_cache(self, size, options, run):
        text = lowered_text(*self.training(64, size, (1, 1), **options))
        assert re.findall(r"list_run = (\d+)", text) == [str(run)]

    def test_plain_jax_takes_linear_memory_and_says_why(self):
        step = self.training(64, 576, (1, 1), value_size=512, reproducible=True)
        with pytest.warns(UserWarning, match="listwise path.*no fixed order"):
            assert largest_array(lowered_text(*step)) < 1.1 * step[1].size
