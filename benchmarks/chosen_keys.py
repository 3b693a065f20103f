"""Attention over lists of chosen keys, and `top_keys`. The lists are random, which is the worst
case for the caches."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from benchmarks.attention import cudnn, fused
from benchmarks.case import COTANGENT_SEED, Case, forward_and_train, normal, training
from benchmarks.pages import shuffled_tables

_QUERIES, _KEYS, _CHOSEN = 4096, 32768, 2048
_HEADS, _SIZE, _VALUE_SIZE = 64, 576, 512
_SLAB = 256  # The peer takes so many queries at a time.


def random_lists(shape: tuple[int, ...], among: Any, most: int) -> jax.Array:
    """`[B, rows, K, count]` with no repeats. Each row draws from its first `among` of `most`."""
    *leading, count = shape

    def of_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        draws = jax.random.uniform(row[0], (leading[0], leading[2], most))
        best, chosen = jax.lax.top_k(jnp.where(jnp.arange(most) < row[1], draws, -1), count)
        return jnp.where(best < 0, -1, chosen)

    rows = jax.random.split(jax.random.key(5), leading[1]), jnp.broadcast_to(among, leading[1])
    return jax.lax.map(of_row, rows, batch_size=_SLAB).swapaxes(0, 1)


def _by_slab(function: Any, *of_queries: jax.Array) -> Any:
    """For arrays `[1, T, ...]`. A gradient keeps one slab's arrays at a time."""
    slabs = [
        array.reshape(-1, min(_SLAB, array.shape[1]), *array.shape[2:]) for array in of_queries
    ]
    out = jax.lax.map(jax.checkpoint(lambda own: function(*own)), slabs)
    return jax.tree.map(lambda array: array.reshape(1, -1, *array.shape[2:]), out)


def _gathered(query: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Latent attention of each query over its own rows, and the weight that each of those gets."""
    scores = jnp.einsum("tnh,tch->tnc", query, rows, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * _SIZE**-0.5)
    out = jnp.einsum("tnc,tch->tnh", weights.astype(query.dtype), rows[..., :_VALUE_SIZE])
    return out, weights.sum(1, keepdims=True)


def latent() -> Iterator[Case]:
    def arguments() -> list[jax.Array]:
        seen = _KEYS - _QUERIES + 1 + jnp.arange(_QUERIES)
        lists = random_lists((1, _QUERIES, 1, _CHOSEN), seen, _KEYS)
        return [normal(0, (1, _QUERIES, _HEADS, _SIZE)), normal(1, (1, _KEYS, 1, _SIZE)), lists]

    def ours(query: jax.Array, key: jax.Array, lists: jax.Array, **options: Any) -> Any:
        return fused(query, key, None, value_size=_VALUE_SIZE, key_indices=lists, **options)

    def with_weights(query: jax.Array, key: jax.Array, lists: jax.Array) -> Any:
        return _by_slab(lambda own, rows: _gathered(own, key[0, rows[:, 0], 0]), query, lists)

    def peer(*given: jax.Array) -> Any:
        return with_weights(*given)[0]

    name = f"chosen keys: latent, {_QUERIES} queries with {_CHOSEN} of {_KEYS}"
    terms = _QUERIES * _HEADS * _CHOSEN * (_SIZE + _VALUE_SIZE) // 2
    yield Case(f"{name}, forward", arguments, ours, {"XLA": peer}, 9, terms=lambda: terms)
    yield Case(
        f"{name}, train",
        lambda: [normal(COTANGENT_SEED, (1, _QUERIES, _HEADS, _VALUE_SIZE)), *arguments()],
        training(ours, 2),
        {"XLA": training(peer, 2)},
        8,
        tolerance=0.1,
        mode="train",
        terms=lambda: terms,
    )
    weighing = functools.partial(ours, return_key_weights=True)
    yield Case(f"{name}, with their weights", arguments, weighing, {"XLA": with_weights}, 5.5)


def latent_decode(batch: int = 64, page_size: int = 64) -> Case:
    def arguments() -> list[jax.Array]:
        tables = jnp.asarray(shuffled_tables([_KEYS] * batch, page_size))
        pool = normal(1, (tables.size, page_size, 1, _SIZE))
        lists = random_lists((batch, 1, 1, _CHOSEN), _KEYS, _KEYS)
        return [normal(0, (batch, 1, _HEADS, _SIZE)), pool, tables, lists]

    def ours(query: jax.Array, pool: jax.Array, tables: jax.Array, lists: jax.Array) -> Any:
        options: Any = {"value_size": _VALUE_SIZE, "key_indices": lists, "implementation": "cuda"}
        return jax_fused.paged_attention(
            query, pool, None, tables, jnp.full(batch, _KEYS), **options
        )

    def peer(query: jax.Array, pool: jax.Array, tables: jax.Array, lists: jax.Array) -> Any:
        entry, slot = jnp.divmod(lists[:, 0, 0], page_size)
        rows = pool[jnp.take_along_axis(tables, entry, -1), slot, 0]
        return _gathered(query[:, 0], rows)[0][:, None]

    name = f"chosen keys: latent decode, {batch} sequences with {_CHOSEN} of {_KEYS}"
    return Case(name, arguments, ours, {"XLA": peer}, 3.8)


def indexer(size: int = 128) -> Iterator[Case]:
    first = _KEYS - _QUERIES

    def arguments() -> list[jax.Array]:
        weights = normal(2, (1, _QUERIES, _HEADS), jnp.float32)
        return [normal(0, (1, _QUERIES, _HEADS, size)), normal(1, (1, _KEYS, 1, size)), weights]

    def ours(query: jax.Array, key: jax.Array, weights: jax.Array) -> Any:
        return jax_fused.top_keys(
            query, key, _CHOSEN, weights=weights, is_causal=True, query_offset=first
        )

    def peer(query: jax.Array, key: jax.Array, weights: jax.Array) -> Any:
        def of_slab(own: jax.Array, factors: jax.Array, position: jax.Array) -> Any:
            products = jnp.einsum("tnh,sh->tns", own, key[0, :, 0], preferred_element_type="f")
            scores = (factors[..., None] * jax.nn.relu(products)).sum(1, keepdims=True)
            is_seen = jnp.arange(_KEYS) <= position[:, None, None]
            return jax.lax.top_k(jnp.where(is_seen, scores, -jnp.inf), _CHOSEN)[::-1]

        return _by_slab(of_slab, query, weights, first + jnp.arange(_QUERIES)[None])

    choosing = Case(
        f"top_keys: {_QUERIES} queries of {_HEADS} heads choose {_CHOSEN} of {_KEYS}",
        arguments,
        ours,
        {"XLA": peer},
        8,
        # The peer's are in order of score, and rounding may settle a near tie either way.
        joined=lambda result: jnp.sort(result[1]),
        fills_memory=True,
    )
    yield choosing

    def trained(choose: Any) -> Any:
        return jax.grad(lambda *given: jnp.square(choose(*given)[1]).mean(), (0, 1, 2))

    yield Case(
        f"{choosing.name}, train",
        arguments,
        trained(ours),
        {"XLA": trained(peer)},
        None,
        tolerance=0.1,
        mode="train",
        fills_memory=True,
    )


def blocks(heads: int = 32, key_heads: int = 2, count: int = 16, block: int = 64) -> Iterator[Case]:
    def dense_arguments() -> list[jax.Array]:
        sizes = heads, key_heads, key_heads
        return [normal(seed, (1, _KEYS, own, 128)) for seed, own in enumerate(sizes)]

    def arguments() -> list[jax.Array]:
        seen = jnp.arange(_KEYS) // block + 1
        return [
            *dense_arguments(),
            random_lists((1, _KEYS, key_heads, count), seen, _KEYS // block),
        ]

    def ours(query: jax.Array, key: jax.Array, value: jax.Array, lists: jax.Array) -> Any:
        return fused(query, key, value, is_causal=True, key_indices=lists, block_size=(1, block))

    case = Case(
        f"chosen keys: causal [1, {_KEYS}, {heads}, 128], {count} blocks of {block}",
        arguments,
        ours,
        {"dense cuDNN": functools.partial(cudnn, is_causal=True)},
        2,
        peer_arguments=dense_arguments,
    )
    yield from forward_and_train(case, min_speedup=2.5)


def cases() -> Iterator[Case]:
    yield from latent()
    yield latent_decode()
    yield from indexer()
    yield from blocks()
