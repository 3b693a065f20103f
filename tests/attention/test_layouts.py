"""Heads that come first or lie in one projection: with each option, on meshes, and with no copy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import layouts, meshes
from support.arrays import Random
from support.layouts import LAYOUTS, angles, assert_near, trained
from support.lowering import launches, lowered_text
from support.strategies import attention_problem

import jax_fused

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
LISTS = Random(5).integers((2, 300, 2, 40), -1, 299)
TABLE = Random(6).normal((4, 600))
OPTIONS = {
    "terms": {
        "sinks": np.float32([1, 0, -1, 3]),
        "alibi_slopes": np.float32([0.01, 0.1, 0, 1e-3]),
        "return_max_logit": True,
    },
    "dropout": {"dropout_rate": 0.25, "dropout_rng": np.uint32([1, 2]), "reproducible": True},
    "scale": {"scale": np.array(0.1, np.float32), "logits_soft_cap": 9.0},
    "rules": {
        "mask_mod": lambda b, h, i, j: (i - j) % 7 != h,
        "score_mod": lambda s, b, h, i, j: s + jnp.asarray(TABLE)[h, i - j + 300],
    },
    "lists": {"key_indices": LISTS, "return_key_weights": True},
    "table beyond": {
        "query_offset": np.int32([0, 100]),
        "mask_mod": jax_fused.mods.blocks(np.ones((3, 3), bool), 100),
    },
}


def problem_for(length=300, size=64, dtype="float16", **options):
    return attention_problem(
        Random(), (2, length, 4, size), (2, length, 2, size), dtype, return_residual=True, **options
    )


@each_layout
@pytest.mark.parametrize("option", OPTIONS)
def test_options_give_what_they_give_in_the_default_layout(layout, option):
    """Other tests hold that to the oracle."""
    problem = problem_for()
    options = OPTIONS[option] | {"return_residual": True}
    floats = {
        name: own for name, own in options.items() if getattr(own, "dtype", None) == np.float32
    }
    others = {
        name: jnp.asarray(own) if isinstance(own, np.ndarray) else own
        for name, own in options.items()
        if name not in floats
    }

    def step(attend):
        def loss(x):
            results = attend(**x, **others)
            return sum(jnp.nansum(jnp.sin(own.astype(jnp.float32))) for own in results[:2]), results

        gradients, results = jax.jit(jax.grad(loss, has_aux=True))(problem.arrays | floats)
        return jax.tree.map(
            lambda x: np.nan_to_num(np.float32(x), nan=7, neginf=-7), (results, gradients)
        )

    assert_near(
        step(functools.partial(layouts.attend_in, layout)),
        step(jax_fused.dot_product_attention),
        2e-3,
    )


@pytest.mark.gpu
@each_layout
@pytest.mark.parametrize("kernel", ["large_tiles", "portable"])
def test_split_keys_and_chunks(request, layout, kernel, force_chunks, force_splits):
    request.getfixturevalue(kernel)
    force_chunks(2, 2), force_splits(3)
    problem = problem_for(500, 40, is_causal=True)
    problem.check(layouts.through(layout, problem))


@pytest.mark.gpu
@each_layout
@pytest.mark.parametrize(("length", "size"), [(100, 64), (200, 512)])
def test_one_tile_of_keys_and_pairs_of_blocks(large_tiles, layout, length, size):
    problem = problem_for(length, size)
    problem.check(layouts.through(layout, problem))


@each_layout
def test_heads_that_need_padding(layout):
    problem = problem_for(70, 26)
    problem.check(layouts.through(layout, problem))


def test_latent_heads_first():
    problem = problem_for(70, 48)
    query, key = problem.arrays["query"], problem.arrays["key"]
    expected = problem.replace(value=key[..., :32]).expected[0]
    expected.check(layouts.attend_in("heads_first", query, key, None, value_size=32))


def test_wrong_shapes_name_the_layout():
    x = np.ones((2, 4, 10, 8), "f")
    with pytest.raises(ValueError, match=r"key must be \[\*B, K, S, H\]"):
        jax_fused.dot_product_attention(x, x[..., :4], x, heads_first=True)
    with pytest.raises(ValueError, match=r"got 3 in \(2, 3, 10, 8\), whose heads come first"):
        jax_fused.dot_product_attention(x, x[:, :3], x[:, :3], heads_first=True)


def stored_call(layout, queries=2048, dtype="bfloat16", **options):
    """A function of arrays that have the layout already, and those arrays' shapes."""
    if layout == "heads_first":
        shapes = [(4, 16, queries, 128), *[(4, 4, 2048, 128)] * 2]
        attend = functools.partial(jax_fused.dot_product_attention, heads_first=True, **options)
    else:
        shapes = [(4, 2048, 24, 128), (128,), (2048, 64)]

        def attend(qkv, weight, cos):
            rope = jax.lax.stop_gradient((cos, cos))
            return jax_fused.qkv_attention(
                qkv,
                4,
                grouped=layout == "grouped",
                rope=rope,
                norm_weights=(weight, weight),
                **options,
            )

    return attend, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def largest_copy(text):
    moves = re.findall(
        r"stablehlo.(?:slice|transpose|concatenate|pad) .*tensor<([\dx]+)x\w+>\n", text
    )
    return max((np.prod(list(map(int, sizes.split("x")))) for sizes in moves), default=0)


@pytest.mark.extension
@pytest.mark.usefixtures("uncompiled")
@each_layout
@pytest.mark.parametrize("card", ["9.0", "8.0"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "is_causal": True,
            "alibi_slopes": jnp.ones(16),
            "sinks": jnp.ones(16),
            "reproducible": True,
        },
        {"bias": np.zeros((2048, 2048), "f"), "segment_ids": np.zeros(2048, "i")},
        {"mask_mod": lambda b, h, i, j: (i // 3 + j // 5) % 7 + i % 11 < j % 13 + 9},
    ],
    ids=lambda options: "-".join(options),
)
def test_nothing_large_is_copied(lower_for, card, layout, options):
    lower_for(card)
    attend, shapes = stored_call(layout, **options)
    text = lowered_text(jax.grad(lambda *x: attend(*x).astype(jnp.float32).sum(), (0, 1)), *shapes)
    assert "_backward" in text
    assert largest_copy(text) <= (2048**2 if "bias" in options else 2**20)


@pytest.mark.extension
@pytest.mark.usefixtures("hopper", "uncompiled")
@pytest.mark.parametrize("lists", [None, np.zeros((1, 1, 64), "i")])
def test_a_cache_whose_heads_come_first_is_read_in_place(lists):
    attend, shapes = stored_call("heads_first", 1, key_indices=lists)
    (launch,) = launches(attend, *shapes)
    assert launch.operands["key"] == shapes[1].shape


SPECS = {
    "heads_first": ([P("b", "n")] * 3, P("b", "n")),
    "projection": ([P(("b", "n")), P(), P()], P(("b", "n"))),
    "grouped": ([P("b", None, "n"), P(), P()], P("b", None, "n")),
}


@each_layout
@pytest.mark.parametrize("mode", [meshes.AUTO, meshes.EXPLICIT])
@pytest.mark.parametrize("devices", ["here", pytest.param("absent", marks=pytest.mark.absent_gpus)])
def test_batch_and_heads_split_with_no_gather(layout, mode, devices):
    mesh = meshes.make_mesh(mode, devices=devices == "absent" and meshes.absent_gpus(90))
    attend, shapes = stored_call(layout, is_causal=True)
    specs, of_output = SPECS[layout]
    step, specs = trained(attend), [of_output, *specs]
    shapes = [jax.eval_shape(attend, *shapes), *shapes]
    text = jax.jit(step).lower(*meshes.shapes_on(shapes, specs, mesh)).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert ("jax_fused_hopper_backward" in text) == (devices == "absent")


@pytest.mark.parametrize("mode", [meshes.AUTO, meshes.EXPLICIT])
@pytest.mark.parametrize(("grouped", "key_heads"), [(True, 4), (True, 2), (True, 1), (False, 4)])
def test_a_projection_whose_heads_are_split(mode, grouped, key_heads):
    """Four devices share the heads, whether or not the groups allow that. So does a bias."""
    random, heads = Random(), 12 - 2 * key_heads if key_heads > 1 else 2
    arguments = [
        random.normal((2, 20, heads, 8)),
        random.normal((2, 20, heads + 2 * key_heads, 8)),
        (random.uniform((heads, 8), 0.5, 2), random.uniform((8,), 0.5, 2)),
        angles(random, 2, 20, 4),
        random.normal((heads, 20, 20)),
    ]
    step = trained(
        lambda x, w, r, b: jax_fused.qkv_attention(
            x, key_heads, grouped=grouped, norm_weights=w, rope=r, bias=b
        )
    )
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(step)(*arguments)
    mesh = meshes.make_mesh(mode, (2, 4), devices=jax.devices("cpu"))
    of_heads = "n" if heads % 4 == 0 else None
    specs = [
        P("b", None, of_heads if grouped and key_heads == 4 else None),
        P("b", None, "n"),
        P(),
        P("b"),
        P(of_heads),
    ]
    assert_near(jax.jit(step)(*meshes.place(arguments, specs, mesh)), expected, 1e-5)


def test_queries_that_come_after_their_heads_may_be_split_along_the_sequence():
    problem = problem_for(256, 8, "float32", is_causal=True)
    mesh = meshes.make_mesh(meshes.AUTO, (2,), ("t",), jax.devices("cpu"))
    query, key, value = (problem.arrays[name].swapaxes(1, 2) for name in layouts.HEADS)
    attend = jax.jit(
        functools.partial(jax_fused.dot_product_attention, heads_first=True, is_causal=True)
    )
    output = attend(meshes.place(query, P(None, None, "t"), mesh), key, value)
    assert output.sharding.spec == P(None, None, "t")
    problem.expected[0].check(output.swapaxes(1, 2))
