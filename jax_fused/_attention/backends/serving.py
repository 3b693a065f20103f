"""The kernels of ffi/kernels/attention/serving, which plan a step over pages on the device."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_fused._attention.backends import fused
from jax_fused._attention.backends.base import Backend, ceil_div, keys_in_reach
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import launch, program
from jax_fused._core import broadcast, extension
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

# The plan and the finish are two more launches. They are reckoned to pay from about the keys and
# values that an H100 reads in 40 microseconds.
_LEAST_BYTES_TO_PLAN = 128 << 20

_RAGGED_NAMES = {
    "sequence_offsets": "offset",
    "sequence_lengths": "key_lengths",
    "sequence_tables": "block_tables",
}


class Serving(Backend):
    """Calls the handler `jax_fused_<name>`."""

    family: ClassVar[str]
    is_fused = True
    log_of_base = fused.FusedBackend.log_of_base

    def is_offered(self, problem: Problem, target: Target) -> bool:
        if not problem.is_paged or problem.why_symbolic:
            return False
        return bool(problem.serving_features or fused.is_wide(problem)) or self._pays(problem)

    def _pays(self, problem: Problem) -> bool:
        """Whether it should take a call that the other kernels could."""
        return False

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return (
            fused.why_unsuited(problem)
            or target.why_no_kernels
            or _why_wrong_heads(problem)
            or fused.why_too_large(problem)
            or _why_too_many_partials(problem)
            or launch.refusal(problem)
        )

    def cost(self, problem: Problem, target: Target) -> float:
        return 0  # The time depends on the live lengths, so `is_offered` has already decided.

    def solve(self, problem: Problem, target: Target) -> Arrays:
        options, sizes = problem.options, problem.sizes
        attributes: dict[str, Any] = options.attributes() | {"reproducible": options.reproducible}
        if options.rules:
            padded = extension.module().serving_sizes(sizes.head_size, sizes.value_size)
            instance = launch.instance(self.family, problem, *padded)
            attributes |= program.attributes(dataclasses.replace(instance, is_paged=True), target)
        workspace = jax.ShapeDtypeStruct((ceil_div(_workspace_bytes(problem), 4),), jnp.float32)
        operands = _laid_out(problem) | launch.operands(problem)
        results = problem.results | {"workspace": workspace}
        return fused.call_by_name(self.name, operands, results, attributes)


class HopperServing(Serving):
    name = "hopper_serving"
    family = "hopper"

    def _pays(self, problem: Problem) -> bool:
        sizes = problem.sizes
        row_tiles = ceil_div(sizes.queries * sizes.heads // sizes.key_heads, 16)
        rows_read = sizes.batch * sizes.key_heads * row_tiles * keys_in_reach(problem)
        row_bytes = (sizes.head_size + sizes.value_size) * sizes.entry_bytes
        # One sequence with one tile of rows has no uneven work to share out.
        return sizes.batch * row_tiles > 1 and rows_read * row_bytes >= _LEAST_BYTES_TO_PLAN

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target) or target.why_not_hopper:
            return reason
        if problem.sizes.entry_bytes != 2:
            return "the Hopper kernel takes float16 and bfloat16, not float32"
        return None


class PortableServing(Serving):
    name = "portable_serving"
    family = "portable"


def _why_wrong_heads(problem: Problem) -> str | None:
    sizes, is_float8 = problem.sizes, problem.x["key"].dtype.itemsize == 1
    if reason := fused.why_too_wide(problem):
        return reason
    unit = 16 if is_float8 else 8
    if sizes.head_size % unit or sizes.value_size % unit:
        return (
            f"the serving kernel reads {problem.x['key'].dtype} pages whose head sizes are "
            f"multiples of {unit}, not {sizes.head_size} and {sizes.value_size}"
        )
    if sizes.entry_bytes == 4 and is_float8:
        return "the serving kernel reads float8 pages for float16 and bfloat16 queries, not float32"
    return None


def _why_too_many_partials(problem: Problem) -> str | None:
    limits, sizes = extension.module(), problem.sizes
    if sizes.heads > limits.max_serving_heads:
        return f"the serving kernel takes up to {limits.max_serving_heads} heads"
    if _workspace_bytes(problem) > limits.max_rows * 4 * sizes.value_size:
        return "the serving kernel's partial results would be too many for reproducible=True"
    return None


def _workspace_bytes(problem: Problem) -> int:
    sizes = problem.sizes
    size: int = extension.module().serving_workspace_bytes(
        sizes.batch,
        sizes.queries,
        sizes.keys,
        sizes.heads,
        sizes.value_size,
        sizes.sequences,
        problem.options.reproducible,
    )
    return size


def _laid_out(problem: Problem) -> Arrays:
    """The operands as the kernels read them, with the query first."""
    x = {"query": problem.x["query"]}
    x |= {name: array for name, array in problem.x.items() if not name.startswith("rule_")}
    if "sequence_tables" in x:
        x |= {theirs: x.pop(ours) for ours, theirs in _RAGGED_NAMES.items()}
    if problem.options.value_size:
        del x["value"]
    return broadcast.batch_indexable(x, problem.batch)
