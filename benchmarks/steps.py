"""The rest of a server's step: shared prefixes, appends, small steps and other kinds of pool."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from benchmarks import serving
from benchmarks.attention import cudnn
from benchmarks.case import Case, normal
from benchmarks.pages import HEADS, KEY_HEADS, PAGE_SIZE, SIZE, paginate
from benchmarks.serving import caches_of, causal_terms, paged, query_of, step_of


def shared_prefixes(groups: int, members: int, shared: int, own: int) -> Case:
    """Our rows come in no order. The peer's are sorted by group, which spares it two gathers."""
    batch, random = groups * members, np.random.default_rng(0)
    count = (groups * shared + batch * own) // PAGE_SIZE
    ids = np.split(random.permutation(count).astype(np.int32), [groups * shared // PAGE_SIZE])
    first, rest = ids[0].reshape(groups, -1), ids[1].reshape(batch, -1)
    order = random.permutation(batch)

    def arguments() -> list[Any]:
        query, tables = query_of(batch, 1), np.c_[first.repeat(members, 0), rest]
        places = [(tables[order], shared + own), (first, shared), (rest, own)]
        return [
            caches_of(count, PAGE_SIZE),
            query[order],
            query,
            *([jnp.asarray(ids), jnp.full(len(ids), length)] for ids, length in places),
        ]

    def by_hand(pools: Any, _: Any, query: jax.Array, __: Any, of_groups: Any, of_rows: Any) -> Any:
        together = query.reshape(groups, members, HEADS, SIZE)
        output, lse = paged(together, *pools, *of_groups, is_causal=False, return_residual=True)
        later, later_lse = paged(query, *pools, *of_rows, return_residual=True)
        outputs = jnp.stack([output.reshape(later.shape), later])
        return [
            jax_fused.merge_attention(
                outputs, jnp.stack([lse.reshape(later_lse.shape), later_lse])
            )[0]
        ]

    return Case(
        f"step {groups} x {members} sequences, {shared} shared and {own} own keys",
        arguments,
        lambda pools, query, _, place, *__: paged(query, *pools, *place),
        {"cascade by hand": by_hand},
        1.0,
        terms=lambda: batch * causal_terms(1, shared + own),
        joined=lambda result: result[0][order] if isinstance(result, list) else result,
    )


def append(batch: int, keys: int) -> Case:
    def arguments() -> list[Any]:
        _, *pools, tables, lengths = step_of(1, [keys] * batch)
        return [
            tuple(pools),
            tuple(normal(seed, (batch, 1, KEY_HEADS, SIZE)) for seed in (3, 4)),
            tables,
            lengths,
        ]

    def scatter(pools: Any, new: Any, tables: jax.Array, lengths: jax.Array) -> Any:
        page, slot = jnp.divmod(lengths - 1, PAGE_SIZE)
        page = tables.at[jnp.arange(batch), page].get(mode="promise_in_bounds")
        return tuple(
            pool.at[page, slot].set(rows[:, 0], mode="promise_in_bounds", unique_indices=True)
            for pool, rows in zip(pools, new, strict=True)
        )

    name = f"step append_pages of {batch} tokens to two pools"
    return Case(
        name,
        arguments,
        jax_fused.append_pages,
        {"XLA": scatter},
        1.0,
        in_place=True,
        peers_in_place=True,
    )


def small(batch: int, keys: int) -> Case:
    def arguments() -> list[Any]:
        caches = caches_of(batch, keys)
        return [query_of(batch, 1), paginate(*caches), caches]

    return Case(
        f"step paged decode {batch} x {keys}",
        arguments,
        lambda query, ours, _: paged(query, *ours),
        {"cuDNN, contiguous": lambda query, _, theirs: cudnn(query, *theirs)},
        0.9,
    )


def narrow_prefill(batch: int, queries: int, keys: int, min_speedup: float | None) -> Case:
    def arguments() -> list[Any]:
        query = normal(0, (batch, queries, 64, 64))
        caches = [normal(seed, (batch, keys, KEY_HEADS, 64)) for seed in (1, 2)]
        return [[query, *paginate(*caches)], [query, *caches]]

    return Case(
        f"step {batch} x {queries} queries over {keys} keys, 64 heads of 64",
        arguments,
        lambda ours, _: paged(*ours),
        {"contiguous": lambda _, theirs: serving.contiguous_chunk(*theirs)},
        min_speedup,
        terms=lambda: batch * causal_terms(queries, keys),
    )


def float8_latent(batch: int, keys: int, heads: int, min_speedup: float) -> Case:
    size, value_size = serving.LATENT_SIZE, serving.LATENT_VALUE_SIZE

    def step() -> list[Any]:
        pages, *place = paginate(
            normal(1, (batch, keys, 1, size)), page_size=serving.LATENT_PAGE_SIZE
        )
        return [normal(0, (batch, 1, heads, size)), pages, None, *place]

    name, terms = (
        f"step {batch} x {keys}, float8 latent pages, {heads} heads",
        batch * heads * keys * (size + value_size) // 2,
    )
    return serving.over_bfloat16(name, step, min_speedup, terms, value_size=value_size)


def token_scales(batch: int, keys: int) -> Case:
    def arguments() -> list[Any]:
        step, scale, _ = serving.in_float8(*step_of(1, [keys] * batch))
        return [step, [jnp.full((*pool.shape[:-1], 1), scale[0]) for pool in step[1:3]], scale[0]]

    return Case(
        f"step {batch} x {keys}, float8 with a scale for each token",
        arguments,
        lambda step, each, _: paged(*step, key_scale=each[0], value_scale=each[1]),
        {"one scale": lambda step, _, one: paged(*step, key_scale=one, value_scale=one)},
        0.91,
    )


def heads_first(batch: int, keys: int) -> Case:
    def arguments() -> list[Any]:
        query, key, value, *place = step_of(1, [keys] * batch)
        return [
            [query, key.swapaxes(1, 2), value.swapaxes(1, 2), *place],
            [query, key, value, *place],
        ]

    return Case(
        f"step {batch} x {keys}, heads_first pools",
        arguments,
        lambda ours, _: paged(*ours, heads_first=True),
        {"default layout": lambda _, theirs: paged(*theirs)},
        0.97,
    )


def padded(batch: int, keys: int, rows: int) -> Case:
    def arguments() -> list[Any]:
        query = query_of(rows)
        return [query, query[:batch], step_of(1, [keys] * batch)[1:], jnp.arange(batch + 1)]

    return Case(
        f"step {batch} ragged decodes over {keys} keys, padded to {rows} rows",
        arguments,
        lambda query, _, others, starts: paged(query, *others, cu_seqlens=starts),
        {"unpadded": lambda _, query, others, starts: paged(query, *others, cu_seqlens=starts)},
        0.56,
        defined_part=lambda output: output[:batch],
    )


def cases() -> Iterator[Case]:
    for sizes in (
        (1, 256, 8192, 256),
        (16, 16, 4096, 512),
        (32, 8, 1024, 1024),
        (1, 32, 32768, 256),
    ):
        yield shared_prefixes(*sizes)
    yield append(256, 512)
    for batch, keys in ((1, 1024), (8, 512), (4, 4096)):
        yield small(batch, keys)
    prefill = functools.partial(step_of, 2048, [8192] * 4)
    yield serving.over_bfloat16(
        "step 4 x 2048 queries over 8192 keys, float8 pages",
        prefill,
        0.91,
        4 * causal_terms(2048, 8192),
    )
    yield narrow_prefill(4, 2048, 8192, 0.87)
    yield narrow_prefill(8, 256, 512, None)
    for heads, min_speedup in ((16, 1.43), (128, 0.95)):
        yield float8_latent(128, 4096, heads, min_speedup)
    yield token_scales(64, 4096)
    yield heads_first(64, 4096)
    yield padded(16, 1024, 8192)
