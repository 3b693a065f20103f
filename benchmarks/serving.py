"""A server's steps over paged caches, each against the simplest call that does as much work."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from benchmarks.attention import fused
from benchmarks.case import Case, normal
from benchmarks.pages import HEADS, KEY_HEADS, PAGE_SIZE, SIZE, paginate, shuffled_tables

LATENT_SIZE, LATENT_VALUE_SIZE, LATENT_PAGE_SIZE = 576, 512, 64
# With a power of two, bfloat16 pages hold exactly what the float8 ones stand for.
_FLOAT8_SCALE = 2.0**-5

paged = functools.partial(jax_fused.paged_attention, implementation="cuda")


def causal_terms(queries: int, keys: int) -> int:
    """`Case.terms` for one sequence, whose queries are its last positions."""
    return (queries * keys - queries * (queries - 1) // 2) * HEADS * SIZE


def query_of(*leading: int) -> jax.Array:
    return normal(0, (*leading, HEADS, SIZE))


def caches_of(*leading: int) -> list[jax.Array]:
    return [normal(seed, (*leading, KEY_HEADS, SIZE)) for seed in (1, 2)]


def step_of(queries: int, lengths: Sequence[int]) -> list[jax.Array]:
    """The arguments of `paged_attention` for sequences of these lengths."""
    tables = shuffled_tables(lengths, PAGE_SIZE)
    pools = caches_of(int(tables.max()) + 1, PAGE_SIZE)
    return [query_of(len(lengths), queries), *pools, jnp.asarray(tables), jnp.asarray(lengths)]


def contiguous_chunk(query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
    return fused(query, key, value, is_causal=True, query_offset=key.shape[1] - query.shape[1])


def prefill(batch: int, queries: int, keys: int, page_size: int) -> Case:
    def arguments() -> list[Any]:
        query, caches = query_of(batch, queries), caches_of(batch, keys)
        return [[query, *paginate(*caches, page_size=page_size)], [query, *caches]]

    return Case(
        f"serving {batch} x {queries} queries over {keys} keys, pages of {page_size}",
        arguments,
        lambda ours, _: paged(*ours),
        {"contiguous": lambda _, theirs: contiguous_chunk(*theirs)},
        1 / 1.2,
        terms=lambda: batch * causal_terms(queries, keys),
    )


def mixed(chunk: int, decodes: int, keys: int) -> Case:
    def arguments() -> list[Any]:
        query, caches = query_of(chunk + decodes), caches_of(1 + decodes, keys)
        return [
            [query, *paginate(*caches)],
            jnp.asarray(np.cumsum([0, chunk, *[1] * decodes]), jnp.int32),
            [query[None, :chunk], *(x[:1] for x in caches)],
            [query[chunk:, None], *(x[1:] for x in caches)],
        ]

    def end_to_end(outputs: Any) -> jax.Array:
        return jnp.concatenate([x.reshape(-1, HEADS, SIZE) for x in jax.tree.leaves(outputs)])

    return Case(
        f"serving a chunk of {chunk} and {decodes} decodes over {keys} keys, ragged",
        arguments,
        lambda ours, starts, *_: paged(*ours, cu_seqlens=starts),
        {"contiguous, apart": lambda _, __, first, rest: (contiguous_chunk(*first), fused(*rest))},
        1 / 1.15,
        terms=lambda: causal_terms(chunk, keys) + decodes * causal_terms(1, keys),
        joined=end_to_end,
    )


def skewed(batch: int, short: int, long: int) -> Case:
    lengths = [*[short] * (batch - 1), long]
    even = [(sum(lengths) + row) // batch for row in range(batch)]
    return Case(
        f"serving {batch - 1} sequences of {short} and one of {long}",
        functools.partial(step_of, 1, lengths),
        paged,
        {"spread evenly": paged},
        1 / 1.25,
        peer_arguments=functools.partial(step_of, 1, even),
        terms=lambda: causal_terms(1, sum(lengths)),
    )


def drafts(batch: int, queries: int, keys: int) -> Case:
    return Case(
        f"serving {batch} x {keys}, {queries} draft tokens",
        functools.partial(step_of, queries, [keys] * batch),
        paged,
        {"one token": paged},
        1 / 1.3,
        peer_arguments=functools.partial(step_of, 1, [keys] * batch),
        terms=lambda: batch * causal_terms(queries, keys),
    )


def in_float8(query: jax.Array, *others: Any) -> list[Any]:
    """From the arguments of `paged_attention`: those in float8, a scale, and those in bfloat16."""
    pools, place = others[:2], others[2:]
    stored = jax.tree.map(lambda x: (x / _FLOAT8_SCALE).astype(jnp.float8_e4m3fn), pools)
    widened = jax.tree.map(lambda x: x.astype(query.dtype) * _FLOAT8_SCALE, stored)
    scale = jnp.full(pools[0].shape[-2], _FLOAT8_SCALE, jnp.float32)
    return [[query, *stored, *place], scale, [query, *widened, *place]]


def over_bfloat16(
    name: str, step: Callable[[], list[Any]], min_speedup: float, terms: int, **options: Any
) -> Case:
    return Case(
        name,
        lambda: in_float8(*step()),
        lambda ours, scale, _: paged(*ours, key_scale=scale, value_scale=scale, **options),
        {"bfloat16": lambda _, __, theirs: paged(*theirs, **options)},
        min_speedup,
        terms=lambda: terms,
    )


def float8(batch: int, keys: int) -> Case:
    step = functools.partial(step_of, 1, [keys] * batch)
    return over_bfloat16(
        f"serving {batch} x {keys}, float8 pages", step, 1 / 0.65, batch * causal_terms(1, keys)
    )


def reproducible(batch: int, keys: int) -> Case:
    return Case(
        f"serving {batch} x {keys}, reproducible",
        functools.partial(step_of, 1, [keys] * batch),
        functools.partial(paged, reproducible=True),
        {"default": paged},
        1 / 1.3,
        terms=lambda: batch * causal_terms(1, keys),
    )


def _two_einsums(_: Any, query: jax.Array, cache: jax.Array, *, columns: int) -> jax.Array:
    """The second product takes the cache's first `columns` entries."""
    scores = jnp.einsum("btnh,bsh->btns", query, cache, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * LATENT_SIZE**-0.5).astype(cache.dtype)
    return jnp.einsum("btns,bsh->btnh", weights, cache[..., :columns])[..., :LATENT_VALUE_SIZE]


def latent(batch: int, keys: int, heads: int, min_speedup: float) -> Case:
    def arguments() -> list[Any]:
        cache = normal(1, (batch, keys, LATENT_SIZE))
        pages, *place = paginate(cache[:, :, None], page_size=LATENT_PAGE_SIZE)
        return [[pages, None, *place], normal(0, (batch, 1, heads, LATENT_SIZE)), cache]

    return Case(
        f"serving {batch} x {keys}, latent pages, {heads} heads",
        arguments,
        lambda ours, query, _: paged(query, *ours, value_size=LATENT_VALUE_SIZE),
        # XLA may copy a slice of the cache, so it also gets to slice the result instead.
        {
            "XLA": functools.partial(_two_einsums, columns=LATENT_VALUE_SIZE),
            "XLA, sliced last": functools.partial(_two_einsums, columns=LATENT_SIZE),
        },
        min_speedup,
        terms=lambda: batch * heads * keys * (LATENT_SIZE + LATENT_VALUE_SIZE) // 2,
    )


def cases() -> Iterator[Case]:
    for page_size in (PAGE_SIZE, 256):
        yield prefill(batch=4, queries=2048, keys=8192, page_size=page_size)
    yield mixed(chunk=1024, decodes=127, keys=4096)
    yield skewed(batch=256, short=512, long=131072)
    for queries in (8, 16):
        yield drafts(batch=64, queries=queries, keys=2048)
    yield float8(batch=64, keys=4096)
    yield reproducible(batch=16, keys=8192)
    for heads, min_speedup in ((16, 1.6), (128, 2.0)):
        yield latent(batch=128, keys=4096, heads=heads, min_speedup=min_speedup)
