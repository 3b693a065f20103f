"""jax_fused.mods, against loops over positions that share no code with it."""

import itertools
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jax_fused
from jax_fused import mods
from jax_fused._attention.rules import expression, hoist, trace
from jax_fused._attention.rules.interpret import Interpreter

B, N, T = 2, 3, 26
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def by_loops(function, shape=(B, N, T, T)):
    return np.reshape([function(*index) for index in np.ndindex(shape)], shape)


def on_all(rule, shape=(B, N, T, T)):
    """A function of the four indices, mapped by JAX alone."""
    indices = np.indices(shape, np.int32).reshape(4, -1)
    return np.asarray(jax.jit(jax.vmap(rule))(*indices)).reshape(shape)


def neighbours(length, window, dilation, stride, clip_edges, query):
    group = list(range(query % dilation, length, dilation))
    box = group[group.index(query) // stride * stride :]
    query = box[min(stride // 2, len(box) - 1)]
    if clip_edges:
        return {query + dilation * (n - window // 2) for n in range(window)} & set(range(length))
    runs = [group[n : n + window] for n in range(len(group) - window + 1)]
    return set(min(runs, key=lambda run: abs(run[window // 2] - query)))


def neighbourhood(shape, window, dilation, clip_edges=False, stride=None):
    stride = stride or (1,) * len(shape)

    def sees(b, h, i, j):
        if max(i, j) >= math.prod(shape):
            return False
        axes = zip(
            shape,
            window,
            dilation,
            stride,
            *(np.unravel_index(n, shape) for n in (i, j)),
            strict=True,
        )
        return all(key in neighbours(*axis, clip_edges, query) for *axis, query, key in axes)

    options = {"dilation": dilation, "stride": stride, "clip_edges": clip_edges}
    return mods.neighbourhood(shape, window, **options), sees


def t5_bucket(offset, buckets, max_distance, bidirectional):
    first = 0
    if bidirectional:
        buckets //= 2
        first = buckets if offset > 0 else 0
    distance = abs(offset) if bidirectional else max(-offset, 0)
    exact = buckets // 2
    if distance < exact:
        return first + distance
    share = math.log(distance / exact) / math.log(max_distance / exact)
    return first + min(exact + int(share * (buckets - exact) + 1e-9), buckets - 1)


def grid_bias(table, shape, i, j):
    offsets = np.subtract(np.unravel_index(j, shape), np.unravel_index(i, shape))
    reach = np.array(table.shape) // 2
    return table[tuple(np.clip(offsets, -reach, reach) + reach)]


IDS, KEY_IDS = np.sort(RNG.integers(4, size=(B, T))), RNG.integers(4, size=T)
CHOSEN = RNG.random((B, N, 7, 7)) < 0.5
MASKS = {
    "causal": (mods.causal(), lambda b, h, i, j: j in range(i + 1)),
    "window": (mods.sliding_window(3, 1), lambda b, h, i, j: j in range(i - 3, i + 2)),
    "window open before": (mods.sliding_window(None, 2), lambda b, h, i, j: j < i + 3),
    "window open after": (mods.sliding_window(0, None), lambda b, h, i, j: j >= i),
    "open window": (mods.sliding_window(None, None), lambda b, h, i, j: True),
    "prefix": (mods.prefix_lm(7), lambda b, h, i, j: j <= max(i, 6)),
    "prefixes": (mods.prefix_lm([0, 9]), lambda b, h, i, j: j <= max(i, (-1, 8)[b])),
    "chunks": (mods.chunks(6), lambda b, h, i, j: i // 6 == j // 6),
    "documents": (mods.documents(IDS), lambda b, h, i, j: IDS[b, i] == IDS[b, j]),
    "shared documents": (mods.documents(IDS[:1]), lambda b, h, i, j: IDS[0, i] == IDS[0, j]),
    "key ids": (
        mods.documents(jnp.asarray(IDS, jnp.uint8), KEY_IDS),
        lambda b, h, i, j: IDS[b, i] == KEY_IDS[j],
    ),
    "line": neighbourhood((26,), (5,), (1,)),
    "dilated line": neighbourhood((23,), (4,), (3,)),
    "clipped line": neighbourhood((23,), (13,), (2,), True),
    "image": neighbourhood((4, 6), (3, 4), (1, 1)),
    "dilated image": neighbourhood((5, 5), (2, 3), (2, 1)),
    "clipped image": neighbourhood((4, 6), (3, 2), (1, 2), True),
    "video": neighbourhood((2, 3, 4), (1, 2, 3), (2, 1, 1)),
    "clipped video": neighbourhood((2, 3, 4), (3, 3, 3), (1, 1, 1), True),
    "strided line": neighbourhood((23,), (4,), (2,), stride=(3,)),
    "strided image": neighbourhood((5, 5), (3, 4), (1, 1), True, stride=(2, 4)),
    "blocks": (mods.blocks(CHOSEN[0, 0], 4), lambda b, h, i, j: CHOSEN[0, 0, i // 4, j // 4]),
    "blocks by head": (
        mods.blocks(CHOSEN[0], (4, 5)),
        lambda b, h, i, j: CHOSEN[0, h, i // 4, j // 5],
    ),
    "blocks by example": (
        mods.blocks(CHOSEN[:, :1], 4),
        lambda b, h, i, j: CHOSEN[b, 0, i // 4, j // 4],
    ),
    "all": (
        mods.all_of(mods.causal(), mods.chunks(6), lambda b, h, i, j: j != h),
        lambda b, h, i, j: i - i % 6 <= j <= i and j != h,
    ),
    "any": (
        mods.any_of(mods.causal(), mods.chunks(6)),
        lambda b, h, i, j: j // 6 <= i // 6,
    ),
    "negated": (mods.negated(mods.causal()), lambda b, h, i, j: j > i),
    "all of none": (mods.all_of(), lambda b, h, i, j: True),
    "any of none": (mods.any_of(), lambda b, h, i, j: False),
    "negated constant": (mods.negated(mods.all_of()), lambda b, h, i, j: False),
}

TABLE, BUCKETS, IMAGE, VIDEO = normal(N, 9), normal(N, 12), normal(N, 3, 7), normal(3, 5, 3)
SLOPES, GATES = normal(B, N), -np.abs(normal(B, T, N))
SCORES = {
    "table": (
        mods.relative_table(TABLE),
        lambda s, b, h, i, j: s + TABLE[h, min(max(j - i, -4), 4) + 4],
    ),
    "causal table": (
        mods.relative_table(BUCKETS[0], left=11),
        lambda s, b, h, i, j: s + BUCKETS[0, ::-1][min(max(i - j, 0), 11)],
    ),
    "t5": (
        mods.t5_table(BUCKETS, max_distance=20),
        lambda s, b, h, i, j: s + BUCKETS[h, t5_bucket(j - i, 12, 20, True)],
    ),
    "causal t5": (
        mods.t5_table(TABLE[0], max_distance=15, bidirectional=False),
        lambda s, b, h, i, j: s + TABLE[0, t5_bucket(j - i, 9, 15, False)],
    ),
    "image table": (
        mods.grid_table(IMAGE, (5, 6)),
        lambda s, b, h, i, j: s + grid_bias(IMAGE[h], (5, 6), i, j),
    ),
    "video table": (
        mods.grid_table(VIDEO, (3, 3, 3)),
        lambda s, b, h, i, j: s + grid_bias(VIDEO, (3, 3, 3), i, j),
    ),
    "alibi": (mods.alibi(SLOPES[0]), lambda s, b, h, i, j: s - SLOPES[0, h] * abs(i - j)),
    "alibi by example": (mods.alibi(SLOPES), lambda s, b, h, i, j: s - SLOPES[b, h] * abs(i - j)),
    "cap": (mods.soft_cap(2), lambda s, b, h, i, j: 2 * math.tanh(s / 2)),
    "learned cap": (mods.soft_cap(jnp.float32(3)), lambda s, b, h, i, j: 3 * math.tanh(s / 3)),
    "gate": (
        mods.forgetting_gate(GATES),
        lambda s, b, h, i, j: (
            s + GATES[b, j + 1 : i + 1, h].sum() - GATES[b, i + 1 : j + 1, h].sum()
        ),
    ),
    "chain": (
        mods.chain(mods.alibi(SLOPES), mods.soft_cap(2)),
        lambda s, b, h, i, j: 2 * math.tanh((s - SLOPES[b, h] * abs(i - j)) / 2),
    ),
    "chain through integers": (
        mods.chain(lambda s, b, h, i, j: i - j, mods.alibi(SLOPES)),
        lambda s, b, h, i, j: i - j - SLOPES[b, h] * abs(i - j),
    ),
    "chain of none": (mods.chain(), lambda s, b, h, i, j: s),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    rule, expected = MASKS[name]
    np.testing.assert_array_equal(on_all(rule), by_loops(expected), strict=True)


@pytest.mark.parametrize("name", SCORES)
def test_scores(name):
    rule, expected = SCORES[name]
    np.testing.assert_allclose(
        on_all(lambda *index: rule(jnp.float32(1.5), *index)),
        by_loops(lambda *index: expected(1.5, *index)),
        atol=2e-5,
    )


@pytest.mark.parametrize("bidirectional", [True, False])
def test_t5s_own_buckets(bidirectional):
    """Distances 16, 32 and 64 lie exactly on the edges of bidirectional buckets."""
    rule = mods.t5_table(np.arange(32.0), bidirectional=bidirectional)
    got = on_all(lambda b, h, i, j: rule(jnp.float32(0), b, h, i + 200, j), (1, 1, 1, 401))
    assert got.ravel().tolist() == [t5_bucket(n, 32, 128, bidirectional) for n in range(-200, 201)]


def test_every_query_has_as_many_neighbours():
    rule = mods.neighbourhood((7, 9), 3, dilation=2)
    assert (on_all(rule, (1, 1, 63, 63)).sum(-1) == 9).all()


def hoisted(name):
    if name in MASKS:
        role, root = "mask", trace.mask_rule(Interpreter(), MASKS[name][0])
    else:
        score = expression.input_node("score", np.float32)
        role, root = "score", trace.score_rule(Interpreter(), SCORES[name][0], score)
    return hoist.hoist(role, root, hoist.Geometry(B, N)).rule


@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_rules_compile_and_leave_little_for_each_score(name):
    rule = hoisted(name)
    assert rule.why_uncompilable is None
    left = {node.op for node in expression.walk(rule.root)}
    assert not left & {"div", "rem", "log"}
    assert ("read" in left) == name.startswith(("blocks", "image table", "video table"))


@pytest.mark.parametrize("x64", [False, True])
def test_rules_trace_under_strict_promotion(x64):
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(x64),
    ):
        for name in [*MASKS, *SCORES]:
            assert hoisted(name).why_uncompilable is None


def attention_by_numpy(query, key, value, visible, logit):
    scores = np.einsum("btnh,bsnh->bnts", query, key) / math.sqrt(query.shape[-1])
    powers = visible * np.exp(by_loops(lambda *index: logit(scores[index], *index)))
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bnts,bsnh->btnh", weights, value)


# Each has a mask, an array, the rule of that array, and the logit for other values of it.
TRAINED = {
    "table": (
        "prefixes",
        TABLE,
        mods.relative_table,
        lambda x, s, b, h, i, j: s + x[h, min(max(j - i, -4), 4) + 4],
    ),
    "t5": (
        "blocks by head",
        BUCKETS,
        lambda x: mods.t5_table(x, max_distance=20),
        lambda x, s, b, h, i, j: s + x[h, t5_bucket(j - i, 12, 20, True)],
    ),
    "grid": (
        "image",
        IMAGE,
        lambda x: mods.grid_table(x, (5, 6)),
        lambda x, s, b, h, i, j: s + grid_bias(x[h], (5, 6), i, j),
    ),
    "gate": (
        "causal",
        GATES,
        mods.forgetting_gate,
        lambda x, s, b, h, i, j: s + x[b, j + 1 : i + 1, h].sum(),
    ),
    "cap": (
        "documents",
        np.float32(1.5),
        mods.soft_cap,
        lambda x, s, b, h, i, j: x * math.tanh(s / x),
    ),
}


@pytest.mark.parametrize("name", TRAINED)
def test_attention_and_the_gradient_of_a_traced_array(name):
    mask, array, make_rule, logit = TRAINED[name]
    mask_mod, sees = MASKS[mask]
    *heads, cotangent = np.random.default_rng(1).normal(size=(4, B, T, N, 8)).astype(np.float32)

    def loss(x):
        output = jax_fused.dot_product_attention(
            *heads, mask_mod=mask_mod, score_mod=make_rule(x), precision="highest"
        )
        return (output * cotangent).sum(), output

    gradient, output = jax.jit(jax.grad(loss, has_aux=True))(array)
    visible, direction = by_loops(sees), np.random.default_rng(2).normal(size=array.shape)
    before, after = (
        attention_by_numpy(*np.float64(heads), visible, lambda *a, x=x: logit(x, *a))
        for x in (array - 1e-6 * direction, array + 1e-6 * direction)
    )
    np.testing.assert_allclose(output, (before + after) / 2, atol=2e-5)
    slope = ((after - before) * cotangent).sum() / 2e-6
    assert (np.asarray(gradient) * direction).sum() == pytest.approx(slope, rel=1e-3, abs=1e-3)


def test_masks_of_traced_arrays():
    heads = normal(3, B, T, N, 8)

    @jax.jit
    def attend(lengths, ids, chosen):
        rule = mods.all_of(mods.prefix_lm(lengths), mods.documents(ids), mods.blocks(chosen, 4))
        return jax_fused.dot_product_attention(*heads, mask_mod=rule, precision="highest")

    visible = by_loops(
        lambda b, h, i, j: (
            (j <= i or j < 9 * b) and IDS[b, i] == IDS[b, j] and CHOSEN[b, h, i // 4, j // 4]
        )
    )
    expected = attention_by_numpy(*heads, visible, lambda s, *_: np.float64(s))
    np.testing.assert_allclose(attend(np.int32([0, 9]), IDS, CHOSEN), expected, atol=2e-5)


def test_a_narrow_tables_gradient_is_summed_in_float32():
    """Thousands of distances share the first entry, and bfloat16 stops counting at 256."""
    value = jnp.zeros((1, 2048, 1, 8)).at[:, :-1].set(1)

    def loss(table):
        rule = mods.relative_table(table, left=1)
        return jax_fused.dot_product_attention(
            value[:, -1:], value, value, query_offset=2047, score_mod=rule
        )[0, 0, 0, 0]

    table = jnp.array([-7.5, 0], jnp.bfloat16)
    far = 2047 * math.exp(-7.5) / (2047 * math.exp(-7.5) + 1)
    gradient = np.float32(jax.jit(jax.grad(loss))(table))
    np.testing.assert_allclose(gradient, [far * (1 - far), -far * (1 - far)], rtol=1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mods.sliding_window(-1, 0), ValueError, "left must lie in"),
        (lambda: mods.sliding_window(1, 0.5), TypeError, "right must be a Python int"),
        (lambda: mods.prefix_lm(-1), ValueError, "length must lie in"),
        (lambda: mods.prefix_lm(1.5), TypeError, "length must have an integer dtype"),
        (lambda: mods.prefix_lm([[1]]), ValueError, r"length must have shape \[\] or \[B\]"),
        (lambda: mods.chunks(0), ValueError, "size must lie in"),
        (lambda: mods.chunks(2**31), ValueError, "size must lie in"),
        (lambda: mods.chunks(True), TypeError, "size must be a Python int"),
        (lambda: mods.documents(GATES[0]), TypeError, "ids must have an integer dtype"),
        (lambda: mods.documents(3), ValueError, "ids must have shape"),
        (lambda: mods.documents(IDS[:, :0]), ValueError, "ids .* not be empty"),
        (lambda: mods.documents([2**40]), ValueError, "ids must lie in"),
        (lambda: mods.documents(IDS, IDS[[0, 0, 0]]), ValueError, "key_ids must have the batch"),
        (lambda: mods.neighbourhood((), 1), ValueError, "shape must have one to three axes"),
        (lambda: mods.neighbourhood((2,) * 4, 1), ValueError, "shape must have one to three"),
        (lambda: mods.neighbourhood((2**16,) * 2, 1), ValueError, "shape must have at most"),
        (lambda: mods.neighbourhood((4, 4), (3,)), ValueError, "window must be an int or a"),
        (lambda: mods.neighbourhood(8, 3, dilation=0), ValueError, "dilation must lie in"),
        (lambda: mods.neighbourhood(8, 3, stride=0), ValueError, "stride must lie in"),
        (lambda: mods.neighbourhood(8, 3, dilation=3), ValueError, "window times dilation"),
        (lambda: mods.neighbourhood(8, 3, clip_edges="no"), TypeError, "clip_edges must be"),
        (lambda: mods.blocks(IDS, 4), TypeError, "chosen must have dtype bool"),
        (lambda: mods.blocks([True], 4), ValueError, "chosen must have shape"),
        (lambda: mods.blocks(CHOSEN, (4, 4, 4)), ValueError, "block_size must be an int or"),
        (lambda: mods.relative_table(IDS), TypeError, "table must have a floating dtype"),
        (lambda: mods.relative_table(IMAGE), ValueError, "table must have shape"),
        (lambda: mods.relative_table(BUCKETS), ValueError, "table must have an odd width"),
        (lambda: mods.relative_table(TABLE, left=9), ValueError, "left must be less than"),
        (lambda: mods.t5_table(TABLE[:, :3]), ValueError, "table must have at least 4 buckets"),
        (lambda: mods.t5_table(BUCKETS, max_distance=3), ValueError, "max_distance must lie in"),
        (lambda: mods.grid_table(IMAGE, 5), ValueError, "table must have shape"),
        (lambda: mods.grid_table(BUCKETS, (5, 5)), ValueError, "table must have an odd width"),
        (lambda: mods.alibi(8), TypeError, "slopes must have a floating dtype"),
        (lambda: mods.alibi(0.5), ValueError, "slopes must have shape"),
        (lambda: mods.soft_cap(0), ValueError, "cap must be positive"),
        (lambda: mods.soft_cap(math.inf), ValueError, "cap must be finite"),
        (lambda: mods.soft_cap(jnp.ones(2)), ValueError, "cap must have shape"),
        (lambda: mods.forgetting_gate(GATES[0, 0]), ValueError, "log_gates must have shape"),
        (lambda: mods.all_of(mods.causal), TypeError, r"mask_mods\[0\] must be a function of"),
        (lambda: mods.any_of(mods.causal(), None), TypeError, r"mask_mods\[1\] must be"),
        (lambda: mods.negated(mods.soft_cap(1)), TypeError, "mask_mod must be a function of"),
        (lambda: mods.chain(mods.causal()), TypeError, r"score_mods\[0\] must be"),
        (lambda: mods.plot(8), TypeError, "needs mask_mod, score_mod or both"),
        (lambda: mods.plot(mods.causal()), TypeError, "queries must be a Python int"),
        (lambda: mods.plot((8,), 8, mask_mod=mods.causal()), ValueError, "must be left out"),
        (lambda: mods.plot(8, query=1, mask_mod=mods.causal()), ValueError, "place on a grid"),
        (lambda: mods.plot((8,), query=8, mask_mod=mods.causal()), ValueError, "query must be"),
        (lambda: mods.plot((2**25,), mask_mod=mods.causal()), ValueError, "grid of at most"),
        (lambda: mods.plot(8, 0, mask_mod=mods.causal()), ValueError, "keys must lie in"),
        (lambda: mods.plot(8, mask_mod=mods.causal(), head=-1), ValueError, "head must lie in"),
        (lambda: mods.plot(8, mask_mod=mods.causal(), ax=Figure()), TypeError, "ax must be"),
        (lambda: mods.plot(8, mask_mod=mods.soft_cap(1)), TypeError, "mask_mod must take 4"),
        (lambda: mods.plot(8, mask_mod=lambda b, h, i, j: i), TypeError, "mask_mod returns"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def drawn(*lengths, **options):
    ax = Figure().subplots()
    assert mods.plot(*lengths, ax=ax, **options) is ax
    return ax.images[0].get_array()


@pytest.mark.parametrize("name", ["key ids", "dilated image", "blocks by head", "all of none"])
def test_plot_draws_the_mask(name):
    rule, sees = MASKS[name]
    image = drawn(20, T, mask_mod=rule, batch=1, head=2, query_offset=3)
    np.testing.assert_array_equal(image, by_loops(lambda i, j: sees(1, 2, i + 3, j), (20, T)))


def test_plot_draws_the_logits_of_visible_keys():
    rule, logit = SCORES["chain"]
    hiding = mods.chain(rule, lambda s, b, h, i, j: jnp.where(j == 2, -1e30, s))
    image = drawn(T, score_mod=hiding, mask_mod=mods.causal(), head=1, score=0.5)
    np.testing.assert_array_equal(image.mask, by_loops(lambda i, j: j > i or j == 2, (T, T)))
    expected = by_loops(lambda i, j: logit(0.5, 0, 1, i, j), (T, T))
    np.testing.assert_allclose(image.compressed(), expected[~image.mask], atol=1e-5)


@pytest.mark.parametrize("read", [lambda x, n: x[n], jnp.take], ids=["index", "take"])
def test_plot_wraps_an_index_once_and_then_clamps_it(read):
    table = jnp.arange(5.0)
    image = drawn(1, 16, score_mod=lambda s, b, h, i, j: read(table, j - 8))
    assert image[0].tolist() == [0, 0, 0, 0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 4, 4, 4]


def test_plot_draws_a_rule_that_cant_be_compiled():
    edges = jnp.arange(0, 400, 4)
    image = drawn(12, score_mod=lambda s, b, h, i, j: jnp.searchsorted(edges, i * j))
    np.testing.assert_array_equal(image, by_loops(lambda i, j: math.ceil(i * j / 4), (12, 12)))


def test_a_pixel_is_the_share_of_its_keys_that_are_visible():
    visible = np.tri(1030)
    starts = range(0, 1030, 3)
    expected = [
        visible[i : i + 3, j : j + 3].mean() for i, j in itertools.product(starts[-9:], starts)
    ]
    np.testing.assert_allclose(drawn(1030, mask_mod=mods.causal())[-9:].ravel(), expected)


def test_plot_samples_a_long_sequence_out_of_step_with_a_stride():
    image = drawn(2**24, mask_mod=lambda b, h, i, j: (j <= i) & (j % 4 == 0))
    assert image.shape == (512, 512)
    assert not np.triu(image, 1).any()
    assert image[-1].mean() == pytest.approx(0.25, abs=0.03)


def test_plot_draws_one_querys_keys_on_their_grid():
    rule = mods.neighbourhood((3, 2, 3), (1, 1, 2))
    sheet = drawn((3, 2, 3), query=(2, 1, 2), mask_mod=rule).filled(9)
    picture = ["0009000", "0009000", "9999999", "0009999", "0119999"]
    assert ["".join(f"{pixel:.0f}" for pixel in row) for row in sheet] == picture
    logits = drawn((2, 3), score_mod=lambda s, b, h, i, j: s + j - i)
    assert logits.tolist() == [[-4, -3, -2], [-1, 0, 1]]


def test_plot_makes_a_figure():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = mods.plot(4, 6, mask_mod=mods.causal(), query_offset=2)
    pyplot.close(ax.figure)
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 5.5), (5.5, 1.5))


def test_only_plot_needs_matplotlib():
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from jax_fused import mods\n"
        "mods.plot(4, mask_mod=mods.causal())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "plot needs matplotlib: pip install 'jax-fused[plot]'" in result.stderr
