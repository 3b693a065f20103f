"""One suite for every back end of our own: each is forced, and held to the same oracle."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from support import layouts, serving
from support.arrays import Random
from support.problem import with_tangents
from support.strategies import attention_problem, offsets_of, packed_problem

import jax_fused
from jax_fused._attention.backends import BACKENDS, Light
from jax_fused._core import extension, target

# Each one's type, queries, keys, and sizes of keys and values. The first serves for every option.
DENSE = {
    "short": [("bfloat16", 40, 50, 24, 24), ("float32", 9, 30, 72, 72)],
    "light": [("bfloat16", 150, 200, 64, 64), *(("float16", 70, 90, n, n) for n in (24, 128, 256))],
    "decode": [("bfloat16", 5, 3000, 128, 128), *(("float32", 21, 90, n, n) for n in (40, 256))],
    "hopper": [
        ("bfloat16", 150, 330, 128, 128),
        *(("float16", 150, 200, *sizes) for sizes in ((40, 40), (192, 128), (256, 256))),
        ("bfloat16", 70, 130, 576, 512),
        ("bfloat16", 30, 5000, 64, 64),
    ],
    "portable": [("float32", 150, 330, 64, 64), *(("float16", 70, 90, n, n) for n in (128, 320))],
    "composed": [("float32", 30, 50, 8, 8)],
    "blockwise": [("float32", 50, 90, 8, 8)],
}
_SERVED = ("padded", "ragged", "float8 decode", "float8 prefill", "latent")
PAGED = {
    "decode": ("padded",),
    "hopper_serving": _SERVED,
    "portable_serving": (*_SERVED, "float32"),
    "pagewise": ("ragged",),
}
STEPS = {
    "padded": {"new": [30, 9, 1], "ragged": False},
    "ragged": {"new": [150, 9, 1]},
    "float8 decode": {"new": [4, 3, 1], "float8": True, "scales": "heads"},
    "float8 prefill": {"new": [150, 9, 1], "float8": True, "head_size": 256},
    "latent": {"new": [9, 2, 1], "latent": True, "head_size": 576, "value_size": 512},
    "float32": {"new": [150, 9, 1], "dtype": "float32"},
}
OPTIONS = ("plain", "causal", "lengths", "window", "mask", "segments", "bias", "terms", "dropout")
WAYS_TO_HIDE = ("causal", "window", "mask", "segments", "bias", "dropout", "mask_mod", "score_mod")
# All others take every option.
LIMITED = {
    "light": {"plain", "causal", "lengths"},
    "decode": {*OPTIONS, *WAYS_TO_HIDE} - {"dropout"},
}


def case(name, *more):
    marks = [pytest.mark.gpu] * BACKENDS[name].is_fused
    return pytest.param(name, *more, marks=marks, id="-".join(map(str, (name, *more))))


def dense_cases(options, shapes=slice(1)):
    return [
        case(name, option, shape)
        for name in DENSE
        for shape in DENSE[name][shapes]
        for option in options
        if option in LIMITED.get(name, options)
    ]


@pytest.fixture
def backend(request, monkeypatch):
    """Has one back end take all that it can. Gives a function that checks that it took a call."""
    name = request.param
    if name.startswith(("hopper", "light")) and (
        reason := extension.why_not_hopper(jax.devices()) or target.switch() == "portable"
    ):
        pytest.skip(str(reason))
    if name == "blockwise":
        request.getfixturevalue("small_blocks")
    monkeypatch.setattr(type(BACKENDS[name]), "cost", lambda *_: -1)
    monkeypatch.setattr(Light, "_is_faster", lambda *_: name == "light")

    def took(function, arrays):
        assert jax_fused.explain(function, arrays)[0].backend == name

    jax.clear_caches()  # The composed back end is chosen while tracing, which JAX caches.
    yield took
    jax.clear_caches()


def options_for(option, queries, keys, at):
    """Those for the oracle, and which queries they hide key `at` from."""
    random, position = Random(3), np.arange(keys - queries, keys)
    ids = np.int32(np.arange(keys) > at)
    causal = {"is_causal": True, "query_offset": keys - queries}
    shown = random.mask((4, queries, keys)) & (
        (np.arange(keys) != at) | (position % 2 == 0)[:, None]
    )
    shown[:, position % 2 == 0, at] = True
    bias = np.where(shown, random.normal(shown.shape), -np.inf).astype(np.float32)
    terms = {"alibi_slopes": np.float32([0.01, 0.1, 0, 1e-3]), "sinks": np.float32([1, 0, -1, 3])}
    lengths = {"query_seq_lengths": np.int32([queries - 1, 2])}
    lengths["key_value_seq_lengths"] = np.int32([keys // 2, keys])
    return {
        "plain": ({}, None),
        "causal": (causal, position < at),
        "lengths": (lengths, None),
        "window": (causal | {"local_window_size": 1}, (position < at) | (position > at + 1)),
        "mask": ({"mask": shown}, position % 2 == 1),
        "segments": ({"segment_ids": (ids[position], ids)}, position > at),
        "bias": ({"bias": bias}, position % 2 == 1),
        "terms": (causal | terms | {"logits_soft_cap": 5.0}, None),
        "dropout": (
            causal | {"dropout_rate": 0.25, "dropout_rng": np.uint32([1, 2])},
            position < at,
        ),
    }[option]


def problem_for(shape, options, batch=2):
    dtype, queries, keys, size, value_size = shape
    shapes = (batch, queries, 4, size), (batch, keys, 2, value_size)
    return attention_problem(Random(), *shapes, dtype, return_residual=True, **options)


def poisoned(arrays, *at):
    """One key head gets a NaN key, and the other an infinite value."""
    key, value = arrays["key"].copy(), arrays["value"].copy()
    key[(*at, 0, 3)], value[(*at, 1, -1)] = np.nan, -np.inf
    return arrays | {"key": key, "value": value}


def check_blind_rows(results, expected, is_blind):
    """`is_blind` is for the axes before the heads."""
    output, lse = (np.array(result) for result in results)
    assert not np.isfinite(output[~is_blind].astype(np.float32)[..., -1]).any()
    for actual, right in zip((output, lse), expected, strict=True):
        dataclasses.replace(
            right,
            value=right.value[is_blind],
            tolerance=np.broadcast_to(right.tolerance, actual.shape)[is_blind],
        ).check(actual[is_blind])


each_backend = functools.partial(pytest.mark.parametrize, indirect=["backend"])


def test_every_back_end_is_in_the_suite():
    """Some have files of their own, named after them or after lists."""
    for_lists = "listwise", "decode_lists", "hopper_lists", "portable_lists", "lists_as_mask"
    assert {
        *DENSE,
        *PAGED,
        "cudnn",
        "hopper_quantized",
        "hopper_float32",
        "short_packed",
        *for_lists,
    } == set(BACKENDS)


@each_backend(("backend", "option", "shape"), dense_cases(OPTIONS))
def test_results_and_gradients(backend, option, shape):
    problem = problem_for(shape, options_for(option, *shape[1:3], shape[2] - 3)[0])
    backend(problem.call, problem.arrays)
    problem.check()


@each_backend(
    ("backend", "option", "shape"),
    [own for own in dense_cases(["causal"], slice(None)) + dense_cases(["lengths"]) if own.marks],
)
def test_what_its_buffers_held_changes_nothing(backend, option, shape, stale_memory):
    problem_for(shape, options_for(option, *shape[1:3], 0)[0]).check()


@each_backend(
    ("backend", "way", "shape"),
    [*dense_cases(WAYS_TO_HIDE), *dense_cases(("causal", "bias"), slice(1, None))],
)
def test_a_hidden_key_may_hold_anything(backend, way, shape):
    _, queries, keys, *_ = shape
    at, is_rule = keys - 3, way.endswith("_mod")
    options, is_blind = options_for("causal" if is_rule else way, queries, keys, at)
    problem = problem_for(shape, options)
    rules = {
        "mask_mod": lambda b, h, i, j: j <= i,
        "score_mod": lambda s, b, h, i, j: s + jax.numpy.where(j <= i, 0, -np.inf),
    }
    ours = problem.replace(is_causal=False, **{way: rules[way]}) if is_rule else problem
    if is_rule and shape == DENSE["composed"][0]:
        ours = ours.replace(implementation="xla")  # It takes rules only when it is asked to.
    backend(ours.call, ours.arrays)
    results = jax.jit(ours.call)(poisoned(problem.arrays, 0, at))
    check_blind_rows(results, problem.expected, np.stack([is_blind, np.ones_like(is_blind)]))


@each_backend("backend", [case(name) for name in ("short", "light", "hopper", "portable")])
def test_many_spoilt_tiles_in_training(backend, request):
    """A block then has several to make again, and the gradients of the others read its results."""
    dtype, *_, size, _ = DENSE[request.node.callspec.params["backend"]][0]
    problem = problem_for((dtype, 50, 50, size, size), {"is_causal": True}, batch=1500)
    backend(problem.call, problem.arrays)
    run = jax.jit(lambda arrays: jax.vjp(problem.call, arrays)[0][0].astype("float32"))
    clean, spoilt = run(problem.arrays), run(poisoned(problem.arrays, slice(0, None, 2), 47))
    np.testing.assert_array_equal(spoilt[1::2], clean[1::2])
    np.testing.assert_allclose(spoilt[::2, :47], clean[::2, :47], rtol=0.02, atol=0.02)
    assert not np.isfinite(spoilt[::2, 47:, :, -1]).any()


@each_backend("backend", [case(name) for name in ("hopper", "portable", "blockwise")])
def test_a_tangent_pass_hides_them_from_its_results_too(backend):
    problem = problem_for(("bfloat16", 70, 70, 16, 16), {"is_causal": True})
    backend(problem.call, problem.arrays)
    run = jax.jit(with_tangents(problem.call))
    results, _ = run(poisoned(problem.arrays, 0, 66), problem.tangents())
    check_blind_rows(results, problem.expected, np.arange(70) < np.int32([[66], [70]]))


@each_backend("backend", [case(name) for name in ("hopper", "portable", "composed", "blockwise")])
def test_packed_sequences(backend):
    options = {
        "cu_seqlens": offsets_of([30, 0, 45, 20]),
        "is_causal": True,
        "return_residual": True,
    }
    problem = packed_problem(Random(), (100, 4, 16), (100, 2, 16), "float16", **options)
    backend(problem.call, problem.arrays)
    problem.check()
    results = jax.jit(problem.call)(poisoned(problem.arrays, 70))
    check_blind_rows(results, problem.expected, (np.arange(100) < 70) | (np.arange(100) >= 75))


@each_backend(("backend", "form"), [case(name, PAGED[name][0]) for name in PAGED])
def test_what_a_steps_buffers_held_changes_nothing(backend, form, stale_memory):
    serving.case(lengths=[5000, 700, 0], head_size=64, **STEPS[form]).check()


@each_backend(("backend", "form"), [case(name, form) for name in PAGED for form in PAGED[name]])
@pytest.mark.parametrize("length", [200, 5000])
def test_pages(backend, form, length):
    step = serving.case(lengths=[length, 700, 90], **{"head_size": 64} | STEPS[form])
    backend(step.call, step.arrays)
    step.check()
    # The first sequence's last query alone sees its last key.
    page, slot = step.arrays["block_tables"][0, (length - 1) // 16], (length - 1) % 16
    pools = {name: x.copy() for name, x in step.arrays.items() if name.endswith("_pages")}
    for pool in pools.values():
        pool[page, slot] = np.nan
    is_blind = np.ones(step.arrays["query"].shape[:-2], bool)
    is_blind.flat[STEPS[form]["new"][0] - 1] = False
    check_blind_rows(jax.jit(step.call)(step.arrays | pools), step.expected, is_blind)


def self_attention_for(shape, option):
    dtype, queries, keys, size, _ = shape
    length = min(queries, keys)
    return problem_for(
        (dtype, length, length, size, size), options_for(option, length, length, 3)[0]
    )


@each_backend(
    "backend, option, shape",
    dense_cases(["causal"], slice(None)) + dense_cases(["lengths", "bias"]),
)
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_other_layouts(backend, layout, option, shape):
    if layout == "heads_first":
        problem = problem_for(shape, options_for(option, *shape[1:3], 3)[0])
    else:
        problem = self_attention_for((*shape[:3], min(shape[3], 512), 0), option)
    backend(layouts.through(layout, problem), problem.arrays)
    problem.check(layouts.through(layout, problem))


@each_backend(
    "backend, option, shape",
    [case(name, "causal", DENSE[name][0]) for name in ("hopper", "portable", "blockwise")],
)
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_tangents_in_other_layouts(backend, layout, option, shape):
    problem = self_attention_for(shape, option)
    problem.check_tangents(problem.tangents(layouts.HEADS), layouts.through(layout, problem))
