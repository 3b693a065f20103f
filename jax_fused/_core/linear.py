"""A linear map that comes with its own transpose, for the tangents of a JVP rule.

`custom_vjp` forbids `jvp`, and a `custom_jvp` rule leaves the transpose to JAX. A rule that gives
its tangents by `linear_map` serves both modes. Neither direction is traced until it is needed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fused._core import _compat
from jax_fused._core.sharding import Arrays

Direction = Callable[[Arrays, Arrays], Arrays]


def linear_map(
    push: Direction, pull: Direction, saved: Arrays, tangents: Arrays, like: Arrays
) -> Arrays:
    """`push(saved, tangents)`: tangents for the arrays in `like`.

    `pull(saved, cotangents)` gets those that aren't known to be zero, and leaves out likewise.
    Neither function may close over an array.
    """
    types = {name: jax.typeof(array).to_tangent_aval() for name, array in like.items()}
    function = _Map(push, pull, tuple(saved), tuple(tangents), types)
    return dict(zip(types, function.bind(*saved.values(), *tangents.values()), strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class _Map:
    push: Direction
    pull: Direction
    saved: tuple[str, ...]
    tangents: tuple[str, ...]
    types: dict[str, Any]

    def __repr__(self) -> str:
        return f"({', '.join(self.tangents)}) -> ({', '.join(self.types)})"

    def bind(self, *operands: Any) -> list[jax.Array]:
        return list(_LINEAR.bind(*operands, function=self))

    def named(self, operands: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        count = len(self.saved)
        return (
            dict(zip(self.saved, operands[:count], strict=True)),
            dict(zip(self.tangents, operands[count:], strict=True)),
        )

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        out = self.push(*self.named(operands))
        return [out[name] for name in self.types]


def _transpose(cotangents: Sequence[Any], *operands: Any, function: _Map) -> list[Any]:
    saved, tangents = function.named(operands)
    pairs = zip(function.types, cotangents, strict=True)
    given = {name: array for name, array in pairs if type(array) is not ad.Zero}
    grads = function.pull(saved, given) if given else {}
    return [None] * len(saved) + [
        grads.get(name, ad.Zero(own.aval)) if ad.is_undefined_primal(own) else None
        for name, own in tangents.items()
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: _Map) -> tuple[Any, Any]:
    moving = {place: own for place, own in enumerate(tangents) if type(own) is not ad.Zero}
    return jax.jvp(
        lambda moved: function(*(moved.get(place, own) for place, own in enumerate(primals))),
        ({place: primals[place] for place in moving},),
        (moving,),
    )


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, function: _Map
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return function.bind(*operands), [None] * len(function.types)
    of_saved, of_tangents = function.named(dims)

    def mapped(direction: Direction, in_axes: Any) -> Direction:
        # The name is for a ring whose devices are the examples of this `vmap`.
        return jax.vmap(direction, in_axes, axis_name=axis.name, spmd_axis_name=axis.spmd_name)

    def pull(saved: Arrays, cotangents: Arrays) -> Arrays:
        grads = mapped(function.pull, (of_saved, 0))(saved, cotangents)
        return {
            name: grads[name].sum(0) if dim is None else jnp.moveaxis(grads[name], 0, dim)
            for name, dim in of_tangents.items()
            if name in grads
        }

    batched = dataclasses.replace(
        function, push=mapped(function.push, (of_saved, of_tangents)), pull=pull
    )
    types = dict(zip(function.types, jax.make_jaxpr(batched)(*operands).out_avals, strict=True))
    return dataclasses.replace(batched, types=types).bind(*operands), [0] * len(types)


def _remove_dead_results(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    function = eqn.params["function"]
    live = {n: var for n, var, own in zip(function.types, eqn.outvars, used, strict=True) if own}
    lean = dataclasses.replace(function, types={name: function.types[name] for name in live})
    return [True] * len(eqn.invars), eqn.replace(
        outvars=[*live.values()], params={"function": lean}
    )


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, function: _Map) -> Any:
    run = functools.partial(_compat.call_without_dead_code, function)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *values)


_LINEAR = Primitive("jax_fused_linear_map")
_LINEAR.multiple_results = True
_LINEAR.def_impl(lambda *operands, function: function(*operands))
_LINEAR.def_abstract_eval(lambda *_, function: list(function.types.values()))
ad.primitive_jvps[_LINEAR] = _jvp
ad.primitive_transposes[_LINEAR] = _transpose
batching.fancy_primitive_batchers[_LINEAR] = _batch
_compat.define_dead_result_rule(_LINEAR, _remove_dead_results)
mlir.register_lowering(_LINEAR, _lower)
