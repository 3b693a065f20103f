"""On data like a trained model's, no error passes twice that of XLA's attention plus a rounding.

The other tests' tolerances follow from each step's roundings, so they can't see a method that
loses digits by design.
"""

import functools

import jax
import numpy as np
import pytest
from support import ring
from support.activations import TRAITS, realistic
from support.arrays import Random
from support.estimate import unit_roundoff
from support.problem import Problem, with_gradients, with_tangents
from support.strategies import attention_problem

HEADS = ("query", "key", "value")
each_trait = pytest.mark.parametrize("trait", TRAITS)


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def problem_of(trait, queries=400, keys=None, size=64, dtype="bfloat16", batch=1, **options):
    shapes = (batch, queries, 2, size), (batch, keys or queries, 1, size)
    noise = attention_problem(Random(), *shapes, dtype, is_causal=keys is None, **options)
    return realistic(noise, trait)


def errors(actual, expected):
    def error(path, exact, own):
        distance = np.linalg.norm(np.asarray(own, np.float64) - exact.value)
        return jax.tree_util.keystr(path), distance / np.linalg.norm(exact.value)

    leaves = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True)
    return dict(error(*exact, own) for exact, own in leaves)


def training_errors(problem, results):
    output, gradients = results
    exact = problem.expected_gradients(problem.cotangent)
    actual, expected = ([x[name] for name in HEADS] for x in (gradients, exact))
    return errors((output, actual), (problem.expected, expected))


def by_xla(problem):
    """The same heads, with only the options that XLA's attention has."""
    heads = {name: problem.arrays[name] for name in HEADS}
    plain = Problem(problem.name, **heads, is_causal=problem.options["is_causal"])
    return plain, functools.partial(plain.call, library=jax.nn)


def assert_within_the_bound(ours, theirs, problem):
    rounding = unit_roundoff(problem.arrays["query"].dtype)
    assert all(ours[name] <= 2 * theirs[name] + rounding for name in ours), (ours, theirs)


def check_training(problem, results=None):
    def run(problem, function):
        return jax.jit(with_gradients(function))(problem.arrays, problem.cotangent)

    plain, function = by_xla(problem)
    ours = training_errors(problem, results or run(problem, problem.call))
    assert_within_the_bound(ours, training_errors(plain, run(plain, function)), problem)


@each_trait
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"queries": 40, "size": 32, "batch": 20},
        on_a_gpu({"queries": 1100, "size": 128}),
        on_a_gpu({"size": 112}),
        on_a_gpu({"size": 192}),
        on_a_gpu({"size": 256}),
        on_a_gpu({"size": 512}),
        on_a_gpu({"queries": 3, "keys": 3000}),
        on_a_gpu({"dtype": "float16"}),
        on_a_gpu({"dtype": "float32"}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("each_kernel")
def test_gradients(trait, sizes):
    check_training(problem_of(trait, **sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("trait", ["offsets", "sink"])
@pytest.mark.parametrize(
    "options",
    [
        {"logits_soft_cap": 4000.0},
        {"logits_soft_cap": 500.0},
        {"bias": Random(3).normal((400, 400), "bfloat16", 0.1)},
        {"alibi_slopes": np.float32([2**-9, 2**-10])},
        {"dropout_rate": 0.01, "dropout_rng": np.uint32([1, 2])},
        {"score_mod": lambda s, b, h, i, j: s},
        {"sinks": np.float32([0, 1])},
        {"reproducible": True},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.usefixtures("each_kernel")
def test_gradients_with_an_option(trait, options):
    check_training(problem_of(trait, **options))


@pytest.mark.gpu
@each_trait
@pytest.mark.usefixtures("large_tiles")
def test_split_keys(trait, force_splits):
    force_splits(8)
    check_training(problem_of(trait, queries=130, keys=4000))


@each_trait
@pytest.mark.usefixtures("small_blocks")
def test_blockwise(trait):
    check_training(problem_of(trait, queries=200, size=600))


@each_trait
@pytest.mark.parametrize(("layout", "devices"), [("contiguous", 2), ("zigzag", 4)])
def test_a_ring(trait, layout, devices):
    problem = problem_of(trait, queries=640)
    check_training(problem, ring.on_one_device(problem, layout, devices))


def tangent_errors(problem, function, tangents):
    _, moved = jax.jit(with_tangents(function))(problem.arrays, tangents)
    return errors(moved, problem.expected_tangents(tangents))


@each_trait
@pytest.mark.parametrize("size", [64, on_a_gpu(128), on_a_gpu(256)])
@pytest.mark.usefixtures("each_kernel")
def test_tangents(trait, size):
    problem = problem_of(trait, size=size)
    ours, theirs = (
        tangent_errors(problem, f, problem.tangents()) for f in (problem.call, by_xla(problem)[1])
    )
    assert_within_the_bound(ours, theirs, problem)


@pytest.mark.usefixtures("each_kernel")
def test_a_float16_tangent_whose_logits_move_by_more_than_the_type_holds():
    """The keys' offset moves all of a row's logits alike, so the result stays in range."""
    problem = problem_of("outliers", dtype="float16")
    problem = problem.replace(value=problem.arrays["value"] / np.float16(64))
    tangents = {"query": problem.tangents()["query"] * np.float16(12000)}
    assert tangent_errors(problem, problem.call, tangents)[""] < 2**-8


@pytest.mark.parametrize("trait", ["offsets", "sink"])
def test_lists_of_all_the_keys(trait):
    problem, every_block = problem_of(trait, 128), np.tile(np.arange(8), (128, 1, 1))
    check_training(problem.replace(key_indices=every_block, block_size=(1, 16)))
