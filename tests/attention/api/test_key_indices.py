"""Attention over lists of chosen keys, and latent attention."""

import functools
import math

import jax
import numpy as np
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P
from support import lists, rules, serving
from support.arrays import Random, with_nans
from support.lists import random_lists, with_lists
from support.lowering import handlers
from support.meshes import AUTO, EXPLICIT, make_mesh, place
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
import jax_fused.flax
from jax_fused._attention import slabs

spec = jax.ShapeDtypeStruct


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "entries_for", lambda _: 0)
    jax.clear_caches()  # JAX caches lowerings.
    yield
    jax.clear_caches()


def small(dtype="float32", queries=21, keys=30, **options):
    options = {"return_residual": True, "precision": "highest"} | options
    return attention_problem(Random(), (2, queries, 4, 8), (2, keys, 2, 6), dtype, **options)


@pytest.mark.parametrize("seed", range(scaled(8)))
def test_sweep_of_all_options(seed):
    choose = Choices(seed=f"lists {seed}")
    problem = tiled_problem(seed, choose.one_of(["bfloat16", "float16", "float32"]), 64)
    block_size = choose.one_of([1, 1, 3, 64, 130, 1000]), choose.one_of([1, 7, 16, 64])
    count = choose.between(2, max(100 // block_size[1], 4))
    problem = with_lists(problem, block_size, count, is_shared=choose.chance(0.3), seed=seed)
    print(problem)
    problem.check()


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(
    ("block_size", "options"),
    [
        ((1, 1), {"reproducible": True, "bias": Random().normal((4, 1, 30))}),
        ((4, 7), {"reproducible": True, "bias": Random().normal((2, 1, 21, 30))}),
        ((5, 2), {"dropout_rate": 0.3, "dropout_rng": np.uint32([1, 2]), "is_causal": True}),
    ],
)
def test_in_several_slabs(block_size, options):
    with_lists(small(**options), block_size, 4).check()


def test_tangents():
    problem = with_lists(small(sinks=Random().normal(4), is_causal=True), (2, 3), 4)
    problem.check_tangents(problem.tangents())


def test_lists_may_be_shared_by_the_batch_and_be_wider_than_int32():
    chosen = np.tile(np.int64([1, 2**32 + 2, 3 - 2**32]), (21, 1, 1))
    Problem(
        "dot_product_attention", **small().arrays, key_indices=chosen, constants=["key_indices"]
    ).check()


@pytest.mark.parametrize("shape", [(0, 5, 2), (3, 0, 2), (3, 5, 0)], ids=["T", "S", "C"])
def test_empty_arrays(shape):
    with_lists(small("bfloat16", *shape[:2]), (2, 2), shape[2]).check()


@pytest.mark.parametrize("options", [{}, {"logits_soft_cap": 3.0, "reproducible": True}])
def test_a_key_that_nobody_lists_may_hold_nan(options):
    """Key 0 is among them, which is where padding is read."""
    problem = small(**options)
    problem = problem.replace(key_indices=random_lists(Random(), (2, 21, 2, 5), 14) | 1)
    is_even = np.arange(30)[:, None, None] % 2 == 0
    poisoned = {name: with_nans(problem.arrays[name], is_even) for name in ("key", "value")}
    problem.check(lambda x: problem.call(x | {n: x[n] + 0 * a for n, a in poisoned.items()}))


def test_a_listed_key_that_is_hidden_may_hold_nan():
    problem = small(is_causal=True).replace(key_indices=np.zeros((2, 21, 1, 1), np.int32))
    problem = problem.replace(block_size=(1, 30))
    poisoned = {
        n: with_nans(problem.arrays[n], np.arange(30)[:, None, None] == 20)
        for n in ("key", "value")
    }
    output, _ = jax.jit(problem.call)(problem.arrays | poisoned)
    np.testing.assert_allclose(output[:, :20], problem.expected[0].value[:, :20], atol=1e-5)
    assert np.isnan(output[:, 20]).all()


def test_many_queries_sum_their_gradients_in_float32():
    """In bfloat16 a sum of ones would stall at 256."""
    query, key = np.zeros((3000, 1, 8), "bfloat16"), np.zeros((2, 1, 8), "bfloat16")
    attend = functools.partial(
        jax_fused.dot_product_attention, query, key, key_indices=np.ones((3000, 1, 1), np.int32)
    )
    for implementation in (None, "xla"):
        d_value = jax.jit(
            jax.grad(lambda v, way=implementation: attend(v, implementation=way).sum())
        )(key)
        assert d_value[:, 0, 0].tolist() == [0, 3008]


def test_rules_read_the_keys_true_positions():
    arrays = rules.heads("float32", 8, 40, 150) | {"tables": rules.tables()}
    chosen = random_lists(Random(), (2, 10, 2, 6), 30)
    counts = lists.listed_keys(chosen, (4, 5), (4, 40, 150)).sum(-2)
    options = {"query_offset": np.int32([100, 7]), "precision": "highest"}
    as_arrays = {"mask": counts > 0, "bias": np.log(np.maximum(counts, 1), dtype=np.float32)}
    ours = functools.partial(rules.by_rules, key_indices=chosen, block_size=(4, 5), **options)
    rules.assert_agree(
        rules.with_gradients(ours, arrays),
        rules.with_gradients(functools.partial(rules.by_arrays, **as_arrays, **options), arrays),
    )


@pytest.mark.parametrize(
    ("is_shared", "implementation"), [(False, None), (True, None), (False, "xla")]
)
def test_key_weights_and_the_greatest_logit(is_shared, implementation):
    sinks = Random().normal(4)
    options = {"sinks": sinks, "dropout_rate": 0.5, "dropout_rng": np.uint32([1, 2])}
    problem = with_lists(small(is_causal=True, **options), (2, 4), 3, is_shared=is_shared)
    flags = {"return_max_logit": True, "return_key_weights": True, "implementation": implementation}

    def loss(query):
        *_, max_logit, weights = problem.call(problem.arrays | flags | {"query": query})
        return weights.sum(), (max_logit, weights)

    d_query, (max_logit, weights) = jax.jit(jax.grad(loss, has_aux=True))(problem.arrays["query"])
    query, key = (np.float64(problem.arrays[name]) for name in ("query", "key"))
    logits = np.einsum("btnh,bsnh->bnts", query, key.repeat(2, 2))[..., None, :] / math.sqrt(8)
    is_seen = lists.listed_keys(problem.arrays["key_indices"], (2, 4), (4, 21, 30))
    logits = np.where(is_seen & np.tri(21, 30, dtype=bool)[:, None], logits, -np.inf)
    powers = np.exp(logits).sum(-1)
    shares = powers / (powers.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None])
    expected = shares.reshape(2, 2, 2, 21, 3).sum(2).swapaxes(1, 2)
    np.testing.assert_allclose(weights, expected.astype(np.float32), atol=1e-5, strict=True)
    np.testing.assert_allclose(max_logit, logits.max((-2, -1)).swapaxes(1, 2), atol=1e-5)
    assert not d_query.any()


@pytest.mark.parametrize(
    "options",
    [
        {
            "is_causal": True,
            "alibi_slopes": Random().uniform(4, 0, 0.3),
            "sinks": Random().normal(4),
        },
        {"dropout_rate": 0.3, "dropout_rng": np.uint32([1, 2]), "local_window_size": (9, 3)},
    ],
    ids=["terms", "dropout"],
)
def test_packed(options):
    packed_problem(
        Random(),
        (50, 4, 8),
        (70, 2, 8),
        "float16",
        cu_seqlens=offsets_of([9, 0, 25, 11]),
        cu_seqlens_kv=offsets_of([20, 3, 14, 27]),
        key_indices=random_lists(Random(), (50, 2, 4), 7),
        block_size=(1, 4),
        return_residual=True,
        **options,
    ).check()


@pytest.mark.parametrize(
    "form",
    [
        {"ragged": False, "page_size": 6, "local_window_size": 20},
        {
            "float8": True,
            "scales": "heads",
            "rules": (
                "every_index",
                "stripes",
            ),
        },
        {"latent": True, "value_size": 8, "is_causal": False, "implementation": "xla"},
    ],
    ids=["padded", "ragged", "latent"],
)
def test_paged(form):
    step = serving.case([7, 0, 1, 3], [40, 5, 33, 3], **form)
    chosen = random_lists(Random(), (*step.arrays["query"].shape[:-2], 2, 5), 9)
    step.replace(key_indices=chosen, block_size=(1, 5)).check()


def test_a_missing_page_is_nan_for_the_lists_that_name_its_keys():
    query, pages = Random().normal((3, 1, 2, 8)), Random().normal((2, 4, 1, 8))
    tables, chosen = jax.numpy.int32([[1, -1]] * 3), np.int32([3, 4, 8]).reshape(3, 1, 1, 1)
    attend = jax.jit(jax_fused.paged_attention)
    output = attend(query, pages, pages, tables, np.int32([9] * 3), key_indices=chosen)
    np.testing.assert_allclose(output[0, 0], pages[1, 3].repeat(2, 0), rtol=2e-3)
    assert np.isnan(output[1:]).all()


@pytest.mark.parametrize("layout", ["dense", "lists", "packed"])
def test_latent(layout):
    arrays = {"query": Random().normal((12, 4, 16)), "key": Random(1).normal((12, 1, 16))}
    name = "packed_attention" if layout == "packed" else "dot_product_attention"
    options = {"precision": "highest", "is_causal": True} | {
        "dense": {},
        "lists": {"key_indices": random_lists(Random(), (12, 1, 5), 12)},
        "packed": {"cu_seqlens": offsets_of([5, 7])},
    }[layout]
    apart = Problem(name, **arrays, value=arrays["key"][..., :10], **options)
    attend = functools.partial(getattr(jax_fused, name), value=None, value_size=10, **options)
    output, pull = jax.vjp(jax.jit(lambda x: attend(**x)), arrays)
    apart.expected.check(output)
    grads, expected = pull(apart.cotangent)[0], apart.expected_gradients(apart.cotangent)
    expected["query"].check(grads["query"])
    expected["key"].value[..., :10] += expected["value"].value
    np.testing.assert_allclose(grads["key"], expected["key"].value, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "split", "implementation"),
    [
        (AUTO, P(None, "d"), None),
        (AUTO, P(None, None, "d"), None),
        (EXPLICIT, P(None, None, "d"), None),
        (EXPLICIT, P(None, None, "d"), "xla"),
    ],
    ids=["queries", "heads", "explicit heads", "plain"],
)
def test_four_devices_share_two_key_heads_or_split_the_queries(mode, split, implementation):
    problem = small(queries=24, is_causal=True, implementation=implementation)
    problem, mesh = with_lists(problem, (3, 4), 3), make_mesh(mode, (4,), ("d",))
    specs = dict.fromkeys(problem.arrays, P()) | {"query": split}

    def weights(arrays):
        return problem.call(arrays | {"return_key_weights": True})[-1]

    expected = jax.jit(weights)(problem.arrays)
    with jax.set_mesh(mesh):
        arrays = place(problem.arrays, specs, mesh)
        cotangent = place(problem.cotangent, (split, split), mesh)
        outputs, gradients = jax.jit(with_gradients(problem.call))(arrays, cotangent)
        np.testing.assert_allclose(jax.jit(weights)(arrays), expected, atol=1e-6)
    problem.check_results(outputs, gradients)
    assert outputs[0].sharding.is_equivalent_to(arrays["query"].sharding, 4)


@pytest.mark.usefixtures("hopper")
def test_latent_attention_is_fused():
    attend = functools.partial(jax_fused.dot_product_attention, value=None, value_size=512)
    query, key = (spec((1, 4096, heads, 576), "bfloat16") for heads in (16, 1))
    assert set(handlers(attend, query, key)) == {"hopper_forward"}


def test_decoding_copies_no_cache():
    attend = functools.partial(jax_fused.dot_product_attention, value=None, value_size=32)
    query, key = spec((2, 1, 4, 64), "float32"), spec((2, 2**16, 1, 64), "float32")
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(attend).lower(query, key, key_indices=spec((2, 1, 1, 16), "int32"))
        assert program.compile().memory_analysis().temp_size_in_bytes < 2**16


def test_symbolic_shapes():
    problem = with_lists(small(), (1, 4), 3).replace(return_residual=False)
    axes = {
        "query": "b, t, ...",
        "key": "b, s, ...",
        "value": "b, s, ...",
        "key_indices": "b, t, ...",
    }
    shapes = jax.export.symbolic_args_specs(problem.arrays, axes)
    exported = jax.export.export(jax.jit(problem.call))(shapes)
    problem.expected.check(exported.call(problem.arrays))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_indices": np.zeros((2, 21, 2, 3))}, TypeError, "key_indices must have an integer"),
        ({"key_indices": np.zeros((21, 3), int)}, ValueError, r"key_indices must be \[\*B"),
        ({"key_indices": np.zeros((2, 21, 4, 3), int)}, ValueError, "key_indices .* K = 2"),
        ({"key_indices": np.zeros((3, 21, 2, 3), int)}, ValueError, "key_indices must broadcast"),
        (
            {"key_indices": np.zeros((2, 21, 2, 3), int), "block_size": 4},
            ValueError,
            "key_indices .* 6 blocks of queries",
        ),
        ({"block_size": (1, 4)}, ValueError, "block_size.* needs key_indices"),
        ({"block_size": (1, 0)}, ValueError, "block_size must lie in"),
        ({"block_size": 2.0}, TypeError, "block_size must be an int or a pair"),
        ({"return_key_weights": True}, ValueError, "return_key_weights.* needs key_indices"),
        ({"value": None}, TypeError, "value must be an array.* value_size"),
        ({"value_size": 4}, ValueError, "value_size .* value must be None"),
        ({"value": None, "value_size": 9}, ValueError, r"value_size must lie in \[1, 8\]"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        jax_fused.dot_product_attention(**small().arrays | options)


def test_packed_and_paged_queries_have_a_list_each():
    rows, options = np.zeros((4, 1, 8)), {"key_indices": np.zeros((4, 1, 1), int), "block_size": 64}
    with pytest.raises(ValueError, match=r"block_size .* \(1, 64\)"):
        jax_fused.packed_attention(rows, rows, rows, [0, 4], **options)
    with pytest.raises(ValueError, match=r"block_size .* \(1, 64\)"):
        jax_fused.paged_attention(rows, rows[None], rows[None], [0], 4, **options)


def test_paged_lists_make_no_promise_of_bits_that_they_cannot_keep():
    rows, chosen = np.zeros((4, 1, 8)), np.zeros((4, 1, 1), int)
    options = {"key_indices": chosen, "reproducible": True, "precision": "highest"}
    with pytest.raises(ValueError, match=r"reproducible=True with key_indices .* fused kernels"):
        jax_fused.paged_attention(rows, rows[None], rows[None], [0], 4, **options)


def test_flax_sows_the_weights_at_their_keys():
    chosen = random_lists(Random(), (9, 1, 3), 4)
    attention_fn = jax_fused.flax.make_attention_fn(key_indices=chosen, block_size=(1, 2))
    counts = lists.listed_keys(chosen, (1, 2), (2, 9, 9)).sum(-2)

    class Layer(linen.Module):
        def __call__(self, x):
            return attention_fn(x, x, x, module=self)

    apply = functools.partial(Layer().apply, {}, mutable="intermediates")
    _, sown = jax.jit(apply)(np.zeros((9, 2, 4), np.float32))
    expected = counts / np.maximum(counts.sum(-1, keepdims=True), 1)
    np.testing.assert_allclose(sown["intermediates"]["attention_weights"][0], expected, atol=1e-6)
