"""The back ends that only large problems take, compiled for four absent GPUs."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support.meshes import AUTO, EXPLICIT, absent_gpus, make_mesh, shapes_on

import jax_fused

attend = jax_fused.dot_product_attention
BY_BOTH, BY_HEAD = P("b", None, "n"), P(None, "n")


def trained(function):
    def step(x):
        output, pullback = jax.vjp(function, x)
        return pullback(output)[0]

    return step


def dense(x):
    return attend(x, x, x)


def packed(length):
    return lambda x: jax_fused.packed_attention(x, x, x, jnp.arange(0, len(x) + 1, length))


def biased(x):
    return attend(x, x, x, bias=jnp.einsum("btn,bsn->bnts", x[..., 0], x[..., 1]))


# Each starts with a handler that it calls on Hopper.
WAYS = {
    "eight bits": (
        "hopper_quantized",
        lambda x: attend(x, x, x, quantized=True),
        *((2, 2**14, 16, 128), "bfloat16", BY_BOTH),
    ),
    "float32": ("hopper_backward", trained(dense), (2, 4096, 8, 128), "float32", BY_BOTH),
    "large heads": ("hopper_backward", trained(dense), (2, 4096, 8, 256), "bfloat16", BY_BOTH),
    "short packed": ("short_backward", trained(packed(32)), (2**17, 8, 64), "bfloat16", BY_HEAD),
    "light packed": ("light_forward", trained(packed(256)), (2**15, 24, 64), "bfloat16", BY_HEAD),
    "bias": ("reorder_bias", trained(biased), (2, 512, 4, 64), "bfloat16", BY_BOTH),
}


@pytest.mark.absent_gpus
@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("way", WAYS)
def test_each_device_takes_its_own_shard(way, mode):
    handler, step, shape, dtype, split = WAYS[way]
    if mode == "shard_map":
        step = jax.shard_map(step, in_specs=split, out_specs=split)
    mesh = make_mesh(EXPLICIT if mode == "explicit" else AUTO, devices=absent_gpus(90))
    with jax.set_mesh(mesh):
        rows = shapes_on(jax.ShapeDtypeStruct(shape, dtype), split, mesh)
        lowered = jax.jit(lambda x: step(x)).lower(rows)
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    assert f"jax_fused_{handler}" in text
    assert not re.findall("all-gather|all-to-all", text)
