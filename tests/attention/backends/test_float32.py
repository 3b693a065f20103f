"""Float32 as float16 on the Hopper kernels, and on the portable ones where that doesn't fit."""

import functools

import jax
import numpy as np
import pytest
from support import activations, layouts
from support.arrays import Random
from support.lowering import handlers
from support.problem import with_gradients
from support.strategies import attention_problem, random_packed_problem, tiled_problem

import jax_fused
from jax_fused._attention.api import arguments
from jax_fused._attention.backends import float32
from jax_fused._attention.problem import forward_problem
from jax_fused._core import extension, target

SHAPES = (2, 300, 4, 64), (2, 330, 2, 64)


@pytest.fixture
def always(monkeypatch):
    if reason := extension.why_not_hopper(jax.devices()) or target.switch() == "portable":
        pytest.skip(str(reason))
    monkeypatch.setattr(float32, "_pays", lambda *_: True)
    jax.clear_caches()  # The composed back end is chosen while tracing, which JAX caches.
    yield
    jax.clear_caches()


def plain_problem(**options):
    return attention_problem(Random(), *SHAPES, "float32", **options)


def times(problem, **factors):
    return problem.replace(**{n: problem.arrays[n] * np.float32(x) for n, x in factors.items()})


def errors(function, problem, cotangent):
    output, gradients = jax.jit(with_gradients(function))(problem.arrays, cotangent)
    exact = {"output": problem.expected} | problem.expected_gradients(cotangent)
    return {
        name: np.linalg.norm(np.float64(x) - exact[name].value) / np.linalg.norm(exact[name].value)
        for name, x in ({"output": output} | gradients).items()
    }


def assert_as_accurate_as_xla(problem, cotangent):
    assert "hopper_backward" in handlers(with_gradients(problem.call), problem.arrays, cotangent)
    ours = errors(problem.call, problem, cotangent)
    theirs = errors(
        lambda x: jax.nn.dot_product_attention(**x, **problem.options), problem, cotangent
    )
    assert all(ours[name] <= 1.25 * theirs[name] for name in ours), (ours, theirs)


@pytest.mark.gpu
@pytest.mark.usefixtures("always")
class TestResults:
    @pytest.mark.parametrize("tiling", [64, 128, 256])
    @pytest.mark.parametrize("seed", range(4))
    def test_sweep_of_options(self, seed, tiling):
        tiled_problem(f"float32 {seed}", "float32", tiling).check()

    @pytest.mark.parametrize("seed", range(3))
    def test_sweep_of_packed_options(self, seed):
        random_packed_problem(f"float32 {seed}", "float32", 64).check()

    @pytest.mark.parametrize("layout", ["heads_first", "grouped"])
    def test_other_layouts(self, layout):
        problem = attention_problem(Random(), SHAPES[0], SHAPES[0], "float32", is_causal=True)
        problem.check(layouts.through(layout, problem))

    @pytest.mark.parametrize("trait", activations.TRAITS)
    def test_what_models_produce(self, trait):
        problem = activations.realistic(plain_problem(), trait)
        assert_as_accurate_as_xla(problem, problem.cotangent)

    @pytest.mark.parametrize(
        ("factors", "of_cotangent"),
        [
            ({}, 1e-20),
            ({}, 1e20),
            ({"query": 1e-2, "key": 100, "value": 1e-2}, 1),
            ({"query": 1e-12, "key": 1e12}, 1),
            ({"query": 1e-9}, 1),
            ({"value": 1e-15}, 1),
            ({"value": 3000}, 1),
            ({"value": 1e15}, 1),
        ],
        ids=str,
    )
    def test_any_magnitudes(self, factors, of_cotangent):
        problem = times(plain_problem(), **factors)
        assert_as_accurate_as_xla(problem, problem.cotangent * np.float32(of_cotangent))

    def test_each_example_keeps_its_own_accuracy(self):
        problem = plain_problem()
        cotangent = problem.cotangent * np.float32([1, 1e-12])[:, None, None, None]
        _, gradients = jax.jit(with_gradients(problem.call))(problem.arrays, cotangent)
        exact = problem.expected_gradients(cotangent)["key"].value[1]
        assert np.linalg.norm(gradients["key"][1] - exact) < 1e-3 * np.linalg.norm(exact)

    @pytest.mark.parametrize("slope", [2.0, 1e6, 1e-9])
    def test_a_rule_may_have_any_derivative(self, slope):
        scale = min(0.125, 0.125 * slope)
        problem = plain_problem(scale=scale)

        def by_rule(arrays):
            return jax_fused.dot_product_attention(
                **arrays, scale=scale / slope, score_mod=lambda s, *_: s * slope
            )

        problem.check(by_rule)


def fits(problem):
    options, x = arguments.check(**problem.arrays, **problem.options)
    return bool(float32._heads_fit(forward_problem(options, x)))


class TestRange:
    @pytest.mark.parametrize("trait", activations.TRAITS)
    def test_what_models_produce_fits(self, trait):
        assert fits(activations.realistic(plain_problem(), trait))

    @pytest.mark.parametrize("name", layouts.HEADS)
    @pytest.mark.parametrize(("factor", "expected"), [(0, True), (1e-6, False), (1e6, False)])
    def test_one_row_decides(self, name, factor, expected):
        problem = plain_problem()
        problem.arrays[name][1, 7, 1] *= factor
        assert fits(problem) == expected

    def test_padding_and_nan_do_not(self):
        problem = plain_problem(key_value_seq_lengths=np.int32([330, 100]))
        problem.arrays["key"][1, 100:], problem.arrays["value"][0, 3, 0, :2] = (
            1e30,
            (np.nan, np.inf),
        )
        assert fits(problem)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((4, 4096, 16, 128), {}, "hopper_float32"),
        ((8, 1024, 12, 256), {"is_causal": True}, "hopper_float32"),
        ((32, 128, 12, 256), {"is_causal": True}, "hopper_float32"),
        ((2, 256, 8, 64), {}, "portable"),
        ((4, 4096, 16, 128), {"precision": "highest"}, "blockwise"),
    ],
)
def test_the_choice(shape, options, expected):
    rows = jax.ShapeDtypeStruct(shape, "float32")
    attend = functools.partial(jax_fused.dot_product_attention, **options)
    assert jax_fused.explain(attend, rows, rows, rows).on("H100")[0].backend == expected
