"""`install`, and `implementation="cudnn"`."""

import inspect

import jax
import numpy as np
import pytest
from support.arrays import Random
from support.lowering import handlers

import jax_fused

ORIGINAL = jax.nn.dot_product_attention
X = Random().normal((2, 50, 4, 32), "bfloat16")


def model(x, **options):
    return jax.nn.dot_product_attention(x, x, x, **options)


def test_a_function_that_was_traced_already_is_reached_and_let_go():
    jitted = jax.jit(model)
    assert not jax_fused.explain(jitted, X)
    with jax_fused.install():
        assert len(jax_fused.explain(jitted, X)) == 1
        assert not jax_fused.explain(model, X, implementation="xla")
    assert jax.nn.dot_product_attention is ORIGINAL
    assert not jax_fused.explain(jitted, X)


def test_the_last_to_leave_puts_the_original_back():
    first, second = jax_fused.install(), jax_fused.install()
    imported = jax.nn.dot_product_attention
    first.uninstall(), first.uninstall()
    assert jax_fused.explain(model, X)
    second.uninstall()
    assert jax.nn.dot_product_attention is ORIGINAL
    assert not jax_fused.explain(imported, X, X, X)


def test_the_signature_and_the_residual_are_those_of_jax_nn():
    options = {"is_causal": True, "local_window_size": 9, "return_residual": True}
    expected = model(X, **options)
    with jax_fused.install():
        assert inspect.signature(jax.nn.dot_product_attention) == inspect.signature(ORIGINAL)
        with pytest.raises(TypeError, match="sinks"):
            model(X, sinks=np.ones(4))
        actual = model(X, **options)
        assert not jax.grad(lambda x: model(x, **options)[1].sum().astype("f"))(X).any()
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(np.float32(got), np.float32(wanted), atol=0.04)


def test_nnx_is_reached():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    expected = layer(X[:, :, 0])
    with jax_fused.install():
        assert len(jax_fused.explain(lambda x: layer(x), X[:, :, 0])) == 1
        np.testing.assert_allclose(layer(X[:, :, 0]), expected, atol=2e-2)


@pytest.mark.extension
@pytest.mark.usefixtures("hopper")
def test_cudnn_asks_for_the_fastest_fused_back_end():
    with jax_fused.install():
        assert handlers(lambda x: model(x, implementation="cudnn"), X) == ["light_forward"]


def test_cudnn_says_why_none_can_run():
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(ValueError, match="implementation='cudnn' can't run"),
    ):
        jax_fused.dot_product_attention(X, X, X, implementation="cudnn")
