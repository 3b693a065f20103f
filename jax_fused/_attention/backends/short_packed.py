"""Packed sequences that are short on average, whose lengths only the device knows.

A tiled kernel takes the long ones, and then the kernel for short sequences takes the others. They
write their own rows of the same buffers.
"""

from typing import Any

import jax.numpy as jnp

from jax_fused._attention.backends.base import Tile
from jax_fused._attention.backends.fused import FusedBackend, call_by_name, workspace_of
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.backends.lists import first_able
from jax_fused._attention.backends.portable import Portable
from jax_fused._attention.backends.short import Short
from jax_fused._attention.problem import Problem, Sizes, Types
from jax_fused._attention.rules import program
from jax_fused._core import extension
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# With fewer heads of sequences for each multiprocessor, the further launches take the gain.
_LEAST_STEPS = 16
# The gradients that are sums over all sequences.
_SUMS = ("d_slopes", "rule_gradients")


class ShortPacked(Short):
    name = "short_packed"

    def is_offered(self, problem: Problem, target: Target) -> bool:
        if extension.why_unusable(None) or problem.why_symbolic or problem.is_paged:
            return False
        sizes = problem.sizes
        return (
            sizes.batch == 1
            and sizes.sequences > 1
            and _pays(sizes, target)
            and _tiled(problem, target) is not None
        )

    def cost(self, problem: Problem, target: Target) -> float:
        return 0

    def kernel(self, problem: Problem) -> str:
        return Short().kernel(problem)

    def call_handler(
        self,
        problem: Problem,
        target: Target,
        kernel: str,
        operands: dict[str, Any],
        results: Types,
        attributes: dict[str, Any],
    ) -> Arrays:
        tiled = _tiled(problem, target)
        assert tiled is not None
        plan = tiled.launch(problem, target)
        operands = operands | long_sequences(problem.x, plan.tile)
        own = program.attributes(tiled.instance(problem), target) if problem.options.rules else {}
        of_long = call_by_name(
            plan.kernel, operands, results | workspace_of(plan), attributes | own
        )
        sums = [name for name in of_long if name.startswith(_SUMS)]
        rows = {name: of_long[name] for name in of_long if name in results and name not in sums}
        out = call_by_name(kernel, operands, results, attributes, earlier=rows)
        return out | {name: out[name] + of_long[name] for name in sums}


def _pays(sizes: Sizes, target: Target) -> bool:
    count = sizes.sequences - 1
    is_short = max(sizes.queries, sizes.keys) <= count * extension.module().max_short_length
    return bool(is_short) and count * sizes.heads >= _LEAST_STEPS * target.multiprocessors


def _tiled(problem: Problem, target: Target) -> FusedBackend | None:
    return first_able((Hopper(), Portable()), problem, target)


def long_sequences(x: Arrays, tile: Tile) -> Arrays:
    """`slot_starts` of ffi/kernels/attention/core/params.h. The unused rows count as long."""
    lengths = jnp.diff(jnp.stack([x["query_starts"], x["key_starts"]]))
    is_long = (lengths.max(0) > extension.module().max_short_length).at[..., -1].set(True)
    whole = [-(-own // size) * size for own, size in zip(lengths, tile[:2], strict=True)]
    rows = jnp.where(is_long, jnp.stack(whole), 0)
    starts = jnp.cumsum(jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(1, 0)]), -1, jnp.int32)
    return {"long_queries": starts[0], "long_keys": starts[1]}
