"""Decides whether the decode kernel takes a forward pass, and how many ways it splits the keys."""

from jax_fused._attention.plan import Sizes, ceil_div
from jax_fused._attention.target import Target
from jax_fused._logits import Window

MAX_QUERIES = 128
_TILE_ROWS = 16
_RESIDENT_BLOCKS = 2  # on one multiprocessor

# Rough times on an H100, in microseconds. Only their ratios matter.
_MEMORY_RATE = 24_000  # bytes: each multiprocessor's share
_BLOCK_RATE = 40_000  # bytes: the most that one block reads, or any from the L2 cache
_BLOCK_OVERHEAD = 1.5
_MERGE_OVERHEAD = 2.5
_HOPPER_RATE = 38_000  # bytes that a tile of 128 queries passes
_PORTABLE_RATE = 18_000


def choose_splits(sizes: Sizes, window: Window, target: Target, is_ragged: bool) -> int | None:
    """None where a kernel with large tiles is faster. `is_ragged` is for unknown lengths."""
    if sizes.queries > MAX_QUERIES or sizes.sequences:
        return None
    reach = sizes.keys
    if window.left is not None and window.right is not None:
        reach = min(reach, window.left + window.right + sizes.queries)
    head_bytes = reach * 2 * sizes.padded_head_size * sizes.entry_bytes
    row_tiles = ceil_div(sizes.queries * sizes.heads // sizes.key_heads, _TILE_ROWS)
    units = sizes.batch * sizes.key_heads * row_tiles
    slots = _RESIDENT_BLOCKS * target.multiprocessors
    rate = target.multiprocessors * min(_MEMORY_RATE * row_tiles, _BLOCK_RATE)

    def time(splits: int) -> float:
        waves, rest = divmod(units * splits, slots)
        block_bytes = head_bytes / splits
        alone = block_bytes / _BLOCK_RATE
        total = waves * (slots * block_bytes / rate + _BLOCK_OVERHEAD / _RESIDENT_BLOCKS)
        if rest:
            total += max(rest * block_bytes / rate, alone) + _BLOCK_OVERHEAD / _RESIDENT_BLOCKS
        if is_ragged and sizes.batch > 1:
            total += alone / 4  # the longest sequence may be left to finish by itself
        return total + _MERGE_OVERHEAD * (splits > 1)

    most = min(ceil_div(reach, 128), ceil_div(8 * slots, units))
    splits = min(range(1, most + 1), key=time)
    pace = _HOPPER_RATE if target.takes_hopper(sizes.entry_bytes) else _PORTABLE_RATE
    rounds = ceil_div(sizes.batch * sizes.heads, target.multiprocessors)
    in_large_tiles = rounds * (head_bytes / pace + _BLOCK_OVERHEAD)
    return splits if row_tiles == 1 or time(splits) < in_large_tiles else None


def workspace_words(sizes: Sizes, splits: int) -> int:
    """For each split of each row: a float32 output, and a log-sum-exp in two terms."""
    rows = sizes.batch * sizes.queries * sizes.heads
    return 1 if splits == 1 else splits * rows * (sizes.head_size + 2)
