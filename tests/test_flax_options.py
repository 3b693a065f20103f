"""`jax_fused.flax.Options`, against Flax's own attention with the mask written out."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import Random

import jax_fused.flax
from jax_fused import mods
from jax_fused.flax import Options, make_attention_fn

X = Random().normal((2, 30, 16))
IDS = np.arange(60, dtype=np.int32).reshape(2, 30) // 11
I, J = np.indices((30, 30))  # noqa: E741
SAME = IDS[:, None, :, None] == IDS[:, None, None]
THEIRS = nn.MultiHeadDotProductAttention(2, precision="highest")
OURS = THEIRS.clone(attention_fn=jax_fused.flax.dot_product_attention)


@pytest.fixture(scope="module")
def weights():
    return THEIRS.init(jax.random.key(0), X)


def before(ends, b, h, i, j):
    return j < ends[b]


def carried(ends):
    """Several ways to hide the keys from `ends` on."""
    ends = jnp.asarray(ends)
    return {
        "lengths": Options(key_value_seq_lengths=ends),
        "mask": Options(mask=ends[:, None, None, None] > J, segment_ids=None),
        "pair": Options(segment_ids=(IDS * 0, (J[0] >= ends[:, None]).astype(jnp.int32))),
        "ready-made": Options(
            mask_mod=mods.all_of(
                mods.negated(mods.negated(mods.blocks((ends[:, None, None, None] > J), 1)))
            )
        ),
        "partial": Options(mask_mod=jax.tree_util.Partial(before, ends)),
    }


@pytest.mark.parametrize("way", carried([1, 2]))
def test_new_values_pass_through_jit_with_no_new_trace(weights, way):
    traces = []

    @jax.jit
    def apply(options):
        traces.append(options)
        return OURS.apply(weights, X, mask=options)

    for ends in np.int32([[30, 7], [4, 19]]):
        expected = THEIRS.apply(weights, X, mask=ends[:, None, None, None] > J)
        np.testing.assert_allclose(apply(carried(ends)[way]), expected, atol=1e-5)
    assert len(traces) == 1


def test_it_joins_bound_options_under_remat_and_vmap(weights):
    layer = nn.remat(nn.MultiHeadDotProductAttention)(
        2, precision="highest", attention_fn=make_attention_fn(is_causal=True)
    )
    actual = jax.vmap(lambda x, options: layer.apply(weights, x, mask=options))(
        X, Options(segment_ids=IDS)
    )
    np.testing.assert_allclose(actual, THEIRS.apply(weights, X, mask=SAME & (J <= I)), atol=1e-5)


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    theirs, ours = (
        nnx.MultiHeadAttention(
            2, 16, decode=False, precision="highest", attention_fn=own, rngs=nnx.Rngs(0)
        )
        for own in (nnx.dot_product_attention, jax_fused.flax.dot_product_attention)
    )
    apply = nnx.jit(lambda layer, mask: layer(X, mask=mask))
    with jax.default_matmul_precision("highest"):
        actual = apply(ours, Options(segment_ids=IDS, is_causal=True))
        np.testing.assert_allclose(actual, apply(theirs, SAME & (J <= I)), atol=1e-5)
    ours.init_cache(X.shape)
    with pytest.raises(TypeError, match="Flax combines masks when it decodes"):
        ours(X[:, :1], mask=Options(is_causal=True), decode=True)


def test_decoding_says_what_to_do():
    layer = OURS.clone(decode=True)
    state = layer.init(jax.random.key(0), X)
    with pytest.raises(TypeError, match=r"Flax combines masks.* make_attention_fn\(decode=True"):
        layer.apply(state, X[:, :1], mask=Options(is_causal=True), mutable=["cache"])


def test_bad_options_are_named(weights):
    with pytest.raises(TypeError, match=r"Options can't carry \['dropout_rate'\]"):
        Options(dropout_rate=0.5)
    layer = OURS.clone(attention_fn=make_attention_fn(scale=2.0))
    with pytest.raises(
        ValueError, match=r"\['scale'\] came both from make_attention_fn and from Options"
    ):
        layer.apply(weights, X, mask=Options(scale=1.0))
