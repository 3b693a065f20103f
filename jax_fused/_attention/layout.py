"""How the caller's arrays hold the heads, where that isn't `[*B, T, N, H]` for each by itself.

The primitives carry the arrays as they are stored. The back ends see views of them in the default
layout. Plain JAX computes with those views. Our kernels take the stored arrays by strides, and the
views are then dead code.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._attention.operands import TANGENT, base_name, operand
from jax_fused._core.sharding import Arrays

HEADS = ("query", "key", "value")
ROW_SCALES = ("key_row_scales", "value_row_scales")
LIKE_KEYS = ("key", "value", *ROW_SCALES)
_LIKE_QUERIES = ("query", "output", "output_remainder", "lse", "split_lse", "max_logit", "delta")
_PREFIXES = ("", TANGENT, "d_")  # of a projection, of its tangent and of its gradient


@dataclasses.dataclass(frozen=True)
class Layout:
    queries_heads_first: bool = False  # and the results
    keys_heads_first: bool = False  # and the values
    # A pool whose heads come first is `[1, pages, K, page_size, H]`.
    is_paged: bool = False
    # A projection `qkv` is `[*B, T, groups, members, H]`. A group has its query heads, then so many
    # of keys, then as many of values. `qk` may stand in for the entries of the first two kinds.
    group_key_heads: int = 0

    @property
    def is_default(self) -> bool:
        return self == DEFAULT

    def attributes(self) -> dict[str, int]:
        names = ("queries_heads_first", "keys_heads_first", "group_key_heads")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def is_swapped(self, name: str) -> bool:
        name = base_name(name)
        return (
            self.keys_heads_first
            if name in LIKE_KEYS
            else self.queries_heads_first and name in _LIKE_QUERIES
        )

    def axes(self, name: str) -> str:
        axes = operand(name).axes
        if not self.is_swapped(name):
            return axes
        return f"bn{axes[0]}{axes[2:]}" if self.is_paged else axes[1] + axes[0] + axes[2:]

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of a result as it is stored, from that of its view."""
        if not self.is_swapped(name):
            return shape
        return (shape[1], shape[0], *shape[2:])

    def types(self, x: Arrays) -> Arrays:
        """Those of the views, which do for planning."""
        if self.is_default:
            return x
        types: dict[str, Any] = {}
        for name, array in x.items():
            shape = list(array.shape)
            if name.removeprefix(TANGENT) == "qkv":
                groups, members, size = shape[-3:]
                for own, part in self._members(members).items():
                    heads = (*shape[:-3], groups * (part.stop - part.start), size)
                    types[name.removesuffix("qkv") + own] = jax.ShapeDtypeStruct(heads, array.dtype)
            elif name != "qk":
                if self.is_swapped(name):
                    at = self._first_axis(name, array)
                    shape[at : at + 2] = shape[at + 1], shape[at]
                    if self.is_paged:
                        shape[at - 1 : at + 1] = [shape[at - 1] * shape[at]]
                types[name] = jax.ShapeDtypeStruct(tuple(shape), array.dtype)
        return types

    def views(self, x: Arrays) -> Arrays:
        views = {}
        for name, array in x.items():
            if name.endswith("qkv"):
                for own, part in self._members(array.shape[-2]).items():
                    heads = array[..., part, :]
                    if name == "qkv" and own != "value" and "qk" in x:
                        heads = _with_tangent_of(x["qk"][..., part, :], heads)
                    views[name.removesuffix("qkv") + own] = jax.lax.collapse(heads, -3, -1)
            elif name != "qk":
                views[name] = self._swapped(name, array)
                if self.is_paged and self.is_swapped(name):
                    views[name] = jax.lax.collapse(views[name], -4, -2)
        return views

    def stored(self, results: Arrays, like: jax.Array | None = None) -> Arrays:
        """With `like`, a projection, the heads' gradients are joined into one such."""
        out = {name: self._swapped(name, array) for name, array in results.items()}
        if like is None:
            return out
        parts = [
            (own := out.pop(f"d_{name}")).reshape(
                *own.shape[:-2], like.shape[-3], part.stop - part.start, own.shape[-1]
            )
            for name, part in self._members(like.shape[-2]).items()
        ]
        batch = jnp.broadcast_shapes(*(part.shape[:-4] for part in parts))
        if any(part.shape[:-4] != batch for part in parts):
            parts = [jnp.broadcast_to(part, (*batch, *part.shape[-4:])) for part in parts]
        return out | {"d_qkv": jnp.concatenate(parts, -2)}

    def _members(self, members: int) -> dict[str, slice]:
        keys, values = members - 2 * self.group_key_heads, members - self.group_key_heads
        return {
            "query": slice(0, keys),
            "key": slice(keys, values),
            "value": slice(values, members),
        }

    def _first_axis(self, name: str, array: Any) -> int:
        """Of the two that are swapped."""
        return int(array.ndim - len(operand(name).axes))

    def _swapped(self, name: str, array: jax.Array) -> jax.Array:
        if not self.is_swapped(name):
            return array
        at = self._first_axis(name, array)
        return array.swapaxes(at, at + 1)


DEFAULT = Layout()


@jax.custom_jvp
def _with_tangent_of(entries: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.broadcast_arrays(entries, other)[0]


@_with_tangent_of.defjvp
def _tangent_of_the_other(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    out = _with_tangent_of(*primals)
    return out, jnp.broadcast_arrays(tangents[1], out)[0]


class Views:
    """Makes the views of one pass's arrays, and finds those arrays again without a copy."""

    def __init__(self, layout: Layout, operands: Arrays) -> None:
        self.layout, self.projection = layout, operands.get("qkv")
        # Each view is kept beside its source, so that its id stays its own.
        self._sources: dict[int, tuple[jax.Array, Arrays]] = {}
        self.operands = self.of(operands)

    def of(self, stored: Arrays) -> Arrays:
        views = self.layout.views(stored)
        for name, view in views.items():
            prefix = name.removesuffix(base_name(name))
            names = [name] if name in stored else [f"{prefix}qkv", f"{prefix}qk"]
            if view is not stored.get(name):
                self._sources[id(view)] = view, {n: stored[n] for n in names if n in stored}
        return views

    def stored(self, views: Arrays, layout: Layout | None = None) -> Arrays:
        """The heads of a projection stay apart unless all three are still its views."""
        layout = layout or self.layout
        rest, found = dict(views), dict[str, jax.Array]()
        for prefix in _PREFIXES if layout.group_key_heads else ():
            names = [prefix + name for name in HEADS]
            if all(id(rest.get(name)) in self._sources for name in names):
                for name in names:
                    found |= self._sources[id(rest.pop(name))][1]
        for name in [name for name in rest if layout.is_swapped(name)]:
            if id(rest[name]) in self._sources:
                (found[name],) = self._sources[id(rest.pop(name))][1].values()
        return found | layout.stored(rest)

    def results(self, views: Arrays, *, is_joined: bool) -> Arrays:
        out = self.stored(views)
        if not is_joined or "d_qkv" in out:
            return out
        return self.layout.stored(views, self.projection)

    def result_types(self, types: dict[str, Any]) -> dict[str, Any]:
        """What a handler is to write for these views. A float32 `d_query` joins no projection."""
        like, d_query = self.projection, types.get("d_query")
        is_joined = like is not None and d_query is not None and d_query.dtype == like.dtype
        stored = jax.eval_shape(
            lambda own: self.layout.stored(own, like if is_joined else None), types
        )
        return {name: stored[name] for name in ("d_qkv", *types) if name in stored}
