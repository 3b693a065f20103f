"""Ready-made rules for `score_mod`.

A table is widened to the score's type before it is read, so that its gradient is summed in that
type too.
"""

import bisect

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._attention.rules.trace import ScoreMod
from jax_fused._core import checks, static_sizes
from jax_fused._core.static_sizes import Sizes
from jax_fused.mods import _arguments
from jax_fused.mods._arguments import coordinates, entry


def relative_table(table: ArrayLike, *, left: int | None = None) -> ScoreMod:
    """Adds `table[h, left + j - i]`. Keys beyond either end of the table share that end's entry.

    Args:
      table: floating `[N, W]`, or `[W]` for all heads.
      left: how many entries are for keys before the query. By default `W` is odd and the middle
        entry is the query's own position. A causal model wants `W - 1`.
    """
    biases = _arguments.shaped("table", checks.floating("table", table), "W", "N, W")
    width = biases.shape[-1]
    if left is None and width % 2 == 0:
        raise ValueError(f"table must have an odd width unless left is given, got {biases.shape}")
    own = width // 2 if left is None else static_sizes.one("left", left, least=0)
    if own >= width:
        raise ValueError(f"left must be less than the table's width, {width}, got {left}")
    return lambda s, b, h, i, j: (
        s
        + entry(
            "table", biases.astype(s.dtype), [h], [jnp.clip(j - i, -own, width - 1 - own) + own]
        )
    )


def t5_table(table: ArrayLike, *, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """Adds T5's bias: near distances have a bucket each, and far ones share ever wider buckets.

    Args:
      table: floating `[N, buckets]`, or `[buckets]` for all heads.
      max_distance: where the buckets end. Keys further away share the last one.
      bidirectional: gives the second half of the buckets to keys after the query. Otherwise those
        keys read bucket 0.
    """
    biases = _arguments.shaped("table", checks.floating("table", table), "buckets", "N, buckets")
    directions = 2 if checks.flag("bidirectional", bidirectional) else 1
    count = biases.shape[-1] // directions
    if count < 2:
        raise ValueError(f"table must have at least {2 * directions} buckets, got {biases.shape}")
    starts = _bucket_starts(
        count, static_sizes.one("max_distance", max_distance, least=count // 2 + 1)
    )

    def score_mod(
        s: jax.Array, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array
    ) -> ArrayLike:
        distance = abs(j - i) if bidirectional else i - j
        bucket = jnp.minimum(jnp.maximum(distance, 0), count // 2)
        for start in starts:
            bucket += (distance >= start).astype(jnp.int32)
        if bidirectional:
            bucket = jnp.where(j - i > 0, bucket + count, bucket)
        return s + entry("table", biases.astype(s.dtype), [h], [bucket])

    return score_mod


def _bucket_starts(count: int, max_distance: int) -> list[int]:
    """The least distance of each logarithmic bucket but the first.

    Several lie exactly on an edge, where a rounded logarithm could differ between devices. So this
    compares powers of integers.
    """
    exact = count // 2
    wide = count - exact
    return [
        bisect.bisect_left(
            range(max_distance), max_distance**k * exact ** (wide - k), key=lambda n: n**wide
        )
        for k in range(1, wide)
    ]


def grid_table(table: ArrayLike, shape: Sizes) -> ScoreMod:
    """Adds a bias for the key's offset from the query on a grid, as Swin and NATTEN do.

    Args:
      table: floating `[N, *widths]`, or `[*widths]` for all heads, with an odd width for each axis
        of the grid. The middle entry is the query's own place, and later entries are for keys
        further along. Offsets beyond an edge share that edge's entry.
      shape: the grid's one to three sizes. Its tokens are in row-major order.
    """
    grid = static_sizes.grid(shape)
    form = ", ".join(f"W{axis}" for axis in range(len(grid)))
    biases = _arguments.shaped("table", checks.floating("table", table), form, f"N, {form}")
    widths = biases.shape[-len(grid) :]
    if any(width % 2 == 0 for width in widths):
        raise ValueError(f"table must have an odd width on each axis of the grid, got {widths}")

    def score_mod(
        s: jax.Array, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array
    ) -> ArrayLike:
        axes = zip(coordinates(i, grid), coordinates(j, grid), widths, strict=True)
        places = [jnp.clip(key - (query - width // 2), 0, width - 1) for query, key, width in axes]
        return s + entry("table", biases.astype(s.dtype), [h], places)

    return score_mod


def alibi(slopes: ArrayLike) -> ScoreMod:
    """Subtracts a slope times the distance. `slopes` is floating `[N]` or `[B, N]`."""
    each = _arguments.shaped("slopes", checks.floating("slopes", slopes), "N", "B, N")
    return lambda s, b, h, i, j: (
        s - entry("slopes", each.astype(s.dtype), [b, h]) * abs(i - j).astype(s.dtype)
    )


def soft_cap(cap: ArrayLike) -> ScoreMod:
    """Gives `cap * tanh(score / cap)`. A JAX scalar gets a gradient. A number is compiled in."""
    if checks.on_host(cap):
        constant = checks.number("cap", cap)
        if constant <= 0:
            raise ValueError(f"cap must be positive, got {cap}")
        return lambda s, b, h, i, j: constant * jnp.tanh(s * (1 / constant))
    learned = _arguments.shaped("cap", checks.real("cap", cap), "")

    def score_mod(
        s: jax.Array, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array
    ) -> ArrayLike:
        limit = learned.astype(s.dtype)
        # The reciprocal is hoisted, where a division would be done for each score.
        return limit * jnp.tanh(s * (1 / limit))

    return score_mod
