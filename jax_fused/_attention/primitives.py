"""Attention in one kernel, with no T x S array. Other platforms lower it to the composed path."""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_fused._attention import composed, handlers, packing, tile_map
from jax_fused._attention.problem import ARGUMENTS, AXES, WHOLE, Options
from jax_fused._core import checks
from jax_fused._core.primitive import Arrays, Kernel, Op, Shapes, present
from jax_fused._core.target import Target
from jax_fused._ops.pad import resize_rows

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**28
MAX_ROWS = 2**30
_AFFORDABLE_WEIGHTS = 2**28

_HEADS = ("query", "key", "value")
_TERMS = ("bias", "slopes", "sinks")
_OUTPUTS = {"output": "tnv", "lse": "tn", "split_lse": "tn2"}
_AXES = AXES | tile_map.AXES | _OUTPUTS

_PRESETS = jax.lax.DotAlgorithmPreset
# The precisions at which XLA, too, multiplies float32 as TF32 on a GPU.
_AS_TF32 = (
    *(None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH),
    *(_PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32),
)

Attend = Callable[[Options, Arrays], Arrays]


def why_unsuited(options: Options, x: Arrays) -> str | None:
    """Why the fused kernel can't take this problem on any device."""
    size = max(x["query"].shape[-1], x["value"].shape[-1])
    if x["query"].dtype == jnp.float64:
        return "the fused kernel takes float16, bfloat16 and float32, not float64"
    if x["query"].dtype == jnp.float32 and not _allows_tf32(options.precision):
        return f"the fused kernel's float32 products are TF32, and precision is {options.precision}"
    if size > MAX_HEAD_SIZE:
        return f"the fused kernel takes head sizes up to {MAX_HEAD_SIZE}, not {size}"
    return None


def why_slower(options: Options, x: Arrays) -> str | None:
    """Why the composed path should take a problem that the fused kernel could."""
    query, value = x["query"], x["value"]
    is_wide = query.dtype == jnp.float32 and max(query.shape[-1], value.shape[-1]) > 128
    skips_much = options.window.left is not None or "query_starts" in x or "query_segments" in x
    weights = math.prod(query.shape[:-1]) * value.shape[-3]
    if not is_wide or skips_much or checks.is_symbolic((weights,)):
        return None
    if query.shape[-3] >= 128 and weights <= _AFFORDABLE_WEIGHTS:
        return "it is the faster one for float32 heads above 128; implementation='cuda' overrides"
    return None


def _allows_tf32(precision: Any) -> bool:
    if isinstance(precision, tuple) and not isinstance(precision, jax.lax.DotAlgorithm):
        return all(map(_allows_tf32, precision))
    if isinstance(precision, str):
        precision = _PRESETS.__members__.get(precision) or jax.lax.Precision(precision)
    return precision in _AS_TF32


def with_padded_heads(x: Arrays) -> Arrays:
    """The kernels need heads that start every 16 bytes. The scale was taken from the true size."""
    return x | {name: resize_rows(x[name], -(-x[name].shape[-1] // 8) * 8) for name in _HEADS}


def attend(options: Options, x: Arrays, *, required: bool) -> Arrays:
    out = Attention(options, required)(tile_map.with_map(with_padded_heads(x)))
    return {"output": resize_rows(out["output"], x["value"].shape[-1]), "lse": out["lse"]}


def named_for_checkpoint(out: Arrays) -> Arrays:
    return {
        name: checkpoint_name(array, f"attention_{'output' if name == 'output' else 'residual'}")
        if name in _OUTPUTS
        else array
        for name, array in out.items()
    }


def refusal(reason: str) -> ValueError:
    return ValueError(f"implementation='cuda' can't run this call: {reason}")


@dataclasses.dataclass(frozen=True)
class FusedKernel(Kernel):
    """What the passes share: where they can run, and what runs elsewhere."""

    options: Options
    required: bool  # raises, where it would otherwise take the composed path
    unused: tuple[str, ...] = ()  # sorted, so that its repr is the same in every process
    gpu: Target = dataclasses.field(default=Target(), kw_only=True)  # set to lower

    optional: ClassVar[frozenset[str]]  # the results that can be spared
    whole = WHOLE + "tw"

    @abc.abstractmethod
    def all_results(self, x: Arrays) -> Shapes: ...

    @abc.abstractmethod
    def through(self, attend: Attend, x: Arrays) -> Arrays:
        """The results, by way of a composed forward pass."""

    def axes(self, name: str) -> str:
        return _AXES[name.removeprefix("d_")]

    def results(self, x: Arrays) -> Shapes:
        return {name: like for name, like in self.all_results(x).items() if name not in self.unused}

    def without(self, unused: set[str]) -> Kernel:
        return dataclasses.replace(
            self, unused=tuple(sorted({*self.unused, *(unused & self.optional)}))
        )

    def plain(self, x: Arrays) -> Arrays:
        return self.through(composed.plain, tile_map.with_mask(x))

    def argument(self, name: str) -> str | None:
        return ARGUMENTS.get(name)

    def granules(self, x: Arrays) -> dict[str, int]:
        if "query_starts" in x or self.options.dropout:
            return {}
        is_tiled = "mask_classes" in x and x["mask_classes"].shape[-2] > 1
        is_one_tile = "mask_classes" in x and x["query"].shape[-3] <= tile_map.TILE
        return {"t": tile_map.TILE if is_tiled or is_one_tile else 1}

    def on_shard(self, x: Arrays, parts: Mapping[Hashable, jax.Array]) -> Arrays:
        if "t" not in parts:
            return x
        queries = x["query"].shape[-3]
        first = parts["t"] * queries
        x = x | {"offset": x["offset"] + first}
        if "query_lengths" in x:
            x["query_lengths"] = jnp.clip(x["query_lengths"] - first, 0, queries)
        return x

    def check_target(self, x: Arrays, target: Target) -> None:
        if target.why_no_kernels:
            self._refuse_if_required(target.why_no_kernels)

    def lower(self, x: Arrays, target: Target) -> Arrays:
        if not target.why_no_kernels and (
            reason := why_unsuited(self.options, x)
            or _why_symbolic(x)
            or self.why_not_this_shard(x)
        ):
            self._refuse_if_required(reason)
            return self.through(
                lambda options, x: composed.with_softmax_kernel(options, x, reason),
                tile_map.with_mask(x),
            )
        return Kernel.lower(dataclasses.replace(self, gpu=target), x, target)

    def why_not_this_shard(self, x: Arrays) -> str | None:
        sizes = handlers.sizes_of(x, self.batch(x))
        queries = max(sizes.queries, sizes.sequences * tile_map.TILE)
        rows = sizes.batch * max(sizes.heads * queries, sizes.key_heads * sizes.keys)
        if max(queries, sizes.keys) > MAX_LENGTH or rows > MAX_ROWS:
            return (
                "the fused kernel takes lengths up to 2^28, and batch x heads x length up to 2^30"
            )
        return None

    def _refuse_if_required(self, reason: str) -> None:
        if self.required:
            raise refusal(reason)


def _why_symbolic(x: Arrays) -> str | None:
    for name, array in x.items():
        if checks.is_symbolic(array.shape):
            return (
                f"the fused kernel needs fixed sizes, and {ARGUMENTS.get(name, name)} has the "
                f"symbolic shape {array.shape}; export one program for each shape"
            )
    return None


@dataclasses.dataclass(frozen=True)
class Attention(FusedKernel, Op, name="attention"):
    """`split_lse` is the base-2 log-sum-exp as two terms, which a large bias can't blur."""

    optional = frozenset({"lse", "split_lse"})

    def all_results(self, x: Arrays) -> Shapes:
        rows = x["query"].shape[-3:-1]
        shapes: Shapes = {
            "output": ((*rows, x["value"].shape[-1]), x["query"].dtype),
            "lse": (rows, jnp.float32),
        }
        if "bias" in x or "slopes" in x:
            shapes["split_lse"] = ((*rows, 2), jnp.float32)
        return shapes

    def through(self, attend: Attend, x: Arrays) -> Arrays:
        query = jnp.broadcast_to(x["query"], self.batch(x) + x["query"].shape[-3:])
        out = attend(self.options, x | {"query": query})
        top = out["lse"] * math.log2(math.e)
        return out | {"split_lse": jnp.stack([top, jnp.zeros_like(top)], -1)}

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        return handlers.forward(self.options, x, out, self.gpu)

    def forward(self, x: Arrays) -> tuple[Arrays, Arrays]:
        out = named_for_checkpoint(self.bind(x))
        return out, x | out

    def backward(self, saved: Arrays, d_out: Arrays, types: dict[str, Any]) -> Arrays:
        d_output = d_out["output"] if "output" in d_out else jnp.zeros_like(saved["output"])
        x = saved | present(d_output=d_output, d_lse=d_out.get("lse"))
        shared = tuple(size == 1 for size in types["bias"].shape[:-3]) if "bias" in types else ()
        out = AttentionBackward(self.options, self.required, bias_is_shared=shared).bind(x)
        grads = {name.removeprefix("d_"): gradient for name, gradient in out.items()}
        if self.options.traced_scale:
            grads["scale"] = (out["d_query"] * _live_queries(x)).sum((-3, -2, -1))
            grads["query"] = out["d_query"] * x["scale"][..., None, None, None]
        return grads


@dataclasses.dataclass(frozen=True)
class AttentionBackward(FusedKernel, name="attention_backward"):
    """With a traced scale, `d_query` is float32 and lacks that factor: it gives both gradients."""

    # `d_bias` is summed over these of the call's own batch axes, but never over those of `vmap`.
    bias_is_shared: tuple[bool, ...] = ()

    optional = frozenset(f"d_{name}" for name in _TERMS)

    def all_results(self, x: Arrays) -> Shapes:
        wide = {*_TERMS, "query"} if self.options.traced_scale else _TERMS
        return {
            f"d_{name}": (x[name].shape[-3:], jnp.float32 if name in wide else x[name].dtype)
            for name in (*_HEADS, *_TERMS)
            if name in x
        }

    def shapes(self, x: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = super().shapes(x)
        if "d_bias" in shapes:
            shape = list(shapes["d_bias"].shape)
            for axis, is_shared in enumerate(self.bias_is_shared, -3 - len(self.bias_is_shared)):
                shape[axis] = 1 if is_shared else shape[axis]
            shapes["d_bias"] = jax.ShapeDtypeStruct(tuple(shape), jnp.float32)
        return shapes

    def through(self, attend: Attend, x: Arrays) -> Arrays:
        shapes = self.shapes(x)
        if self.options.traced_scale:
            # Scaling the queries beforehand gives their gradient without that factor.
            scaled = _live_queries(x) * x["scale"][..., None, None, None]
            x = x | {name: x[name].astype(jnp.float32) for name in _HEADS}
            x |= {"query": scaled, "scale": jnp.ones_like(x["scale"])}

        def outputs(moved: Arrays) -> Arrays:
            out = attend(self.options, x | moved)
            return {name: out[name] for name in ("output", "lse") if f"d_{name}" in x}

        # Under `vmap` every example has gradients of its own, also for a shared operand.
        moving = {
            name[2:]: jnp.broadcast_to(x[name[2:]], like.shape) for name, like in shapes.items()
        }
        if "bias" in moving:
            moving["bias"] = moving["bias"].astype(jnp.float32)
        out, pull = jax.vjp(outputs, moving)
        (grads,) = pull(
            {
                name: jnp.broadcast_to(x[f"d_{name}"], y.shape).astype(y.dtype)
                for name, y in out.items()
            }
        )
        return {name: grads[name[2:]].astype(like.dtype) for name, like in shapes.items()}

    def why_not_this_shard(self, x: Arrays) -> str | None:
        shapes, sizes = self.shapes(x), handlers.sizes_of(x, self.batch(x))
        scores = sizes.batch * sizes.heads * sizes.queries * sizes.keys
        is_summed = "d_slopes" in shapes or ("d_bias" in shapes and shapes["d_bias"].size < scores)
        if self.options.reproducible and is_summed:
            return (
                "the fused kernel sums the gradients of alibi_slopes and of a broadcast bias in no "
                "fixed order, and reproducible=True asks for one"
            )
        return super().why_not_this_shard(x)

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        return handlers.backward(self.options, x, out, self.gpu)


def _live_queries(x: Arrays) -> jax.Array:
    lengths = packing.as_segments(x).get("query_lengths")
    return composed.zero_beyond(x["query"], lengths).astype(jnp.float32)
