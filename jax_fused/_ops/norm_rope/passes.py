"""The primitives of `norm_rope`, which also serve the queries and keys within one projection."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._core import broadcast, checks, custom_call, extension
from jax_fused._core.primitive import Arrays, Kernel, Op, Shapes
from jax_fused._core.warn import warn_once

_WEIGHTS = ("query_weights", "key_weights")
TABLES = ("cos", "sin", *_WEIGHTS)
# The tokens that one head's threads take. The backward pass stores sums for each such run.
_FORWARD_RUN, _BACKWARD_RUN = 4, 16
_THREADS_TO_FILL_A_GPU = 2**16
_WARP = 32


@dataclasses.dataclass(frozen=True)
class Preparation(Kernel):
    """`rows` is `[*B, T, groups, members, H]`. A group has queries, then `keys` and `values`.

    The weights have a row for each of their heads, or one for all.
    """

    epsilon: float
    interleaved: bool
    keys: int = 0
    values: int = 0

    whole = "grh"

    def axes(self, name: str) -> str:
        name = name.removeprefix("d_")
        return "nh" if name in _WEIGHTS else "tr" if name in TABLES else "tngh"

    def divided(self, name: str) -> str:
        return "n" if name == "rows" else ""

    def argument(self, name: str) -> str | None:
        return ("qkv" if self.values else "x") if name == "rows" else None

    def settings(self) -> tuple[float, bool, int, int]:
        return self.epsilon, self.interleaved, self.keys, self.values

    def exactly(self, x: Arrays) -> jax.Array:
        """All of `rows` in plain JAX, with the values as they were."""
        rows = x["rows"]
        groups, members = rows.shape[-3:-1]
        wide = rows.astype(checks.compute_dtype(rows.dtype))
        y = wide
        if "query_weights" in x:
            counts = members - self.keys - self.values, self.keys + self.values
            y = y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + self.epsilon)
            y *= _of_members([x[name] for name in _WEIGHTS if name in x], groups, counts, self.keys)
        if "cos" in x:
            cos, sin = (x[name][..., None, None, :] for name in ("cos", "sin"))
            y = _turned(y, cos, sin, self.interleaved)
        if self.values:
            member = jax.lax.broadcasted_iota(
                jnp.int32, (1,) * (y.ndim - 2) + (members, 1), y.ndim - 2
            )
            y = jnp.where(member < members - self.values, y, wide)
        return y.astype(rows.dtype)

    def safely(self, x: Arrays) -> jax.Array:
        """The same, but padding that holds NaN gives no gradient unless it gets one."""
        exact = jax.lax.stop_gradient(self.exactly(x))
        finite = self.exactly({name: _finite_part(array) for name, array in x.items()})
        return finite + jnp.where(jnp.isfinite(exact), jax.lax.stop_gradient(exact - finite), exact)

    def lanes(self, x: Arrays) -> int:
        """The threads that share a head. 0, with a warning, if it is too large for the kernels."""
        rows, pairs = x["rows"], x["cos"].shape[-1] if "cos" in x else 0
        if checks.is_symbolic(rows.shape):
            warn_once(f"norm_rope is plain JAX for the symbolic shape {rows.shape}.")
            return 0
        lanes: int = extension.module().norm_rope_lanes(rows.dtype.itemsize, rows.shape[-1], pairs)
        heads = math.prod((*self.batch(x), *rows.shape[-4:-1]))
        if not lanes or heads > extension.module().max_norm_rope_heads:
            warn_once(f"norm_rope is plain JAX for {heads} heads of {rows.shape[-1]}: too large.")
            return 0
        return lanes

    def runs(self, x: Arrays, tokens_in_run: int) -> int:
        tokens, size = x["rows"].shape[-4], x["rows"].shape[-1]
        threads = x["rows"].size // (tokens * size) * self.lanes(x)
        # Blocks run in waves, and a last one that is part empty takes as long as a full one.
        waves = max(tokens * threads // (tokens_in_run * _THREADS_TO_FILL_A_GPU), 1)
        return min(max(waves * _THREADS_TO_FILL_A_GPU // threads, 1), tokens)

    def call(self, name: str, x: Arrays, results: Any, runs: int) -> Arrays:
        x = broadcast.batch_indexable(x, self.batch(x))
        is_backward = "d_rows" in x
        return custom_call.call(
            name,
            [x.get(own) for own in (*["d_rows"] * is_backward, "rows", *TABLES)],
            results,
            in_place=is_backward,
            keys=self.keys,
            skipped=self.values,
            runs=runs,
            interleaved=self.interleaved,
            epsilon=np.float64(self.epsilon),
        )


def _of_members(
    weights: list[jax.Array], groups: int, counts: tuple[int, int], keys: int
) -> jax.Array:
    """`[*B, 1, groups, members, H]`, where the values repeat the keys' weights."""

    def spread(own: jax.Array, count: int, repeats: int) -> jax.Array:
        *batch, heads, size = own.shape
        own = own.reshape(*batch, 1, *((1, 1) if heads == 1 else (groups, -1)), size)
        return jnp.repeat(own, count, -2) if heads == 1 else jnp.tile(own, (repeats, 1))

    parts = [
        spread(own, count, count // keys if is_key else 1)
        for is_key, (own, count) in enumerate(zip(weights, counts, strict=False))
    ]
    if len(parts) == 1:
        return parts[0]
    # Adding zeros gives both the same shape and sharding on their other axes.
    zeros = sum(jnp.zeros_like(part[..., :1, :]) for part in parts)
    return jnp.concatenate([part + zeros for part in parts], -2)


def _turned(y: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    split = y[..., : 2 * pairs].reshape(*y.shape[:-1], *((pairs, 2) if interleaved else (2, pairs)))
    a, b = jnp.unstack(split, axis=axis)
    turned = jax.lax.collapse(jnp.stack([a * cos - b * sin, b * cos + a * sin], axis), y.ndim - 1)
    if 2 * pairs == y.shape[-1]:
        return turned
    rest = y[..., 2 * pairs :] + jnp.zeros_like(turned, shape=(*turned.shape[:-1], 1))
    return jnp.concatenate([turned, rest], -1)


@jax.custom_jvp
def _finite_part(x: jax.Array) -> jax.Array:
    """Zeros for entries whose squares aren't finite. A gradient passes as if none were changed."""
    wide = x.astype(checks.compute_dtype(x.dtype))
    return jnp.where(jnp.isfinite(wide * wide), x, 0)


_finite_part.defjvp(lambda primals, tangents: (_finite_part(*primals), tangents[0]))


@dataclasses.dataclass(frozen=True)
class _Differentiable(Preparation, Op):
    def forward(self, x: Arrays) -> tuple[Arrays, Arrays]:
        return self.bind(x), x

    def backward(self, saved: Arrays, d_out: Arrays, types: dict[str, Any]) -> Arrays:
        x = {name: saved[name] for name in types} | {"d_rows": d_out["rows"]}
        grads = NormRopeBackward(*self.settings()).bind(x)
        return {name.removeprefix("d_"): gradient for name, gradient in grads.items()}


@dataclasses.dataclass(frozen=True)
class NormRope(_Differentiable, name="norm_rope"):
    """Its result leaves out the values. It has a gradient only if there are none."""

    def results(self, x: Arrays) -> Shapes:
        *others, members, size = self.trailing("rows", x["rows"])
        return {"rows": ((*others, members - self.values, size), x["rows"].dtype)}

    def plain(self, x: Arrays) -> Arrays:
        return {"rows": self.exactly(x)[..., : x["rows"].shape[-2] - self.values, :]}

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        if not self.lanes(x):
            return self.plain(x)
        return self.call("norm_rope_forward", x, out, self.runs(x, _FORWARD_RUN))


@dataclasses.dataclass(frozen=True)
class WithPreparedTangent(_Differentiable, name="with_prepared_tangent"):
    """`rows` itself, but with the derivatives that it would have after its norm and rotation.

    Attention reads the prepared queries and keys from an array of their own, and the values from
    this one. Its whole gradient is then one array like this, which the backward kernel corrects in
    place. So neither pass copies the values.
    """

    def results(self, x: Arrays) -> Shapes:
        return {"rows": (self.trailing("rows", x["rows"]), x["rows"].dtype)}

    def plain(self, x: Arrays) -> Arrays:
        return {"rows": self.safely(x)}

    def lower(self, x: Arrays, target: Any) -> Arrays:
        return {"rows": x["rows"]}

    def push(self, saved: Arrays, tangents: Arrays) -> Arrays:
        return self.jvp(saved, tangents)[1]


@dataclasses.dataclass(frozen=True)
class NormRopeBackward(Preparation, name="norm_rope_backward"):
    """It gives each example's gradients. `d_rows` has the values too, whose part stays as it is."""

    unused: tuple[str, ...] = ()

    def without(self, unused: set[str]) -> Kernel:
        return dataclasses.replace(self, unused=tuple(sorted({*self.unused, *unused} - {"d_rows"})))

    def results(self, x: Arrays) -> Shapes:
        return {
            f"d_{name}": (self.trailing(name, x[name]), x[name].dtype)
            for name in ("rows", *TABLES)
            if name in x and f"d_{name}" not in self.unused
        }

    def plain(self, x: Arrays) -> Arrays:
        return self._pulled(x, self.shapes(x))

    def _pulled(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        given = {name: array for name, array in x.items() if name != "d_rows"}
        given["rows"] = jnp.broadcast_to(x["rows"], self.shapes(x)["d_rows"].shape)
        moving = {name[2:]: jnp.broadcast_to(x[name[2:]], like.shape) for name, like in out.items()}
        rows, pull = jax.vjp(lambda moved: self.safely(given | moved), moving)
        grads = pull(jnp.broadcast_to(x["d_rows"], rows.shape))[0]
        return {f"d_{name}": gradient for name, gradient in grads.items()}

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        if not self.lanes(x):
            return self.plain(x)
        *batch, _, groups, members, size = out["d_rows"].shape
        weights = {name: out[name] for name in out if name[2:] in _WEIGHTS}
        runs = self.runs(x, _BACKWARD_RUN if weights else _FORWARD_RUN)
        queries = members - self.values - self.keys
        # The heads of one warp add up their parts of a gradient, if they share their weights.
        is_shared = all(like.shape[-2] == 1 for like in weights.values())
        sharers = math.gcd(queries, self.keys, max(_WARP // self.lanes(x), 1)) if is_shared else 1
        shape = (*batch, runs, groups, (queries + self.keys) // sharers, size)
        sums = next((like.update(shape=shape) for like in weights.values()), None)
        x = x | {"d_rows": jnp.broadcast_to(x["d_rows"], out["d_rows"].shape)}
        grads = self.call("norm_rope_backward", x, {"d_rows": out["d_rows"], "sums": sums}, runs)
        for name, like in weights.items():
            own = (
                np.s_[: queries // sharers]
                if name == "d_query_weights"
                else np.s_[queries // sharers :]
            )
            each = grads["sums"].sum(-4)[..., own, :].reshape(*batch, -1, size)
            grads[name] = broadcast.summed_to(each, like.shape)
        # Few models learn their angles, so XLA makes those gradients.
        angles = {name: out[name] for name in out if name in ("d_cos", "d_sin")}
        return grads | (self._pulled(x, angles) if angles else {})
