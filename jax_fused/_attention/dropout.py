"""Dropout from a counter-based generator, so that no pattern is ever stored.

One Philox4x32-7 call (Salmon et al., 2011) gives a byte to each of 4 x 4 weights: within a tile
of 16 x 16, queries `2a + {0, 1, 8, 9}` and keys `2b + {0, 1, 8, 9}`. Those are what two threads
of a tensor-core product hold, whether it forms the scores or their transpose. The 128 bits are
eight planes, each with one bit of all 16 bytes, so that a few logic operations compare them all.

Bytes alone would give only multiples of 1/256. So a word of the generator's last round but one
decides, for all 16 weights, whether the greatest byte that may be kept is kept.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention.operands import Operands
from jax_fused._core import checks, logits
from jax_fused._core.primitive import Arrays

_ROUNDS = 7
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_WORDS = 2**32
_CHANCES = 256 * _WORDS
TILE = 16  # Draws don't cross the edges of these tiles.
# A backward kernel draws for so many queries at once, so a device's first must be a multiple.
QUERY_GRANULE = 64


@dataclasses.dataclass(frozen=True)
class Dropout:
    threshold: int  # A weight is dropped unless its random byte is below this.
    tie_limit: int  # A byte just below it is kept only if the draw's spare word is at most this.

    @classmethod
    def at(cls, rate: float) -> "Dropout":
        whole, tie_limit = divmod(max(1, round(_CHANCES * (1 - rate))) - 1, _WORDS)
        return cls(whole + 1, tie_limit)

    @property
    def boost(self) -> float:
        """What the kept weights are multiplied by."""
        return _CHANCES / ((self.threshold - 1) * _WORDS + self.tie_limit + 1)

    def attributes(self) -> dict[str, int]:
        return {"dropout_threshold": self.threshold, "dropout_tie_limit": self.tie_limit}


def _high_word(x: jax.Array, multiplier: np.uint32) -> jax.Array:
    """Of the 64-bit product. `lax.mulhi` fails to compile in a sharded program."""
    x_high, x_low = x >> 16, x & 0xFFFF
    m_high, m_low = multiplier >> 16, multiplier & 0xFFFF
    middle = x_high * m_low + (x_low * m_low >> 16)
    return x_high * m_high + (middle >> 16) + ((x_low * m_high + (middle & 0xFFFF)) >> 16)


def philox(counter: Sequence[jax.Array], key: Sequence[jax.Array]) -> list[jax.Array]:
    """Four random words from four uint32 counters and two keys, and then the spare one."""
    words = list(counter)
    for _ in range(_ROUNDS):
        spare = words[2]
        words = [
            _high_word(words[2], _MULTIPLIERS[1]) ^ words[1] ^ key[0],
            words[2] * _MULTIPLIERS[1],
            _high_word(words[0], _MULTIPLIERS[0]) ^ words[3] ^ key[1],
            words[0] * _MULTIPLIERS[0],
        ]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [*words, spare]


def check(
    rate: Any, rng: Any, broadcast: Any, batch: tuple[int, ...], heads: int
) -> tuple[Dropout | None, Arrays]:
    """The static options and the operands, if anything is dropped.

    Examples and heads are numbered by operands, so that their numbers survive sharding.
    """
    rate = checks.number("dropout_rate", rate)
    broadcast = checks.flag("broadcast_dropout", broadcast)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must lie in [0, 1), got {rate}")
    if rate == 0:
        return None, {}
    wanted = f"dropout_rng must be one random key when dropout_rate is {rate}"
    try:
        data = jax.random.key_data(rng)
    except TypeError as error:
        raise TypeError(f"{wanted}, got {rng!r}") from error
    if data.ndim != 1 or data.size > 4:
        raise ValueError(f"{wanted}, got key data of shape {data.shape}")
    # Keys have one to four words, and jax.random's own bits may depend on the device.
    seed = philox(list(jnp.pad(data, (0, 4 - data.size))), [jnp.uint32(0)] * 2)
    x = {"seed": checks.with_rank(jnp.stack(seed[:2]), len(batch) + 1)}
    if not broadcast:
        x["examples"] = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)
        x["head_ids"] = logits.indices(heads, -3, len(batch) + 3)
    return Dropout.at(rate), x


def seed_of_block(seed: jax.Array, first_query: jax.Array, first_key: jax.Array) -> jax.Array:
    """For a block whose positions count from 0, so that it doesn't repeat another's pattern."""
    counter = [jnp.asarray(word).astype(jnp.uint32) for word in (first_query, first_key, 0, 0)]
    return jnp.stack(philox(counter, jnp.unstack(seed, axis=-1))[:2], -1)


class _Place(NamedTuple):
    """Of a query or key: the draw that it shares with three others, and which of the four it is."""

    block: jax.Array
    half: jax.Array
    parity: jax.Array


def _kept(x: Arrays, dropout: Dropout, query: _Place, key: _Place, sequence: Any = 0) -> jax.Array:
    """The places have all axes of the result, `[*B, N, ...]`."""

    def spread(array: jax.Array) -> jax.Array:
        return array[(..., *(None,) * (query.block.ndim - array.ndim))]

    head = example = jnp.zeros_like(key.block)
    if (head_ids := Operands(x).head_ids) is not None:
        head, example = spread(head_ids), spread(x["examples"]) + sequence
    counter = [number.astype(jnp.uint32) for number in (head, key.block, example, query.block)]
    *words, spare = philox(counter, [spread(x["seed"][..., word]) for word in range(2)])
    too_high = (spare > np.uint32(dropout.tie_limit)).astype(jnp.uint32) * 0xFFFF
    for bit in range(8):
        plane = words[bit // 2] >> 16 * (bit % 2)
        too_high = too_high & plane if (dropout.threshold - 1) >> bit & 1 else too_high | plane
    place = 8 * key.half + 4 * query.half + 2 * query.parity + key.parity
    return too_high >> place.astype(jnp.uint32) & 1 == 0


def _dense_kept(x: Arrays, dropout: Dropout, queries: int, keys: int) -> jax.Array:
    """Gives tile, half, pair and parity an axis each, so that 16 weights share their draw."""
    rank = x["seed"].ndim + 8

    sizes = {"query": queries, "key": keys}
    # A block that starts within a tile draws the tiles around it, and cuts itself out of them.
    starts = {side: x[f"first_{side}"].ravel()[0] for side in sizes if f"first_{side}" in x}

    def place(side: str, first_axis: int) -> _Place:
        counts = (-(-sizes[side] // TILE) + (side in starts), 2, 4, 2)
        tile, half, pair, parity = (
            logits.indices(n, first_axis + i, rank) for i, n in enumerate(counts)
        )
        return _Place(4 * (starts.get(side, 0) // TILE + tile) + pair, half, parity)

    drawn = _kept(x, dropout, place("query", -8), place("key", -4))
    kept = drawn.reshape(
        *drawn.shape[:-8], math.prod(drawn.shape[-8:-4]), math.prod(drawn.shape[-4:])
    )
    for axis, (side, size) in enumerate(sizes.items(), kept.ndim - 2):
        if side in starts:
            kept = jax.lax.dynamic_slice_in_dim(kept, starts[side] % TILE, size, axis)
    return kept[..., :queries, :keys]


def _packed_kept(x: Arrays, dropout: Dropout) -> jax.Array:
    """Each sequence gets the pattern that it would have as an example of a batch."""
    query, key = (
        _Place(index // TILE * 4 + index % 8 // 2, index // 8 % 2, index % 2)
        for index in (x["query_places"][..., None, :, None], x["key_places"][..., None, None, :])
    )
    return _kept(x, dropout, query, key, x["query_segments"][..., None, :, None])


def apply(weights: jax.Array, x: Arrays, dropout: Dropout) -> jax.Array:
    """The kept weights, still without their boost."""

    @jax.checkpoint  # the backward pass draws the pattern again
    def drop(weights: jax.Array, x: Arrays) -> jax.Array:
        if Operands(x).query_places is not None:
            kept = _packed_kept(x, dropout)
        else:
            kept = _dense_kept(x, dropout, *weights.shape[-2:])
        return jnp.where(kept, weights, 0)

    dropped: jax.Array = drop(weights, x)
    return dropped
