"""Equinox's attention layer, computed by `jax_fused.dot_product_attention`."""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.api.dense import dot_product_attention
from jax_fused._core import checks

__all__ = ["MultiheadAttention"]

Heads = tuple[jax.Array, jax.Array, jax.Array]

_FROM_THE_LAYER = {
    "query",
    "key",
    "value",
    "value_size",
    "heads_first",
    "mask",
    "dropout_rate",
    "dropout_rng",
}
_OPTIONS = set(inspect.signature(dot_product_attention).parameters) - _FROM_THE_LAYER


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """Stands in for `equinox.nn.MultiheadAttention`, with the same arguments and weights.

    The same `key` gives the same weights, and either class loads what the other has serialised.
    A query that sees no key attends to nothing, where Equinox gives it the mean of the values, and
    dropout draws another pattern.
    """

    if TYPE_CHECKING:
        # A type checker would otherwise make up a constructor from the fields.
        __init__ = eqx.nn.MultiheadAttention.__init__

    def __call__(  # type: ignore[override]
        self,
        query: ArrayLike,
        key_: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[jax.Array, jax.Array, jax.Array], Heads] | None = None,
        **options: Any,
    ) -> Any:
        """Attends over one example. `jax.vmap` over a batch is still one launch of the kernel.

        Args:
          query: `[T, query_size]`.
          key_: `[S, key_size]`.
          value: `[S, value_size]`.
          mask: `[T, S]`, `[num_heads, T, S]`, or anything else that broadcasts to that. False hides
            a key.
          key: a random key, which dropout needs.
          inference: turns dropout off. None leaves that to the layer.
          deterministic: Equinox's deprecated name for `inference`.
          process_heads: takes the queries, keys and values, each `[length, num_heads, size]`, and
            returns new ones of the same shapes, as a rotary embedding does.
          **options: any keywords of `jax_fused.dot_product_attention`, such as `is_causal`, `bias`
            or `score_mod`, with no batch axis. `dropout_rate` and `dropout_rng` are the layer's
            `dropout_p` and `key`.

        Returns:
          The output `[T, output_size]`. With `return_residual`, `return_max_logit` or
          `return_key_weights`, a tuple of that and those results.
        """
        if unknown := sorted(set(options) - _OPTIONS):
            raise TypeError(
                f"MultiheadAttention takes no {unknown}; beside Equinox's own keywords it takes "
                f"{sorted(_OPTIONS)}, and its dropout comes from dropout_p and key"
            )
        if deterministic is not None:
            warnings.warn("deterministic is deprecated in favour of inference", stacklevel=2)
            inference = deterministic

        heads = (
            self._heads("query", query, self.query_proj),
            self._heads("key_", key_, self.key_proj),
            self._heads("value", value, self.value_proj),
        )
        if (keys := len(heads[1])) != (values := len(heads[2])):
            raise ValueError(f"value must have the {keys} rows of key_, got {values}")
        if process_heads is not None:
            heads = _processed(process_heads, heads)

        # A rotary embedding in float32 may have widened the queries and keys alone.
        query, key_, value = (rows.astype(jnp.result_type(*heads)) for rows in heads)
        rate = self._dropout_rate(inference, key)
        results = dot_product_attention(
            query,
            key_,
            value,
            mask=mask,
            dropout_rate=rate,
            dropout_rng=key if rate else None,
            **options,
        )
        attended, *extras = results if isinstance(results, tuple) else (results,)
        output = jax.vmap(self.output_proj)(jax.lax.collapse(attended, 1))
        return (output, *extras) if extras else output

    def _heads(self, name: str, rows: ArrayLike, projection: eqx.nn.Linear) -> jax.Array:
        x = checks.array(name, rows)
        if x.ndim != 2 or x.shape[1] != projection.in_features:
            raise ValueError(
                f"{name} must be one example, [length, {projection.in_features}], got shape "
                f"{x.shape}; use jax.vmap for a batch"
            )
        projected = jax.vmap(projection)(x)
        return projected.reshape(len(x), self.num_heads, projected.shape[1] // self.num_heads)

    def _dropout_rate(self, inference: bool | None, key: jax.Array | None) -> float:
        inference = self.dropout.inference if inference is None else inference
        if not checks.is_traced(inference) and inference:
            return 0.0
        if checks.is_traced(inference) or checks.is_traced(self.dropout.p):
            raise TypeError(
                "dropout_p and inference must not be traced: use equinox.filter_jit where the "
                "layer is an argument, or pass inference=True"
            )
        rate = checks.number("dropout_p", self.dropout.p)
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_p must be in [0, 1), got {rate}")
        if rate and key is None:
            raise ValueError(
                f"key must be a random key for dropout_p={rate}, unless inference=True"
            )
        return rate


def _processed(process_heads: Callable[..., Heads], heads: Heads) -> Heads:
    processed = process_heads(*heads)
    before, after = ([rows.shape for rows in jax.tree.leaves(x)] for x in (heads, processed))
    if after != before:
        raise ValueError(f"process_heads must return heads of the shapes {before}, got {after}")
    return processed
