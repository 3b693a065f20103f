"""Other sizes of lists and grids, against the better of XLA's gather and a dense call with a mask.

The mask is made beforehand, outside the timing.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from benchmarks.attention import fused
from benchmarks.case import Case, forward_and_train, heads, normal
from benchmarks.chosen_keys import random_lists
from jax_fused import mods

_QUERIES, _KEYS, _CHOSEN = 2048, 16384, 1024
# The heads of a group, and the queries and keys of a block.
_LISTS = (
    *((1, 1, 1), (2, 1, 1), (4, 1, 1), (8, 1, 1), (32, 1, 1), (128, 1, 1)),
    *((1, 1, 128), (4, 1, 16), (8, 1, 4), (64, 1, 32), (1, 16, 16), (1, 128, 128)),
)
_GRIDS = (((13, 45, 37), (5, 11, 11)), ((150, 131), (13, 13)), ((7, 30, 52), (7, 17, 17)))


def lists(group: int, *block_size: int) -> Iterator[Case]:
    (queries, keys), count = block_size, max(group, 16)

    def arguments() -> list[jax.Array]:
        key_heads, blocks = count // group, _KEYS // keys
        chosen = random_lists((1, _QUERIES // queries, key_heads, _CHOSEN // keys), blocks, blocks)
        shown = jnp.zeros((*chosen.shape[:-1], blocks), bool)
        shown = jnp.put_along_axis(shown, chosen, True, -1, inplace=False).swapaxes(1, 2)
        mask = shown.repeat(queries, -2).repeat(keys, -1).repeat(group if key_heads > 1 else 1, 1)
        caches = [normal(seed, (1, _KEYS, key_heads, 128)) for seed in (1, 2)]
        return [normal(0, (1, _QUERIES, count, 128)), *caches, chosen, mask]

    def by_lists(*given: jax.Array, implementation: Any) -> Any:
        options: Any = {"key_indices": given[3], "block_size": block_size}
        return jax_fused.dot_product_attention(*given[:3], implementation=implementation, **options)

    peers: Any = {
        "dense with a mask": lambda *given: fused(*given[:3], mask=given[4]),
        "XLA": functools.partial(by_lists, implementation="xla"),
    }
    name = f"sweep: lists of {_CHOSEN} of {_KEYS}, groups of {group}, blocks of {block_size}"
    ours = functools.partial(by_lists, implementation="cuda")
    yield from forward_and_train(Case(name, arguments, ours, peers, None))


def neighbourhood(grid: tuple[int, ...], window: tuple[int, ...]) -> Iterator[Case]:
    rule, tokens = mods.neighbourhood(grid, window), math.prod(grid)

    def arguments() -> list[Any]:
        place: Any = jnp.arange(tokens)
        return [*heads((1, tokens, 8, 128)), rule(place[0], place[0], place[:, None], place)]

    case = Case(
        f"sweep: neighbourhood {window} on {grid}",
        arguments,
        lambda *given: fused(*given[:3], mask_mod=rule),
        {"dense with a mask": lambda *given: fused(*given[:3], mask=given[3])},
        None,
    )
    yield from forward_and_train(case)


def cases() -> Iterator[Case]:
    for sizes in _LISTS:
        yield from lists(*sizes)
    for grid, window in _GRIDS:
        yield from neighbourhood(grid, window)
