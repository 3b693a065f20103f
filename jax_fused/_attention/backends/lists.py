"""The kernels over lists of chosen keys, which are compiled for each call's options.

A forward pass is one of the main loops over ffi/kernels/attention/rows/list_rows.cuh. The backward
pass is ffi/kernels/attention/backward/lists.cuh.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_fused._attention import slabs
from jax_fused._attention.backends import fused, list_order
from jax_fused._attention.backends.base import Backend, Chunks, Launch, ceil_div
from jax_fused._attention.backends.list_order import Blocks, Order
from jax_fused._attention.problem import Problem, Types
from jax_fused._attention.rules.instance import Instance
from jax_fused._core import extension
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.pad import resize_rows

_LEAST_KEYS_OF_A_SPLIT = 256
_MOST_KEPT_LOGITS = 2**28  # unless one block of queries in each example has more
_HEADS = ("d_query", "d_key", "d_value")


class Lists(fused.FusedBackend):
    family: ClassVar[str]
    resident_blocks: ClassVar[int] = 2  # of a forward pass, on each multiprocessor
    takes_wide_heads = True
    is_for_lists = True
    takes_any_layout = False

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if problem.tangents:
            return "the kernels for key_indices take no tangents"
        if reason := super().refusal(problem, target):
            return reason
        if problem.sizes.entry_bytes == 4 and problem.x["key"].dtype.itemsize == 1:
            return "the fused kernel reads float8 pages for half-precision queries, not float32"
        if Blocks.of(problem).listed_keys > (most := extension.module().max_listed_keys):
            return f"the fused kernel takes lists of up to 2^{most.bit_length() - 1} keys"
        return None

    def why_unordered(self, problem: Problem) -> str | None:
        if not (problem.is_backward and problem.options.reproducible):
            return None
        if problem.wanted.d_bias is not None or problem.wanted.d_slopes is not None:
            what = "the gradients of a bias and of alibi_slopes"
        elif not list_order.can_be_ordered(problem):
            what = "the keys' gradients of heads this wide or lists this many"
        else:
            return None
        return f"the fused kernel sums {what} in no fixed order, and reproducible=True asks for one"

    def cost(self, problem: Problem, target: Target) -> float:
        return 0  # The first that takes a problem is the fastest.

    def kernel(self, problem: Problem) -> str:
        return f"{self.name}_backward" if problem.is_backward else self.name

    def splits(self, problem: Problem, target: Target) -> int:
        if problem.options.reproducible or problem.wanted.key_weights is not None:
            return 1
        sizes, blocks = problem.sizes, Blocks.of(problem)
        tiles = blocks.of_queries * ceil_div(blocks.rows, self.tile(problem).queries)
        spare = (
            self.resident_blocks * target.multiprocessors // (sizes.batch * sizes.key_heads * tiles)
        )
        return max(min(spare, blocks.listed_keys // _LEAST_KEYS_OF_A_SPLIT), 1)

    def chunks(self, problem: Problem, target: Target) -> Chunks:
        return Chunks()

    def launch(self, problem: Problem, target: Target) -> Launch:
        plan = super().launch(problem, target)
        if plan.workspace_bytes:
            return plan
        sizes, blocks, rows = problem.sizes, Blocks.of(problem), 0
        if problem.wanted.key_weights is not None:
            each = sizes.batch * blocks.queries * sizes.heads
            rows = each * slabs.even_size(
                blocks.of_queries, each * blocks.listed_keys, _MOST_KEPT_LOGITS
            )
        return plan._replace(
            workspace_bytes=extension.module().kept_logits_bytes(rows, blocks.listed_keys)
        )

    def instance(self, problem: Problem) -> Instance:
        return dataclasses.replace(
            super().instance(problem),
            family=self.family,
            is_paged=problem.is_paged,
            keeps_logits=problem.wanted.key_weights is not None,
        )

    def solve(self, problem: Problem, target: Target) -> Arrays:
        if problem.is_backward:
            return self._gradients(problem, target)
        plan, results = self.launch(problem, target), problem.results
        if problem.wanted.key_weights is not None:
            rows = results["output"].shape[:-1]
            results = results | {"split_lse": jax.ShapeDtypeStruct((*rows, 2), jnp.float32)}
        attributes = Blocks.of(problem).attributes()
        return self.call(problem, target, plan, results, splits=plan.splits, **attributes)

    def sums_values_with_keys(self, problem: Problem) -> bool:
        return False

    def _gradients(self, problem: Problem, target: Target) -> Arrays:
        wanted, tile = problem.results, self.tile(problem).queries
        first, *others = (
            self._pass(problem, target, order)
            for order in list_order.choose(problem, tile, target.multiprocessors)
        )
        grads = first | {name: own[name] for own in others for name in _HEADS[1:]}
        like = wanted["d_value"]
        if self.sums_values_with_keys(problem):
            grads["d_value"] = jnp.zeros(like.shape, like.dtype)
        grads |= {name: grads[name].astype(wanted[name].dtype) for name in _HEADS}
        grads["d_value"] = resize_rows(grads["d_value"], like.shape[-1])
        return fused.with_option_gradients(problem, grads)

    def _pass(self, problem: Problem, target: Target, order: Order) -> Arrays:
        results: Types = fused.gradient_buffers(problem)
        results |= {name: results[name].update(dtype=jnp.float32) for name in _HEADS}
        like = results.pop("d_value")
        if not self.sums_values_with_keys(problem):
            results["d_value"] = like.update(shape=(*like.shape[:-1], problem.sizes.value_size))
        ordered = problem.x | {"key_indices": list_order.entries(problem, order.chunk)}
        return self.call(
            problem.but(x=ordered),
            target,
            self.launch(problem, target),
            results,
            dataclasses.replace(self.instance(problem), is_by_key=order.chunk > 0),
            reproducible=problem.options.reproducible,
            unscaled_d_query=problem.options.traced_scale,
            list_chunk=order.chunk,
            list_run=order.run,
            **Blocks.of(problem).attributes(),
        )


class DecodeLists(Lists):
    name = "decode_lists"
    family = "decode"
    takes_wide_heads = False

    def is_offered(self, problem: Problem, target: Target) -> bool:
        return not problem.is_backward

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        if problem.options.dropout or problem.x["key"].dtype.itemsize == 1:
            return "the decode kernel takes neither dropout nor float8"
        if Blocks.of(problem).rows > (most := self.tile(problem).queries):
            return f"the decode kernel is for lists that up to {most} queries and heads share"
        return None


class HopperLists(Lists):
    name = "hopper_lists"
    family = "hopper"
    resident_blocks = 1

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if reason := super().refusal(problem, target) or fused.why_not_hopper(problem, target):
            return reason
        if not problem.is_backward and problem.options.dropout:
            return "the Hopper kernel for key_indices has no dropout"
        if problem.is_backward and fused.is_wide(problem) and not problem.options.value_size:
            return "the Hopper kernel's gradients take heads this wide only with value_size"
        return None

    def sums_values_with_keys(self, problem: Problem) -> bool:
        return fused.is_wide(problem)


class PortableLists(Lists):
    name = "portable_lists"
    family = "portable"
    has_tangents = True  # It refuses them, which gives the reason for plain JAX.


IN_ORDER = (DecodeLists(), HopperLists(), PortableLists())  # of preference


def first_able[Own: Backend](
    backends: Sequence[Own], problem: Problem, target: Target
) -> Own | None:
    offered = (own for own in backends if own.is_offered(problem, target))
    return next((own for own in offered if not own.refusal(problem, target)), None)
