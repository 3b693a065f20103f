"""Meshes, of real devices and of GPUs that aren't there, and how the samples are split on them."""

import functools
import math

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from support import samples

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# The least that XLA needs to know of a GPU to compile for it.
_DEVICE = {
    "core_count": 108,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.7,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{
        f"block_dim_limit_{axis}": n
        for axis, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)
    },
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 99 << 10,
    "shared_memory_per_core": 100 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 2 << 40,
    "l2_cache_size": 40 << 20,
    "dnn_version": '"9.19.0"',
}


@functools.cache
def absent_gpus(architecture):
    """Four devices that programs can be compiled for, though not run on."""
    major, minor = divmod(architecture, 10)
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    capability = f"cuda_compute_capability {{ major: {major} minor: {minor} }}"
    card = f'platform_name: "CUDA" device_description_str: "sm_{architecture}"'
    jax.devices()  # This loads the plugin.
    return topologies.get_topology_desc(
        platform="cuda",
        target_config=f"{card} gpu_device_info {{ {capability} {fields} }}",
        topology="1x1x4",
    ).devices


def make_mesh(mode, shape=(2, 2), names=("b", "n"), devices=None):
    """`mode` is the type of every axis, or a tuple of them."""
    count = math.prod(shape)
    devices = devices or (jax.devices() if jax.device_count() >= count else jax.devices("cpu"))
    types = mode if isinstance(mode, tuple) else (mode,) * len(shape)
    return Mesh(np.reshape(devices[:count], shape), names, axis_types=types)


def specs_of(problem, mesh_axes="bn", **overrides):
    """Shards the batch and the heads, and returns the specs of the arguments and the output."""
    axes = samples.AXES[problem.name] | overrides

    def spec(labels):
        return P(*(label if label in mesh_axes else None for label in labels))

    arguments = {name: jax.tree.map(spec, axes.get(name, "")) for name in problem.arrays}
    return arguments, jax.tree.map(spec, axes["output"])


def place(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def shapes_on(tree, specs, mesh):
    def shape_of(spec, part):
        layout = NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout), part)

    return jax.tree.map(shape_of, specs, tree)
