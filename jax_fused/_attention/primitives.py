"""Attention's primitives. Each lowers to the back end that is chosen for one device's shard.

The forward pass's JVP rule gives its results in two ways. Reverse mode takes a forward pass, and a
linear map whose transpose is the backward pass. Forward mode takes one tangent pass.
"""

import abc
import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_fused._attention import dropout, packing, paging, remainder, tile_map
from jax_fused._attention.backends import plain
from jax_fused._attention.backends.base import Backend
from jax_fused._attention.backends.blockwise import Blockwise
from jax_fused._attention.higher_order import Smooth, Solver, blockwise_tangents, solver_for
from jax_fused._attention.layout import HEADS, Layout, Views
from jax_fused._attention.operands import TANGENT, Operands, operand
from jax_fused._attention.plan import ASKED_FOR_XLA, Plan, plan
from jax_fused._attention.problem import Options, Problem, forward_results, tangents_in
from jax_fused._core import _compat, checks
from jax_fused._core.either import either
from jax_fused._core.linear import linear_map
from jax_fused._core.primitive import Arrays, Kernel, Shapes, fitted, present
from jax_fused._core.target import Target

_MOVING_RESULTS = ("output", "lse")
_CHECKPOINT_NAMES = {
    "output": "attention_output",
    remainder.NAME: "attention_output",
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
        present(query_lengths=packing.query_lengths(x)),
        jnp.broadcast_to(x["sinks"], (*x["sinks"].shape[:-2], x["query"].shape[-3], 1)),
    )
    share, lse = plain.with_sinks(out["lse"][..., None], sinks[..., None])
    row_max, log_sum = out["split_lse"][..., :1], out["split_lse"][..., 1:]
    sink_wins = (share < 0.5) & (lse > -jnp.inf)
    split = (
        jnp.where(sink_wins, lse / log_of_base, row_max),
        jnp.where(sink_wins, 0, log_sum - jnp.log(jnp.maximum(share, 0.5)) / log_of_base),
    )
    output = (share * out["output"].astype(share.dtype)).astype(out["output"].dtype)
    return remainder.beside(output, share * remainder.exact_output(out)) | {
        "lse": lse[..., 0],
        "split_lse": jnp.concatenate(split, -1),
    }


@dataclasses.dataclass(frozen=True)
class AttentionPass(Smooth):
    """What the forward, tangent and backward primitives share."""

    is_a_call: ClassVar[bool] = True  # `explain` lists only those.

    options: Options
    required: bool  # Leaving the fused kernels is then an error.
    unused: tuple[str, ...] = ()  # It is sorted, so that its repr is the same in every process.

    @property
    def layout(self) -> Layout:
        return self.options.layout

    @property
    def over_views(self) -> Self:
        """The same pass, for its operands' views."""
        return dataclasses.replace(self, options=self.options.in_default_layout)

    @property
    def joins_gradients(self) -> bool:
        """Whether those of the heads are one result, like a projection."""
        return False

    def axes(self, name: str) -> str:
        return self.layout.axes(name)

    def divided(self, name: str) -> str:
        return "n" if name == "qkv" else ""

    def argument(self, name: str) -> str | None:
        if self.options.page_size and name in ("key", "value"):
            return "key_pages" if self.options.value_size else f"{name}_pages"
        return operand(name).argument

    def without(self, unused: set[str]) -> Kernel:
        always = {"output", f"{TANGENT}output", *(f"d_{name}" for name in (*HEADS, "qkv"))}
        return dataclasses.replace(self, unused=tuple(sorted({*self.unused, *unused} - always)))

    @abc.abstractmethod
    def all_results(self, x: Arrays) -> Shapes:
        """In the default layout."""

    def results(self, x: Arrays) -> Shapes:
        results = {
            name: (self.layout.shape(name, shape), dtype)
            for name, (shape, dtype) in self.over_views.all_results(self.layout.types(x)).items()
            if name not in self.unused
        }
        if not self.joins_gradients:
            return results
        others = {name: like for name, like in results.items() if name[2:] not in HEADS}
        return {"d_qkv": (self.trailing("qkv", x["qkv"]), x["qkv"].dtype)} | others

    def granules(self, x: Arrays) -> dict[str, int]:
        """The queries may be split, between whole tiles of a mask, draws of dropout and blocks."""
        if Operands(x).qkv is not None:
            return {}
        x = self.layout.types(x)
        if (mask_classes := Operands(x).mask_classes) is not None:
            is_one_row = mask_classes.shape[-2] < tile_map.count_tiles(x["query"].shape[-3])
            if not is_one_row:
                return {"t": tile_map.TILE}
        block = self.options.block_size[0]
        if self.options.dropout:
            return {} if Operands(x).is_packed else {"t": math.lcm(dropout.QUERY_GRANULE, block)}
        return {"t": block}

    def on_shard(self, x: Arrays, parts: Mapping[Hashable, jax.Array]) -> Arrays:
        if "t" not in parts:
            return x
        queries = self.layout.types(x)["query"].shape[-3]
        first = parts["t"] * queries
        if Operands(x).is_packed:
            return paging.within_reach(self.options, packing.from_query(x, first))
        x = paging.within_reach(self.options, x | {"offset": x["offset"] + first})
        x.pop("unclamped_lengths", None)  # This device's queries aren't their sequences' last.
        if Operands(x).query_lengths is not None:
            x["query_lengths"] = jnp.clip(x["query_lengths"] - first, 0, queries)
        if self.options.dropout:
            x["first_query"] = checks.with_rank(first, x["offset"].ndim)
        return x

    def for_shard(self, parts: Mapping[Hashable, jax.Array]) -> Kernel:
        if "t" not in parts:
            return self
        options = dataclasses.replace(self.options, has_zero_offset=False)
        return dataclasses.replace(self, options=options)

    def problem(self, x: Arrays) -> Problem:
        """For planning, as its arrays may be mere shapes."""
        return self.over_views.problem_of_views(self.layout.types(x))

    def problem_of_views(self, x: Arrays, views: Views | None = None) -> Problem:
        return Problem(self.options, x, self.shapes(x), views)

    def plan(self, problem: Problem, target: Target) -> Plan:
        return plan(problem, self.allowed(target), prefer_fused=self.required)

    def allowed(self, target: Target) -> Target:
        """What `implementation` leaves of the target."""
        if self.options.implementation != "xla":
            return target
        return Target(target.platform, why_no_kernels=ASKED_FOR_XLA)

    def warn_unless_fused(self, choice: Plan, target: Target) -> None:
        if self.options.implementation != "xla":
            choice.warn_unless_fused(target)

    def check_target(self, x: Arrays, target: Target) -> None:
        if self.required and target.why_no_kernels:
            self.plan(self.problem(x), target).require_fused(self.options.implementation)

    def moves(self, name: str) -> bool:
        if name == "scale":
            return self.options.traced_scale or self.options.known_scale is None
        return operand(name).has_gradient

    def smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        out = self.over_views.solve_smoothly(self.layout.views(x), solve)
        return self.layout.stored(out, x["qkv"] if self.joins_gradients else None)

    def solve_smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        return solve(self.problem_of_views(x))

    def lower(self, x: Arrays, target: Target) -> Arrays:
        if any(array.size == 0 for array in x.values()):
            return self.plain(x)
        if self.layout.is_default:
            return self.lower_problem(self.problem_of_views(x), target)

        def through_views(*arrays: jax.Array) -> Arrays:
            views, own = Views(self.layout, dict(zip(x, arrays, strict=True))), self.over_views
            problem = own.problem_of_views(views.operands, views)
            out = own.lower_problem(problem, target)
            wanted = {name: out[name] for name in problem.results}
            return views.results(wanted, is_joined=self.joins_gradients)

        out: Arrays = _compat.call_without_dead_code(through_views, *x.values())
        return out

    def lower_problem(self, problem: Problem, target: Target) -> Arrays:
        choice = self.plan(problem, target)
        if self.required:
            choice.require_fused(self.options.implementation)
        self.warn_unless_fused(choice, target)
        return self.solve(problem, choice.backend, self.allowed(target))

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        return backend.solve(problem, target)


@dataclasses.dataclass(frozen=True)
class Attention(AttentionPass, name="attention"):
    # Its derivatives are then second ones, which never insist on the fused kernels.
    is_differentiated: bool = False

    def reads(self, name: str) -> bool:
        return not name.startswith(TANGENT)

    def all_results(self, x: Arrays) -> Shapes:
        return forward_results(self.options, x)

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        if problem.wanted.max_logit is None or backend.has_max_logit:
            return backend.solve(problem, target)
        # The greatest logit is the first part of the split log-sum-exp, before any sink joins in.
        x = {name: array for name, array in problem.x.items() if name != "sinks"}
        lse = problem.results["max_logit"].update(dtype=x["scale"].dtype)
        wanted = {name: like for name, like in problem.results.items() if name != "max_logit"}
        wanted |= {"lse": lse, "split_lse": lse.update(shape=(*lse.shape, 2))}
        out = backend.solve(problem.but(x=x, results=wanted), target)
        row_max = jnp.where(
            jnp.isnan(out["lse"]), jnp.nan, out["split_lse"][..., 0] * backend.log_of_base
        )
        if problem.given.sinks is not None:
            out = _with_sinks(out, problem.x, backend.log_of_base)
            if problem.wanted.key_weights is not None:  # Each head's share of those is lost.
                whole = backend.solve(problem.but(results=wanted), target)
                out["key_weights"] = whole["key_weights"]
        return out | {"max_logit": row_max.astype(jnp.float32)}

    def jvp(self, x: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        tangents = {name: own for name, own in tangents.items() if self.moves(name)}
        if not tangents:
            return self.bind(x), {}
        forward = dataclasses.replace(self, unused=(), is_differentiated=True)
        out = named_for_checkpoint(forward.bind(x))
        required = self.required and not self.is_differentiated
        d_out = linear_tangents(self.options, required, x, out, tangents)
        joint = AttentionTangent.of(self.options, self.required).along(x, tangents)
        return (
            out | {n: either(out["output"], a, joint[n]) for n, a in out.items() if n in joint},
            {n: either(out["output"], a, joint[TANGENT + n]) for n, a in d_out.items()},
        )


def _with_scale(layout: Layout, x: Arrays, grads: Arrays) -> Arrays:
    """Both the scale's and the queries' gradient, from a `d_query` that lacks the scale."""
    x, like, grads = layout.views(x), x.get("qkv"), layout.views(grads)
    query = plain.zero_beyond(x["query"], packing.query_lengths(x))
    scaled = grads["d_query"] * x["scale"][..., None, None, None]
    d_scale = (grads["d_query"] * query.astype(x["scale"].dtype)).sum((-3, -2, -1))
    return layout.stored(grads | {"d_query": scaled.astype(query.dtype), "d_scale": d_scale}, like)


def linear_tangents(
    options: Options, required: bool, x: Arrays, out: Arrays, tangents: Arrays
) -> Arrays:
    """The tangents of `output` and `lse`, as a map whose transpose is the backward pass."""
    types = {name: jax.typeof(array) for name, array in x.items()}
    scale_moves = "scale" in tangents

    def push(saved: Arrays, tangents: Arrays) -> Arrays:
        operands = {name: saved[name] for name in types}
        return tangents_in(AttentionTangent.of(options, required).along(operands, tangents))

    def pull(saved: Arrays, d_out: Arrays) -> Arrays:
        d_output = d_out.get("output", jnp.zeros_like(saved["output"]))
        # A transformation may have sorted the names.
        x = {name: saved[name] for name in (*types, *_CHECKPOINT_NAMES) if name in saved}
        x |= present(d_output=d_output, d_lse=d_out.get("lse"))
        # A traced scale that nobody differentiates costs the backward pass nothing.
        own = dataclasses.replace(options, traced_scale=options.traced_scale and scale_moves)
        out = AttentionBackward.of(own, required, types).bind(x)
        if own.traced_scale:
            out = _with_scale(options.layout, x, out)
        return fitted({name.removeprefix("d_"): gradient for name, gradient in out.items()}, types)

    saved = x | {name: out[name] for name in _CHECKPOINT_NAMES if name in out}
    return linear_map(push, pull, saved, tangents, {name: out[name] for name in _MOVING_RESULTS})


@dataclasses.dataclass(frozen=True)
class AttentionTangent(AttentionPass, name="attention_tangent"):
    """A forward pass that also takes tangents, and gives those of `output` and `lse`.

    `required` holds only for the forward results: the tangents may always go blockwise.
    """

    @classmethod
    def of(cls, options: Options, required: bool) -> "AttentionTangent":
        lean = dataclasses.replace(options, with_max_logit=False, with_key_weights=False)
        return cls(lean, required)

    def along(self, x: Arrays, tangents: Arrays) -> Arrays:
        return self.bind(x | {TANGENT + name: own for name, own in tangents.items()})

    @property
    def forward(self) -> Attention:
        unused = tuple(name for name in self.unused if not name.startswith(TANGENT))
        return Attention(self.options, self.required, unused, is_differentiated=True)

    def primals(self, x: Arrays) -> Arrays:
        return {name: array for name, array in x.items() if self.forward.reads(name)}

    def all_results(self, x: Arrays) -> Shapes:
        results = forward_results(self.options, x)
        return results | {TANGENT + name: results[name] for name in _MOVING_RESULTS}

    def without(self, unused: set[str]) -> Kernel:
        if all(TANGENT + name in {*unused, *self.unused} for name in _MOVING_RESULTS):
            return self.forward.without({n for n in unused if not n.startswith(TANGENT)})
        return super().without(unused)

    def moves(self, name: str) -> bool:
        return super().moves(name.removeprefix(TANGENT))

    def solve_smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        whole = Attention(self.options, self.required)
        out, d_out = whole.pushed(self.primals(x), solve, tangents_in(x))
        return out | {TANGENT + name: d_out[name] for name in _MOVING_RESULTS}

    def check_target(self, x: Arrays, target: Target) -> None:
        self.forward.check_target(self.primals(x), target)

    def lower_problem(self, problem: Problem, target: Target) -> Arrays:
        x, choice = problem.x, self.plan(problem, target)
        forward = self.plan(problem.forward_pass(), target)
        if choice.backend.is_fused:
            out = choice.backend.solve(problem, target)
            if forward.backend.is_fused or Operands(out).split_lse is None:
                return out
        else:
            self.warn_unless_fused(choice, target)
            out = self.smoothly(x, solver_for(target))
            if forward.name == choice.name and not self.required:
                return out
        # A backward pass expects the `split_lse` of the back end that a forward pass takes.
        return out | self.forward.lower(self.primals(x), target)

    def jvp(self, x: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        whole, primals = dataclasses.replace(self, unused=()), self.primals(x)
        out = named_for_checkpoint(whole.bind(x))
        tangents = {name: own for name, own in tangents.items() if self.moves(name)}
        of_primals, d_out = self.primals(tangents), {}
        if of_primals:
            # Where only these get a cotangent, as in MeanFlow, the gradient is all fused.
            d_out = linear_tangents(self.options, False, primals, out, of_primals)
            like = {TANGENT + name: out[TANGENT + name] for name in _MOVING_RESULTS}
            d_out |= blockwise_tangents(whole, x, of_primals, like)
        if of_tangents := tangents_in(tangents):
            for name, term in linear_tangents(
                self.options, False, primals, out, of_tangents
            ).items():
                d_out[TANGENT + name] = d_out[TANGENT + name] + term if of_primals else term
        return out, d_out


@dataclasses.dataclass(frozen=True)
class AttentionBackward(AttentionPass, name="attention_backward"):
    """With a traced scale, `d_query` is float32 and lacks that factor: it gives both gradients."""

    # Large gradients are summed in the kernel over the batch axes that share the operand, but not
    # over those of a `vmap` around the gradient. This has their names, and a flag for each axis.
    shared: tuple[tuple[str, tuple[bool, ...]], ...] = ()

    @classmethod
    def of(
        cls, options: Options, required: bool, operands: Mapping[str, Any]
    ) -> "AttentionBackward":
        whole = cls(options, required)
        shared = tuple(
            (f"d_{name}", whole.broadcast_axes(name, like))
            for name, like in operands.items()
            if name == "bias" or name.startswith("rule_score_table")
        )
        return cls(options, required, shared=shared)

    @property
    def joins_gradients(self) -> bool:
        return self.layout.group_key_heads > 0 and not self.options.traced_scale

    def all_results(self, x: Arrays) -> Shapes:
        narrow = HEADS[1:] if self.options.traced_scale else HEADS
        real = checks.compute_dtype(x["query"].dtype)
        return {
            f"d_{name}": (self.trailing(name, x[name]), x[name].dtype if name in narrow else real)
            for name in dict.fromkeys([*HEADS, *x])
            if operand(name).has_gradient and jnp.issubdtype(x[name].dtype, jnp.floating)
        }

    def summed_axes(self) -> dict[str, tuple[bool, ...]]:
        return dict(self.shared)

    def moves(self, name: str) -> bool:
        # Over all of the keys, the forward results are made again from the other operands.
        is_free = self.options.is_partial and name in _MOVING_RESULTS
        return is_free or name.startswith("d_") or super().moves(name)

    def solve(self, problem: Problem, backend: Backend, target: Target) -> Arrays:
        forward = problem.forward_pass()
        if (maker := self.plan(forward, target).backend) is backend:
            return backend.solve(problem, target)
        # One back end's residuals fit only its own rounding and its own base.
        x = problem.x
        if isinstance(backend, Blockwise) and not self.options.is_partial:
            x = x | backend.solve(forward, target)
            x.pop("max_logit", None)
        elif maker.log_of_base != backend.log_of_base:
            x = x | {"split_lse": plain.unsplit(x["lse"], backend.log_of_base)}
        return backend.solve(problem.but(x=x), target)

    def solve_smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        """Of the two forms of the log-sum-exp, only `lse` has a derivative."""
        return super().solve_smoothly(
            {name: a for name, a in x.items() if name != "split_lse"}, solve
        )
