"""A scale for each token, pools whose heads come first, and several pools in one append."""

import functools

import jax
import numpy as np
import pytest
from support import serving
from support.arrays import Random
from support.lowering import handlers, launches
from support.problem import Mapped
from support.serving import FLOAT8, assert_same_bits, case

import jax_fused

each_implementation = pytest.mark.parametrize("implementation", [None, "xla"])
each_order = pytest.mark.parametrize("heads_first", [False, True])
each_library = pytest.mark.parametrize(
    "library", [jax_fused, jax_fused.reference], ids=["fused", "reference"]
)


def scaled_step(**options):
    options = {"float8": True, "scales": "tokens"} | options
    return case([1, 19, 0, 3], [257, 19, 40, 150], **options)


class TestReading:
    @each_order
    @each_implementation
    @pytest.mark.parametrize("ragged", [True, False])
    def test_a_scale_for_each_token(self, ragged, implementation, heads_first):
        scaled_step(ragged=ragged, heads_first=heads_first).check(implementation)

    @pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-7), ("float16", 2**-10)])
    def test_scales_that_are_no_powers_of_two(self, dtype, tolerance):
        step = scaled_step(dtype=dtype, head_size=128)
        factors = Random().uniform(step.arrays["key_scale"].shape, 0.7, 1.4)
        step = step.replace(**{x: step.arrays[x] * factors for x in ("key_scale", "value_scale")})
        output, expected = np.float64(jax.jit(step.call)(step.arrays)[0]), step.expected[0].value
        assert np.linalg.norm(output - expected) < tolerance * np.linalg.norm(expected)

    @pytest.mark.parametrize("latent", [False, True])
    @pytest.mark.parametrize("other", [None, 0.04], ids=["alone", "beside-a-scalar"])
    @pytest.mark.parametrize("name", ["key_scale", "value_scale"])
    def test_one_pool_of_scales(self, name, other, latent):
        step = scaled_step(latent=latent, value_size=16, scale=0.01)
        scales = {"key_scale": other, "value_scale": other, name: step.arrays["key_scale"]}
        step.replace(**scales).check()

    def test_pages_of_any_type_take_them(self):
        scaled_step(float8=False, dtype="float32").check()

    @each_order
    @pytest.mark.parametrize("latent", [False, True])
    @pytest.mark.usefixtures("each_kernel")
    def test_lists(self, latent, heads_first):
        step = scaled_step(latent=latent, head_size=64, value_size=64, heads_first=heads_first)
        lists = Random().uniform((26, 1, 260), 0, 1).argsort()[..., :70].astype("int32")
        step.replace(key_indices=lists).check()

    @pytest.mark.usefixtures("each_kernel")
    @pytest.mark.parametrize(("page_size", "size"), [(16, 128), (5, 64), (16, 20)])
    def test_a_small_step_with_heads_first(self, page_size, size):
        options = {"page_size": page_size, "head_size": size, "heads_first": True}
        case(1, [900, 3, 77], ragged=False, **options).check()

    @pytest.mark.parametrize("names", [("key_pages", "key_scale"), ("value_scale",)], ids="-".join)
    def test_vmap(self, names):
        step = scaled_step(heads_first=True)
        both = {
            name: np.stack([step.arrays[name], step.arrays[name][..., ::-1, :]]) for name in names
        }
        Mapped(step, dict.fromkeys(names, 0), 2, step.arrays | both).check()

    @each_order
    @pytest.mark.parametrize("layer", [1, -1, 3])
    def test_every_pool_has_the_layers(self, layer, heads_first):
        step = scaled_step()
        pools = {
            name: np.stack([np.zeros_like(pool), pool, np.zeros_like(pool)])
            for name, pool in step.arrays.items()
            if name in serving.POOLS
        }
        pools = {name: x.swapaxes(2, 3) if heads_first else x for name, x in pools.items()}
        attend = functools.partial(jax_fused.paged_attention, heads_first=heads_first)
        output = jax.jit(attend)(**step.arrays | pools, layer=layer)
        if layer == 1:
            step.expected[0].check(output)
        else:
            assert np.isnan(output[:23]).all()

    @pytest.mark.usefixtures("hopper")
    @pytest.mark.parametrize("options", [{"float8": True, "scales": "tokens"}, {}])
    def test_the_kernel_reads_such_pools_where_they_lie(self, options):
        x = case(1, [40, 9], ragged=False, key_heads=2, **options).arrays
        x |= {name: x[name].swapaxes(1, 2) for name in serving.POOLS if name in x}
        attend = functools.partial(jax_fused.paged_attention, heads_first=True)
        (launch,) = launches(lambda x: attend(**x), x)
        assert launch.operands["key"][-4:] == x["key_pages"].shape
        assert "offset" not in launch.operands

    @pytest.mark.usefixtures("hopper")
    def test_a_refusal_says_why(self):
        step = scaled_step(float8=False, implementation="cuda")
        with pytest.raises(ValueError, match="for each token with float8 pages, not bfloat16"):
            handlers(step.call, step.arrays)

    @each_order
    @pytest.mark.parametrize("name", ["key_scale", "value_scale"])
    def test_a_pool_of_the_wrong_shape_is_named(self, name, heads_first):
        step = scaled_step(heads_first=heads_first)
        layout = "K, page_size" if heads_first else "page_size, K"
        with pytest.raises(ValueError, match=rf"{name} .*\[pages, {layout}, 1\]"):
            step.call(step.arrays | {name: step.arrays[name][1:]})


def several_pools(ragged, sizes=((2, 16), (2, 32), (2, 1), (1, 5))):
    """Quantised keys and values, a pool of scales, and a pool with other heads."""
    random, x = Random(), case([1, 9, 0, 3], [40, 9, 7, 150], ragged=ragged, page_size=5).arrays
    rows, pages = x["query"].shape[:-2], x["key_pages"].shape[:2]
    types = [(FLOAT8, "bfloat16"), ("float16", "float32"), *[("float32", "float32")] * len(sizes)]
    pools, new = zip(
        *(
            (random.normal((*pages, *size), stored), random.normal((*rows, *size), given))
            for size, (stored, given) in zip(sizes, types, strict=False)
        ),
        strict=True,
    )
    each_token = np.float32(2.0 ** random.integers((*rows, 2, 1), -9, 2))
    scales = (each_token, np.float32([0.5, 2**-16]), *[None] * (len(sizes) - 2))
    names = {"block_tables", "seq_lengths", "cu_seqlens", "query_seq_lengths"}
    return pools, new, scales, {name: x[name] for name in names & set(x)}


def check_several(pools, new, scales, places, heads_first=False, library=jax_fused):
    def swapped(pool):
        return pool.swapaxes(1, 2) if heads_first else pool

    append = functools.partial(library.append_pages, heads_first=heads_first)
    written = jax.jit(append)(tuple(map(swapped, pools)), new, scale=scales, **places)
    assert isinstance(written, tuple)
    for actual, pool, rows, scale in zip(written, pools, new, scales, strict=True):
        assert_same_bits(swapped(actual), serving.appended(pool, rows, scale=scale, **places))


class TestAppending:
    @each_order
    @each_library
    @pytest.mark.parametrize("ragged", [True, False])
    def test_several_pools(self, ragged, library, heads_first):
        check_several(*several_pools(ragged), heads_first, library)

    def test_more_pools_than_one_launch_takes(self):
        check_several(*several_pools(False, [(2, 8)] * 10))

    @each_order
    @pytest.mark.parametrize("layer", [1, -1, 2])
    def test_layers(self, layer, heads_first):
        (pool, *_), (new, *_), _, places = several_pools(True)
        expected = np.stack([pool, serving.appended(pool, new, **places) if layer == 1 else pool])
        pools = np.stack([pool, pool])
        if heads_first:
            pools, expected = pools.swapaxes(2, 3), expected.swapaxes(2, 3)
        append = functools.partial(jax_fused.append_pages, heads_first=heads_first)
        assert_same_bits(jax.jit(append)(pools, new, layer=layer, **places), expected)

    def test_every_half_precision_number_is_rounded_to_the_nearest_float8(self):
        new = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 64, 8, 128)
        pool, places = np.zeros((1, 64, 8, 128), FLOAT8), (np.int32([[0]]), np.int32([64]))
        written = jax.jit(jax_fused.append_pages)(pool, new, *places)
        assert_same_bits(written, serving.appended(pool, new, *places))

    def test_vmap_over_the_rows_alone(self):
        (pool, *_), (new, *_), _, places = several_pools(False)
        both = np.stack([new, -new])
        written = jax.jit(jax.vmap(lambda new: jax_fused.append_pages(pool, new, **places)))(both)
        assert_same_bits(written, np.stack([serving.appended(pool, x, **places) for x in both]))

    @pytest.mark.usefixtures("hopper")
    def test_pools_with_equally_many_heads_take_one_launch(self):
        pools, new, scales, places = several_pools(True)

        def append(pools, new, scales):
            return jax_fused.append_pages(pools, new, scale=scales, **places)

        assert handlers(append, pools[:3], new[:3], scales[:3]) == ["append_pages"]
        assert handlers(append, pools, new, scales) == ["append_pages"] * 2

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda x: {"pages": ()}, "pages must hold at least one"),
            (lambda x: {"new": x["new"][0]}, "new must be a tuple .* 2 pools in pages, got nd"),
            (lambda x: {"scale": (1.0,)}, "scale must be a tuple .* got 1 entries"),
            (lambda x: {"scale": (1.0, np.ones((16, 2)))}, r"scale\[1\] .*\[\*B, T, K, 1\]"),
            (lambda x: {"new": x["new"][::-1]}, r"new\[0\] must be .* of pages\[0\]"),
            (lambda x: {"new": (x["new"][0], x["new"][1][1:])}, r"new\[1\] must have the tokens"),
            (lambda x: {"pages": (x["pages"][0], x["pages"][1][1:])}, r"pages\[1\] must have"),
            (lambda x: {"heads_first": True}, r"\[pages, K, page_size, H\]"),
        ],
    )
    def test_bad_input_is_named(self, change, message):
        pools, new, _, places = several_pools(True)
        x = {"pages": pools[:2], "new": new[:2], "scale": 2.0}
        with pytest.raises(ValueError, match=message):
            jax_fused.append_pages(**x | change(x), **places)
