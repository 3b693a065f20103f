"""`merge_attention`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._core import broadcast, checks, custom_call, logits
from jax_fused._core.primitive import Arrays, Op, Shapes


@dataclasses.dataclass(frozen=True)
class Merge(Op, name="merge_attention"):
    """`outputs` is `[*batch, P, *rows, H]`, and `residuals` `[*batch, P, *rows]`."""

    rank: int  # the number of row axes

    whole = "ph"

    def axes(self, name: str) -> str:
        rows = "".join(chr(ord("A") + axis) for axis in range(self.rank))
        labels = {"outputs": f"p{rows}h", "residuals": f"p{rows}", "output": f"{rows}h"}
        return labels.get(name, rows)

    def argument(self, name: str) -> str | None:
        return {"outputs": "outputs", "residuals": "residuals"}.get(name)

    def results(self, x: Arrays) -> Shapes:
        shape = x["outputs"].shape[-self.rank - 1 :]
        return {
            "output": (shape, x["outputs"].dtype),
            "residual": (shape[:-1], x["residuals"].dtype),
        }

    def plain(self, x: Arrays) -> Arrays:
        outputs, residuals, axis = x["outputs"], x["residuals"], -self.rank - 1
        shares, residual = logits.normalise(jnp.moveaxis(residuals, axis, -1))
        # A zero share would not keep an empty part's NaN out of the sum.
        live = jnp.where(residuals[..., None] == -jnp.inf, 0, outputs.astype(shares.dtype))
        output = (jnp.moveaxis(shares, -1, axis)[..., None] * live).sum(axis - 1)
        return {"output": output.astype(outputs.dtype), "residual": residual[..., 0]}

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        x = broadcast.batch_indexable(x, self.batch(x))
        operands = [x["outputs"], x["residuals"]]
        return custom_call.call("merge_attention", operands, {**out}, row_axes=self.rank)

    def forward(self, x: Arrays) -> tuple[Arrays, Arrays]:
        return self.bind(x), x

    def backward(self, saved: Arrays, d_out: Arrays, types: dict[str, Any]) -> Arrays:
        _, pull = jax.vjp(lambda x: {name: self.plain(x)[name] for name in d_out}, saved)
        grads: Arrays = pull(d_out)[0]
        return grads


def prepare(outputs: Any, residuals: Any) -> tuple[Merge, Arrays]:
    outputs = checks.main_array("outputs", outputs, "[P, ..., H]", rank=2)
    residuals = checks.floating("residuals", residuals)
    if residuals.shape != outputs.shape[:-1]:
        raise ValueError(
            f"residuals must have the shape of outputs less its last axis, {outputs.shape[:-1]}, "
            f"got {residuals.shape}"
        )
    residuals = residuals.astype(checks.compute_dtype(outputs.dtype))
    return Merge(outputs.ndim - 2), {"outputs": outputs, "residuals": residuals}


def merge_attention(outputs: ArrayLike, residuals: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Joins attention over `P` disjoint sets of keys into attention over all of them.

    A part whose residual is `-inf` counts for nothing and gets zero gradients, even if its output
    is NaN. Give `sinks` to one part only, or they count once for each.

    Args:
      outputs: `[P, ..., H]`, in float16, bfloat16, float32 or float64.
      residuals: `[P, ...]`: each part's log-sum-exp, as `return_residual=True` gives it.

    Returns:
      The output `[..., H]` in the type of `outputs`, and its log-sum-exp `[...]` in float32
      (float64 for float64). Where every part is empty they are zeros and `-inf`.
    """
    op, x = prepare(outputs, residuals)
    out = op(x)
    return out["output"], out["residual"]
