"""Runs the code of docs/recipes.md, and holds each recipe to its model's formula in NumPy."""

import math

import jax
import numpy as np
import pytest
from conftest import missing
from support.arrays import Random
from support.lowering import handlers, launches
from support.nnx import needs_nnx, nnx
from support.pages import run
from support.problem import dropout_factors

import jax_fused
from jax_fused._attention.rules import nvrtc


@pytest.fixture(scope="module")
def recipes():
    return run("recipes")


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def heads(length, count=4, key_count=4, batch=2, size=8):
    random = Random()
    return [random.normal((batch, length, n, size)) for n in (count, key_count, key_count)]


def scores_of(q, k):
    return np.einsum("btnh,bsnh->bnts", q, k.repeat(q.shape[2] // k.shape[2], 2), dtype=float)


def mix(logits, visible, v, in_denominator=0.0, factors=1.0):
    powers = np.exp(logits) * visible
    weights = factors * powers / (powers.sum(-1, keepdims=True) + in_denominator)
    return np.einsum("bnts,bsnh->btnh", weights, v.repeat(logits.shape[1] // v.shape[2], 2))


def last_tokens(length, count=None):
    """Each token sees `count` tokens, itself included."""
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-(count or length), dtype=bool)


def check(recipe, *arrays, expected, atol=3e-5, **options):
    actual = jax.jit(lambda *x: recipe(*x, **options))(*arrays)
    np.testing.assert_allclose(actual, expected, atol=atol)


def plain_rates(size, theta):
    return [1 / theta ** (2 * pair / size) for pair in range(size // 2)]


def rotated(x, positions, rates, neighbours=False):
    """Each pair of features is a complex number."""
    half = len(rates)
    real, imaginary = (np.s_[::2], np.s_[1::2]) if neighbours else (np.s_[:half], np.s_[half:])
    turns = np.exp(1j * np.multiply.outer(positions, rates))[..., None, :]
    pairs, result = (x[..., real] + 1j * x[..., imaginary]) * turns, np.empty(x.shape)
    result[..., real], result[..., imaginary] = pairs.real, pairs.imag
    return result


def unit_rms(x):
    return x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 1e-6)


def spread_positions(length, batch=2):
    """They are far enough apart for slow rotations to matter, and differ between examples."""
    return np.sort(Random(2).integers((batch, length), 0, 2000))


# A float32 angle of 2000 radians may be off by 1e-4, and its score by a few times that.
ROTATED = 5e-4


def llama3_rates(size, stretch):
    def stretched(rate):
        wavelength = 2 * np.pi / rate
        if wavelength < 2048:
            return rate
        if wavelength > 8192:
            return rate / stretch
        kept = (8192 / wavelength - 1) / 3
        return kept * rate + (1 - kept) * rate / stretch

    return [stretched(rate) for rate in plain_rates(size, 500_000)]


@pytest.mark.parametrize("stretch", [1, 8])
def test_llama3(recipes, stretch):
    (q, k, v), at = heads(20, 4, 2, size=128), spread_positions(20)
    scores = scores_of(*(rotated(x, at, llama3_rates(128, stretch)) for x in (q, k)))
    expected = mix(scores / 128**0.5, last_tokens(20), v)
    check(recipes.llama3, q, k, v, at, expected=expected, atol=ROTATED, stretch=stretch)


@needs_nnx
@pytest.mark.parametrize("decode", [False, True])
def test_llama3_layer(recipes, decode):
    layer = recipes.llama3_layer(32, 4, 2, decode=decode, rngs=nnx.Rngs(0))
    x = Random().normal((2, 5, 32))
    q, k, v = (
        np.einsum("btd,dnh->btnh", x, np.asarray(dense.kernel[...]), dtype=float)
        for dense in (layer.query, layer.key, layer.value)
    )
    scores = scores_of(*(rotated(y, np.arange(5), llama3_rates(8, 8)) for y in (q, k)))
    mixed = mix(scores / 8**0.5, last_tokens(5), v)
    expected = np.einsum("btnh,nhd->btd", mixed, np.asarray(layer.out.kernel[...]))
    if decode:
        layer.init_cache(x.shape)
    pieces = np.split(x, 5 if decode else 1, 1)
    step = nnx.jit(lambda layer, piece: layer(piece))
    actual = np.concatenate([step(layer, piece) for piece in pieces], 1)
    np.testing.assert_allclose(actual, expected, atol=3e-5)


def test_qwen3(recipes):
    (q, k, v), at = heads(20, 4, 2, size=32), spread_positions(20)
    gains, rates = Random(1).uniform((2, 32), 0.5, 1.5), plain_rates(32, 1_000_000)
    turned = (rotated(unit_rms(x) * g, at, rates) for x, g in zip((q, k), gains, strict=True))
    expected = mix(scores_of(*turned) / 32**0.5, last_tokens(20), v)
    check(recipes.qwen3, 3 * q, k / 2, v, at, *gains, expected=expected, atol=ROTATED)


@pytest.mark.parametrize(
    ("layer", "window", "theta", "slowing"), [(6, 1024, 10_000, 1), (11, None, 1_000_000, 8)]
)
def test_gemma3(recipes, layer, window, theta, slowing):
    (q, k, v), at = heads(1040, 2, 1, size=16), np.arange(1040)[None]
    gains, rates = Random(1).uniform((2, 16), 1, 2), plain_rates(16, theta)
    images, visible = np.zeros((2, 1040), np.int32), np.stack([last_tokens(1040, window)] * 2)
    for number, (example, start) in enumerate([(0, 5), (0, 261), (1, 700)], 1):
        images[example, start : start + 256] = number
        visible[example, start : start + 256, start : start + 256] = True
    turned = (
        rotated(unit_rms(x) * (1 + g), at / slowing, rates)
        for x, g in zip((q, k), gains, strict=True)
    )
    expected = mix(scores_of(*turned) / 16, visible[:, None], v)
    check(recipes.gemma3, q, k, v, at, *gains, images, expected=expected, atol=ROTATED, layer=layer)


def yarn_rates(theta, stretch, first, last):
    """The 32 pairs slow down in even steps, from the pair `first` to the pair `last`."""
    slowed = [min(max((pair - first) / (last - first), 0), 1) for pair in range(32)]
    rates = plain_rates(64, theta)
    return [(1 - s) * rate + s * rate / stretch for s, rate in zip(slowed, rates, strict=True)]


@pytest.mark.parametrize(("layer", "window"), [(0, 128), (1, None)])
def test_gpt_oss(recipes, layer, window):
    """The model lengthens its queries and keys, where the recipe raises the scale."""
    (q, k, v), sinks = heads(140, 4, 2, size=64), np.float32([-1, 0, 2, 5])
    at, rates = spread_positions(140), yarn_rates(150_000, 32, 8.0927791, 17.3980245)
    logits = scores_of(*(1.3465736 * rotated(x, at, rates) for x in (q, k))) / 8
    expected = mix(logits, last_tokens(140, window), v, np.exp(sinks)[:, None, None])
    check(recipes.gpt_oss, q, k, v, at, sinks, expected=expected, atol=ROTATED, layer=layer)


def test_deepseek_v3_in_training_and_in_decoding(recipes):
    random, at, rates = Random(), spread_positions(12), yarn_rates(10_000, 40, 10, 23)
    q, entries = random.normal((2, 12, 3, 192)), random.normal((2, 12, 1, 576))
    ups = random.normal((2, 512, 3, 128), scale=512**-0.5)
    k, v = np.einsum("btc,ucnh->ubtnh", entries[:, :, 0, :512], ups, dtype=float)
    tails = (rotated(x[..., -64:], at, rates, neighbours=True) for x in (q, entries))
    scores = scores_of(q[..., :128], k) + scores_of(*tails)
    expected = mix(scores * 1.3688879**2 / 192**0.5, last_tokens(12), v)

    q, entries = jax.jit(lambda *xs: [recipes.rotate_tail(x, at) for x in xs])(q, entries)
    check(recipes.deepseek_v3, q, entries, *ups, expected=expected, atol=ROTATED)

    pages, tables = np.reshape(entries, (6, 4, 1, 576)), np.int32([[0, 1, 2], [3, 4, 5]])
    newest, lengths = ([[0], [1]], [[11], [6]]), np.int32([12, 7])
    step = np.asarray(q)[newest], pages, tables, lengths, *ups
    check(recipes.deepseek_v3_step, *step, expected=expected[newest], atol=ROTATED)


def dit_weights(width, dtype="float32"):
    random, outputs = Random(1), {"modulation": 3 * width, "qkv": 3 * width, "out": width}
    return {
        name: (random.normal((width, size), dtype, width**-0.5), random.normal(size, dtype))
        for name, size in outputs.items()
    }


def test_dit(recipes):
    x, condition, w = Random().normal((2, 9, 144)), Random(2).normal((2, 144)), dit_weights(144)
    expected = []
    for patches, c in zip(np.float64(x), np.float64(condition), strict=True):
        modulation = c / (1 + np.exp(-c)) @ w["modulation"][0] + w["modulation"][1]
        shift, scale, gate = modulation.reshape(3, 144)
        inputs = unit_rms(patches - patches.mean(-1, keepdims=True)) * (1 + scale) + shift
        q, k, v = (y.reshape(1, 9, 2, 72) for y in np.hsplit(inputs @ w["qkv"][0] + w["qkv"][1], 3))
        mixed = mix(scores_of(q, k) / 72**0.5, True, v).reshape(9, 144)
        expected.append(patches + gate * (mixed @ w["out"][0] + w["out"][1]))
    check(recipes.dit, x, condition, w, expected=expected, atol=1e-4, heads=2)


@pytest.mark.parametrize("shift", [0, 3])
def test_swin(recipes, shift):
    """With no rolling: the windows' grid moves, and the image's edges cut the outer ones."""
    (q, k, v), table = heads(14 * 21, 3, 3), Random(1).normal((169, 3))
    places = np.array([(row, column) for row in range(14) for column in range(21)])
    windows, apart = (places - shift) // 7, np.clip(places[:, None] - places, -6, 6)
    bias = table.reshape(13, 13, 3)[apart[..., 0] + 6, apart[..., 1] + 6].transpose(2, 0, 1)
    expected = mix(scores_of(q, k) / 8**0.5 + bias, (windows[:, None] == windows).all(-1), v)
    *images, expected = (x.reshape(2, 14, 21, 3, 8) for x in (q, k, v, expected))
    check(recipes.swin, *images, table, expected=expected, shift=shift)


@pytest.mark.parametrize("ending_node", [False, True])
def test_triangle_attention(recipes, ending_node):
    random = Random()
    (q, k, v, gate), bias = random.normal((4, 6, 6, 2, 8)), random.normal((6, 6, 2))
    mask, expected = random.mask((6, 6)) | np.eye(6, dtype=bool), np.empty(q.shape)
    for i, j, n in np.ndindex(6, 6, 2):
        # The side that is attended to, and the triangle's third side.
        sides = [((m, j), (m, i)) if ending_node else ((i, m), (j, m)) for m in range(6)]
        powers = [mask[a] * np.exp(q[i, j, n] @ k[a][n] / 8**0.5 + bias[b][n]) for a, b in sides]
        mean = np.average([v[a][n] for a, _ in sides], 0, powers)
        expected[i, j, n] = mean / (1 + np.exp(-gate[i, j, n]))
    arrays = q, k, v, gate, bias, mask
    check(recipes.triangle_attention, *arrays, expected=expected, ending_node=ending_node)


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


def test_bloom(recipes):
    """BLOOM adds the slope times the key's position, which differs by a constant in each row."""
    q, k, v = heads(20, 6, 6)
    slopes = 0.5 ** np.array([2, 4, 6, 8, 1, 3])
    logits = scores_of(q, k) / 8**0.5 + slopes[:, None, None] * np.arange(20)
    check(recipes.bloom, q, k, v, expected=mix(logits, last_tokens(20), v))


@pytest.mark.parametrize(("layer", "window"), [(0, 4096), (1, None)])
def test_gemma2(recipes, layer, window):
    """Only the last queries reach the window's edge. They are large enough to feel the cap."""
    q, k, v = heads(4110, 2, 1, batch=1)
    q[:, -20:] *= 12
    logits = 50 * np.tanh(scores_of(q[:, -20:], k) / 16 / 50)
    expected = mix(logits, last_tokens(4110, window)[-20:], v)
    check(lambda *x: recipes.gemma2(*x, layer)[:, -20:], q, k, v, expected=expected)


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
    at, gain = spread_positions(256), np.ones(size, np.float32)

    def run_all(q, k, v):
        return [
            recipes.bert(q, k, v, flags, rng),
            recipes.t5(q, k, v, jax.numpy.ones((32, 4)), flags),
            recipes.bloom(q, k, v),
            recipes.llama3(q, k, v, at),
            recipes.qwen3(q, k, v, at, gain, gain),
            recipes.gemma2(q, k, v, 0),
            recipes.gpt_oss(q, k, v, at, np.ones(4, np.float32), 0),
            recipes.documents_in_rows(q, k, v, flags),
            recipes.documents_end_to_end(q[0], k[0], v[0], np.int32([7, 13])),
        ]

    launched = handlers_by_default(run_all, *[(2, 256, 4, size)] * 3, dtype=dtype)
    assert sorted(launched) == sorted([kernel] * 9 + ["norm_rope_forward"] * 6 + ["tile_map"] * 2)


@needs_nnx
@each_fused_type
@pytest.mark.usefixtures("hopper", "large_tiles")
def test_llama3_layer_is_fused(recipes, dtype, size, kernel):
    layer = recipes.llama3_layer(32, 4, 2, qkv_features=4 * size, dtype=dtype, rngs=nnx.Rngs(0))
    launched = handlers_by_default(lambda x: layer(x, decode=False), (2, 256, 32), dtype=dtype)
    assert launched == ["norm_rope_forward"] * 2 + [kernel]


@pytest.mark.usefixtures("hopper")
def test_gemma3_is_fused(recipes):
    if reason := nvrtc.why_missing():
        missing(reason)

    def attend(x, gain):
        at = jax.numpy.asarray(spread_positions(256))
        return recipes.gemma3(x, x, x, at, gain, gain, at // 500, 0)

    launched = handlers_by_default(attend, (2, 256, 4, 256), (256,), dtype="bfloat16")
    assert launched == ["norm_rope_forward"] * 2 + ["hopper_forward"]


@pytest.mark.usefixtures("hopper")
def test_deepseek_v3_is_fused(recipes):
    def both(q, entries, up):
        pages, tables = entries.reshape(8, 64, 1, 576), np.arange(8).reshape(2, 4)
        step = recipes.deepseek_v3_step(q[:, :1], pages, tables, np.int32([9, 200]), up, up)
        return recipes.deepseek_v3(q, entries, up, up), step

    shapes = (2, 256, 16, 192), (2, 256, 1, 576), (512, 16, 128)
    launched = handlers_by_default(both, *shapes, dtype="bfloat16")
    assert launched == ["hopper_serving", "light_forward"]


def launches_of_gradient(function, *shapes):
    gradient = jax.grad(lambda xs: function(*xs).astype("float32").var())
    with jax.default_matmul_precision(None):
        return launches(gradient, [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes])


@pytest.mark.usefixtures("hopper")
def test_dit_is_fused_with_no_padding(recipes):
    weights = dit_weights(144, "bfloat16")
    launched = launches_of_gradient(
        lambda *x: recipes.dit(*x, weights, 2), (64, 256, 144), (64, 144)
    )
    assert [x.handler for x in launched] == ["hopper_forward", "hopper_backward"]


@pytest.mark.usefixtures("hopper")
def test_swin_takes_the_short_kernels_and_one_bias(recipes):
    shapes = (8, 56, 56, 3, 32), (169, 3)
    launched = launches_of_gradient(lambda x, table: recipes.swin(x, x, x, table, 3), *shapes)
    attention = [x for x in launched if x.handler != "resize_rows"]
    assert [x.handler for x in attention] == ["short_forward", "short_backward"]
    assert all(math.prod(x.operands["bias"]) <= 3 * 49 * 64 for x in attention)


@pytest.mark.usefixtures("hopper")
def test_triangle_attention_is_fused_with_no_cube(recipes):
    def attend(x, bias, mask):
        return recipes.triangle_attention(x, x, x, x, bias, mask, ending_node=True)

    launched = launches_of_gradient(attend, (256, 256, 4, 32), (256, 256, 4), (256, 256))
    backward = ["reorder_bias", "hopper_backward", "reorder_bias"]
    assert [x.handler for x in launched] == ["tile_map", "hopper_forward", *backward]
    shapes = [shape for x in launched for shape in x.operand_shapes]
    assert max(map(math.prod, shapes)) < 256**3


@pytest.mark.usefixtures("hopper")
def test_gemma2_in_float32_is_fused_off_hopper_only_where_it_has_a_window(recipes, lower_for):
    lower_for("8.0")

    def launched(layer):
        shape = (1, 1024, 8, 256)
        return handlers_by_default(lambda x: recipes.gemma2(x, x, x, layer), shape, dtype="float32")

    assert launched(0) == ["portable_forward"]
    with pytest.warns(UserWarning, match="composed back end is faster here"):
        assert launched(1) == ["softmax"]
