"""What the CUDA back ends share: what they all refuse, and how their handlers are called."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_fused._attention import tile_map
from jax_fused._attention.backends import chunks, ordered_sums, plain
from jax_fused._attention.backends.base import (
    Backend,
    Chunks,
    Launch,
    Tile,
    ceil_div,
    keys_in_reach,
)
from jax_fused._attention.layout import DEFAULT, ROW_SCALES, Views
from jax_fused._attention.operands import operand
from jax_fused._attention.problem import Problem, Types
from jax_fused._attention.rules import launch as rule_launch
from jax_fused._attention.rules import program, tuning
from jax_fused._attention.rules.instance import Instance
from jax_fused._core import broadcast, custom_call, extension
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.pad import ResizeRows

_PRESETS = jax.lax.DotAlgorithmPreset
# The precisions at which XLA, too, multiplies float32 as TF32 on a GPU.
_AS_TF32 = (
    *(None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH),
    *(_PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32),
)

# The gradients that are added up by atomics, and so in no fixed order.
_TERMS = ("d_bias", "d_slopes")
_OF_KEYS = ("d_key", "d_value")
_ARGUMENTS = {"slopes": "alibi_slopes"}
# The names without a version are those of ffi/migrations.
_HANDLERS = {f"{name}_forward": f"{name}_forward_v3" for name in ("decode", "hopper", "portable")}
# A handler takes one entry for each sequence in the place of one for the batch entry.
_BY_SEQUENCE = {
    "sequence_offsets": "offset",
    "sequence_lengths": "key_lengths",
    "sequence_tables": "block_tables",
}


@functools.cache
def _tile(kernel: str, entry_bytes: int, head_size: int, value_size: int) -> Tile:
    return Tile(*extension.module().tile(kernel, entry_bytes, head_size, value_size))


def why_unsuited(problem: Problem) -> str | None:
    """Why no kernel takes this problem, on any device and however it is sharded."""
    if reason := why_wrong_type(problem.x["query"].dtype, problem.options.precision):
        return reason
    if reason := rule_launch.why_uncompilable(problem):
        return reason
    if extension.why_unusable(None):
        return None
    # Which heads can be served over pages is settled for each back end, once the card is known.
    return problem.why_symbolic or (None if problem.is_paged else why_too_wide(problem))


def why_wrong_type(dtype: jnp.dtype, precision: Any) -> str | None:
    if dtype == jnp.float64:
        return "the fused kernel takes float16, bfloat16 and float32, not float64"
    if dtype == jnp.float32 and not allows_tf32(precision):
        return f"the fused kernel's float32 products are TF32, and precision is {precision}"
    return None


def why_too_wide(problem: Problem) -> str | None:
    if not is_wide(problem):
        return None
    sizes, limits = problem.sizes, extension.module()
    if sizes.entry_bytes != 2:
        return (
            f"in float32 the fused kernel takes head sizes up to {limits.max_head_size}, "
            f"not {max(sizes.head_size, sizes.value_size)}"
        )
    most_of_keys, most_of_values = limits.max_wide_sizes
    if sizes.head_size > most_of_keys or sizes.value_size > most_of_values:
        return (
            f"the fused kernel takes keys of up to {most_of_keys} and values of up to "
            f"{most_of_values}, not {sizes.head_size} and {sizes.value_size}"
        )
    return None


def is_wide(problem: Problem) -> bool:
    """Whether its results are too wide for a block's registers, which only some kernels allow."""
    if extension.why_unusable(None) or problem.why_symbolic:
        return False  # There is no kernel to ask about its limits, or no size to hold to them.
    most: int = extension.module().max_head_size
    return max(problem.sizes.head_size, problem.sizes.value_size) > most


def allows_tf32(precision: Any) -> bool:
    if isinstance(precision, tuple) and not isinstance(precision, jax.lax.DotAlgorithm):
        return all(map(allows_tf32, precision))
    if isinstance(precision, str):
        precision = _PRESETS.__members__.get(precision) or jax.lax.Precision(precision)
    return precision in _AS_TF32


def why_too_large(problem: Problem) -> str | None:
    sizes, limits = problem.sizes, extension.module()
    queries = max(sizes.queries, sizes.sequences * limits.map_tile)
    # The batch shares a pool of pages, so that counts only once.
    key_rows = (
        math.prod(problem.x["value"].shape[:-1])
        if problem.is_paged
        else sizes.batch * sizes.keys * sizes.key_heads
    )
    if (
        max(queries, sizes.keys) > limits.max_length
        or max(sizes.batch * sizes.heads * queries, key_rows) > limits.max_rows
    ):
        return (
            f"the fused kernel takes lengths up to 2^{limits.max_length.bit_length() - 1}, and "
            f"batch x heads x length up to 2^{limits.max_rows.bit_length() - 1}"
        )
    return None


def why_not_hopper(problem: Problem, target: Target) -> str | None:
    if target.why_not_hopper or problem.sizes.entry_bytes == 2:
        return target.why_not_hopper
    return "the Hopper kernel takes float16 and bfloat16, not float32"


def _why_no_row_scales(problem: Problem) -> str | None:
    given, dtype = problem.given, problem.x["key"].dtype
    if given.key_row_scales is not None and dtype.itemsize > 1:
        return f"the fused kernel takes a scale for each token with float8 pages, not {dtype}"
    if problem.options.value_size and given.value_row_scales is not None:
        return "the fused kernel takes a latent cache's scales for each token from key_scale alone"
    return None


def _why_no_tangents(problem: Problem) -> str | None:
    if not problem.tangents:
        return None
    others = (name for name in problem.tangents if name not in ("query", "key", "value"))
    if names := sorted({_ARGUMENTS.get(name) or operand(name).argument or name for name in others}):
        return (
            f"the fused kernel takes tangents of query, key and value, not of {' or '.join(names)}"
        )
    size = max(problem.sizes.head_size, problem.sizes.value_size)
    if size > (most := extension.module().max_tangent_head_size):
        return f"the fused kernel takes tangents for head sizes up to {most}, not {size}"
    return None


class FusedBackend(Backend):
    """Its kernels are `<name>_forward`, `_backward` and `_tangent`."""

    is_fused = True
    log_of_base = math.log(2)
    takes_wide_heads: ClassVar[bool] = False
    # If not, only the keys, the values and a projection are read where they lie.
    takes_any_layout: ClassVar[bool] = True
    # Whether it can place a paged call's queries from the caller's lengths. A short step would
    # notice the launch with which XLA does that.
    places_queries: ClassVar[bool] = False

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return (
            why_unsuited(problem)
            or target.why_no_kernels
            or self.why_wrong_heads(problem)
            or _why_no_row_scales(problem)
            or _why_no_tangents(problem)
            or why_too_large(problem)
            or self.why_unordered(problem)
            or rule_launch.refusal(problem)
        )

    def why_wrong_heads(self, problem: Problem) -> str | None:
        sizes, dtype = problem.sizes, problem.x["key"].dtype
        unit = 16 if dtype.itemsize == 1 else 8
        if is_wide(problem) and not self.takes_wide_heads:
            return (
                f"the {self.name} kernel takes head sizes up to {extension.module().max_head_size}"
                f", not {max(sizes.head_size, sizes.value_size)}"
            )
        if reason := why_too_wide(problem):
            return reason
        if problem.is_paged and (sizes.head_size % unit or sizes.value_size % unit):
            return (
                f"the fused kernel reads {dtype} pages whose head sizes are multiples of {unit}, "
                f"not {sizes.head_size} and {sizes.value_size}"
            )
        return None

    def why_unordered(self, problem: Problem) -> str | None:
        if not ordered_sums.names(problem):
            return None
        return (
            f"the {self.name} kernel sums the gradients of alibi_slopes and of a broadcast bias in "
            "no fixed order here, and reproducible=True asks for one"
        )

    def kernel(self, problem: Problem) -> str:
        if problem.tangents:
            return f"{self.name}_tangent"
        return f"{self.name}_{'backward' if problem.is_backward else 'forward'}"

    def tile(self, problem: Problem) -> Tile:
        sizes = problem.sizes
        return _tile(self.kernel(problem), sizes.entry_bytes, sizes.head_size, sizes.value_size)

    def bytes_in_reach(self, problem: Problem) -> int:
        """Of the keys and values that a tile of queries passes, padded as the kernel pads them."""
        tile = self.tile(problem)
        return (
            keys_in_reach(problem) * (tile.head_size + tile.value_size) * problem.sizes.entry_bytes
        )

    def splits(self, problem: Problem, target: Target) -> int:
        """Between how many blocks a forward pass best divides the keys of one tile of rows."""
        return 1

    def chunks(self, problem: Problem, target: Target) -> Chunks:
        """How a backward pass divides a key tile's work."""
        tile, window = self.tile(problem), problem.options.window
        return chunks.choose(problem.sizes, window, tile.queries, tile.keys, target.multiprocessors)

    def shares_prefixes(self, problem: Problem) -> bool:
        """Whether the kernel is to look for leading pages that sequences share."""
        return False

    def attributes_of(self, problem: Problem, plan: Launch, target: Target) -> dict[str, Any]:
        """For a pass that gives no gradients."""
        return {"splits": plan.splits}

    def launch(self, problem: Problem, target: Target) -> Launch:
        kernel, is_forward = self.kernel(problem), not (problem.is_backward or problem.tangents)
        splits = self.splits(problem, target) if is_forward else 1
        parts = self.chunks(problem, target) if problem.is_backward else Chunks()
        workspace = extension.module().workspace_bytes(
            kernel,
            problem.sizes,
            splits,
            problem.options.reproducible,
            self.shares_prefixes(problem),
        )
        return Launch(kernel, self.tile(problem), splits, parts, workspace)

    def instance(self, problem: Problem) -> Instance:
        """The kernel for the problem's rules."""
        tile = self.tile(problem)
        return rule_launch.instance(self.name, problem, tile.head_size, tile.value_size)

    def solve(self, problem: Problem, target: Target) -> Arrays:
        problem = tuning.tuned(problem)
        if not problem.is_backward:
            plan = self.launch(problem, target)
            return self.call(
                problem, target, plan, problem.results, **self.attributes_of(problem, plan, target)
            )
        others = {name: like for name, like in problem.results.items() if name not in _TERMS}
        grads = self.backward(problem, target)
        if problem.options.soft_cap is None or others == problem.results:
            return grads
        # One launch can't give the gradients on both sides of the cap.
        return grads | self.backward(problem.but(results=others), target)

    def backward(
        self,
        problem: Problem,
        target: Target,
        split: Chunks | None = None,
        **attributes: Any,
    ) -> Arrays:
        wanted, sizes, batch = problem.results, problem.sizes, problem.batch
        plan = self.launch(problem, target)
        split = split or plan.chunks
        results = gradient_buffers(problem)
        # The chunks' sums have dK and dV of one width.
        row = (sizes.key_heads, max(sizes.head_size, sizes.value_size))
        partial = _floats(*batch, sizes.keys, split.parts, 2, *row)
        if problem.stands_in_for_float32:
            results = {n: like for n, like in results.items() if n not in _OF_KEYS}
            results["chunks"] = partial
        elif split.parts > 1:
            wide = jax.ShapeDtypeStruct((*batch, sizes.keys, *row), wanted["d_key"].dtype)
            results |= {"d_key": wide, "d_value": wide, "chunks": partial}
        grads = self.call(
            problem,
            target,
            plan,
            results,
            reproducible=problem.options.reproducible,
            unscaled_d_query=problem.options.traced_scale,
            head_chunks=split.heads,
            query_chunks=split.queries,
            **attributes,
        )
        for place, name in enumerate(_OF_KEYS):
            if problem.stands_in_for_float32:
                grads[name] = grads["chunks"][..., place, :, : wanted[name].shape[-1]].sum(-3)
            elif grads[name].shape != wanted[name].shape:
                narrow = ResizeRows(wanted[name].shape[-1])
                grads[name] = narrow.cuda({"rows": grads[name]}, {"rows": wanted[name]})["rows"]
        return with_option_gradients(problem, grads)

    def call(
        self,
        problem: Problem,
        target: Target,
        plan: Launch,
        results: Types,
        instance: Instance | None = None,
        **attributes: Any,
    ) -> Arrays:
        results = results | workspace_of(plan)
        if instance or problem.options.rules or problem.has_lists:
            attributes |= program.attributes(instance or self.instance(problem), target)
        x, views, layout = (
            _laid_out(problem, self.places_queries),
            _readable_views(problem),
            DEFAULT,
        )
        if views:
            layout = views.layout
            if self.takes_any_layout:
                results = views.result_types(results)
            else:
                layout = dataclasses.replace(layout, queries_heads_first=False)
            x = views.stored(x, layout)
        out = self.call_handler(
            problem,
            target,
            plan.kernel,
            broadcast.batch_indexable(_batched_alike(x, len(problem.batch)), problem.batch)
            | rule_launch.operands(problem),
            results,
            problem.options.attributes() | layout.attributes() | attributes,
        )
        return views.of(out) if views and self.takes_any_layout else out

    def call_handler(
        self,
        problem: Problem,
        target: Target,
        kernel: str,
        operands: dict[str, Any],
        results: Types,
        attributes: dict[str, Any],
    ) -> Arrays:
        """The arrays are as the kernel reads and writes them."""
        return call_by_name(kernel, operands, results, attributes)


def workspace_of(plan: Launch) -> Types:
    return {"workspace": _floats(ceil_div(plan.workspace_bytes, 4))} if plan.workspace_bytes else {}


def _readable_views(problem: Problem) -> Views | None:
    """A projection has more rows than any of its parts, and may have too many for the kernels."""
    projection = problem.views.projection if problem.views else None
    if projection is None:
        return problem.views
    rows = problem.sizes.batch * math.prod(projection.shape[-4:-1])
    return problem.views if rows <= extension.module().max_rows else None


def gradient_buffers(problem: Problem) -> Types:
    """What a backward handler is to write, for the results that are wanted."""
    wanted, sizes, batch = problem.results, problem.sizes, problem.batch
    results = {
        name: like for name, like in wanted.items() if not name.startswith(("d_sinks", "d_rule_"))
    } | rule_launch.gradient_buffers(problem)
    if problem.wanted.d_bias is not None:
        results["d_bias"] = jax.eval_shape(
            lambda like: broadcast.indexable(_in_groups(like), batch), wanted["d_bias"]
        )
    if problem.wanted.d_sinks is not None:
        results["delta"] = _floats(*batch, sizes.queries, sizes.heads)
    return results


def with_option_gradients(problem: Problem, grads: Arrays) -> Arrays:
    """Those of a bias, the sinks and the rules' operands, from what the handler wrote."""
    grads = grads | rule_launch.gradients(problem, grads)
    if (like := problem.wanted.d_bias) is not None:
        grads["d_bias"] = _ungrouped(grads["d_bias"], like.shape)
    if problem.wanted.d_sinks is not None:
        grads["d_sinks"] = plain.sinks_gradient(
            problem.x["sinks"], problem.x["lse"], grads["delta"]
        )
    return grads


def call_by_name(
    kernel: str,
    operands: dict[str, Any],
    results: Types,
    attributes: dict[str, Any],
    earlier: Arrays | None = None,
) -> Arrays:
    """The names must be those of ffi/handlers/attention_names.h. One that stands for a list has a
    colon and a number after it. `earlier` has some of the results, partly written."""
    earlier = earlier or {}
    operands = {f"earlier_results:{name}": array for name, array in earlier.items()} | operands
    results = {name: results[name] for name in (*earlier, *results)}
    known = extension.module()
    buffers = {
        kind: [name.partition(":")[0] for name in names]
        for kind, names in (("operands", operands), ("results", results))
    }
    for kind, names in (*buffers.items(), ("attributes", list(attributes))):
        if unknown := sorted(set(names) - set(getattr(known, f"attention_{kind}"))):
            raise KeyError(f"the attention handlers have no {kind} named {unknown}")
    lists: dict[str, Any] = {kind: ",".join(names) for kind, names in buffers.items()}
    return custom_call.call(
        _HANDLERS.get(kernel, kernel),
        list(operands.values()),
        results,
        in_place=len(earlier),
        **attributes,
        **lists,
    )


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _laid_out(problem: Problem, places_queries: bool) -> Arrays:
    """The operands as the kernels read them, with the query first."""
    x = {"query": problem.x["query"]}
    x |= {name: array for name, array in problem.x.items() if not name.startswith("rule_")}
    given = problem.given
    if given.bias is not None:
        x["bias"] = _in_groups(given.bias)
    if given.is_packed:
        del x["offset"]
    if (lengths := x.pop("unclamped_lengths", None)) is not None and places_queries:
        x["key_lengths"] = lengths
        del x["offset"]
    if problem.options.value_size:
        del x["value"]
    x |= {theirs: x.pop(ours) for ours, theirs in _BY_SEQUENCE.items() if ours in given.arrays}
    for side in ("query", "key") if given.has_segments else ():
        padded = tile_map.in_whole_tiles(x[f"{side}_segments"], 1, "edge")
        ids = padded.reshape(*padded.shape[:-1], -1, tile_map.TILE)
        x |= {f"{side}_segments": ids, f"{side}_ranges": jnp.stack([ids.min(-1), ids.max(-1)], -1)}
    return x


def _batched_alike(x: Arrays, rank: int) -> Arrays:
    """A kernel finds a row's scale by the row's own number, so the two need the same batch."""
    for pool, scales in zip(("key", "value"), ROW_SCALES, strict=True):
        if scales in x:
            batch = jnp.broadcast_shapes(x[pool].shape[:rank], x[scales].shape[:rank])
            x = x | {n: jnp.broadcast_to(x[n], batch + x[n].shape[rank:]) for n in (pool, scales)}
    return x


def _in_groups(bias: jax.Array) -> jax.Array:
    """The kernels read a bias's keys in groups, and repeat its last group."""
    group = extension.module().bias_group
    if bias.shape[-1] == 1:
        return jnp.broadcast_to(bias, (*bias.shape[:-1], group))
    extra = -bias.shape[-1] % group
    return jnp.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, extra)]) if extra else bias


def _ungrouped(d_bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return broadcast.summed_to(d_bias if shape[-1] == 1 else d_bias[..., : shape[-1]], shape)
