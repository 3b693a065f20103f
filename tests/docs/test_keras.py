"""Holds the layer of docs/keras.md to Keras's own."""

import jax
import numpy as np
import pytest
from support.arrays import Random
from support.lowering import handlers
from support.pages import run

pytestmark = pytest.mark.keras


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Keras writes its settings when it is imported, and the page sets its back end.
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("KERAS_BACKEND", "jax")
        yield run("keras")


def output_and_gradients(layer, weights, x, **keywords):
    def call(weights):
        return layer.stateless_call(weights, layer.non_trainable_variables, x, x, **keywords)[0]

    def both(weights):
        output, pull = jax.vjp(call, weights)
        return output, pull(x / x.size)

    with jax.default_matmul_precision("highest"):
        return jax.jit(both)(weights)


MASK = Random(1).mask((2, 12, 12)) | np.eye(12, dtype=bool)


@pytest.mark.parametrize(
    ("options", "our_keywords", "their_keywords"),
    [
        ({}, {"attention_mask": MASK}, {"attention_mask": MASK}),
        ({}, {"use_causal_mask": True}, {"use_causal_mask": True}),
        ({"local_window_size": (2, 0)}, {}, {"attention_mask": np.triu(np.tri(12), -2)[None]}),
    ],
    ids=["mask", "causal", "options"],
)
def test_it_stands_in_for_multi_head_attention(page, options, our_keywords, their_keywords):
    x = Random().normal((2, 12, 16))
    ours = page.MultiHeadAttention(2, 8, options=options)
    theirs = page.keras.layers.MultiHeadAttention(2, 8)
    for layer in (ours, theirs):
        layer.build(x.shape, x.shape)
    weights = [Random(n).normal(w.shape, scale=0.3) for n, w in enumerate(theirs.weights)]
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-5),
        output_and_gradients(ours, weights, x, **our_keywords),
        output_and_gradients(theirs, weights, x, **their_keywords),
    )


def test_it_loads_the_weights_of_multi_head_attention(page, tmp_path):
    keras, models = page.keras, []
    for kind in (keras.layers.MultiHeadAttention, page.MultiHeadAttention):
        x = keras.Input((12, 16))
        models.append(keras.Model(x, kind(2, 8, name="attention")(x, x)))
    models[0].save_weights(tmp_path / "theirs.weights.h5")
    models[1].load_weights(tmp_path / "theirs.weights.h5")
    np.testing.assert_equal(models[1].get_weights(), models[0].get_weights())


def test_the_model_learns_and_is_saved_with_its_options(page, tmp_path):
    losses = page.history.history["loss"]
    assert losses[-1] < losses[0]
    page.model.save(tmp_path / "model.keras")
    loaded = page.keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_array_equal(*(x.predict_on_batch(page.text) for x in (loaded, page.model)))


def test_dropout_is_new_at_each_step_and_only_in_training(page):
    layer, x = page.MultiHeadAttention(2, 8, dropout=0.5), Random().normal((2, 12, 16))
    layer.build(x.shape, x.shape)
    call = jax.jit(layer.stateless_call, static_argnames="training")
    weights, state = jax.tree.map(np.asarray, (layer.weights, layer.non_trainable_variables))
    for training in (False, True):
        first, next_state = call(weights, state, x, x, training=training)
        second, _ = call(weights, next_state, x, x, training=training)
        assert np.array_equal(first, second) != training


def test_it_refuses_what_it_would_get_wrong(page):
    x = np.ones((2, 3, 4, 16), np.float32)
    with pytest.raises(ValueError, match="this layer takes"):
        page.MultiHeadAttention(2, 8)(x, x)
    with pytest.raises(ValueError, match="gives no scores"):
        page.MultiHeadAttention(2, 8)(x[0], x[0], return_attention_scores=True)


@pytest.mark.usefixtures("hopper")
def test_mixed_precision_is_fused(page):
    layer = page.MultiHeadAttention(4, 64, options={"is_causal": True}, dtype="mixed_bfloat16")
    x = jax.ShapeDtypeStruct((8, 512, 16), "float32")
    layer.build(x.shape, x.shape)
    assert handlers(lambda x: layer(x, x), x) == ["light_forward"]
