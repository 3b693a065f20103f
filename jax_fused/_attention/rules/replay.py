"""Runs a rule's traced equations again.

Inside `shard_map`, their arguments may vary along other axes than when they were traced: a ring's
positions differ between devices, and the indices that a rule is traced with don't.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal
from jax.sharding import ManualAxisType, NamedSharding

from jax_fused._core import _compat
from jax_fused._core.sharding import varying_axes


def run(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def value_of(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = list(map(value_of, equation.invars))
        if equation.primitive.name != "pvary":
            results = bind(equation, results)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(value_of, jaxpr.outvars))


def bind(equation: Any, arguments: Sequence[Any]) -> list[Any]:
    """The equation's results, with everything in it varying along the axes of all arguments."""
    axes = varying_axes(map(jax.typeof, arguments))
    if axes or varying_axes(atom.aval for atom in equation.invars):
        params = {name: _retraced(param, axes) for name, param in equation.params.items()}
        equation = equation.replace(params=params)
    return _compat.bind_again(equation, [_varying(a, axes) for a in arguments])


def _varying(x: Any, axes: frozenset[str]) -> Any:
    missing = axes - varying_axes([jax.typeof(x)])
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def _retraced(param: Any, axes: frozenset[str]) -> Any:
    """A loop's body or a condition's branches for such arguments, and anything else as it is."""
    if type(param) is tuple:
        return tuple(_retraced(entry, axes) for entry in param)
    if not isinstance(param, ClosedJaxpr):
        return param
    whole = NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    kind = ManualAxisType(varying=axes)
    avals = [a.update(sharding=whole, manual_axis_type=kind) for a in param.in_avals]
    return jax.make_jaxpr(lambda *args: [_varying(y, axes) for y in run(param, args)])(*avals)
