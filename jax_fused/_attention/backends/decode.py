"""Decides whether the decode kernel takes a forward pass, and how many ways it splits the keys."""

from jax_fused._attention.plan import Sizes, ceil_div
from jax_fused._core.logits import Window
from jax_fused._core.target import Target

MAX_QUERIES = 128
_TILE_ROWS = 16

# Rough figures of an H100, in bytes and microseconds. Only their ratios matter.
_MEMORY_RATE = 24_000  # each multiprocessor's share
_MULTIPROCESSOR_RATE = 25_500  # the most that one reads, as when it has the L2 cache's help
_HOPPER_RATE = 38_000  # at which a tile of 128 queries passes its keys and values
_PORTABLE_RATE = 18_000
_BLOCK_OVERHEAD = 1.0
_MERGE_OVERHEAD = 2.5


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

    def time(splits: int) -> float:
        blocks, block_bytes = units * splits, head_bytes / splits
        in_memory = blocks * block_bytes / (row_tiles * target.multiprocessors * _MEMORY_RATE)
        rounds = ceil_div(blocks, target.multiprocessors)
        if is_ragged or rounds > 1:
            rounds += rounds % 2  # blocks run in pairs, and one alone can't hide its look-ups
        total = max(in_memory, rounds * block_bytes / _MULTIPROCESSOR_RATE)
        if is_ragged and sizes.batch > 1:
            total += block_bytes / _MULTIPROCESSOR_RATE / 24  # a long sequence may end by itself
        return total + rounds * _BLOCK_OVERHEAD + _MERGE_OVERHEAD * (splits > 1)

    most = min(ceil_div(reach, 64), ceil_div(16 * target.multiprocessors, units))
    splits = min(range(1, most + 1), key=time)
    pace = _HOPPER_RATE if target.takes_hopper(sizes.entry_bytes) else _PORTABLE_RATE
    rounds = ceil_div(sizes.batch * sizes.heads, target.multiprocessors)
    in_large_tiles = rounds * (head_bytes / pace + _BLOCK_OVERHEAD)
    return splits if row_tiles == 1 or time(splits) < in_large_tiles else None


def workspace_words(sizes: Sizes, splits: int) -> int:
    """For each split of each row: a float32 output, and a log-sum-exp in two terms."""
    rows = sizes.batch * sizes.queries * sizes.heads
    return 1 if splits == 1 else splits * rows * (sizes.head_size + 2)
