"""Runs the code of docs/recipes.md, and holds each recipe to its model's formula in NumPy."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support.arrays import Random
from support.lowering import handlers
from support.nnx import can_run, needs_nnx, nnx
from support.problem import dropout_factors

import jax_fused

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def recipes():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if can_run(block):
            exec(block, names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def heads(length, count=4, key_count=4, batch=2, dtype="float32"):
    random = Random()
    return [random.normal((batch, length, n, 8), dtype) for n in (count, key_count, key_count)]


def scores_of(q, k):
    return np.einsum("btnh,bsnh->bnts", q, k.repeat(q.shape[2] // k.shape[2], 2), dtype=float)


def mix(logits, visible, v, in_denominator=0.0, factors=1.0):
    powers = np.exp(logits) * visible
    weights = factors * powers / (powers.sum(-1, keepdims=True) + in_denominator)
    return np.einsum("bnts,bsnh->btnh", weights, v.repeat(logits.shape[1] // v.shape[2], 2))


def last_tokens(length, count=None):
    """Each token sees `count` tokens, itself included."""
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-(count or length), dtype=bool)


def check(recipe, *arrays, expected, **options):
    actual = jax.jit(lambda *x: recipe(*x, **options))(*arrays)
    np.testing.assert_allclose(actual, expected, atol=3e-5)


@pytest.mark.parametrize("rng", [None, np.uint32([1, 2])], ids=["inference", "training"])
def test_bert(recipes, rng):
    q, k, v = heads(20)
    real = np.arange(20) < np.array([[20], [13]])
    factors = 1.0 if rng is None else dropout_factors(q, k, 0.1, rng)
    expected = mix(scores_of(q, k) / 8**0.5, real[:, None, None], v, factors=factors)
    check(recipes.bert, q, k, v, real.astype(np.int32), rng, expected=expected)


def t5_bucket(query, key, is_decoder):
    distance, exact = abs(query - key), 16 if is_decoder else 8
    # The floor of exact * log(distance / exact) / log(128 / exact), in integers.
    steps = sum(distance**exact >= exact**exact * (128 // exact) ** n for n in range(1, exact))
    return min(distance, exact) + steps + 16 * (key > query and not is_decoder)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_t5(recipes, is_decoder):
    (q, k, v), table = heads(140), Random(1).normal((32, 4))
    buckets = np.array([[t5_bucket(i, j, is_decoder) for j in range(140)] for i in range(140)])
    logits = scores_of(q, k) + table[buckets].transpose(2, 0, 1)
    real = np.arange(140) < np.array([[140], [93]])
    expected = mix(logits, real[:, None, None] & (last_tokens(140) if is_decoder else True), v)
    check(
        recipes.t5, q, k, v, table, real.astype(np.int32), expected=expected, is_decoder=is_decoder
    )


@needs_nnx
@pytest.mark.parametrize("decode", [False, True])
def test_llama(recipes, decode):
    layer, x = recipes.llama(32, 4, 2, decode=decode, rngs=nnx.Rngs(0)), Random().normal((2, 5, 32))
    q, k, v = (
        np.einsum("btd,dnh->btnh", x, np.asarray(dense.kernel[...]), dtype=float)
        for dense in (layer.query, layer.key, layer.value)
    )

    def rotated(rows):
        turns = np.exp(1j * np.arange(5)[:, None, None] / 10_000 ** (np.arange(0, 8, 2) / 8))
        pairs = (rows[..., :4] + 1j * rows[..., 4:]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    mixed = mix(scores_of(rotated(q), rotated(k)) / 8**0.5, last_tokens(5), v)
    expected = np.einsum("btnh,nhd->btd", mixed, np.asarray(layer.out.kernel[...]))
    if decode:
        layer.init_cache(x.shape)
    pieces = np.split(x, 5 if decode else 1, 1)
    step = nnx.jit(lambda layer, piece: layer(piece))
    actual = np.concatenate([step(layer, piece) for piece in pieces], 1)
    np.testing.assert_allclose(actual, expected, atol=3e-5)


def test_bloom(recipes):
    """BLOOM adds the slope times the key's position, which differs by a constant in each row."""
    q, k, v = heads(20, 6, 6)
    slopes = 0.5 ** np.array([2, 4, 6, 8, 1, 3])
    logits = scores_of(q, k) / 8**0.5 + slopes[:, None, None] * np.arange(20)
    check(recipes.bloom, q, k, v, expected=mix(logits, last_tokens(20), v))


@pytest.mark.parametrize(("is_local", "window"), [(False, None), (True, 256)])
def test_gpt_neo(recipes, is_local, window):
    q, k, v = heads(270)
    expected = mix(scores_of(q, k), last_tokens(270, window), v)
    check(recipes.gpt_neo, q, k, v, expected=expected, is_local=is_local)


@pytest.mark.parametrize(("layer", "window"), [(0, 4096), (1, None)])
def test_gemma2(recipes, layer, window):
    """Only the last queries reach the window's edge. They are large enough to feel the cap."""
    q, k, v = heads(4110, 2, 1, batch=1)
    q[:, -20:] *= 12
    logits = 50 * np.tanh(scores_of(q[:, -20:], k) / 16 / 50)
    expected = mix(logits, last_tokens(4110, window)[-20:], v)
    check(lambda *x: recipes.gemma2(*x, layer)[:, -20:], q, k, v, expected=expected)


@pytest.mark.parametrize(("layer", "window"), [(0, 128), (1, None)])
def test_gpt_oss(recipes, layer, window):
    (q, k, v), sinks = heads(140, 4, 2), np.float32([-1, 0, 2, 5])
    logits, visible = scores_of(q, k) / 8**0.5, last_tokens(140, window)
    expected = mix(logits, visible, v, np.exp(sinks)[:, None, None])
    check(recipes.gpt_oss, q, k, v, sinks, expected=expected, layer=layer)


def test_packed_documents(recipes):
    q, k, v = heads(20, batch=1)
    documents = zip(*(np.split(x, [7, 8], 1) for x in (q, k, v)), strict=True)
    each = [mix(scores_of(a, b) / 8**0.5, last_tokens(a.shape[1]), c) for a, b, c in documents]
    expected = np.concatenate(each, 1)
    starts = np.isin(np.arange(20), [0, 7, 8])[None]
    check(recipes.documents_in_rows, q, k, v, starts, expected=expected)
    lengths = np.int32([7, 1, 0, 12])
    check(recipes.documents_end_to_end, q[0], k[0], v[0], lengths, expected=expected[0])


def flow_model(gain, z, r, t):
    return jax_fused.dot_product_attention(z * gain, z * t, z + r)


def flow_model_in_numpy(gain, z, r, t):
    return mix(scores_of(z * gain, z * t) / 8**0.5, True, z + r)


def test_mean_flow(recipes):
    (x, noise, _), (r, t) = heads(20), np.float32([[0.1, 0.4], [0.7, 0.5]])[..., None, None, None]
    z, velocity = (np.float64(y) for y in ((1 - t) * x + t * noise, noise - x))
    after, before = (
        flow_model_in_numpy(0.8, z + step * velocity, r, np.float64(t) + step)
        for step in (1e-5, -1e-5)
    )
    target = velocity - (t - r) * (after - before) / 2e-5
    less, loss, more = (
        np.mean((flow_model_in_numpy(gain, z, r, t) - target) ** 2) for gain in (0.799, 0.8, 0.801)
    )
    with jax.default_matmul_precision(None):  # Only then is the call a primitive.
        actual = recipes.mean_flow_step(0.8, flow_model, x, noise, r, t)
    np.testing.assert_allclose(actual, (loss, (more - less) / 0.002), 1e-2)


@pytest.mark.usefixtures("hopper")
def test_mean_flow_is_fused(recipes):
    def step(gain, x, t):
        return recipes.mean_flow_step(gain, flow_model, x, x, t, t)

    launched = handlers_by_default(step, (), (2, 256, 4, 64), (), dtype="bfloat16")
    assert launched == ["hopper_tangent", "hopper_backward"]


def test_hessian_product(recipes):
    q, k, v = heads(20)

    def loss(gain):
        return (jax_fused.dot_product_attention(q * gain, k, v) ** 2).sum()

    less, middle, more = (
        (mix(scores_of(q, k) * gain / 8**0.5, True, v) ** 2).sum() for gain in (0.999, 1, 1.001)
    )
    actual = jax.jit(recipes.hessian_product, static_argnums=0)(loss, 1.0, 3.0)
    np.testing.assert_allclose(actual, 3 * (more - 2 * middle + less) / 1e-6, 1e-3)


each_fused_type = pytest.mark.parametrize(
    ("dtype", "size", "kernel"),
    [
        ("bfloat16", 256, "hopper_forward"),
        ("float16", 64, "hopper_forward"),
        ("float32", 128, "portable_forward"),
    ],
)


def handlers_by_default(function, *shapes, dtype):
    with jax.default_matmul_precision(None):
        return handlers(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


@each_fused_type
@pytest.mark.usefixtures("hopper", "large_tiles")
def test_the_recipes_are_fused(recipes, dtype, size, kernel):
    flags, rng = np.ones((2, 256), bool), np.uint32([1, 2])

    def run_all(q, k, v):
        return [
            recipes.bert(q, k, v, flags, rng),
            recipes.t5(q, k, v, jax.numpy.ones((32, 4)), flags),
            recipes.bloom(q, k, v),
            recipes.gpt_neo(q, k, v, True),
            recipes.gemma2(q, k, v, 0),
            recipes.gpt_oss(q, k, v, np.ones(4, np.float32), 0),
            recipes.documents_in_rows(q, k, v, flags),
            recipes.documents_end_to_end(q[0], k[0], v[0], np.int32([7, 13])),
        ]

    launched = handlers_by_default(run_all, *[(2, 256, 4, size)] * 3, dtype=dtype)
    assert sorted(launched) == [kernel] * 8 + ["tile_map"] * 2


@needs_nnx
@each_fused_type
@pytest.mark.usefixtures("hopper", "large_tiles")
def test_llama_is_fused(recipes, dtype, size, kernel):
    layer = recipes.llama(32, 4, 2, qkv_features=4 * size, dtype=dtype, rngs=nnx.Rngs(0))
    launched = handlers_by_default(lambda x: layer(x, decode=False), (2, 256, 32), dtype=dtype)
    assert launched == [kernel]


@pytest.mark.usefixtures("hopper")
def test_gemma2_in_float32_is_fused_only_where_it_has_a_window(recipes):
    def launched(layer):
        shape = (1, 1024, 8, 256)
        return handlers_by_default(lambda x: recipes.gemma2(x, x, x, layer), shape, dtype="float32")

    assert launched(0) == ["portable_forward"]
    with pytest.warns(UserWarning, match="composed back end is faster here"):
        assert launched(1) == ["softmax"]
