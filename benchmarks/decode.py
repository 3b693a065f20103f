"""Decoding: against cuDNN, and paged or partly live caches against our full contiguous one."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from benchmarks.attention import cudnn, fused
from benchmarks.case import Case, normal
from benchmarks.pages import HEADS, KEY_HEADS, PAGE_SIZE, SIZE, paginate

CACHES = ((1, 32768), (1, 131072), (16, 8192), (64, 4096))  # batch x keys


def _terms(batch: int, keys: int) -> Callable[[], int]:
    return lambda: batch * HEADS * keys * SIZE


def _contiguous(batch: int, keys: int) -> list[jax.Array]:
    cache = (batch, keys, KEY_HEADS, SIZE)
    return [normal(0, (batch, 1, HEADS, SIZE)), normal(1, cache), normal(2, cache)]


def _paged(batch: int, keys: int) -> list[jax.Array]:
    """The contiguous cache, then its shuffled pages with their tables and lengths."""
    query, *caches = _contiguous(batch, keys)
    return [query, *caches, *paginate(*caches)]


def _partly_live(batch: int, keys: int) -> Iterator[Case]:
    def by_lengths(query: jax.Array, key: jax.Array, value: jax.Array, live: jax.Array) -> Any:
        return fused(query, key, value, key_value_seq_lengths=live)

    def by_mask(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> Any:
        return fused(query, key, value, mask=mask)

    def lengths() -> list[jax.Array]:
        return [*_contiguous(batch, keys), jnp.full(batch, keys // 4, jnp.int32)]

    def mask() -> list[jax.Array]:
        live = jnp.broadcast_to(jnp.arange(keys) < keys // 4, (batch, 1, 1, keys))
        return [*_contiguous(batch, keys), live]

    for name, attend, arguments in (("lengths", by_lengths, lengths), ("mask", by_mask, mask)):
        yield Case(
            f"decode {batch} x {keys}, a quarter live by {name}",
            arguments,
            attend,
            {"all live": fused},
            1 / 0.4,
            peer_arguments=functools.partial(_contiguous, batch, keys),
            terms=_terms(batch, keys // 4),
        )


def cases() -> Iterator[Case]:
    for batch, keys in CACHES:
        arguments = functools.partial(_contiguous, batch, keys)
        name, terms = f"decode {batch} x {keys}", _terms(batch, keys)
        yield Case(name, arguments, fused, {"cuDNN": cudnn}, 0.95, terms=terms)
    batch, keys = CACHES[2]
    yield Case(
        f"decode {batch} x {keys}, shuffled pages of {PAGE_SIZE}",
        functools.partial(_paged, batch, keys),
        lambda query, _, __, *paged: jax_fused.paged_attention(
            query, *paged, implementation="cuda"
        ),
        {"contiguous": lambda query, key, value, *_: fused(query, key, value)},
        1 / 1.15,
        terms=_terms(batch, keys),
    )
    # The first rule hides a key in one tile, and the second one in every eighth.
    rules = {"one key": lambda b, h, i, j: j != 17, "a thousandth": lambda b, h, i, j: j % 1000 > 0}
    for name, rule in rules.items():
        yield Case(
            f"decode {batch} x {keys}, a mask_mod that hides {name}",
            functools.partial(_contiguous, batch, keys),
            functools.partial(fused, mask_mod=rule),
            {"no rule": fused},
            1 / 1.1,
            peer_arguments=functools.partial(_contiguous, batch, keys),
            terms=_terms(batch, keys),
        )
    yield from _partly_live(batch, keys)
