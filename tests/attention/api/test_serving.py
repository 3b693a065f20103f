"""Ragged steps, float8 and latent pages, and rules over pages, on the back end that is the default.

tests/attention/backends/test_serving_kernel.py takes such cases through the serving kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle, serving
from support.arrays import HALF_TYPES, Random, with_nans
from support.lowering import handlers
from support.problem import Mapped, check_tree
from support.serving import FLOAT8, assert_same_bits, case, random_case
from support.strategies import Choices, scaled

import jax_fused
from jax_fused._attention.backends import pagewise

each_layout = pytest.mark.parametrize("ragged", [True, False], ids=["ragged", "padded"])
each_implementation = pytest.mark.parametrize("implementation", [None, "xla"])
LEAST, MOST = -(2**31), 2**31 - 1


def mixed_step(**options):
    """Decoding, a prompt, a paused sequence, a later chunk and an empty sequence."""
    return case([1, 19, 0, 35, 0], [257, 19, 40, 150, 0], **options)


@pytest.mark.parametrize("form", serving.HEAD_FORMS)
@pytest.mark.parametrize("half", [True, False], ids=["half", "float32"])
@pytest.mark.parametrize("seed", range(scaled(1)))
def test_sweep_of_steps(seed, half, form):
    dtype = Choices(seed=f"{seed} {form}").one_of(HALF_TYPES) if half else "float32"
    random_case(seed, dtype, form, budget=100_000).check()


@pytest.mark.parametrize("seed", range(scaled(2)))
def test_sweep_of_the_reference(seed):
    random_case(seed, form="narrow", budget=20_000).check(library=jax_fused.reference)


@each_layout
@each_implementation
def test_all_options_at_once(implementation, ragged):
    mixed_step(
        ragged=ragged,
        heads=6,
        page_size=7,
        float8=True,
        scales="heads",
        rules=("draft_tree", "every_index"),
        is_causal=False,
        local_window_size=(60, 4),
        alibi_slopes=Random().uniform(6, 0, 0.1),
        logits_soft_cap=3.0,
        sinks=Random().normal(6, scale=3),
    ).check(implementation)


@each_layout
def test_the_steps_that_an_accelerator_takes(ragged, monkeypatch):
    """Several tiles then share a turn of the loop, though they need different numbers of blocks."""
    monkeypatch.setattr(pagewise, "_ON_A_CPU", pagewise._ON_AN_ACCELERATOR)
    new, lengths = [1, 70, 0, *[1] * 15, 33], [1100, 600, 9, *range(1, 600, 40), 33]
    case(new, lengths, ragged=ragged, rules=("stripes",), local_window_size=520).check()


def test_two_batch_axes_number_their_sequences_in_order():
    lengths, slopes = [[9, 30, 3], [140, 0, 17]], Random().uniform((2, 3, 4), 0, 0.1)
    rules = ("stripes", "every_index")
    case([[3, 1, 3], [2, 0, 1]], lengths, ragged=False, rules=rules, alibi_slopes=slopes).check()


def test_a_latent_caches_values_may_have_their_own_scale():
    step = mixed_step(latent=True, value_size=5, head_size=13, float8=True, scales="heads")
    step.replace(value_scale=0.25).check()


def test_float64_queries_over_float8_pages():
    mixed_step(dtype="float64", float8=True, scales="scalar").check()


@each_implementation
def test_an_eager_call_with_lists_and_numbers(implementation):
    """Ids on the host are checked, so this also shows that the wild ones count as unused."""
    step = mixed_step(float8=True, scales="heads", local_window_size=20)
    names = ("block_tables", "seq_lengths", "cu_seqlens", "key_scale", "value_scale")
    lists = {name: step.arrays[name].tolist() for name in names}
    check_tree(step.call(step.arrays | lists | {"implementation": implementation}), step.expected)


def test_a_nan_in_a_float8_page_reaches_its_sequence_alone():
    step = case([1, 1], [20, 20], float8=True)
    pages = step.arrays["value_pages"].copy()
    pages[step.arrays["block_tables"][0, 0], 3] = np.nan
    output, _ = jax.jit(step.call)(step.arrays | {"value_pages": pages})
    assert np.isnan(output[0]).all()
    assert np.isfinite(output[1:]).all()


@each_implementation
@pytest.mark.parametrize(
    ("new", "lengths"), [([], []), ([0, 0], [0, 0])], ids=["no-sequences", "no-pages"]
)
def test_a_step_with_nothing_to_do_gives_zeros(new, lengths, implementation):
    case(new, lengths, spare_entries=0, float8=True, scales="heads").check(implementation)


def wild_steps(count, rows=12, pages=9):
    """Offsets, lengths and ids of which about a third are out of range."""
    random = Random()

    def spoiled(x):
        wild = np.int32([LEAST, MOST, -1, -pages, pages, rows + 1, 2**30])
        return np.where(random.mask(x.shape), x, wild[random.integers(x.shape, 0, len(wild) - 1)])

    for _ in range(count):
        ids = random.uniform(pages, 0, 1).argsort().astype("int32")
        yield {
            "block_tables": spoiled(ids.reshape(3, -1)),
            "seq_lengths": spoiled(random.integers(3, 0, 14)),
            "cu_seqlens": spoiled(np.sort(random.integers(4, 0, rows))),
        }


@each_implementation
def test_ids_and_offsets_on_the_device_may_be_anything(implementation):
    random = Random()
    step = serving.Case(
        query=random.normal((12, 4, 16), "bfloat16"),
        key_pages=random.normal((9, 4, 2, 16), FLOAT8),
        value_pages=random.normal((9, 4, 2, 16), FLOAT8),
        return_residual=True,
        implementation=implementation,
    )
    attend = jax.jit(step.call)
    for wild in wild_steps(40):
        check_tree(attend(step.arrays | wild), step.replace(**wild).expected, str(wild))


class TestReproducible:
    @pytest.mark.parametrize(
        "options",
        [
            {"dtype": "float32", "sinks": np.float32([0, 1, 2, 3])},
            {"float8": True, "scales": "heads", "local_window_size": 200},
            {"latent": True, "key_heads": 1, "value_size": 8, "rules": ("distance",)},
        ],
        ids=["float32", "float8", "latent"],
    )
    def test_a_decoded_token_has_the_same_bits_in_any_batch(self, options):
        step = case([40, 1, 1], [300, 700, 5], reproducible=True, spare_entries=30, **options)
        x = {name: array for name, array in step.arrays.items() if name != "cu_seqlens"}
        alone = {
            "query": x["query"][None, 40:41],
            "block_tables": x["block_tables"][1:2, :44],
            "seq_lengths": x["seq_lengths"][1:2],
        }
        attend = jax.jit(step.call)
        for crowded, own in zip(attend(step.arrays), attend(x | alone), strict=True):
            assert np.isfinite(own).all()
            assert_same_bits(crowded[40], own[0, 0])


class TestTransformations:
    @pytest.mark.parametrize("names", [("query",), ("key_scale", "tables")], ids="-".join)
    def test_vmap(self, names):
        step = case([3, 1], [20, 140], float8=True, scales="heads", rules=("distance",))
        Mapped(step, dict.fromkeys(names, 0), size=2).check()

    def test_vmap_over_steps_that_share_a_pool(self):
        step = case([3, 1], [20, 140], spare_rows=0, rules=("every_index",))
        other = {"cu_seqlens": np.int32([0, 1, 3]), "seq_lengths": np.int32([9, 131])}
        both = {name: np.stack([step.arrays[name], x]) for name, x in other.items()}
        Mapped(step, dict.fromkeys(other, 0), 2, step.arrays | both).check()

    def test_layers_under_scan_share_one_flat_pool(self):
        random, layers, pages = Random(), 3, 6
        tables, lengths = np.int32([[4, 0, 2], [1, 5, 3]]), np.int32([11, 6])
        starts = np.int32([0, 1, 7])
        pool = random.normal((layers * pages, 4, 2, 16), FLOAT8)
        each = {
            "first_page": np.arange(layers, dtype="int32") * pages,
            "window": np.int32([2, 2**30, 0]),
            "scale": np.float32([[1, 2], [0.5, 1], [2, 0.25]]),
            "query": random.normal((layers, 8, 4, 16), "bfloat16"),
            "new": random.normal((layers, 8, 2, 16), "bfloat16"),
        }
        step = serving.Case(value_pages=None, value_size=8, rules=(serving.MASKS["traced_window"],))

        def layer(append, attend, pool, x):
            where = {
                "block_tables": tables + x["first_page"],
                "seq_lengths": lengths,
                "cu_seqlens": starts,
            }
            pool = append(pool, x["new"], scale=x["scale"], **where)
            own = {"query": x["query"], "key_pages": pool, "key_scale": x["scale"]}
            return pool, attend(own | where | {"tables": {"window": x["window"]}})

        body = functools.partial(layer, jax_fused.append_pages, step.call)
        written, outputs = jax.jit(functools.partial(jax.lax.scan, body))(pool, each)
        for number, output in enumerate(outputs):
            own = {name: np.asarray(x[number]) for name, x in each.items()}
            pool, expected = layer(
                serving.appended, lambda x: step.replace(**x).expected, pool, own
            )
            expected.check(output)
        assert_same_bits(written, pool)

    def test_what_a_rule_reads_has_no_derivative(self):
        step = case([3, 1], [20, 9], rules=("distance",))

        def loss(tables):
            return step.call(step.arrays | {"tables": tables})[0].sum()

        with pytest.raises(TypeError, match=r"paged_attention.*no derivative"):
            jax.eval_shape(jax.grad(loss), step.arrays["tables"])

    def test_plain_jax_differentiates_ragged_queries(self):
        step = case([3], [20], dtype="float32", return_residual=False, implementation="xla")
        x, cotangent = step.arrays, Random(1).normal((6, 4, 16))

        @jax.jit
        def gradient(query):
            return jax.vjp(lambda query: step.call(x | {"query": query}), query)[1](cotangent)[0]

        names = ("key_pages", "value_pages", "block_tables", "seq_lengths")
        _, pullback = oracle.paged_attention(x["query"][None, :3], *(x[name] for name in names))
        actual = np.asarray(gradient(x["query"]))
        pullback(cotangent[None, :3])["query"].check(actual[None, :3])
        assert not actual[3:].any()


@pytest.mark.parametrize("stored", ["bfloat16", FLOAT8])
def test_memory_follows_neither_the_tables_width_nor_the_pool(stored):
    def temporary_bytes(width, count):
        def attend(query, pages, tables, lengths, starts):
            return jax_fused.paged_attention(
                query, pages, pages, tables, lengths, cu_seqlens=starts
            )

        shapes = (
            ((32, 8, 64), "bfloat16" if stored == FLOAT8 else stored),
            ((count, 64, 2, 64), stored),
            *((shape, "int32") for shape in ((4, width), (4,), (5,))),
        )
        # This is about the pagewise back end. test_serving_kernel.py bounds the kernels' workspace.
        cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
        lowered = jax.jit(attend).lower(*(jax.ShapeDtypeStruct(*x, sharding=cpu) for x in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # The large pool takes at least 128 MiB, and so would the pages that the wide table names.
    assert temporary_bytes(4096, 16384) <= temporary_bytes(16, 64) + 2**20


@pytest.mark.parametrize(
    "options",
    [
        {"ragged": True},
        {"float8": True, "head_size": 16},
        {"scales": "scalar"},
        {"latent": True, "head_size": 16, "value_size": 8},
        {"reproducible": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_by_default_a_gpu_takes_a_serving_kernel(options, hopper, recwarn):
    step = case([1, 1], [20, 9], **{"ragged": False} | options)
    assert handlers(step.call, step.arrays) == ["hopper_serving"]
    assert not recwarn.list


def check_append(pages, new, **arguments):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        written = jax.jit(jax_fused.append_pages)(pages, new, **arguments)
    assert_same_bits(written, serving.appended(pages, new, **arguments))
    return np.asarray(written)


def quantised(values, dtype, **scale):
    """Writes a vector as one token, which is held to the oracle, and reads it back."""
    where = {"block_tables": np.int32([0]), "seq_lengths": np.int32(1)}
    pages = np.zeros((1, 1, 1, len(values)), dtype)
    return check_append(pages, values[None, None], **where, **scale).astype(np.float64).ravel()


@pytest.fixture
def exact_division():
    """A GPU's quotient may be off in its last bits, so the other tests scale by powers of two."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


class TestAppend:
    @each_layout
    @pytest.mark.parametrize(
        ("dtype", "stored", "scale"),
        [
            ("bfloat16", "bfloat16", None),
            ("float16", FLOAT8, None),
            ("bfloat16", FLOAT8, np.float32([2**-8, -0.5])),
            ("float32", "float16", np.float32(4)),
            (FLOAT8, FLOAT8, None),
            (FLOAT8, FLOAT8, np.float32(8)),
        ],
    )
    def test_a_mixed_step(self, dtype, stored, scale, ragged):
        x = mixed_step(ragged=ragged, heads=2, page_size=7, dtype=dtype).arrays
        new, pages = x.pop("query"), Random().normal(x.pop("key_pages").shape, stored)
        del x["value_pages"]
        written = check_append(pages, new, scale=scale, **x)
        assert (written != pages).any((2, 3)).sum() == 1 + 19 + 35

    @pytest.mark.parametrize("stored", ["bfloat16", FLOAT8])
    def test_wild_ids_and_offsets_never_reach_another_page(self, stored):
        pages, new = np.zeros((9, 4, 2, 3), stored), Random().uniform((12, 2, 3), 1, 9, "bfloat16")
        tokens = 0
        for wild in wild_steps(100):
            is_written = check_append(pages, new, **wild).astype(bool).any((2, 3))
            assert set(np.nonzero(is_written)[0]) <= set(wild["block_tables"].ravel())
            tokens += is_written.sum()
        assert tokens > 100

    def test_float8_rounds_once_to_the_nearest_and_ties_to_even(self):
        every = np.arange(127, dtype=np.uint8).view(FLOAT8).astype(np.float32)
        ties = (every[:-1] + every[1:]) / 2
        below, above = (np.nextafter(ties, np.float32(end)) for end in (0, np.inf))
        even = np.where(np.arange(126) % 2, every[1:], every[:-1])
        given, wanted = np.r_[every, below, above, ties], np.r_[every, every[:-1], every[1:], even]
        assert np.array_equal(quantised(np.r_[given, -given], FLOAT8), np.r_[wanted, -wanted])

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    @pytest.mark.usefixtures("exact_division")
    def test_every_half_precision_number_is_divided_in_float32(self, dtype):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore"):
            quantised(every, FLOAT8, scale=np.float32(0.3))

    @pytest.mark.usefixtures("exact_division")
    def test_a_constant_scale_divides_too(self):
        """In float32 pages, a product with its reciprocal would show."""
        pages, new = zeros(1, 64, 2, 8, dtype="float32"), Random().normal((64, 2, 8))
        written = jax.jit(lambda new: jax_fused.append_pages(pages, new, [0], 64, scale=0.3))(new)
        assert_same_bits(written[0], new / np.float32(0.3))

    @pytest.mark.parametrize("stored", [FLOAT8, "float16", "bfloat16", "float32"])
    def test_saturates_only_what_is_finite(self, stored):
        most = float(jnp.finfo(stored).max)
        values = np.float32([3e38, -3e38, np.inf, -np.inf, np.nan, 1])
        infinity = np.nan if stored == FLOAT8 else np.inf
        expected = [most, -most, infinity, -infinity, np.nan, 4]
        np.testing.assert_array_equal(quantised(values, stored, scale=np.float32(0.25)), expected)

    def test_a_head_of_zeros_may_be_scaled_by_its_own_greatest_entry(self):
        @jax.jit
        def write(new):
            scale = abs(new).max((0, 2)) / 448
            return jax_fused.append_pages(zeros(1, 1, 2, 2), new, [0], 1, scale=scale)

        written = write(np.float32([[[0, 0], [-7, 3.5]]]))
        assert_same_bits(written, np.array([[[[0, 0], [-448, 224]]]], FLOAT8))

    def test_vmap_over_float8_pools(self):
        random, where = Random(), {"block_tables": np.int32([[2, 0]]), "seq_lengths": np.int32([6])}
        pools, new = random.normal((2, 3, 4, 2, 3), FLOAT8), random.normal((2, 5, 2, 3))
        starts, scales = np.int32([[0, 4], [0, 1]]), np.float32([0.5, 0.125])

        def write(append, pages, new, starts, scale):
            return append(pages, new, cu_seqlens=starts, scale=scale, **where)

        arrays = pools, new, starts, scales
        written = jax.jit(jax.vmap(functools.partial(write, jax_fused.append_pages)))(*arrays)
        expected = [write(serving.appended, *x) for x in zip(*arrays, strict=True)]
        assert_same_bits(written, np.stack(expected))

    def test_the_gradient_through_float8_is_that_of_the_division(self):
        pages = np.zeros((2, 4, 1, 2), FLOAT8)
        new = with_nans(np.float32([[[1, 1000]]] * 3), np.arange(3)[:, None, None] == 2)

        def total(new):
            written = jax_fused.append_pages(pages, new, [[1]], [2], cu_seqlens=[0, 2], scale=0.5)
            return written.astype("float32").sum()

        np.testing.assert_array_equal(jax.jit(jax.grad(total))(new)[:, 0], [[2, 0], [2, 0], [0, 0]])


def zeros(*shape, dtype=FLOAT8):
    return np.zeros(shape, dtype)


# Each has the arguments to change, of which the message must name the first, and more of its words.
BAD_STEPS = [
    ({"cu_seqlens": [1, 3, 4]}, ValueError, "start at 0"),
    ({"cu_seqlens": [0, 4, 3]}, ValueError, "never decrease"),
    ({"cu_seqlens": [0, 3, 6]}, ValueError, "[0, 5], got 6"),
    ({"cu_seqlens": [0.0, 3.0, 4.0]}, TypeError, "integer"),
    ({"cu_seqlens": [[0, 3, 4]]}, ValueError, "[B + 1]"),
    ({"cu_seqlens": [0, 3]}, ValueError, "block_tables"),
    ({"query_seq_lengths": [3, 1]}, ValueError, "cu_seqlens"),
    ({"seq_lengths": [2, 4]}, ValueError, "3, got 2"),
    ({"seq_lengths": [9, 4]}, ValueError, "[0, 8], got 9"),
    ({"seq_lengths": [6, 4, 4]}, ValueError, "(3,)"),
    ({"block_tables": [[0, 3], [2, -1]]}, ValueError, "[0, 2], got 3"),
    ({"block_tables": [[0, 1], [-1, 2]]}, ValueError, "[0, 2], got -1"),
]
BAD_READS = [
    ({"query": zeros(1, 5, 4, 8, dtype="bfloat16")}, ValueError, "[total, N, H]"),
    ({"query": zeros(5, 4, 8)}, TypeError, FLOAT8),
    ({"key_pages": zeros(3, 4, 2, 8, dtype="float8_e5m2")}, TypeError, "float8_e5m2"),
    ({"key_pages": zeros(3, 4, 2, 8, dtype="float16")}, TypeError, f"bfloat16, or be {FLOAT8}"),
    ({"value_pages": zeros(3, 4, 2, 8, dtype="bfloat16")}, TypeError, "dtype of key_pages"),
    ({"value_pages": None}, TypeError, "value_size"),
    ({"value_size": 4}, ValueError, "value_pages must be None"),
    ({"value_size": 0, "value_pages": None}, ValueError, "[1, 8]"),
    ({"value_size": 9, "value_pages": None}, ValueError, "[1, 8]"),
    ({"value_size": 4.0, "value_pages": None}, TypeError, "Python int"),
    ({"key_scale": np.ones(4)}, ValueError, "[K] = (2,) or [pages, page_size, K, 1]"),
    ({"key_scale": 1e300}, ValueError, "finite in float32"),
    ({"value_scale": np.ones((2, 1))}, ValueError, "got (2, 1)"),
    ({"value_scale": True}, TypeError, "bool"),
    ({"alibi_slopes": np.ones((2, 4))}, ValueError, "(2, 4)"),
    ({"is_causal": None}, TypeError, "bool"),
    ({"reproducible": "yes"}, TypeError, "bool"),
    ({"mask_mod": lambda i, j: j <= i}, TypeError, "4 arguments"),
    ({"score_mod": 1.0}, TypeError, "function"),
]
BAD_WRITES = [
    ({"new": zeros(1, 5, 2, 8, dtype="bfloat16")}, ValueError, "[total, K, H]"),
    ({"new": zeros(5, 1, 8, dtype="bfloat16")}, ValueError, "(3, 4, 2, 8)"),
    ({"new": zeros(5, 2, 8, dtype="int8")}, TypeError, "int8"),
    ({"pages": zeros(3, 4, 2, 8, dtype="int8")}, TypeError, "int8"),
    ({"pages": zeros(3, 4, 2, 8, dtype="float16")}, TypeError, f"bfloat16, or be {FLOAT8}"),
    ({"scale": np.ones(8)}, ValueError, "[K] = (2,) or [*B, T, K, 1] = (5, 2, 1)"),
    ({"scale": [1.0, 0.0]}, ValueError, "zero"),
    ({"scale": 1e-40}, ValueError, "zero"),
    ({"scale": np.nan}, ValueError, "finite"),
]


@pytest.mark.parametrize(
    ("function", "changes", "error", "words"),
    [
        pytest.param(function, *fault, id=f"{function}-{next(iter(fault[0]))}")
        for function, faults in (("paged_attention", BAD_READS), ("append_pages", BAD_WRITES))
        for fault in BAD_STEPS + faults
    ],
)
def test_bad_input_is_named(function, changes, error, words):
    pages, rows = zeros(3, 4, 2, 8), zeros(5, 2, 8, dtype="bfloat16")
    good = {"block_tables": [[0, 1], [2, -1]], "seq_lengths": [6, 4], "cu_seqlens": [0, 3, 4]}
    if function == "append_pages":
        good |= {"pages": pages, "new": rows}
    else:
        good |= {"query": rows.repeat(2, 1), "key_pages": pages, "value_pages": pages}
    call = functools.partial(getattr(jax_fused, function), **good)
    jax.eval_shape(call)
    with pytest.raises(error, match=rf"\b{next(iter(changes))}\b") as caught:
        jax.eval_shape(lambda: call(**changes))
    assert words in str(caught.value)
