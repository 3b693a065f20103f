"""The ways of sparse attention that only large problems take, compiled for four absent GPUs."""

import re

import jax
import pytest
from jax.sharding import PartitionSpec as P
from support.meshes import AUTO, EXPLICIT, absent_gpus, make_mesh, shapes_on
from support.sparse_programs import SHAPE, WAYS

SPLIT = P("b", None, "n")


@pytest.mark.absent_gpus
@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("handler", WAYS)
def test_each_device_takes_its_own_shard(handler, mode):
    def loss(x):
        return WAYS[handler](x).sum()[None, None, None]

    step = jax.shard_map(loss, in_specs=SPLIT, out_specs=SPLIT) if mode == "shard_map" else loss
    mesh = make_mesh(EXPLICIT if mode == "explicit" else AUTO, devices=absent_gpus(90))
    with jax.set_mesh(mesh):
        rows = shapes_on(jax.ShapeDtypeStruct(SHAPE, "bfloat16"), SPLIT, mesh)
        lowered = jax.jit(jax.grad(lambda x: step(x).sum())).lower(rows)
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    assert f"jax_fused_{handler}" in text
    assert not re.findall("all-gather|all-to-all", text)
