"""The fused primitives, as a ring needs them for one block of its scores."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._attention import fused
from jax_fused._core import checks
from jax_fused._core.primitive import Arrays, Shapes


def _widened(shapes: Shapes, x: Arrays) -> Shapes:
    """What the kernels give in float32 is float64 for float64 inputs."""
    compute = checks.compute_dtype(x["query"].dtype)
    return {
        name: (shape, compute if dtype == jnp.float32 else dtype)
        for name, (shape, dtype) in shapes.items()
    }


@dataclasses.dataclass(frozen=True)
class BlockAttention(fused.Attention, name="ring_block"):
    """Also takes what the fused kernel can't, so that a ring has one path for every problem."""

    def results(self, x: Arrays) -> Shapes:
        return _widened(super().results(x), x)


@dataclasses.dataclass(frozen=True)
class BlockBackward(fused.AttentionBackward, name="ring_block_backward"):
    """A block's share of the gradients, given the `output` and `lse` of the whole attention.

    The kernel computes that as it is: its weights are `exp(z - lse)`, and its `delta` is
    `rowsum(output * d_output)`. `through` says the same in plain JAX.
    """

    def results(self, x: Arrays) -> Shapes:
        return _widened(super().results(x), x)

    def through(self, attend: fused.Attend, x: Arrays) -> Arrays:
        shapes, compute = self.shapes(x), x["lse"].dtype
        x = x | {
            name: x[name].astype(compute)
            for name in ("query", "key", "value", "output", "d_output")
        }
        delta = (x["output"] * x["d_output"]).sum(-1)
        lse = jnp.where(x["lse"] == -jnp.inf, 0, x["lse"])
        factor = None
        if self.options.traced_scale:
            # `d_query` must lack the scale. Moving all of it into the queries would round the
            # scores differently from those behind `lse`, so only a scale of 0 is moved.
            unit = jax.lax.stop_gradient(jnp.where(x["scale"] == 0, 1, x["scale"]))
            factor = unit[..., None, None, None]
            x |= {"query": x["query"] * (x["scale"][..., None, None, None] / factor), "scale": unit}

        def potential(moved: Arrays) -> jax.Array:
            """The sum of `exp(z - lse) * (value @ d_output - delta)` over the block."""
            out = attend(self.options, x | moved)
            pull = (out["output"] * x["d_output"]).sum(-1) - delta
            return (jnp.exp(out["lse"] - lse) * pull).sum()

        # Under `vmap` every example has gradients of its own, also for a shared operand.
        grads = jax.grad(potential)(
            {name[2:]: jnp.broadcast_to(x[name[2:]], like.shape) for name, like in shapes.items()}
        )
        if factor is not None:
            grads["query"] /= factor
        return {name: grads[name[2:]].astype(like.dtype) for name, like in shapes.items()}
