"""JAX's operations on small values, as operations on their scalars."""

import functools
import math
from typing import Any

import numpy as np

from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.values import (
    each,
    scalar,
)

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}


def elementwise(name: str, params: dict[str, Any], dtype: Any, *args: Node) -> Node | None:
    if name == "convert_element_type":
        return e.convert(args[0], dtype)
    if name == "stop_gradient":
        return Node("custom", dtype, args) if args[0].is_float else args[0]
    if name == "select_n":
        which, chosen, *others = args
        for number, other in enumerate(others, 1):
            is_it = (
                which
                if which.dtype == e.BOOL
                else e.apply("ge", which, e.const(number, which.dtype))
            )
            chosen = e.select(is_it, other, chosen)
        return chosen
    if name in ("integer_pow", "square"):
        power, one = params.get("y", 2), e.const(1, dtype)
        # JAX squares and multiplies in this order, which decides the last bit.
        product, square = one, args[0]
        for bit in reversed(f"{abs(power):b}"):
            product = e.apply("mul", product, square) if bit == "1" else product
            square = e.apply("mul", square, square)
        return e.apply("div", one, product) if power < 0 else product
    if name == "bitcast_convert_type":
        is_whole = args[0].dtype.itemsize == dtype.itemsize >= 4
        return Node("bitcast", dtype, args) if is_whole else None
    if (spelled := _spelled_out(name, dtype, *args)) is not None:
        return spelled
    if name in ("pow", "mul"):
        args = tuple(e.convert(arg, dtype) for arg in args)
    name = "add" if name == "add_any" else name
    method = int(params["rounding_method"]) if name == "round" else None
    return e.apply(name, *args, param=method) if name in e.ELEMENTWISE else None


def _spelled_out(name: str, dtype: Any, *args: Node) -> Node | None:
    """Operations that only some versions of JAX have, in terms of the others."""
    add, mul = (functools.partial(e.apply, op) for op in ("add", "mul"))
    if name == "one_minus_square":
        return e.apply("sub", e.const(1, dtype), mul(args[0], args[0]))
    if name in ("fma", "fmuladd"):
        return add(mul(args[0], args[1]), args[2])
    if name == "log2":
        return mul(e.apply("log", args[0]), e.const(math.log2(math.e), dtype))
    if name == "polynomial":
        x, *coefficients = args
        return functools.reduce(lambda sum_, own: add(mul(sum_, x), own), reversed(coefficients))
    return None


def rearranged(name: str, params: dict[str, Any], out: Any, *args: np.ndarray) -> np.ndarray | None:
    """The operations on small arrays that only move or fold their entries."""
    if name == "iota":
        return each(lambda n: e.const(n, out.dtype), np.indices(out.shape)[params["dimension"]])
    if name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], args[0].shape, strict=True))
        return np.broadcast_to(
            args[0].reshape([sizes.get(a, 1) for a in range(out.ndim)]), out.shape
        )
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return args[0].reshape(out.shape)
    if name == "transpose":
        return args[0].transpose(params["permutation"])
    if name == "slice":
        steps = params["strides"] or [1] * out.ndim
        cuts: Any = (*map(slice, params["start_indices"], params["limit_indices"], steps), ...)
        return np.asarray(args[0][cuts])
    if name == "concatenate":
        return np.concatenate(args, params["dimension"])
    if name == "stack":
        return np.stack(args, params["axis"])
    if name == "dynamic_slice":
        part = args[0]
        for axis, (start, size) in enumerate(zip(args[1:], params["slice_sizes"], strict=True)):
            whole, first = part, start.item()
            part = whole.take(range(size), axis)
            for shift in range(1, whole.shape[axis] - size + 1):
                is_it = e.apply("ge", first, e.const(shift, first.dtype))
                part = each(
                    functools.partial(e.select, is_it),
                    whole.take(range(shift, shift + size), axis),
                    part,
                )
        return part
    if name == "dot_general" and args[0].ndim == args[1].ndim == 1 and out.ndim == 0:
        products = each(
            lambda *pair: e.apply("mul", *(e.convert(x, out.dtype) for x in pair)), *args
        )
        return rearranged("reduce_sum", {"axes": (0,)}, out, products)
    if name == "argmax" and args[0].ndim == 1 and args[0][0].dtype == e.BOOL:  # as in jnp.select
        first = e.const(0, out.dtype)
        for place, holds in reversed(list(enumerate(args[0]))):
            first = e.select(holds, e.const(place, out.dtype), first)
        return scalar(first)
    if name in _REDUCTIONS:
        combine, folded = (
            np.frompyfunc(functools.partial(e.apply, _REDUCTIONS[name]), 2, 1),
            args[0],
        )
        for axis in sorted(params["axes"], reverse=True):
            folded = np.asarray(combine.reduce(folded, axis), object)
        return folded
    return None
