"""Dropout from a counter-based generator, so that no pattern is ever stored.

One Philox4x32-7 call (Salmon et al., 2011) gives a byte to each of 4 x 4 weights: within a tile
of 16 x 16, queries `2a + {0, 1, 8, 9}` and keys `2b + {0, 1, 8, 9}`. Those are what two threads
of a tensor-core product hold, whether it forms the scores or their transpose.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused import _checks, _logits

_ROUNDS = 7
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_TILE = 16


@dataclasses.dataclass(frozen=True)
class Dropout:
    threshold: int  # a weight is kept if its random byte is below this
    broadcast: bool


def _high_word(x: jax.Array, multiplier: np.uint32) -> jax.Array:
    """Of the 64-bit product. `lax.mulhi` fails to compile in a sharded program."""
    x_high, x_low = x >> 16, x & 0xFFFF
    m_high, m_low = multiplier >> 16, multiplier & 0xFFFF
    middle = x_high * m_low + (x_low * m_low >> 16)
    return x_high * m_high + (middle >> 16) + ((x_low * m_high + (middle & 0xFFFF)) >> 16)


def philox(counter: Sequence[jax.Array], key: Sequence[jax.Array]) -> list[jax.Array]:
    """Four random words from four uint32 counters and two keys."""
    words = list(counter)
    for _ in range(_ROUNDS):
        words = [
            _high_word(words[2], _MULTIPLIERS[1]) ^ words[1] ^ key[0],
            words[2] * _MULTIPLIERS[1],
            _high_word(words[0], _MULTIPLIERS[0]) ^ words[3] ^ key[1],
            words[0] * _MULTIPLIERS[0],
        ]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def check(rate: Any, rng: Any, broadcast: Any) -> tuple[Dropout | None, jax.Array | None]:
    """The static options and the `[2]` seed, or Nones if nothing is dropped."""
    rate = _checks.number("dropout_rate", rate)
    broadcast = _checks.flag("broadcast_dropout", broadcast)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must lie in [0, 1), got {rate}")
    if rate == 0:
        return None, None
    wanted = f"dropout_rng must be one random key when dropout_rate is {rate}"
    try:
        data = jax.random.key_data(rng)
    except TypeError as error:
        raise TypeError(f"{wanted}, got {rng!r}") from error
    if data.ndim != 1 or data.size > 4:
        raise ValueError(f"{wanted}, got key data of shape {data.shape}")
    # Keys have one to four words, and jax.random's own bits may depend on the device.
    seed = philox(list(jnp.pad(data, (0, 4 - data.size))), [jnp.uint32(0)] * 2)
    return Dropout(max(1, round(256 * (1 - rate))), broadcast), jnp.stack(seed[:2])


def kept(seed: jax.Array, shape: tuple[int, ...], dropout: Dropout) -> jax.Array:
    """Which of the weights `[*B, N, T, S]` survive; the result broadcasts to them."""
    *leading, queries, keys = shape
    *batch, heads = [1] * len(leading) if dropout.broadcast else leading
    down, across = -(-queries // _TILE), -(-keys // _TILE)
    # Axes: *B, N, then tile, half, pair and parity of the queries, and the same of the keys.
    rank = len(leading) + 8

    def along(size: int, axis: int) -> jax.Array:
        return _logits.indices(size, axis, rank).astype(jnp.uint32)

    example = along(1, 0)
    for axis, size in enumerate(batch):
        example += along(size, axis) * math.prod(batch[axis + 1 :])
    counter = [
        4 * along(across, -4) + along(4, -2),
        4 * along(down, -8) + along(4, -6),
        along(heads, -9),
        example,
    ]
    words = philox(counter, list(seed))
    odd = along(2, -5) == 1
    word = jnp.where(
        along(2, -7) == 1, jnp.where(odd, words[3], words[2]), jnp.where(odd, words[1], words[0])
    )
    byte = (word >> (16 * along(2, -3) + 8 * along(2, -1))) & 0xFF
    tiled = (byte < dropout.threshold).reshape(*batch, heads, down * _TILE, across * _TILE)
    return tiled[..., :queries, :keys]


def apply(weights: jax.Array, seed: jax.Array, dropout: Dropout) -> jax.Array:
    @jax.checkpoint  # the backward pass draws the pattern again
    def drop(weights: jax.Array, seed: jax.Array) -> jax.Array:
        survivors = kept(seed, weights.shape, dropout)
        return jnp.where(survivors, weights * (256 / dropout.threshold), 0)

    dropped: jax.Array = drop(weights, seed)
    return dropped
