"""Runs a scheduler's batches through a model and its paged cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_fused
from serving.model import Heads, Model, Weights, dtype_of, plain_attention
from serving.scheduler import Batch, Scheduler

Implementation = Literal["cuda", "xla"] | None

FLOAT8 = jnp.float8_e4m3fn
_CALIBRATION_TOKENS = 64
# Real text may give larger entries than the calibration did. Spare range costs a float little.
_HEADROOM = 4


class Cache(NamedTuple):
    """Each call takes a whole pool and a layer's number, as slicing the layer out would copy it."""

    keys: jax.Array  # [layers, pool_pages, page_size, key_heads, head_size]
    values: jax.Array
    scales: jax.Array | None  # [layers, 2, key_heads], of float8 keys and values


@functools.partial(jax.jit, static_argnames="model")
def float8_scales(model: Model, weights: Weights) -> jax.Array:
    """Measured on fixed tokens, so that one request's text doesn't depend on the others."""

    def attend(largest: jax.Array, layer: jax.Array, heads: Heads) -> tuple[jax.Array, jax.Array]:
        found = abs(jnp.stack([heads.key, heads.value])).max((1, 3))
        return largest.at[layer].max(found.astype(jnp.float32)), plain_attention(heads)

    positions = jnp.arange(min(_CALIBRATION_TOKENS, model.positions))
    tokens = jax.random.randint(jax.random.key(0), positions.shape, 0, model.vocabulary)
    # A head that is all zeros must not get a scale of zero.
    least = jnp.full((model.layers, 2, model.key_heads), 1e-6, jnp.float32)
    _, largest = model.transform(weights, tokens, positions, attend, least)
    return largest * _HEADROOM / float(jnp.finfo(FLOAT8).max)


@functools.partial(jax.jit, static_argnames=("model", "implementation"), donate_argnames="cache")
def step(
    model: Model, weights: Weights, cache: Cache, batch: Batch, implementation: Implementation
) -> tuple[jax.Array, Cache]:
    """Takes in a batch. Returns the logits `[rows, vocabulary]` after each row's last token."""
    place = batch.tables, batch.lengths

    def attend(cache: Cache, layer: jax.Array, heads: Heads) -> tuple[Cache, jax.Array]:
        key_scale, value_scale = (None, None) if cache.scales is None else cache.scales[layer]
        keys, values = jax_fused.append_pages(
            (cache.keys, cache.values),
            (heads.key, heads.value),
            *place,
            cu_seqlens=batch.cu_seqlens,
            scale=(key_scale, value_scale),
            layer=layer,
        )
        attended = jax_fused.paged_attention(
            heads.query,
            keys,
            values,
            *place,
            cu_seqlens=batch.cu_seqlens,
            layer=layer,
            key_scale=key_scale,
            value_scale=value_scale,
            implementation=implementation,
        )
        return Cache(keys, values, cache.scales), attended

    tokens, positions = jnp.asarray(batch.tokens), jnp.asarray(batch.positions)
    x, cache = model.transform(weights, tokens, positions, attend, cache)
    return model.logits(weights.outer, x[batch.cu_seqlens[1:] - 1]), cache


class Engine:
    """`choose` turns a batch's logits into one token for each row."""

    def __init__(
        self,
        model: Model,
        weights: Weights,
        scheduler: Scheduler,
        choose: Callable[[jax.Array, Batch], ArrayLike],
        *,
        float8: bool = False,
        implementation: Implementation = None,
    ) -> None:
        self._step = functools.partial(step, model, weights, implementation=implementation)
        self._scheduler, self._choose = scheduler, choose
        pages = model.layers, scheduler.pool_pages
        shape = *pages, scheduler.page_size, model.key_heads, model.head_size
        dtype = FLOAT8 if float8 else dtype_of(weights)
        scales = float8_scales(model, weights) if float8 else None
        self.cache = Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), scales)

    def _run(self, batch: Batch) -> list[int]:
        logits, self.cache = self._step(self.cache, batch)
        return np.asarray(self._choose(logits, batch)).tolist()

    def warm_up(self) -> None:
        """Compiles every program on an empty batch, so that no request waits for the compiler."""
        for size in self._scheduler.sizes:
            self._run(self._scheduler.empty_batch(size))

    def serve(self) -> Iterator[Batch]:
        """Runs until every request has its answer, and yields each batch when it is done."""
        while batch := self._scheduler.next_batch():
            self._scheduler.record(self._run(batch))
            yield batch
