"""Divides a kernel's work between devices, given only a label for every axis of its arrays.

Axes with one label are split alike. One with fewer entries than shards, such as a broadcast axis or
a few key heads, stays whole: several devices read each entry of such an operand, and sum their
parts of such a result.

This file has that rule, and applies it where the arrays' types say how they are sharded: on an
explicit mesh. `partitioner.py` applies it where the compiler decides.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_fused._core.warn import warn_once

Arrays = dict[str, jax.Array]
MeshAxes = tuple[str, ...]
Local = Callable[..., Sequence[jax.Array]]


class Shards(Protocol):
    """One way to deal the parts of an axis out to the devices."""

    @property
    def number(self) -> int: ...

    def crosses(self, others: Collection[Any]) -> bool:
        """Whether the devices can hold every combination of these parts and the others'."""


@dataclasses.dataclass(frozen=True)
class NamedShards:
    names: MeshAxes
    number: int

    def crosses(self, others: Collection["NamedShards"]) -> bool:
        return not any(set(self.names) & set(other.names) for other in others)


type Split[S: Shards] = dict[Hashable, S]


@dataclasses.dataclass(frozen=True)
class Axes:
    """One array's shape, with a label for each axis. None marks an axis that can't be split."""

    shape: tuple[int, ...]
    labels: tuple[Hashable, ...]
    argument: str | None = None  # what the user calls the array, for warnings
    divided: str = ""  # the labels that no split may leave whole in this array

    def shards[S: Shards](self, split: Split[S]) -> list[S | None]:
        """How each axis is split, if it is."""
        pairs = zip(map(split.get, self.labels), self.shape, strict=True)
        return [own if own and _divides(size, own) else None for own, size in pairs]

    def spec(self, split: Split[NamedShards]) -> PartitionSpec:
        return PartitionSpec(*(own.names if own else None for own in self.shards(split)))

    def shared_entries[S: Shards](
        self, split: Split[S], index_of: Callable[[S], jax.Array]
    ) -> list[tuple[int, jax.Array]]:
        """Each axis that stays whole without being broadcast, and this device's entry on it."""
        pairs = zip(map(split.get, self.labels), self.shape, strict=True)
        return [
            (axis, index_of(own) // (own.number // size))
            for axis, (own, size) in enumerate(pairs)
            if own and size != 1 and not _divides(size, own)
        ]


def _divides(size: int, shards: Shards) -> bool:
    return size != 1 and size % shards.number == 0


def label_axes(
    shape: tuple[int, ...],
    trailing: Sequence[str],
    whole: str,
    argument: str | None = None,
    divided: str = "",
) -> Axes:
    """Leading axes are batch axes, labelled by position."""
    core = (None if label in whole else label for label in trailing)
    return Axes(shape, (*range(len(shape) - len(trailing)), *core), argument, divided)


def sizes_to_divide(arrays: Sequence[Axes]) -> dict[Hashable, int]:
    return {
        label: size
        for array in arrays
        for label, size in zip(array.labels, array.shape, strict=True)
        if isinstance(label, str) and label in array.divided
    }


def choose_split[S: Shards](
    arrays: Sequence[Axes],
    given: Sequence[Sequence[S | None]],
    granules: Mapping[Any, int] | None = None,
) -> Split[S]:
    """The shards of each label: those of the first array that splits it evenly for all.

    `given` has the present shards of each axis. `granules` has, for some labels, a number that the
    size of a shard of the longest such axis must be a multiple of.
    """
    sizes: dict[Hashable, set[int]] = {}
    for array in arrays:
        for label, size in zip(array.labels, array.shape, strict=True):
            sizes.setdefault(label, set()).add(size)
    divided = sizes_to_divide(arrays)
    split: Split[S] = {}
    for array, present in zip(arrays, given, strict=True):
        for label, size, shards in zip(array.labels, array.shape, present, strict=True):
            if shards is None or label is None or label in split or size % shards.number:
                continue
            number, granule = shards.number, (granules or {}).get(label, 1)
            is_even = all(other % number == 0 or number % other == 0 for other in sizes[label])
            is_even &= divided.get(label, number) % number == 0
            is_aligned = max(sizes[label]) // number % granule == 0
            if is_even and is_aligned and shards.crosses(split.values()):
                split[label] = shards
    return split


def warn_of_gathers[S: Shards](array: Axes, present: Sequence[S | None], split: Split[S]) -> None:
    for before, after in zip(present, array.shards(split), strict=True):
        if array.argument and before and before.number > (after.number if after else 1):
            _warn_of_gather(array.argument)


def _warn_of_gather(argument: str) -> None:
    warn_once(
        f"{argument} is split between devices along an axis that the kernel can't split in this "
        "way, so it is gathered. Batch and head axes split freely, and ring_attention splits keys."
    )


def on_shards[S: Shards](
    local: Local,
    operands: Sequence[Axes],
    results: Sequence[Axes],
    split: Split[S],
    index_of: Callable[[S], jax.Array],
    sum_over: Callable[[jax.Array, list[S]], jax.Array],
) -> Local:
    """`local` as one device runs it.

    `index_of` gives the number of this device's part, and `sum_over` sums an array over the devices
    that differ only in their parts of the given shards.
    """

    def own_part(shard: jax.Array, axes: Axes) -> jax.Array:
        for axis, entry in axes.shared_entries(split, index_of):
            shard = jax.lax.dynamic_index_in_dim(shard, entry, axis)
        return shard

    def total(part: jax.Array, axes: Axes) -> jax.Array:
        for axis, entry in axes.shared_entries(split, index_of):
            shape = [axes.shape[axis] if other == axis else 1 for other in range(part.ndim)]
            part = jnp.where(jax.lax.broadcasted_iota(entry.dtype, shape, axis) == entry, part, 0)
        summed = [shards for shards in split.values() if shards not in axes.shards(split)]
        return sum_over(part, summed) if summed else part

    return lambda *shards: list(map(total, local(*map(own_part, shards, operands)), results))


def mesh_axes(entry: Any) -> MeshAxes:
    """One entry of a PartitionSpec, as a tuple."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _named_shards(aval: Any) -> list[NamedShards | None]:
    sizes = aval.sharding.mesh.shape
    return [
        NamedShards(names, math.prod(sizes[name] for name in names)) if names else None
        for names in map(mesh_axes, aval.sharding.spec)
    ]


def explicit_split(arrays: Sequence[Axes], avals: Sequence[Any]) -> Split[NamedShards]:
    return choose_split(arrays, list(map(_named_shards, avals)))


def varying_axes(avals: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def gathered(argument: str, x: jax.Array, axes: Collection[int]) -> jax.Array:
    """`x` with these axes whole, where an explicit mesh splits them."""
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(*(None if axis in axes else own for axis, own in enumerate(sharding.spec)))
    if spec == sharding.spec:
        return x
    _warn_of_gather(argument)
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, spec))


def like_first(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Calls a function that an explicit mesh can't type, and splits its result as `arrays[0]`."""
    layout = jax.typeof(arrays[0]).sharding
    mesh = mesh_of(map(jax.typeof, arrays))
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=layout.spec)(
            *arrays
        )


def untyped(
    function: Callable[..., Arrays],
    arguments: tuple[Any, ...],
    main: Any,
    of_main: Axes,
    axes: Callable[[str, tuple[int, ...]], Axes],
) -> Arrays:
    """Calls a function that an explicit mesh can't type, and splits its results as `main` is.

    That is an array's type.
    """
    mesh = mesh_of([main, *map(jax.typeof, jax.tree.leaves(arguments))])
    if not mesh.explicit_axes:
        return function(*arguments)
    split = explicit_split([of_main], [main])
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
        )
        specs = {
            name: axes(name, like.shape).spec(split)
            for name, like in jax.eval_shape(whole, *arguments).items()
        }
        results: Arrays = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=specs
        )(*arguments)
    return results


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
            warn_of_gathers(axes[name], _named_shards(aval), split)
            x = jax.sharding.reshard(x, NamedSharding(mesh, spec))
        if missing := varying - aval.manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(sorted(missing)), to="varying")
        aligned[name] = x
    return aligned


def on_explicit_mesh(
    local: Local, operands: Sequence[Axes], results: Sequence[Axes], avals: Sequence[Any]
) -> Local:
    def sum_over(part: jax.Array, summed: list[NamedShards]) -> jax.Array:
        return jax.lax.psum(part, tuple(name for shards in summed for name in shards.names))

    mesh, split = mesh_of(avals), explicit_split(operands, avals)
    specs = tuple(operand.spec(split) for operand in operands)
    mapped = jax.shard_map(
        on_shards(local, operands, results, split, lambda s: jax.lax.axis_index(s.names), sum_over),
        mesh=mesh,
        in_specs=specs,
        out_specs=[result.spec(split) for result in results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return lambda *arrays: mapped(*jax.sharding.reshard(arrays, shardings))
