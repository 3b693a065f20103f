"""`norm_rope`, against a formula with complex numbers in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import layouts
from support.arrays import Random
from support.layouts import angles, assert_near, in_float64, trained
from support.lowering import launches

import jax_fused

TOLERANCES = {"bfloat16": 3e-3, "float16": 4e-4, "float32": 2e-6, "float64": 1e-13}
formula = functools.partial(layouts.norm_rope, xp=jnp)


def arguments_for(shape, dtype, rope, weight):
    random = Random()
    cotangent, x = random.normal(shape, dtype), random.normal(shape, dtype, 3)
    return cotangent, x, rope and angles(random, *rope), weight and random.uniform(weight, 0.5, 2)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "rope", "weight"),
    [
        ((2, 77, 3, 128), "bfloat16", (77, 64), (128,)),
        ((3, 700, 5, 64), "float16", (3, 700, 16), (5, 64)),
        ((2, 1, 2, 9, 4, 72), "bfloat16", (2, 1, 1, 9, 36), (72,)),
        ((33, 7, 26), "float16", (33, 13), (7, 26)),
        ((2, 19, 3, 33), "float32", (19, 5), None),
        ((2, 19, 3, 88), "float32", None, (3, 88)),
        ((2, 19, 3, 88), "float64", (19, 44), (88,)),
        ((2, 5, 1, 4096), "bfloat16", (5, 24), (4096,)),
        ((2, 301, 8, 128), "bfloat16", (301, 64), (128,)),
        ((3, 41, 6, 64), "float16", None, (64,)),
        ((2, 50, 2, 2), "float32", (50, 1), (2,)),
    ],
)
def test_values_and_gradients(shape, dtype, rope, weight, interleaved):
    arguments = arguments_for(shape, dtype, rope, weight)
    expected = in_float64(trained(functools.partial(formula, interleaved=interleaved)), *arguments)
    with (
        jax.enable_x64(dtype == "float64"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        output, (d_x, *others) = jax.jit(
            trained(functools.partial(jax_fused.norm_rope, interleaved=interleaved))
        )(*arguments)
        plain = jax_fused.reference.norm_rope(*arguments[1:], interleaved=interleaved)
    assert output.dtype == d_x.dtype == dtype
    assert_near((output, plain, d_x), (expected[0], expected[0], expected[1][0]), TOLERANCES[dtype])
    assert_near(tuple(others), expected[1][1:], 1e-5)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (1, 0, 0), (None, None, 0)])
def test_vmap_gives_each_examples_gradients(in_axes):
    cotangent, *arguments = arguments_for((2, 9, 3, 16), "float32", (9, 4), (3, 16))
    mapped = [
        own
        if axis is None
        else jax.tree.map(lambda x, axis=axis: np.stack([x, x / 2 + 1], axis), own)
        for own, axis in zip(arguments, in_axes, strict=True)
    ]
    ours, theirs = (jax.vmap(trained(f), (None, *in_axes)) for f in (jax_fused.norm_rope, formula))
    assert_near(jax.jit(ours)(cotangent, *mapped), in_float64(theirs, cotangent, *mapped), 1e-5)


def test_second_derivatives():
    _, *arguments = arguments_for((2, 9, 3, 16), "float32", (9, 4), (16,))

    def curvature(function):
        slope = jax.grad(lambda *x: jnp.sin(function(*x)).sum())
        return jax.grad(lambda *x: (slope(*x) ** 2).sum(), (0, 1, 2))

    assert_near(
        jax.jit(curvature(jax_fused.norm_rope))(*arguments),
        in_float64(curvature(formula), *arguments),
        1e-4,
    )


def test_padding_that_holds_nan_gives_no_gradient():
    cotangent, x, rope, weight = arguments_for((2, 9, 3, 16), "float32", (9, 8), (16,))
    cotangent[:, 6:] = 0
    expected = in_float64(trained(formula), cotangent, x, rope, weight)[1]
    x[0, 6:], x[1, 7:], rope[0][8] = np.nan, np.inf, np.nan
    output, gradients = jax.jit(trained(jax_fused.norm_rope))(cotangent, x, rope, weight)
    assert np.isnan(output[0, 6:]).all()
    assert_near(gradients, expected, 1e-5)


@pytest.mark.extension
def test_each_pass_is_one_launch_and_the_backward_one_is_in_place():
    cotangent, x, rope, weight = arguments_for((2, 9, 3, 16), "bfloat16", (9, 8), (16,))
    step = trained(lambda x, weight: jax_fused.norm_rope(x, rope, weight))
    found = [(own.handler, own.in_place) for own in launches(step, cotangent, x, weight)]
    assert found == [("norm_rope_forward", False), ("norm_rope_backward", True)]


def test_nothing_to_do_and_nothing_to_do_it_to():
    x = Random().normal((2, 5, 3, 8))
    np.testing.assert_array_equal(jax_fused.norm_rope(x), x)
    np.testing.assert_array_equal(jax_fused.norm_rope(x, (np.ones((5, 0)),) * 2), x)
    gradient = jax.grad(lambda w: jax_fused.norm_rope(x[:, :0], None, w).sum())(np.ones(8, "f"))
    np.testing.assert_array_equal(gradient, np.zeros(8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.ones((5, 8))}, r"x must have shape \[\*B, T, N, H\], got \(5, 8\)"),
        ({"rope": np.ones((5, 4))}, r"rope must be a pair \(cos, sin\).* got"),
        ({"rope": (np.ones((5, 8)),) * 2}, r"rope .* 2R at most H = 8, got shapes \(5, 8\)"),
        ({"rope": (np.ones((6, 4)),) * 2}, r"rope .* T = 5"),
        ({"rope": (np.ones((3, 5, 4)),) * 2}, r"rope must broadcast to \[\*B, T, R\]"),
        (
            {"weight": np.ones((2, 8))},
            r"weight must have shape \[H\] = \(8,\) or \[N, H\] = \(3, 8\)",
        ),
        ({"epsilon": -1.0}, "epsilon must not be negative"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fused.norm_rope(**{"x": np.ones((2, 5, 3, 8), "f")} | options)
