"""Rules that hide most of a long sequence: neighbourhoods on grids, and small blocks."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.attention import cudnn, fused
from benchmarks.case import Case, forward_and_train, heads
from jax_fused import mods

_VIDEO, _VIDEO_WINDOW = (30, 48, 80), (18, 24, 24)
_BLOCK_SHAPE = (1, 32768, 8, 128)


def neighbourhood(
    grid: tuple[int, ...], window: tuple[int, ...], stride: Any, count: int, target: float | None
) -> Iterator[Case]:
    arguments = functools.partial(heads, (1, math.prod(grid), count, 128))
    case = Case(
        f"neighbourhood {window} on {grid}, stride {stride}, {count} heads",
        arguments,
        functools.partial(fused, mask_mod=mods.neighbourhood(grid, window, stride=stride)),
        {"dense cuDNN": cudnn},
        target,
        peer_arguments=arguments,
    )
    yield from forward_and_train(case)


def small_blocks(size: int, target: float | None) -> Iterator[Case]:
    _, length, count, _ = _BLOCK_SHAPE

    def arguments(side: int) -> list[jax.Array]:
        chosen = jax.random.bernoulli(
            jax.random.key(4), 0.1, (count, length // side, length // side)
        )
        return [*heads(_BLOCK_SHAPE), chosen | jnp.eye(length // side, dtype=bool)]

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, chosen: jax.Array) -> Any:
        return fused(query, key, value, mask_mod=mods.blocks(chosen, length // chosen.shape[-1]))

    case = Case(
        f"a tenth of the blocks of {size}, {list(_BLOCK_SHAPE)}",
        functools.partial(arguments, size),
        attend,
        {"blocks of 128": attend},
        target,
        peer_arguments=functools.partial(arguments, 128),
    )
    yield from forward_and_train(case)


def cases() -> Iterator[Case]:
    yield from small_blocks(64, 0.5)
    yield from neighbourhood(_VIDEO, _VIDEO_WINDOW, 1, 4, 3.2)
    yield from neighbourhood(_VIDEO, _VIDEO_WINDOW, (2, 8, 8), 4, 8)
    yield from neighbourhood((256, 256), (17, 17), 1, 8, 30)
