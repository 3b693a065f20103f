"""Lists that name much of the keys, for few rows each, as a mask of the dense kernels.

A gathered key then serves too few rows to pay for its load. A mask can't count a key twice, so the
device looks for repeats, and takes the kernels over lists if it finds one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._attention import tile_map
from jax_fused._attention.backends import list_order
from jax_fused._attention.backends.base import Backend, Launch, keys_in_reach
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.backends.list_order import Blocks
from jax_fused._attention.backends.lists import IN_ORDER, first_able
from jax_fused._attention.backends.portable import Portable
from jax_fused._attention.backends.quantized import HopperQuantized
from jax_fused._attention.problem import Problem, Types
from jax_fused._attention.tile_map import TILE
from jax_fused._core import custom_call
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

_DENSE = (HopperQuantized(), Hopper(), Portable())
_MOST_MAP_BYTES = 4 << 30
# The choice makes the host wait for the device, and doubles the compiling.
_LEAST_GAIN = 100
# Rough figures of an H100, in bytes and microseconds.
_GATHERING_RATE = 5e6
_ADDING_RATE = 1.6e6
_MEMORY_RATE = 3e6
_MAPPING_RATE = 1.5e6
# Over a forward pass's time in whole tiles.
_MIXED_FORWARD, _MIXED_BACKWARD = 1.4, 3.4


class ListsAsMask(Backend):
    name = "lists_as_mask"
    is_fused = True
    is_for_lists = True
    log_of_base = math.log(2)

    def is_offered(self, problem: Problem, target: Target) -> bool:
        """Only where it is faster than the kernels over lists."""
        given, options = problem.given, problem.options
        if problem.is_paged or given.is_packed or options.value_size or problem.why_symbolic:
            return False
        if given.mask_classes is not None or problem.wanted.key_weights is not None:
            return False
        dense = first_able(_DENSE, _masked(problem, _map_types(problem)), target)
        if dense is None or first_able(IN_ORDER, problem, target) is None:
            return False
        sizes, map_bytes = problem.sizes, 4 * _map_types(problem)["mask_bits"].size
        share = 0.5 if options.window == (None, 0) and sizes.queries >= sizes.keys else 1
        blocks = Blocks.of(problem)
        # Large blocks leave most tiles empty.
        touched = blocks.entries * max(blocks.keys, TILE) * max(TILE / blocks.queries, 1)
        share = min(share, touched / sizes.keys)
        steps = sizes.scores / sizes.keys * keys_in_reach(problem) * share / TILE
        in_tiles = steps * _row_bytes(problem) / dense.pace(problem) / target.multiprocessors
        in_tiles *= _MIXED_BACKWARD if problem.is_backward else _MIXED_FORWARD
        gain = _time_over_lists(problem) - in_tiles - map_bytes / _MAPPING_RATE
        return map_bytes <= _MOST_MAP_BYTES and gain >= _LEAST_GAIN

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def cost(self, problem: Problem, target: Target) -> float:
        return 0

    def launch(self, problem: Problem, target: Target) -> Launch | None:
        masked = _masked(problem, _map_types(problem))
        dense = first_able(_DENSE, masked, target)
        return None if dense is None else dense.launch(masked, target)

    def solve(self, problem: Problem, target: Target) -> Arrays:
        made = _mapped(problem)
        masked = _masked(problem, {name: made[name] for name in _map_types(problem)})
        needs_lists = made["repeats"] != 0
        # A key that no list names may hold NaN. The forward kernels stop it, but not the others.
        for name in ("key", "value") if problem.is_backward else ():
            needs_lists |= (~made["is_listed"].mT[..., None] & ~jnp.isfinite(problem.x[name])).any()

        def solved(backends: Sequence[Backend], own: Problem) -> Arrays:
            backend = first_able(backends, own, target)
            assert backend is not None
            return problem.wanted_of(backend.solve(own, target))

        out: Arrays = jax.lax.cond(
            needs_lists,
            lambda: solved(IN_ORDER, problem),
            lambda: solved(_DENSE, masked),
        )
        return out


def _row_bytes(problem: Problem) -> int:
    sizes = problem.sizes
    return (sizes.head_size + sizes.value_size) * sizes.entry_bytes


def _time_over_lists(problem: Problem) -> float:
    sizes, blocks = problem.sizes, Blocks.of(problem)
    entries = sizes.batch * sizes.key_heads * blocks.of_queries * blocks.entries
    if problem.is_backward:
        added = entries * 4 * min(list_order.floats_added(problem, 64))
        # The keys' and values' gradients are zeroed, added to, and rounded.
        moved = 6 * sizes.batch * sizes.keys * sizes.key_heads * _row_bytes(problem)
        return added / _ADDING_RATE + moved / _MEMORY_RATE
    tiles = -(-blocks.rows // TILE)
    return entries * tiles * blocks.keys * _row_bytes(problem) / _GATHERING_RATE


def _map_types(problem: Problem) -> Types:
    sizes, lists = problem.sizes, problem.x["key_indices"]
    return tile_map.types(lists.shape[:-3], lists.shape[-2], sizes.queries, sizes.keys)


def _masked(problem: Problem, mask: dict[str, Any]) -> Problem:
    """Its mask has a plane for each key head, or one."""
    others = {name: array for name, array in problem.x.items() if name != "key_indices"}
    options = dataclasses.replace(problem.options, block_size=(1, 1))
    return problem.but(options=options, x=others | mask)


def _mapped(problem: Problem) -> Arrays:
    sizes, lists = problem.sizes, problem.x["key_indices"]
    is_listed = jax.ShapeDtypeStruct((*lists.shape[:-3], lists.shape[-2], sizes.keys), bool)
    results: dict[str, Any] = _map_types(problem) | {"repeats": jax.ShapeDtypeStruct((), jnp.int32)}
    return custom_call.call(
        "list_map",
        [lists],
        results | {"is_listed": is_listed if problem.is_backward else None},
        queries=sizes.queries,
        keys=sizes.keys,
        **Blocks.of(problem).attributes(),
    )
