"""Runs a kernel on each device's shard, given only a label for every axis of its arrays.

Axes with one label are split alike. One with fewer entries than shards, such as a broadcast axis or
a few key heads, stays whole: several devices read each entry of such an operand, and sum their
parts of such a result.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Arrays = dict[str, jax.Array]
MeshAxes = tuple[str, ...]
Local = Callable[..., Sequence[jax.Array]]


class Shards(NamedTuple):
    names: MeshAxes
    number: int


Split = dict[Hashable, Shards]


@dataclasses.dataclass(frozen=True)
class Axes:
    """One array's shape, with a label for each axis. None marks an axis that can't be split."""

    shape: tuple[int, ...]
    labels: tuple[Hashable, ...]

    def spec(self, split: Split) -> PartitionSpec:
        pairs = zip(map(split.get, self.labels), self.shape, strict=True)
        return PartitionSpec(
            *(shards.names if shards and _divides(size, shards) else None for shards, size in pairs)
        )

    def shared_entries(self, split: Split) -> list[tuple[int, jax.Array]]:
        """Each axis that stays whole without being broadcast, and this device's entry on it."""
        pairs = zip(map(split.get, self.labels), self.shape, strict=True)
        return [
            (axis, jax.lax.axis_index(shards.names) // (shards.number // size))
            for axis, (shards, size) in enumerate(pairs)
            if shards and size != 1 and not _divides(size, shards)
        ]


def _divides(size: int, shards: Shards) -> bool:
    return size != 1 and size % shards.number == 0


def label_axes(shape: tuple[int, ...], trailing: Sequence[str], whole: str) -> Axes:
    """Leading axes are batch axes, labelled by position."""
    core = (None if label in whole else label for label in trailing)
    return Axes(shape, (*range(len(shape) - len(trailing)), *core))


def mesh_axes(entry: Any) -> MeshAxes:
    """One entry of a PartitionSpec, as a tuple."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def choose_split(
    arrays: Sequence[Axes], specs: Sequence[PartitionSpec], mesh: Mesh | AbstractMesh
) -> Split:
    """The mesh axes for each label: those of the first array that splits it evenly for all."""
    sizes: dict[Hashable, set[int]] = {}
    for array in arrays:
        for label, size in zip(array.labels, array.shape, strict=True):
            sizes.setdefault(label, set()).add(size)
    split: Split = {}
    for array, spec in zip(arrays, specs, strict=False):
        for label, size, entry in zip(array.labels, array.shape, spec, strict=False):
            names = mesh_axes(entry)
            shards = math.prod(mesh.shape[name] for name in names)
            free = not any(set(names) & set(taken.names) for taken in split.values())
            even = all(other % shards == 0 or shards % other == 0 for other in sizes[label])
            if (
                names
                and label is not None
                and label not in split
                and free
                and even
                and size % shards == 0
            ):
                split[label] = Shards(names, shards)
    return split


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def explicit_split(arrays: Sequence[Axes], avals: Sequence[Any]) -> Split:
    return choose_split(arrays, [aval.sharding.spec for aval in avals], mesh_of(avals))


def varying_axes(avals: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def align(operands: Arrays, axes: Mapping[str, Axes]) -> Arrays:
    """Gives operands one explicit sharding and one set of varying axes.

    Done outside `custom_vjp`, so that JAX's own transposes sum a shared operand's gradient.
    """
    avals = [jax.typeof(x) for x in operands.values()]
    split = explicit_split([axes[name] for name in operands], avals)
    mesh, varying = mesh_of(avals), varying_axes(avals)
    aligned = {}
    for (name, x), aval in zip(operands.items(), avals, strict=True):
        spec = axes[name].spec(split)
        if mesh.explicit_axes and spec != aval.sharding.spec:
            x = jax.sharding.reshard(x, NamedSharding(mesh, spec))
        if missing := varying - aval.manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(sorted(missing)), to="varying")
        aligned[name] = x
    return aligned


def _on_shards(
    local: Local, operands: Sequence[Axes], results: Sequence[Axes], split: Split
) -> Local:
    def own_part(shard: jax.Array, axes: Axes) -> jax.Array:
        for axis, entry in axes.shared_entries(split):
            shard = jax.lax.dynamic_index_in_dim(shard, entry, axis)
        return shard

    def total(part: jax.Array, axes: Axes) -> jax.Array:
        for axis, entry in axes.shared_entries(split):
            shape = [axes.shape[axis] if other == axis else 1 for other in range(part.ndim)]
            part = jnp.where(jax.lax.broadcasted_iota(entry.dtype, shape, axis) == entry, part, 0)
        kept = {name for entry in axes.spec(split) for name in mesh_axes(entry)}
        lost = tuple(name for shards in split.values() for name in shards.names if name not in kept)
        return jax.lax.psum(part, lost) if lost else part

    return lambda *shards: list(map(total, local(*map(own_part, shards, operands)), results))


def on_explicit_mesh(
    local: Local, operands: Sequence[Axes], results: Sequence[Axes], avals: Sequence[Any]
) -> Local:
    mesh, split = mesh_of(avals), explicit_split(operands, avals)
    specs = tuple(operand.spec(split) for operand in operands)
    mapped = jax.shard_map(
        _on_shards(local, operands, results, split),
        mesh=mesh,
        in_specs=specs,
        out_specs=[result.spec(split) for result in results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return lambda *arrays: mapped(*jax.sharding.reshard(arrays, shardings))


def _propagation_rule(operands: Sequence[Axes], results: Sequence[Axes]) -> SdyShardingRule:
    factors: dict[Hashable, str] = {}
    unsplit: list[str] = []

    def factor(label: Hashable, size: int) -> str:
        fresh = f"f{len(factors)}"
        if label is not None and size != 1:
            return factors.setdefault((label, size), fresh)
        unsplit.append(fresh)
        return factors.setdefault(fresh, fresh)

    inputs, outputs = (
        tuple(ArrayMapping(*map(factor, array.labels, array.shape)) for array in arrays)
        for arrays in (operands, results)
    )
    return SdyShardingRule(inputs, outputs, need_replication_factors=tuple(unsplit))


def on_automatic_mesh(local: Local, operands: Sequence[Axes], results: Sequence[Axes]) -> Local:
    def partition(mesh: Mesh, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        specs = [x.sharding.spec for x in (*inputs[0], *outputs)]
        split = choose_split([*operands, *results], specs, mesh)
        given, made = (
            [NamedSharding(mesh, array.spec(split)) for array in arrays]
            for arrays in (operands, results)
        )
        run = _on_shards(local, operands, results, split)
        return mesh, lambda shards: run(*shards), made, (given,)

    partitioned = custom_partitioning(lambda arrays: list(local(*arrays)))
    partitioned.def_partition(partition, sharding_rule=_propagation_rule(operands, results))
    return lambda *arrays: partitioned(list(arrays))
