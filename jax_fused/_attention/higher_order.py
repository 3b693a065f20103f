"""Derivatives of attention's backward and tangent passes, by the blockwise back end.

Each is a primitive around the pass that it differentiates. So it is sharded as that pass is, and
one that nothing uses is never traced, run or warned of. They nest to any order.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_fused._attention.backends import blockwise, composed, listwise
from jax_fused._attention.operands import WHOLE, operand
from jax_fused._attention.problem import Problem
from jax_fused._core import broadcast
from jax_fused._core.linear import linear_map
from jax_fused._core.primitive import Arrays, Kernel, Shapes, fitted
from jax_fused._core.target import Target
from jax_fused._core.warn import warn_once

Solver = Callable[[Problem], Arrays]


class Smooth(Kernel):
    """A pass of attention, with a form in plain JAX that can be differentiated in either mode."""

    whole = WHOLE + "t"
    # What a GPU's user is told of its derivatives.
    warning: ClassVar[str | None] = (
        "attention's second derivatives take the blockwise path, which is plain JAX."
    )

    def axes(self, name: str) -> str:
        return operand(name).axes

    @abc.abstractmethod
    def smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        """The results, from `solve` for each forward or backward problem."""

    def plain(self, x: Arrays) -> Arrays:
        return self.smoothly(x, _solve_plainly)

    def moved(self, x: Arrays, solve: Solver, moving: Arrays) -> Arrays:
        """Just the results of `smoothly`, in their full shapes, with some operands replaced."""
        out = self.smoothly(x | moving, solve)
        return {n: jnp.broadcast_to(out[n], a.shape) for n, a in self.shapes(x | moving).items()}

    def pushed(self, x: Arrays, solve: Solver, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The results and their tangents. `vmap` may map an operand, its tangent or both."""
        pairs = {name: jnp.broadcast_arrays(x[name], own) for name, own in tangents.items()}
        primals, moving = ({name: pair[i] for name, pair in pairs.items()} for i in range(2))
        return jax.jvp(functools.partial(self.moved, x, solve), (primals,), (moving,))

    def moves(self, name: str) -> bool:
        """Whether the results depend smoothly on a floating operand, as `smoothly` reads it."""
        return True

    def pulled_by_kernels(self, x: Arrays, cotangents: Arrays, target: Target) -> Arrays | None:
        """For each example, the gradients of all that moves. None if no kernel gives them."""
        return None

    def jvp(self, x: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        out = self.bind(x)
        return out, blockwise_tangents(self, x, tangents, out)


def _solve_plainly(problem: Problem) -> Arrays:
    return listwise.solve(problem, None) if problem.has_lists else composed.solve(problem)


def solver_for(target: Target) -> Solver:
    def solve(problem: Problem) -> Arrays:
        # Differentiating makes products with a float32 factor, which TF32 would round. The terms
        # of these derivatives cancel too much for that.
        options = dataclasses.replace(problem.options, precision=jax.lax.Precision.HIGHEST)
        problem = problem.but(options=options)
        if problem.has_lists:
            return listwise.solve(problem, target)
        if problem.why_symbolic or any(array.size == 0 for array in problem.x.values()):
            return composed.solve(problem)
        return blockwise.solve_smoothly(problem, target)

    return solve


def blockwise_tangents(inner: Smooth, x: Arrays, tangents: Arrays, like: Arrays) -> Arrays:
    """The tangents of those results of `inner` that are in `like`."""
    tangents = {name: own for name, own in tangents.items() if inner.moves(name)}
    if not tangents:
        return {}
    level = inner.level + 1 if isinstance(inner, _Derivative) else 2
    types = {name: jax.typeof(x[name]) for name in tangents}
    shared = tuple((name, inner.broadcast_axes(name, x[name])) for name in tangents)
    results = tuple(inner.results(x))

    def push(x: Arrays, tangents: Arrays) -> Arrays:
        kernel = _Push(inner, level)
        return kernel.without_prefix(kernel.bind(x | kernel.with_prefix(tangents)))

    def pull(x: Arrays, cotangents: Arrays) -> Arrays:
        lean = inner.without({name for name in results if name not in cotangents})
        assert isinstance(lean, Smooth)
        kernel = _Pull(lean, level, shared)
        grads = kernel.without_prefix(kernel.bind(x | kernel.with_prefix(cotangents)))
        return {name: broadcast.summed_to(grads[name], own.shape) for name, own in types.items()}

    return linear_map(push, pull, x, tangents, like)


@dataclasses.dataclass(frozen=True)
class _Derivative(Smooth):
    """Takes the operands of `inner`. Its own operands and results have a prefix with its level."""

    inner: Smooth
    level: int

    @property
    @abc.abstractmethod
    def prefix(self) -> str: ...

    def with_prefix(self, named: dict[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: own for name, own in named.items()}

    def without_prefix(self, named: dict[str, Any]) -> dict[str, Any]:
        return {
            n.removeprefix(self.prefix): a for n, a in named.items() if n.startswith(self.prefix)
        }

    def of_inner(self, x: dict[str, Any]) -> dict[str, Any]:
        return {name: own for name, own in x.items() if not name.startswith(self.prefix)}

    def stripped(self, names: Collection[str]) -> set[str]:
        return {name.removeprefix(self.prefix) for name in names}

    def axes(self, name: str) -> str:
        return self.inner.axes(name)

    def divided(self, name: str) -> str:
        return self.inner.divided(name)

    def argument(self, name: str) -> str | None:
        return self.inner.argument(name)

    def granules(self, x: Arrays) -> dict[str, int]:
        return self.inner.granules(x)

    def on_shard(self, x: Arrays, parts: Mapping[Hashable, jax.Array]) -> Arrays:
        return self.inner.on_shard(x, parts)

    def moves(self, name: str) -> bool:
        return name.startswith(self.prefix) or self.inner.moves(name)

    def lower(self, x: Arrays, target: Target) -> Arrays:
        first = self.inner
        while isinstance(first, _Derivative):
            first = first.inner
        if target.is_gpu and first.warning:
            warn_once(first.warning)
        return self.smoothly(x, solver_for(target))


@dataclasses.dataclass(frozen=True)
class _Push(_Derivative, name="attention_push"):
    """From tangents of some operands of `inner` to those of its results."""

    @property
    def prefix(self) -> str:
        return f"tangent{self.level}_"

    def results(self, x: Arrays) -> Shapes:
        return self.with_prefix(self.inner.results(self.of_inner(x)))

    def shapes(self, x: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        mapped: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(jnp.broadcast_shapes(own.shape, x[name].shape), own.dtype)
            for name, own in self.without_prefix(x).items()
        }
        return self.with_prefix(self.inner.shapes(self.of_inner(x) | mapped))

    def without(self, unused: set[str]) -> Kernel:
        lean = self.inner.without(self.stripped(unused))
        assert isinstance(lean, Smooth)
        return dataclasses.replace(self, inner=lean)

    def smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        return self.with_prefix(
            self.inner.pushed(self.of_inner(x), solve, self.without_prefix(x))[1]
        )


@dataclasses.dataclass(frozen=True)
class _Pull(_Derivative, name="attention_pull"):
    """From cotangents of some results of `inner` to those of the operands in `shared`."""

    shared: tuple[tuple[str, tuple[bool, ...]], ...]  # the batch axes that each is summed over

    @property
    def prefix(self) -> str:
        return f"cotangent{self.level}_"

    def results(self, x: Arrays) -> Shapes:
        return self.with_prefix(
            {name: (self.trailing(name, x[name]), x[name].dtype) for name, _ in self.shared}
        )

    def summed_axes(self) -> dict[str, tuple[bool, ...]]:
        return self.with_prefix(dict(self.shared))

    def without(self, unused: set[str]) -> Kernel:
        dead = self.stripped(unused)
        return dataclasses.replace(
            self, shared=tuple(own for own in self.shared if own[0] not in dead)
        )

    def lower(self, x: Arrays, target: Target) -> Arrays:
        grads = self.inner.pulled_by_kernels(self.of_inner(x), self.without_prefix(x), target)
        if grads is None:
            return super().lower(x, target)
        return self.with_prefix(fitted(grads, self.without_prefix(self.shapes(x))))

    def smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        shapes, given = self.without_prefix(self.shapes(x)), self.without_prefix(x)

        def results(moving: Arrays) -> Arrays:
            out = self.inner.moved(self.of_inner(x), solve, moving)
            return {name: out[name] for name in given}

        out, pull = jax.vjp(
            results, {n: jnp.broadcast_to(x[n], a.shape) for n, a in shapes.items()}
        )
        return self.with_prefix(
            pull({name: jnp.broadcast_to(given[name], a.shape) for name, a in out.items()})[0]
        )
