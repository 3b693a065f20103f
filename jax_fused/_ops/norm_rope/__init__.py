"""`norm_rope`, and the checks of its arguments."""

import functools
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_fused._core import checks
from jax_fused._core.eager import compiled_when_eager
from jax_fused._core.sharding import Arrays
from jax_fused._ops.norm_rope.passes import TABLES, NormRope


def check_rope(rope: Any, rows: jax.Array) -> Arrays:
    """For `rows` of the shape `[*B, T, heads, H]`."""
    if rope is None:
        return {}
    if not isinstance(rope, tuple | list) or len(rope) != 2:
        came = f"{len(rope)} entries" if isinstance(rope, tuple | list) else type(rope).__name__
        raise TypeError(
            f"rope must be a pair (cos, sin) of arrays [*B, T, R] or [T, R], got {came}"
        )
    *batch, tokens, _, size = rows.shape
    cos, sin = (checks.floating("rope", table) for table in rope)
    if (
        cos.shape != sin.shape
        or cos.ndim < 2
        or cos.shape[-2] != tokens
        or 2 * cos.shape[-1] > size
    ):
        raise ValueError(
            f"rope must be a pair (cos, sin), each [*B, T, R] or [T, R] with T = {tokens} and "
            f"2R at most H = {size}, got shapes {cos.shape} and {sin.shape}"
        )
    real, shape = checks.compute_dtype(rows.dtype), (*batch, *cos.shape[-2:])
    return {
        name: checks.broadcastable("rope", table.astype(real), shape, "[*B, T, R]")
        for name, table in (("cos", cos), ("sin", sin))
        if cos.shape[-1] != 0
    }


def check_weight(
    name: str, weight: Any, rows: jax.Array, heads: int, letter: str = "N"
) -> jax.Array:
    x, size = checks.floating(name, weight), rows.shape[-1]
    if x.shape not in ((size,), (heads, size)):
        raise ValueError(
            f"{name} must have shape [H] = ({size},) or [{letter}, H] = {(heads, size)}, "
            f"got {x.shape}"
        )
    return checks.with_rank(x.astype(checks.compute_dtype(rows.dtype)), rows.ndim - 1)


def check_settings(epsilon: Any, interleaved: Any) -> tuple[float, bool]:
    if checks.number("epsilon", epsilon) < 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    return float(epsilon), checks.flag("interleaved", interleaved)


def prepare(
    x: Any, rope: Any, weight: Any, epsilon: Any, interleaved: Any
) -> tuple[NormRope, Arrays]:
    """`rows` still lacks its axis of members."""
    rows = checks.main_array("x", x, "[*B, T, N, H]", rank=3)
    operands = {"rows": rows} | check_rope(rope, rows)
    if weight is not None:
        operands["query_weights"] = check_weight("weight", weight, rows, rows.shape[-2])
    return NormRope(*check_settings(epsilon, interleaved)), operands


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def apply(op: NormRope, x: Arrays, is_plain: bool = False) -> jax.Array:
    if len(x) == 1:
        return x["rows"]
    x = {"rows": x["rows"][..., None, :]} | {name: x[name] for name in TABLES if name in x}
    return (op.plain(x) if is_plain else op(x))["rows"][..., 0, :]


@compiled_when_eager
def norm_rope(
    x: ArrayLike,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    weight: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    interleaved: bool = False,
) -> jax.Array:
    """What models do to queries and keys: an RMS norm of each head, then a rotary embedding.

    Both are done in float32 (float64 for float64), and rounded once.

    Args:
      x: `[*B, T, N, H]`, in float16, bfloat16, float32 or float64.
      rope: `(cos, sin)`, each `[*B, T, R]` or `[T, R]`. A head's first `2R` entries turn in pairs,
        from `(a, b)` to `(a cos - b sin, b cos + a sin)`. None turns nothing.
      weight: `[H]` or `[N, H]`, for `x * rsqrt(mean(x**2) + epsilon) * weight`. None leaves out the
        norm.
      epsilon: a number that isn't traced or negative.
      interleaved: the pairs are `(2r, 2r + 1)`, as in GPT-J. By default they are `(r, r + R)`, as
        in Hugging Face's Llama.

    Returns:
      An array like `x`.
    """
    result: jax.Array = apply(*prepare(x, rope, weight, epsilon, interleaved))
    return result
