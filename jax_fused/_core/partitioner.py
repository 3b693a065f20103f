"""Runs a kernel on each device's shard where the compiler chooses the shardings.

The kernel is lowered to a placeholder, with a rule by which XLA propagates shardings through it.
Once XLA has settled them it calls `_partition`, which lowers the kernel again for one shard.

`jax.experimental.custom_partitioning` works in the same way, but it insists on one concrete mesh,
and its placeholder holds a memory address, which either defeats the compilation cache or, when it
is left out of the cache's key, lets one call's program answer another's.
"""

import dataclasses
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_fused._core import _compat, sharding
from jax_fused._core._compat import HloSharding, OpSharding
from jax_fused._core.sharding import Axes, Split

# The name must not start like a handler's, since tools count those.
_PLACEHOLDER = "partition_jax_fused"

# Takes the number of this device's part of each split label, then the shards.
OnShard = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Which part of an axis each device holds."""

    of_device: tuple[int, ...]

    @property
    def number(self) -> int:
        return max(self.of_device) + 1

    def crosses(self, others: Collection["_Parts"]) -> bool:
        holders = Counter(zip(self.of_device, *(other.of_device for other in others), strict=True))
        wanted = self.number * np.prod([other.number for other in others], dtype=int)
        return len(holders) == wanted and len(set(holders.values())) == 1


def _read(layout: Any, rank: int) -> list[_Parts | None]:
    """The parts of each axis of an `HloSharding`."""
    if not layout.is_tiled():
        return [None] * rank
    places = np.unravel_index(
        np.argsort(layout.tile_assignment_devices()), layout.tile_assignment_dimensions()
    )
    return [_Parts(tuple(place.tolist())) if place.any() else None for place in places[:rank]]


def _write(parts: Sequence[_Parts | None], devices: int) -> Any:
    """The reverse of `_read`."""
    if not any(parts):
        return HloSharding.replicate()
    tiles = [own.number if own else 1 for own in parts]
    copies = devices // int(np.prod(tiles))
    proto = OpSharding()
    proto.type = OpSharding.Type.OTHER
    proto.tile_assignment_dimensions = [*tiles, copies] if copies > 1 else tiles
    proto.tile_assignment_devices = _in_order([own for own in parts if own], devices).tolist()
    proto.replicate_on_last_tile_dim = copies > 1
    return HloSharding.from_proto(proto)


def _in_order(parts: Sequence[_Parts], devices: int) -> np.ndarray:
    """The devices, sorted by their parts."""
    return np.lexsort([tuple(range(devices)), *(own.of_device for own in reversed(parts))])


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel's call, and the devices that it may be divided between."""

    run: OnShard
    operands: Sequence[Axes]
    results: Sequence[Axes]
    granules: Mapping[str, int]
    # Inside a `shard_map` over some axes, its mesh and the axes that are left. Elsewhere, one axis
    # of all the program's devices.
    mesh: AbstractMesh
    free_axes: tuple[str, ...]
    platforms: Sequence[str]
    backend: Any
    x64: bool

    @property
    def devices(self) -> int:
        return int(np.prod([self.mesh.shape[name] for name in self.free_axes]))

    def sum_over(self, part: jax.Array, groups: np.ndarray, device: jax.Array) -> jax.Array:
        """Sums `part` within each row of `groups`."""
        if len(groups) == 1:
            return jax.lax.psum(part, self.free_axes)
        if self.devices == self.mesh.size:
            return jax.lax.psum(part, self.free_axes, axis_index_groups=groups.tolist())
        # Inside a shard_map, XLA numbers the free devices in an order that it doesn't reveal, so
        # no collective can name some of them. Each group sums in its own slot of one buffer.
        slot = _look_up(np.argsort(groups.ravel()) // groups.shape[1], device)
        slots = jnp.zeros((len(groups), *part.shape), part.dtype)
        slots = jax.lax.psum(
            jax.lax.dynamic_update_index_in_dim(slots, part, slot, 0), self.free_axes
        )
        return jax.lax.dynamic_index_in_dim(slots, slot, keepdims=False)

    def on_one_device(self, split: Split[_Parts]) -> Callable[..., Sequence[jax.Array]]:
        """Takes the shards, and last the device's own number."""

        def run(*shards: jax.Array) -> Sequence[jax.Array]:
            device = shards[-1][0]

            def index_of(parts: _Parts) -> jax.Array:
                return _look_up(parts.of_device, device)

            def sum_over(part: jax.Array, summed: list[_Parts]) -> jax.Array:
                kept = [parts for parts in split.values() if parts not in summed]
                size = np.prod([parts.number for parts in summed])
                # Devices that hold the same parts of everything are copies, and sum apart.
                order = _in_order([*kept, *summed], self.devices)
                copies = self.devices // np.prod([parts.number for parts in split.values()])
                groups = order.reshape(-1, size, copies).swapaxes(1, 2).reshape(-1, size)
                return self.sum_over(part, groups, device)

            def local(*own: jax.Array) -> Sequence[jax.Array]:
                return self.run({label: index_of(parts) for label, parts in split.items()}, *own)

            return sharding.on_shards(
                local, self.operands, self.results, split, index_of, sum_over
            )(*shards[:-1])

        return run


def _look_up(table: Any, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(np.asarray(table, np.int32), index, keepdims=False)


# The lowered programs keep their calls alive.
_CALLS: weakref.WeakValueDictionary[bytes, Call] = weakref.WeakValueDictionary()


def _partition(
    shapes: Sequence[Any], layouts: Sequence[Any], result: Any, result_layout: Any, key: bytes
) -> tuple[bytes, list[Any], Any]:
    """One device's program, and the shardings in which it takes its operands and gives results."""
    call = _CALLS[key]
    arrays = [*call.operands, *call.results]
    present = [
        *layouts[:-1],
        *(result_layout.tuple_elements() if result.is_tuple() else [result_layout]),
    ]
    given = [_read(layout, len(x.shape)) for layout, x in zip(present, arrays, strict=True)]
    split = sharding.choose_split(arrays, given, call.granules)
    main = call.operands[0]
    for lost in [] if main.argument else [p for p in given[0] if p and p not in split.values()]:
        # The compiler, not the user, split this array where it must be whole. Splitting its last
        # free axis instead moves the shards, where a gather would multiply their size.
        arrays_then_main = [*arrays, Axes(main.shape[::-1], main.labels[::-1])]
        split = sharding.choose_split(
            arrays_then_main, [*given, [lost] * len(main.shape)], call.granules
        )
    for operand, parts in zip(call.operands, given, strict=False):
        sharding.warn_of_gathers(operand, parts, split)

    # A sharding that fits stays as it is: XLA would move data to reach another spelling of it.
    wanted = [
        layout if parts == x.shards(split) else _write(x.shards(split), call.devices)
        for x, layout, parts in zip(arrays, present, given, strict=True)
    ]
    count = len(call.operands)
    taken = [*wanted[:count], _write([_Parts(tuple(range(call.devices)))], call.devices)]
    shards = [
        jax.ShapeDtypeStruct(layout.tile(shape).dimensions(), shape.numpy_dtype())
        for layout, shape in zip(taken, shapes, strict=True)
    ]
    with jax.enable_x64(call.x64):
        program = _compat.program_of_one_device(
            call.on_one_device(split), shards, call.mesh, call.platforms, call.backend
        )
    made = HloSharding.tuple_sharding(result, wanted[count:]) if result.is_tuple() else wanted[-1]
    return program, taken, made


def _propagation_rule(operands: Sequence[Axes], results: Sequence[Axes]) -> SdyShardingRule:
    factors: dict[Hashable, str] = {}
    minor_sizes: dict[str, Any] = {}
    divided = sharding.sizes_to_divide([*operands, *results])

    def factor(label: Hashable, size: int) -> Any:
        # The heads of a projection's groups are split as those groups are.
        if 1 < (groups := divided.get(label, 1)) < size:
            major, minor = factor(label, groups), factor(None, size // groups)
            minor_sizes[minor] = size // groups
            return CompoundFactor(major, minor)
        # An axis with a factor of its own keeps the sharding that it came with, so that
        # `_partition` sees it, and can warn before it is gathered.
        fresh = f"f{len(factors)}"
        return factors.setdefault(
            (label, size) if label is not None and size != 1 else fresh, fresh
        )

    inputs, outputs = (
        tuple(ArrayMapping(*map(factor, array.labels, array.shape)) for array in arrays)
        for arrays in (operands, results)
    )
    return SdyShardingRule(inputs, outputs, **minor_sizes)


def lower(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], call: Call, description: str
) -> Sequence[Any]:
    """Emits the placeholder. `description` must say all that `call.run` depends on."""
    facts = description, call.operands, call.mesh.shape, call.free_axes, call.platforms, call.x64
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    ctx.module_context.add_keepalive(_CALLS.setdefault(key.encode(), call))
    # A device learns its number from its shard of this array.
    numbers = mlir.ir_constant(np.arange(call.devices, dtype=np.int32))
    rule = _propagation_rule([*call.operands, Axes((call.devices,), (None,))], call.results)
    return _compat.call_to_partition(ctx, [*values, numbers], _PLACEHOLDER, key, rule)


_compat.register_partitioner(_PLACEHOLDER, _partition)
