"""Attention's two primitives. Each lowers to the back end that is chosen for one device's shard."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_fused._attention import backends, dropout, packing, tile_map
from jax_fused._attention.backends import composed, plain
from jax_fused._attention.backends.base import Backend
from jax_fused._attention.backends.blockwise import Blockwise
from jax_fused._attention.problem import WHOLE, Options, Problem, forward_results, operand
from jax_fused._core import checks
from jax_fused._core.primitive import Arrays, Kernel, Op, Shapes, present
from jax_fused._core.target import Target

_HEADS = ("query", "key", "value")
_CHECKPOINT_NAMES = {
    "output": "attention_output",
    "lse": "attention_residual",
    "split_lse": "attention_residual",
}


def named_for_checkpoint(out: Arrays) -> Arrays:
    return {
        name: checkpoint_name(a, _CHECKPOINT_NAMES[name]) if name in _CHECKPOINT_NAMES else a
        for name, a in out.items()
    }


def _with_sinks(out: Arrays, x: Arrays, log_of_base: float) -> Arrays:
    """The results of a forward pass that left the sinks out, as if it hadn't."""
    sinks = plain.by_query(
        x, jnp.broadcast_to(x["sinks"], (*x["sinks"].shape[:-2], x["query"].shape[-3], 1))
    )
    share, lse = plain.with_sinks(out["lse"][..., None], sinks[..., None])
    top, rest = out["split_lse"][..., :1], out["split_lse"][..., 1:]
    sink_wins = (share < 0.5) & (lse > -jnp.inf)
    split = (
        jnp.where(sink_wins, lse / log_of_base, top),
        jnp.where(sink_wins, 0, rest - jnp.log(jnp.maximum(share, 0.5)) / log_of_base),
    )
    output = (share * out["output"].astype(share.dtype)).astype(out["output"].dtype)
    return {"output": output, "lse": lse[..., 0], "split_lse": jnp.concatenate(split, -1)}


@dataclasses.dataclass(frozen=True)
class AttentionPass(Kernel):
    """What the forward and the backward primitive share."""

    options: Options
    required: bool  # Leaving the fused kernels is then an error.
    unused: tuple[str, ...] = ()  # It is sorted, so that its repr is the same in every process.

    whole = WHOLE + "t"

    def axes(self, name: str) -> str:
        return operand(name).axes

    def argument(self, name: str) -> str | None:
        if self.options.page_size and name in ("key", "value"):
            return "key_pages" if self.options.value_size else f"{name}_pages"
        return operand(name).argument

    def without(self, unused: set[str]) -> Kernel:
        always = {"output", *(f"d_{name}" for name in _HEADS)}
        return dataclasses.replace(self, unused=tuple(sorted({*self.unused, *unused} - always)))

    def used(self, results: Shapes) -> Shapes:
        return {name: like for name, like in results.items() if name not in self.unused}

    def granules(self, x: Arrays) -> dict[str, int]:
        """The queries may be split, between whole tiles of a mask and whole draws of dropout."""
        if "mask_classes" in x:
            is_one_row = x["mask_classes"].shape[-2] < tile_map.count_tiles(x["query"].shape[-3])
            if not is_one_row:
                return {"t": tile_map.TILE}
        if self.options.dropout:
            return {} if "query_starts" in x else {"t": dropout.TILE}
        return {"t": 1}

    def on_shard(self, x: Arrays, parts: Mapping[Hashable, jax.Array]) -> Arrays:
        if "t" not in parts:
            return x
        queries = x["query"].shape[-3]
        first = parts["t"] * queries
        if "query_starts" in x:
            return packing.from_query(x, first)
        x = x | {"offset": x["offset"] + first}
        if "query_lengths" in x:
            x["query_lengths"] = jnp.clip(x["query_lengths"] - first, 0, queries)
        if self.options.dropout:
            x["first_query"] = checks.with_rank(first, x["offset"].ndim)
        return x

    def problem(self, x: Arrays) -> Problem:
        return Problem(self.options, x, self.shapes(x))

    def choose(self, problem: Problem, target: Target) -> backends.Choice:
        return backends.choose(problem, target, prefer_fused=self.required)

    def check_target(self, x: Arrays, target: Target) -> None:
        if self.required and target.why_no_kernels:
            self.choose(self.problem(x), target).require_fused()

    def plain(self, x: Arrays) -> Arrays:
        return composed.solve(self.problem(x))

    def lower(self, x: Arrays, target: Target) -> Arrays:
        if any(array.size == 0 for array in x.values()):
            return self.plain(x)
        problem = self.problem(x)
        choice = self.choose(problem, target)
        if self.required:
            choice.require_fused()
        choice.warn_unless_fused(target)
        return self.solve(problem, choice.backend, target)

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        return backend.solve(problem, target)


@dataclasses.dataclass(frozen=True)
class Attention(AttentionPass, Op, name="attention"):
    def results(self, x: Arrays) -> Shapes:
        return self.used(forward_results(self.options, x))

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        if "max_logit" not in problem.results:
            return backend.solve(problem, target)
        # The greatest logit is the top of the split log-sum-exp, before any sink joins in.
        x = {name: array for name, array in problem.x.items() if name != "sinks"}
        lse = problem.results["max_logit"].update(dtype=x["scale"].dtype)
        wanted = {
            "output": problem.results["output"],
            "lse": lse,
            "split_lse": lse.update(shape=(*lse.shape, 2)),
        }
        out = backend.solve(Problem(self.options, x, wanted), target)
        top = jnp.where(
            jnp.isnan(out["lse"]), jnp.nan, out["split_lse"][..., 0] * backend.log_of_base
        )
        if "sinks" in problem.x:
            out = _with_sinks(out, packing.as_segments(problem.x), backend.log_of_base)
        return out | {"max_logit": top.astype(jnp.float32)}

    def forward(self, x: Arrays) -> tuple[Arrays, Arrays]:
        out = named_for_checkpoint(self.bind(x))
        return out, x | {name: out[name] for name in _CHECKPOINT_NAMES if name in out}

    def backward(self, saved: Arrays, d_out: Arrays, types: dict[str, Any]) -> Arrays:
        d_output = d_out["output"] if "output" in d_out else jnp.zeros_like(saved["output"])
        x = saved | present(d_output=d_output, d_lse=d_out.get("lse"))
        out = AttentionBackward.of(self.options, self.required, types).bind(x)
        grads = {name.removeprefix("d_"): gradient for name, gradient in out.items()}
        if self.options.traced_scale:
            lengths = packing.as_segments(x).get("query_lengths")
            query = plain.zero_beyond(x["query"], lengths).astype(x["scale"].dtype)
            grads["scale"] = (out["d_query"] * query).sum((-3, -2, -1))
            grads["query"] = out["d_query"] * x["scale"][..., None, None, None]
        return grads


@dataclasses.dataclass(frozen=True)
class AttentionBackward(AttentionPass, name="attention_backward"):
    """With a traced scale, `d_query` is float32 and lacks that factor: it gives both gradients."""

    # Large gradients are summed in the kernel over those of the call's own batch axes that share
    # the operand, but never over those of `vmap`. This has their names, and a flag for each axis.
    shared: tuple[tuple[str, tuple[bool, ...]], ...] = ()

    @classmethod
    def of(
        cls, options: Options, required: bool, operands: Mapping[str, Any]
    ) -> "AttentionBackward":
        shared = tuple(
            (
                f"d_{name}",
                tuple(size == 1 for size in like.shape[: like.ndim - len(operand(name).axes)]),
            )
            for name, like in operands.items()
            if name == "bias" or name.startswith("rule_score_table")
        )
        return cls(options, required, shared=shared)

    def results(self, x: Arrays) -> Shapes:
        narrow = _HEADS[1:] if self.options.traced_scale else _HEADS
        real = checks.compute_dtype(x["query"].dtype)
        return self.used(
            {
                f"d_{name}": (
                    x[name].shape[x[name].ndim - len(self.axes(name)) :],
                    x[name].dtype if name in narrow else real,
                )
                for name in dict.fromkeys([*_HEADS, *x])
                if operand(name).has_gradient and jnp.issubdtype(x[name].dtype, jnp.floating)
            }
        )

    def shapes(self, x: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = super().shapes(x)
        for name, flags in self.shared:
            if name in shapes:
                shape = list(shapes[name].shape)
                for axis, is_shared in enumerate(flags, -len(self.axes(name)) - len(flags)):
                    shape[axis] = 1 if is_shared else shape[axis]
                shapes[name] = jax.ShapeDtypeStruct(tuple(shape), shapes[name].dtype)
        return shapes

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        if (
            isinstance(backend, Blockwise)
            and not self.options.is_partial
            and "split_lse" in problem.x
        ):
            forward = problem.forward_pass()
            # One back end's `split_lse` fits only its own rounding, so another makes it anew.
            if self.choose(forward, target).backend is not backend:
                again = {"split_lse": backend.solve(forward, target)["split_lse"]}
                problem = dataclasses.replace(problem, x=problem.x | again)
        return backend.solve(problem, target)
