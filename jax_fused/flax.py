"""An `attention_fn` for Flax's attention modules, in Linen and NNX."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from jax_fused._attention import dispatch
from jax_fused._attention.api import arguments
from jax_fused._attention.rules import bounds
from jax_fused._attention.rules import operands as rule_operands
from jax_fused._core import by_value, checks, closures, logits

__all__ = ["Options", "dot_product_attention", "make_attention_fn"]

Rope = Callable[[jax.Array, jax.Array | None], jax.Array]

_FROM_THE_MODULE = {"query", "key", "value", "mask"}
_FROM_THE_MODULE |= {"dropout_rate", "dropout_rng", "broadcast_dropout"}
_RULES = ("score_mod", "mask_mod")
_BINDABLE = {*arguments.OPTIONS, "implementation", *_RULES} - {
    "return_max_logit",
    "return_key_weights",
    *_FROM_THE_MODULE,
}


class _NotAnArray(TypeError, AttributeError):
    """`hasattr` passes over it, and any other use gets its advice."""


@jax.tree_util.register_pytree_node_class
class Options:
    """What changes with each batch, given to a Flax attention layer as its `mask`.

    The layer's `attention_fn` must be one of this module's. It is a pytree whose leaves are its
    arrays, those in rules from `jax_fused.mods` included, so new values compile nothing. Your own
    function counts by its identity: make it inside `jit`, or bind its arrays with
    `jax.tree_util.Partial`.

    Args:
      **options: an array `mask`, and any keywords that `make_attention_fn` can bind, such as
        `segment_ids`, lengths and rules. None is left out. One can't be both bound and given here.
    """

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(set(options) - {*_BINDABLE, "mask"}):
            raise TypeError(
                f"Options can't carry {unknown}; it takes {sorted({*_BINDABLE, 'mask'})}"
            )
        given = {name: options[name] for name in sorted(options) if options[name] is not None}
        self._leaves: list[Any] = []
        self._rest = tuple(given), closures.flattened(tuple(given.values()), self._leaves)

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        return self._leaves, self._rest

    @classmethod
    def tree_unflatten(cls, rest: Any, leaves: Iterable[Any]) -> Self:
        options = cls.__new__(cls)
        options._leaves, options._rest = list(leaves), rest
        return options

    def as_dict(self) -> dict[str, Any]:
        names, values = self._rest
        return dict(zip(names, closures.rebuilt(values, iter(self._leaves)), strict=True))

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={own!r}' for name, own in self.as_dict().items())})"

    # It is the first thing that Flax asks of a mask which it is about to combine with its own.
    @property
    def ndim(self) -> NoReturn:
        raise _NotAnArray(
            "mask must be an array here, got Options: Flax combines masks when it decodes. Give "
            "the layer an array, and bind the other options with make_attention_fn(decode=True)"
        )


def _promote_dtype(arrays: tuple[ArrayLike, ...], *, dtype: DTypeLike | None) -> Any:
    """Linen's promotion, called as NNX calls its own."""
    return linen.dtypes.promote_dtype(*arrays, dtype=dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class _AttentionFn:
    options: dict[str, Any]
    decode: bool
    rope: Rope | None

    @functools.cached_property
    def _key(self) -> Hashable:
        return by_value.of_option([sorted(self.options.items()), self.decode, self.rope])

    # A layer compares by its fields, so one that is built again isn't compiled again.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AttentionFn) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    # Linen passes only the keywords that it finds by name, so each one is spelled out.
    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None = None,
        mask: ArrayLike | Options | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        module: Any = None,
        *,
        force_fp32_for_softmax: bool = False,
        einsum_dot_general: Callable[..., jax.Array] | None = None,
        qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
        attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
        promote_dtype: Callable[..., Any] = _promote_dtype,
        is_causal: bool = False,
        input_positions: ArrayLike | None = None,
    ) -> jax.Array:
        """Attention of `query` `[*B, T, N, H]` over `key` and `value` `[*B, S, K, H]`.

        The keywords are Flax's. The softmax is always float32 or wider, so
        `force_fp32_for_softmax` only sets the type of sown weights.
        """
        for name, einsum in (
            ("einsum_dot_general", einsum_dot_general),
            ("qk_attn_weights_einsum", qk_attn_weights_einsum),
            ("attn_weights_value_einsum", attn_weights_value_einsum),
        ):
            if einsum is not None:
                raise ValueError(f"{name} must be None, as the products are ours, got {einsum!r}")
        carried = mask.as_dict() if isinstance(mask, Options) else {"mask": mask}
        mask = carried.pop("mask", None)
        if twice := sorted(carried.keys() & self.options.keys()):
            raise ValueError(f"{twice} came both from make_attention_fn and from Options: give one")
        if self.decode and "query_offset" in carried:
            raise ValueError("decode=True finds the position itself: leave out query_offset")
        given = self.options | carried
        if bias is not None and "bias" in given:
            source = "Options" if "bias" in carried else "make_attention_fn"
            raise ValueError(f"bias came both from {source} and from the call: give one")
        if input_positions is not None and self.rope is None:
            raise ValueError("input_positions is only for a rope: use make_attention_fn(rope=...)")

        x = arguments.check_inputs(*promote_dtype((query, key, value), dtype=dtype))
        options = {"bias": bias, "precision": precision} | given
        # NNX always passes is_causal, which must not undo a bound one.
        options["is_causal"] = options.get("is_causal") or is_causal
        implementation = options.pop("implementation", None)
        offset = self._query_offset(x, mask, options)
        if offset is not None:
            options["query_offset"] = offset
        if self.rope is not None:
            x |= _rotated(self.rope, x, offset, input_positions)
        score_mod, mask_mod = (options.pop(name, None) for name in _RULES)
        checked = arguments.check(
            **x,
            mask=mask,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_rng=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            **options,
        )
        known = given.get("query_offset", 0 if offset is None else offset)
        ruled = rule_operands.attach(
            *checked, score_mod, mask_mod, bounds.dense_positions(known, checked[1])
        )
        out = dispatch.attend(*ruled, implementation, with_weights=module is not None)
        if module is not None:
            dtype = jnp.float32 if force_fp32_for_softmax else out["output"].dtype
            _sow(module, out["weights"].astype(dtype))
        return out["output"]

    def _query_offset(
        self, x: dict[str, jax.Array], mask: Any, options: dict[str, Any]
    ) -> jax.Array | None:
        *leading, queries, heads, _ = x["query"].shape
        batch, keys = tuple(leading), x["key"].shape[-3]
        if "query_offset" in options:
            return logits.check_offset(options["query_offset"], batch)
        if self.decode and 0 < queries < keys:
            seen = logits.check_mask(True if mask is None else mask, (*batch, heads, queries, keys))
            visible = jnp.where(seen.astype(bool), logits.indices(keys, -1, seen.ndim), 0)
            return jnp.maximum(visible.max((-3, -2, -1)) - (queries - 1), 0)
        if queries != 1 or keys <= 1:
            return None
        window = logits.check_window(options["is_causal"], options.get("local_window_size"))
        if (
            not window.is_open
            or options.keys() & {"alibi_slopes", *_RULES}
            or self.rope is not None
        ):
            raise ValueError(
                "is_causal, a window, ALiBi, score_mod, mask_mod and rope need the position of one "
                f"query among {keys} keys, which Flax doesn't pass: use "
                "make_attention_fn(decode=True), or bind query_offset"
            )
        return None


def _sow(module: Any, weights: jax.Array) -> None:
    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
        return
    # NNX needs private names of JAX's, and so fails to import on releases where Linen works.
    from flax import nnx

    module.sow(nnx.Intermediate, "attention_weights", weights)


def _rotated(
    rope: Rope, x: dict[str, jax.Array], offset: jax.Array | None, input_positions: Any
) -> dict[str, jax.Array]:
    """Flax caches keys before they are rotated, so each gets the position of its slot."""
    batch, queries, keys = x["query"].shape[:-3], x["query"].shape[-3], x["key"].shape[-3]
    rank = len(batch) + 1
    of_query = of_key = None
    if input_positions is not None:
        given = checks.array("input_positions", input_positions)
        if given.shape[-1:] != (queries,):
            raise ValueError(f"input_positions must be [*B, T] with T={queries}, got {given.shape}")
        of_query = checks.broadcastable("input_positions", given, (*batch, queries), "[*B, T]")
        if queries == keys:
            of_key = of_query
        elif offset is None:
            raise ValueError(
                f"input_positions places {queries} queries but not {keys} keys: use "
                "make_attention_fn(decode=True), or bind query_offset"
            )
        else:
            ahead = offset[..., None] - logits.indices(keys, -1, rank)
            of_key = of_query[..., :1] - ahead.astype(of_query.dtype)
    elif offset is not None:
        of_query = offset[..., None] + logits.indices(queries, -1, rank)
    return {"query": _rotate(rope, x["query"], of_query), "key": _rotate(rope, x["key"], of_key)}


def _rotate(rope: Rope, rows: jax.Array, positions: jax.Array | None) -> jax.Array:
    # A closure, since vmap would treat a module as a pytree.
    apply = jax.vmap(lambda head, at: rope(head, at), in_axes=(-2, None), out_axes=-2)
    if positions is not None:
        # nnx.RoPE takes the positions of one sequence only.
        positions = jnp.broadcast_to(positions, rows.shape[:-2])
        for _ in rows.shape[:-3]:
            apply = jax.vmap(apply)
    return apply(rows, positions).astype(rows.dtype)


def make_attention_fn(
    *, decode: bool = False, rope: Rope | None = None, **options: Any
) -> Callable[..., jax.Array]:
    """An `attention_fn` with keywords of `jax_fused.dot_product_attention` bound.

    Those made with equal options are equal. Arrays and ready-made rules compare by value, and other
    functions by identity.

    Args:
      decode: takes the position of the last query to be the mask's last visible key, which is
        where Flax's cache has just written. The other queries come just before it.
      rope: `rope(x, input_positions)`, such as an `nnx.RoPE`, applied to each head's queries and
        keys: `x` is `[..., T, H]` and `input_positions` is `[T]` or None.
      **options: any keywords but those that return more results, and `value_size`, `mask` and
        those of dropout, which belong to the module.
    """
    if unknown := sorted(set(options) - _BINDABLE):
        raise TypeError(f"make_attention_fn can't bind {unknown}; it takes {sorted(_BINDABLE)}")
    if rope is not None and not callable(rope):
        raise TypeError(f"rope must be a function of (x, input_positions), got {rope!r}")
    # The copies keep a later change to a NumPy array from making a stored comparison false.
    options = {
        name: option.copy() if isinstance(option, np.ndarray | list) else option
        for name, option in options.items()
        if option is not None
    }
    if checks.flag("decode", decode) and "query_offset" in options:
        raise ValueError("decode=True finds the position itself: leave out query_offset")
    return _AttentionFn(options, bool(decode), rope)


dot_product_attention = make_attention_fn()
