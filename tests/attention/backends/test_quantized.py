"""`quantized=True`: its statistics anywhere, the kernel on Hopper, and when it is chosen."""

import functools

import jax
import numpy as np
import pytest
from support import activations, layouts
from support.arrays import Random
from support.examples import import_example
from support.lowering import handlers
from support.strategies import attention_problem, offsets_of, packed_problem

import jax_fused
from jax_fused._attention import smoothing
from jax_fused._attention.api import arguments
from jax_fused._attention.backends import HopperQuantized
from jax_fused._core import extension, target

quantized = functools.partial(jax_fused.dot_product_attention, quantized=True)
LENGTH = 700
MOST_ERROR = 0.045  # Float8's weights cost 3.1%, and its values 2.7%.


def heads(trait=None, size=128, dtype="bfloat16"):
    random = Random()
    arrays = [random.normal((2, LENGTH, count, size), dtype) for count in (4, 2, 2)]
    if trait == "unequal":
        arrays[0][..., :2] /= 256
        arrays[1][..., :2] *= 256
    if trait in activations.TRAITS:
        return activations.with_trait(trait, *arrays)
    return dict(zip(layouts.HEADS, arrays, strict=True))


def error(actual, exact):
    return np.linalg.norm(np.float64(actual) - exact) / np.linalg.norm(exact)


def rounded(rows):
    units = abs(rows).max(-1, keepdims=True) / 127
    return units * np.rint(rows / np.where(units > 0, units, 1))


def statistics(x, **options):
    _, operands = arguments.check(**x, **options)
    return jax.jit(smoothing.statistics, static_argnums=1)(operands, (2,))


def decoded_logits(x):
    made = statistics(x)
    means, balances = np.float64(made["key_means"]), np.float64(made["balances"])
    key = rounded((np.float64(x["key"]) - means) / balances)
    query = np.float64(x["query"])
    smooth = {"query": rounded(query * balances.repeat(2, 2)), "key": key}
    return exact_logits(smooth) + exact_logits({"query": query, "key": means})


def exact_logits(x):
    query, key = np.float64(x["query"]), np.float64(x["key"]).repeat(2, 2)
    return np.einsum("btnh,bsnh->bnts", query, key, optimize=True) * query.shape[-1] ** -0.5


class TestSmoothing:
    @pytest.mark.parametrize("trait", ["noise", "unequal", *activations.TRAITS])
    def test_logits_are_off_by_a_small_share_of_their_spread(self, trait):
        x = heads(trait)
        exact = exact_logits(x)
        assert (decoded_logits(x) - exact).std() < 0.015 * exact.std(-1).mean()

    def test_padding_changes_nothing(self):
        x, lengths = heads(size=104), {"key_value_seq_lengths": np.int32([300, 1])}
        clean = statistics(x, **lengths)
        for rows in (x["key"], x["value"]):
            rows[0, 300:], rows[1, 1:] = 1e30, np.nan
        jax.tree.map(np.testing.assert_array_equal, statistics(x, **lengths), clean)

    @pytest.mark.parametrize("junk", [np.nan, np.inf, 1e30, 1e3])
    def test_junk_in_half_of_the_keys_spares_the_others(self, junk):
        x = heads()
        exact = exact_logits(x)[..., :350]
        x["key"][:, 350:] = junk
        with np.errstate(invalid="ignore"):
            logits = decoded_logits(x)
        assert (logits[..., :350] - exact).std() < 0.015


@pytest.fixture
def always(monkeypatch):
    """Sends small problems to the kernel too. Gives a function that runs one there."""
    if reason := extension.why_not_hopper(jax.devices()) or target.switch() == "portable":
        pytest.skip(str(reason))
    monkeypatch.setattr(HopperQuantized, "_why_no_faster", lambda *_: None)

    def run(function, arrays):
        assert "hopper_quantized" in handlers(function, arrays)
        return jax.jit(lambda x: function(x))(arrays)

    return run


def dense_problem(x, **options):
    shapes = x["query"].shape, x["value"].shape
    problem = attention_problem(Random(), *shapes, x["query"].dtype.name, **options)
    return problem.replace(**x)


def check(results, problem, most=MOST_ERROR):
    output, lse = results
    exact, exact_lse = (own.value for own in problem.expected)
    assert error(output, exact) < most
    np.testing.assert_allclose(lse, exact_lse, atol=0.1)


OPTIONS = {
    "causal": {"is_causal": True, "query_offset": np.int32([0, -50])},
    "lengths": {
        "query_seq_lengths": np.int32([699, 130]),
        "key_value_seq_lengths": np.int32([77, 641]),
    },
    "terms": {
        "local_window_size": (300, 10),
        "sinks": np.float32([1, 0, -1, 3]),
        "scale": -0.1,
    },
    "mask": {"mask": np.kron(Random().mask((2, 4, 7, 7), density=0.4), np.ones((100, 100), bool))},
    "segments": {"segment_ids": np.int32([np.arange(LENGTH) // 300] * 2)},
}


@pytest.mark.gpu
class TestKernel:
    @pytest.mark.parametrize("trait", ["unequal", *activations.TRAITS])
    def test_what_models_produce(self, trait, always):
        problem = dense_problem(heads(trait))
        actual = always(lambda x: quantized(**x), problem.arrays)
        exact = problem.expected.value
        mean = np.float64(problem.arrays["value"]).mean(1, keepdims=True).repeat(2, 2)
        rounding = error(exact.astype(actual.dtype) - mean, exact - mean)
        assert error(np.float64(actual) - mean, exact - mean) < np.hypot(0.06, 1.01 * rounding)

    @pytest.mark.parametrize("option", OPTIONS)
    def test_options(self, option, always):
        problem = dense_problem(heads(), return_residual=True, **OPTIONS[option])
        check(always(problem.replace(quantized=True).call, problem.arrays), problem)

    @pytest.mark.parametrize(
        ("size", "value_size", "dtype"),
        [(104, 64, "float16"), (120, 128, "bfloat16"), (72, 72, "bfloat16")],
    )
    def test_head_sizes(self, size, value_size, dtype, always):
        x = heads(size=size, dtype=dtype) | {"value": heads(None, value_size, dtype)["value"]}
        problem = dense_problem(x, return_residual=True, is_causal=True)
        check(always(problem.replace(quantized=True).call, problem.arrays), problem)

    @pytest.mark.parametrize("layout", layouts.LAYOUTS)
    def test_other_layouts(self, layout, always):
        problem = dense_problem(heads(), return_residual=True)
        call = layouts.through(layout, problem.replace(quantized=True))
        check(always(call, problem.arrays), problem)

    def test_a_rule(self, always):
        problem = dense_problem(heads(), return_residual=True, is_causal=True)
        rules = {
            "mask_mod": lambda b, h, i, j: j <= i,
        }
        check(always(lambda x: quantized(**x, **rules, return_residual=True), heads()), problem)

    def test_the_example_rounds_as_it_does(self, always):
        example, x = import_example("quantized_accuracy"), heads()
        actual = always(lambda x: quantized(**x, is_causal=True), x)[0]
        own = example.Heads(*(np.float32(x[name][0]) for name in layouts.HEADS))
        with jax.default_matmul_precision("highest"):
            assert error(actual, np.float64(jax.jit(example.rough_attention)(own))) < 0.01

    @pytest.mark.parametrize("spread", [0, 0.03, 0.3, 8])
    def test_any_spread(self, spread, always):
        x = heads()
        x["query"] *= spread
        problem = dense_problem(x, return_residual=True)
        (output, lse), (exact, exact_lse) = (
            always(problem.replace(quantized=True).call, problem.arrays),
            problem.expected,
        )
        assert error(output, exact.value) < 0.06
        np.testing.assert_allclose(lse, exact_lse.value, atol=0.03 + 0.06 * spread)

    def test_logits_that_leap_late(self, always):
        """The first key is taken last, and in some rows alone it raises the maximum."""
        x = heads()
        x["query"][..., 0], x["key"][..., 0] = 0, 0
        x["query"][:, 40::64, :, 0], x["key"][:, 0, :, 0] = 40, 40
        exact = dense_problem(x).expected.value
        assert error(always(lambda x: quantized(**x), x), exact) < MOST_ERROR

    def test_long_rows_neither_shrink_nor_lose_their_early_sums(self, always):
        """Logits rise and fall along the keys, and so do the values."""
        random, wave = Random(), np.sin(np.arange(70000) / 9000)[:, None, None]
        query, key, value = (random.normal((1, n, 1, 128)) for n in (64, 70000, 70000))
        query[..., :8] += 1
        key[..., :8] += 2 * wave
        arrays = (x.astype("bfloat16") for x in (query, key, value + 3 * wave))
        x = dict(zip(layouts.HEADS, arrays, strict=True))
        assert error(always(lambda x: quantized(**x), x), dense_problem(x).expected.value) < 0.015

    def test_values_that_recur_leave_no_bias(self, always):
        """JAX's normal numbers in bfloat16 have just 128 values, and this output is near 0."""
        seeds, lengths = jax.random.split(jax.random.key(0), 3), (64, 40000, 40000)
        x = {
            name: np.asarray(jax.random.normal(seed, (1, length, 1, 128), "bfloat16"))
            for name, seed, length in zip(layouts.HEADS, seeds, lengths, strict=True)
        }
        assert error(always(lambda x: quantized(**x), x), dense_problem(x).expected.value) < 0.06

    def test_keys_of_unequal_sizes_keep_their_own_units(self, always):
        x, is_shown = heads(), np.arange(LENGTH) % 50 != 7
        x["key"][:, ~is_shown] *= 1000
        exact = dense_problem(x, mask=is_shown[None]).expected.value
        assert error(always(lambda x: quantized(**x, mask=is_shown[None]), x), exact) < MOST_ERROR

    def test_a_sink_with_no_value_beside_an_offset(self, always):
        x = heads()
        x["query"][..., 0], x["key"][..., 0] = 8, 0
        x["key"][:, 0, :, 0] = 14
        x["value"][:, 1:] += 4
        x["value"][:, 0] = 0
        exact = dense_problem(x).expected.value
        assert error(always(lambda x: quantized(**x), x), exact) < MOST_ERROR

    @pytest.mark.parametrize(("name", "factor"), [("value", 1e6), ("key", 1e9), ("query", 0)])
    def test_a_row_beyond_the_codes_range(self, name, factor, always):
        x = heads()
        x[name][:, 333] *= factor
        exact = dense_problem(x, is_causal=True).expected.value
        assert error(always(lambda x: quantized(**x, is_causal=True), x), exact) < MOST_ERROR

    def test_a_grid(self, always):
        x = {name: Random(len(name)).normal((1, 4096, 1, 128), "float16") for name in layouts.HEADS}
        x["value"] = x["value"][:, ::-1]
        rule = jax_fused.mods.neighbourhood((64, 64), (9, 9))
        exact = jax_fused.reference.dot_product_attention(**x, mask_mod=rule)
        assert (
            error(always(lambda x: quantized(**x, mask_mod=rule), x), np.float64(exact))
            < MOST_ERROR
        )

    def test_packed_sequences_keep_to_themselves(self, always):
        options = {"cu_seqlens": offsets_of([33, 0, 450, 201]), "return_residual": True}
        problem = packed_problem(Random(), (700, 4, 128), (700, 2, 128), "bfloat16", **options)
        call = problem.replace(quantized=True).call
        results = always(call, problem.arrays)
        check(results, problem)
        problem.arrays["key"][:33] += 100
        np.testing.assert_array_equal(always(call, problem.arrays)[0][33:], results[0][33:])

    def test_a_nan_reaches_the_rows_that_see_it_and_no_others(self, always):
        problem = dense_problem(heads(), is_causal=True)
        exact, x = problem.expected.value, heads()
        x["key"][0, 600, :, 3], x["value"][1, 600, :, 3] = np.nan, np.nan
        output = np.float64(always(lambda x: quantized(**x, is_causal=True), x))
        assert error(output[:, :600], exact[:, :600]) < MOST_ERROR
        assert np.isnan(output[:, 600:, :, 3]).all()

    def test_vmap_with_shared_keys(self, always):
        x = heads()
        shared = {name: np.stack([x[name][0]] * 2) for name in ("key", "value")}
        mapped = jax.vmap(quantized, (0, None, None))
        actual = always(lambda x: mapped(x["query"], x["key"][0], x["value"][0]), x)
        assert error(actual, dense_problem(x | shared).expected.value) < MOST_ERROR


def choice(shape, dtype="bfloat16", **options):
    rows = jax.ShapeDtypeStruct(shape, dtype)
    return jax_fused.explain(functools.partial(quantized, **options), rows, rows, rows).on("H100")[
        0
    ]


@pytest.mark.extension
class TestChoice:
    @pytest.mark.parametrize("is_causal", [False, True])
    def test_long_sequences_take_it(self, is_causal, hopper):
        assert choice((1, 32768, 12, 128), is_causal=is_causal).backend == "hopper_quantized"

    @pytest.mark.parametrize(
        ("shape", "options", "reason"),
        [
            ((1, 32768, 12, 64), {}, "head sizes"),
            ((64, 512, 12, 128), {}, "so few"),
            ((1, 32768, 12, 128), {"return_max_logit": True}, "greatest logit"),
            ((1, 32768, 12, 128), {"local_window_size": 100}, "so few"),
            ((1, 32768, 12, 128), {"bias": np.zeros((12, 1, 1), np.float32)}, "bias"),
        ],
    )
    def test_it_says_why_others_do_not(self, shape, options, reason, hopper):
        assert reason in choice(shape, **options).refusals["hopper_quantized"]


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_it_has_no_derivative(implementation):
    x = np.ones((1, 8, 2, 16), np.float32)

    def attend(rows, factor=1.0):
        return factor * quantized(x, x, rows, implementation=implementation).sum()

    for differentiate in (jax.grad(attend), jax.jit(jax.jacfwd(attend))):
        with pytest.raises(TypeError, match="quantized=True"):
            differentiate(x)
    assert jax.grad(jax.jit(attend), 1)(x, 2.0) == x.size


def test_the_flag_is_checked():
    x = np.ones((1, 8, 2, 16), np.float32)
    with pytest.raises(TypeError, match="quantized"):
        jax_fused.dot_product_attention(x, x, x, quantized="int8")
