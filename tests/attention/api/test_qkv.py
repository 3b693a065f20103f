"""`qkv_attention` with a norm and a rotation, against a dense formula in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_policies
from support import layouts
from support.arrays import Random
from support.layouts import angles, assert_near, in_float64, trained
from support.lowering import handlers

import jax_fused

TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 3e-3}


def formula(qkv, rope, weights, *, key_heads, grouped=False, visible=None, scale=None, **turn):
    *leading, total, size = qkv.shape
    members = qkv.reshape(*leading, key_heads if grouped else 1, -1, size)
    each = 1 if grouped else key_heads
    query, key, value = (
        x.reshape(*leading, -1, size)
        for x in jnp.split(members, [members.shape[-2] - 2 * each, members.shape[-2] - each], -2)
    )
    query, key = (
        layouts.norm_rope(x, rope, weight, xp=jnp, **turn)
        for x, weight in zip((query, key), weights or (None, None), strict=True)
    )
    key, value = (x.repeat(total // key_heads - 2, -2) for x in (key, value))
    scores = jnp.einsum("...tnh,...snh->...nts", query, key) * (
        size**-0.5 if scale is None else scale
    )
    visible = np.tri(leading[-1], dtype=bool) if visible is None else visible
    return jnp.einsum("...nts,...snh->...tnh", jax.nn.softmax(scores, where=visible), value)


def ours(qkv, rope, weights, *, key_heads, **options):
    return jax_fused.qkv_attention(
        qkv, key_heads, rope=rope, norm_weights=weights, **{"is_causal": True} | options
    )


def arguments_for(
    leading=(2, 40), heads=4, key_heads=2, size=16, dtype="float32", pairs=None, by_head=False
):
    random = Random()
    rows = [(count,) * by_head for count in (heads, key_heads)]
    return (
        random.normal((*leading, heads, size), dtype),
        random.normal((*leading, heads + 2 * key_heads, size), dtype),
        angles(random, leading[-1], pairs or size // 2),
        tuple(random.uniform((*own, size), 0.5, 1.5) for own in rows),
    )


def both(transform, *arguments, tolerance=3e-3, **options):
    options = {"key_heads": 2} | options
    actual = jax.jit(transform(functools.partial(ours, **options)))(*arguments)
    options.pop("implementation", None)
    assert_near(
        actual, in_float64(transform(functools.partial(formula, **options)), *arguments), tolerance
    )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {"leading": (2, 300), "heads": 8, "size": 128, "dtype": "bfloat16"},
        {
            "leading": (2, 1, 150),
            "heads": 2,
            "size": 64,
            "dtype": "float16",
            "pairs": 8,
            "by_head": True,
        },
        {"leading": (3, 20), "heads": 6, "size": 26, "dtype": "float16", "by_head": True},
        {"leading": (90,), "size": 40},
    ],
    ids=str,
)
def test_norm_and_rotation(each_kernel, sizes, grouped):
    tolerance = TOLERANCES[sizes.get("dtype", "float32")]
    both(
        trained, *arguments_for(**sizes), grouped=grouped, interleaved=grouped, tolerance=tolerance
    )


@pytest.mark.parametrize("left_out", [2, 3])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_either_alone(left_out, implementation):
    arguments = list(arguments_for())
    arguments[left_out] = None
    both(trained, *arguments, implementation=implementation)


def test_forward_mode():
    _, *primals = arguments_for(dtype="float16")
    tangents = jax.tree.map(Random(1).like, primals)
    both(lambda f: lambda x, t: jax.jvp(f, x, t), primals, tangents, grouped=True)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_second_derivatives(outer):
    _, qkv, rope, weights = arguments_for((1, 12), size=8)

    def curvature(function):
        slope = jax.grad(lambda x, w: jnp.sin(function(x, rope, w)).sum(), (0, 1))
        return outer(lambda w, x: sum((own**2).sum() for own in jax.tree.leaves(slope(x, w))))

    both(curvature, weights, qkv, tolerance=1e-2)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap(in_axes):
    cotangent, *arguments = arguments_for()
    mapped = [
        own if axis is None else jax.tree.map(lambda x: np.stack([x, x / 2]), own)
        for own, axis in zip(arguments, in_axes, strict=True)
    ]
    both(lambda f: jax.vmap(trained(f), (None, *in_axes)), cotangent, *mapped)


def test_a_scale_with_a_gradient():
    cotangent, *arguments = arguments_for(dtype="float16")
    both(lambda f: trained(lambda s, *x: f(*x, scale=s)), cotangent, np.float32(0.2), *arguments)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_packed_sequences_whose_padding_is_nan(implementation):
    cotangent, qkv, rope, weights = arguments_for((200,), size=64, dtype="float16")
    ids = np.repeat([0, 1, 2], [50, 120, 30])
    visible = (ids[:, None] == ids) & np.tri(200, dtype=bool) & (ids < 2)
    expected = in_float64(
        trained(functools.partial(formula, key_heads=2, visible=visible)),
        cotangent,
        qkv,
        rope,
        weights,
    )
    qkv[170:] = np.nan
    attend = functools.partial(
        ours, key_heads=2, cu_seqlens=np.int32([0, 50, 50, 170]), implementation=implementation
    )
    assert_near(jax.jit(trained(attend))(cotangent, qkv, rope, weights), expected, 3e-3)


@pytest.mark.extension
def test_a_checkpoint_makes_only_the_norm_and_rotation_again(hopper):
    policy = checkpoint_policies.save_only_these_names("attention_output", "attention_residual")
    attend = jax.checkpoint(functools.partial(ours, key_heads=2), policy=policy)
    found = handlers(trained(attend), *arguments_for((8, 512), 16, size=128, dtype="bfloat16"))
    assert found == [
        "norm_rope_forward",
        "hopper_forward",
        "norm_rope_forward",
        "hopper_backward",
        "norm_rope_backward",
    ]


def test_no_tokens():
    _, qkv, rope, weights = arguments_for((2, 0))
    gradients = jax.grad(lambda *x: ours(*x, key_heads=2).sum(), (0, 2))(qkv, rope, weights)
    assert gradients[0].shape == qkv.shape
    assert not np.any(gradients[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qkv": np.ones((8, 4))}, r"qkv must have shape \[\*B, T, N \+ 2K, H\], got \(8, 4\)"),
        (
            {"num_kv_heads": None},
            r"qkv .* 3N heads, as num_kv_heads is None, got shape \(2, 5, 8, 4\)",
        ),
        ({"num_kv_heads": 3}, r"qkv .* multiple of K = num_kv_heads = 3, got shape"),
        ({"num_kv_heads": 0}, "num_kv_heads = 0"),
        ({"norm_weights": np.ones(4)}, "norm_weights must be a pair"),
        (
            {"norm_weights": (np.ones(4), np.ones((4, 4)))},
            r"norm_weights\[1\] .* \[K, H\] = \(2, 4\)",
        ),
        ({"rope": (np.ones((5, 3)),) * 2}, "rope must be a pair"),
        ({"cu_seqlens": [0, 5]}, r"with cu_seqlens, qkv must have shape \[total, N \+ 2K, H\]"),
        ({"qkv": np.ones((5, 8, 4)), "cu_seqlens": [0, 5], "mask": True}, "and no mask"),
        ({"heads_first": True}, "heads_first"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fused.qkv_attention(**{"qkv": np.ones((2, 5, 8, 4), "f"), "num_kv_heads": 2} | options)
