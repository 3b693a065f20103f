"""Attention in one kernel, with no T x S array. Other platforms lower it to the composed path."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_fused import _handler, _native
from jax_fused._attention import composed, plan
from jax_fused._attention.problem import AXES, Options
from jax_fused._pad import ResizeRows, resize_rows
from jax_fused._primitive import Arrays, Kernel, Op, Shapes, present

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**28
MAX_ROWS = 2**30

_HEADS = ("query", "key", "value")
_INPUTS = (*_HEADS, "scale", "offset", "query_lengths", "key_lengths")
_AXES = AXES | {"output": "tnv", "lse": "tn"}
_UNFUSED = {
    "bias": "bias",
    "mask": "mask",
    "slopes": "alibi_slopes",
    "sinks": "sinks",
    "query_segments": "segment_ids",
    "seed": "dropout",
}

Attend = Callable[[Options, Arrays], Arrays]


def why_unsuited(options: Options, x: Arrays) -> str | None:
    """Why the fused kernel can't take this problem on any device."""
    given = [argument for name, argument in _UNFUSED.items() if name in x]
    given += ["logits_soft_cap"] * (options.soft_cap is not None)
    size = max(x["query"].shape[-1], x["value"].shape[-1])
    if x["query"].dtype not in (jnp.float16, jnp.bfloat16):
        return f"the fused kernel takes float16 and bfloat16, not {x['query'].dtype}"
    if size > MAX_HEAD_SIZE:
        return f"the fused kernel takes head sizes up to {MAX_HEAD_SIZE}, not {size}"
    return f"the fused kernel doesn't take {', '.join(given)}" if given else None


def attend(options: Options, x: Arrays, *, required: bool) -> Arrays:
    # The TMA needs heads that start every 16 bytes. The scale was taken from the true size.
    padded = {name: resize_rows(x[name], -(-x[name].shape[-1] // 8) * 8) for name in _HEADS}
    out = Attention(options, required)(x | padded)
    return out | {"output": resize_rows(out["output"], x["value"].shape[-1])}


def named_for_checkpoint(out: Arrays) -> Arrays:
    return {
        "output": checkpoint_name(out["output"], "attention_output"),
        "lse": checkpoint_name(out["lse"], "attention_residual"),
    }


@dataclasses.dataclass(frozen=True)
class _FusedKernel(Kernel):
    """What the two passes share: where they can run, and what runs elsewhere."""

    options: Options
    required: bool  # raises, where it would otherwise take the composed path

    whole = "tshv"

    def axes(self, name: str) -> str:
        return _AXES[name.removeprefix("d_")]

    @abc.abstractmethod
    def through(self, attend: Attend, x: Arrays) -> Arrays:
        """The results, by way of a composed forward pass."""

    def plain(self, x: Arrays) -> Arrays:
        return self.through(composed.plain, self._with_whole_batch(x))

    def lower_for_other(self, x: Arrays, platforms: Sequence[str]) -> Arrays:
        self._refuse_if_required(f"it needs a Hopper GPU, not {' or '.join(platforms)}")
        return self.plain(x)

    def lower_for_cuda(self, x: Arrays, devices: Sequence[jax.Device]) -> Arrays:
        if reason := _native.why_any_unusable(devices):
            self._refuse_if_required(reason)
        elif reason := _native.why_not_hopper(devices) or self._why_too_large(x):
            self._refuse_if_required(reason)
            return self.through(
                lambda options, x: composed.with_softmax_kernel(options, x, reason),
                self._with_whole_batch(x),
            )
        return super().lower_for_cuda(x, devices)

    def _refuse_if_required(self, reason: str) -> None:
        if self.required:
            raise refusal(reason)

    def _why_too_large(self, x: Arrays) -> str | None:
        sizes = self.sizes(x)
        longest = max(sizes.queries, sizes.keys)
        if longest > MAX_LENGTH or sizes.batch * sizes.heads * longest > MAX_ROWS:
            return (
                "the fused kernel takes lengths up to 2^28, and batch x heads x length up to 2^30"
            )
        return None

    def _with_whole_batch(self, x: Arrays) -> Arrays:
        """Under `vmap` every example has gradients of its own, also for a shared operand."""
        batch = self.batch(x)
        return x | {name: jnp.broadcast_to(x[name], batch + x[name].shape[-3:]) for name in _HEADS}

    def sizes(self, x: Arrays) -> plan.Sizes:
        (queries, heads, size), (keys, key_heads, value_size) = (
            x["query"].shape[-3:],
            x["value"].shape[-3:],
        )
        return plan.Sizes(
            math.prod(self.batch(x)), queries, keys, heads, key_heads, max(size, value_size)
        )


def refusal(reason: str) -> ValueError:
    return ValueError(f"implementation='cuda' can't run this call: {reason}")


@dataclasses.dataclass(frozen=True)
class Attention(_FusedKernel, Op, name="attention"):
    with_lse: bool = True

    def results(self, x: Arrays) -> Shapes:
        rows = x["query"].shape[-3:-1]
        shapes: Shapes = {"output": ((*rows, x["value"].shape[-1]), x["query"].dtype)}
        return shapes | {"lse": (rows, jnp.float32)} if self.with_lse else shapes

    def without(self, unused: set[str]) -> Kernel:
        return dataclasses.replace(self, with_lse=False) if "lse" in unused else self

    def through(self, attend: Attend, x: Arrays) -> Arrays:
        return attend(self.options, x)

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        x = _handler.batch_indexable(x, self.batch(x))
        return _handler.call(
            "attention",
            [x.get(name) for name in _INPUTS],
            {"output": out["output"], "lse": out.get("lse"), "workspace": _words(1)},
            **self.options.window.attributes(),
        )

    def forward(self, x: Arrays) -> tuple[Arrays, Arrays]:
        out = named_for_checkpoint(self.bind(x))
        return out, x | out

    def backward(self, saved: Arrays, d_out: Arrays, types: dict[str, Any]) -> Arrays:
        d_output = d_out["output"] if "output" in d_out else jnp.zeros_like(saved["output"])
        x = saved | present(d_output=d_output, d_lse=d_out.get("lse"))
        out = AttentionBackward(self.options, self.required).bind(x)
        grads = {name: out[f"d_{name}"] for name in _HEADS}
        if self.options.traced_scale:
            query = composed.zero_beyond(x["query"], x.get("query_lengths")).astype(jnp.float32)
            grads["scale"] = (out["d_query"] * query).sum((-3, -2, -1))
            grads["query"] = out["d_query"] * x["scale"][..., None, None, None]
        return grads


@dataclasses.dataclass(frozen=True)
class AttentionBackward(_FusedKernel, name="attention_backward"):
    """With a traced scale, `d_query` is float32 and lacks that factor: it gives both gradients."""

    multiprocessors: int = plan.HOPPER_MULTIPROCESSORS

    def results(self, x: Arrays) -> Shapes:
        shapes: Shapes = {f"d_{name}": (x[name].shape[-3:], x[name].dtype) for name in _HEADS}
        if self.options.traced_scale:
            shapes["d_query"] = (x["query"].shape[-3:], jnp.float32)
        return shapes

    def through(self, attend: Attend, x: Arrays) -> Arrays:
        inputs = {name: x[name] for name in _INPUTS if name in x}

        def outputs(*heads: jax.Array) -> Arrays:
            out = attend(self.options, inputs | dict(zip(_HEADS, heads, strict=True)))
            return {name: out[name] for name in ("output", "lse") if f"d_{name}" in x}

        def gradients(*heads: jax.Array) -> tuple[jax.Array, ...]:
            out, pull = jax.vjp(outputs, *heads)
            return pull(
                {
                    name: jnp.broadcast_to(x[f"d_{name}"], like.shape).astype(like.dtype)
                    for name, like in out.items()
                }
            )

        query, key, value = (x[name] for name in _HEADS)
        if not self.options.traced_scale:
            return dict(zip(self.results(x), gradients(query, key, value), strict=True))
        # Scaling the queries beforehand gives their gradient without that factor.
        scale = inputs["scale"][..., None, None, None]
        inputs["scale"] = jnp.ones_like(inputs["scale"])
        query = composed.zero_beyond(query, x.get("query_lengths")).astype(jnp.float32) * scale
        d_query, *others = gradients(query, key.astype(jnp.float32), value.astype(jnp.float32))
        return dict(
            zip(self.results(x), [d_query, *(d.astype(key.dtype) for d in others)], strict=True)
        )

    def lower_for_cuda(self, x: Arrays, devices: Sequence[jax.Device]) -> Arrays:
        count = devices[0].core_count if devices else self.multiprocessors
        return _FusedKernel.lower_for_cuda(
            dataclasses.replace(self, multiprocessors=count), x, devices
        )

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        batch, sizes = self.batch(x), self.sizes(x)
        chunks = plan.choose_chunks(sizes, self.options.window, self.multiprocessors)
        results: dict[str, jax.ShapeDtypeStruct | None] = {**out, "chunks": None}
        if chunks.parts > 1:
            # The chunk reduction wants dK and dV of one width.
            row = (sizes.key_heads, sizes.head_size)
            wide = jax.ShapeDtypeStruct((*batch, sizes.keys, *row), x["key"].dtype)
            partial = jax.ShapeDtypeStruct((*batch, sizes.keys, chunks.parts, 2, *row), jnp.float32)
            results |= {"d_key": wide, "d_value": wide, "chunks": partial}
        x = _handler.batch_indexable(x, batch)
        grads = _handler.call(
            "attention_backward",
            [x.get(name) for name in (*_INPUTS, "output", "lse", "d_output", "d_lse")],
            results | {"workspace": _words(plan.workspace_words(sizes))},
            **self.options.window.attributes(),
            reproducible=self.options.reproducible,
            head_chunks=chunks.heads,
            query_chunks=chunks.queries,
        )
        for name, like in out.items():
            if grads[name].shape != like.shape:
                grads[name] = ResizeRows(like.shape[-1]).cuda(
                    {"rows": grads[name]}, {"rows": like}
                )["rows"]
        return grads


def _words(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count,), jnp.uint32)
