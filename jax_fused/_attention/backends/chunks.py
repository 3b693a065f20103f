"""Sizes the workspace of the fused backward pass, and decides how to split its work."""

from typing import NamedTuple

from jax_fused._core.logits import Window
from jax_fused._core.target import Target

# Times are in steps: one query tile against one key tile, on one multiprocessor.
_TILE_OVERHEAD = 2
_CHUNKED_OVERHEAD = 6  # a chunk writes its dK and dV in float32
_SUMMING = 2  # and another kernel reads them again


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int  # the larger of the two
    sequences: int = 0  # packed in each batch entry
    entry_bytes: int = 2

    @property
    def padded_head_size(self) -> int:
        return next(size for size in (64, 128, 256) if size >= self.head_size)

    def backward_tile(self, target: Target) -> tuple[int, int]:
        """Queries and keys, as in the two `BackwardTiles` of ffi/kernels/attention."""
        if target.takes_hopper(self.entry_bytes):
            return {64: (128, 128), 128: (64, 128), 256: (64, 64)}[self.padded_head_size]
        row_bytes = self.padded_head_size * self.entry_bytes
        return max(16, 8192 // row_bytes), min(128, 32768 // row_bytes)


class Chunks(NamedTuple):
    """How many ways a key tile's work is split over its group's heads, and over the queries."""

    heads: int
    queries: int

    @property
    def parts(self) -> int:
        return self.heads * self.queries


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def workspace_words(sizes: Sizes) -> int:
    """Float32 dQ and its counters for each strip of 8 queries, and three terms for each tile."""
    strips, tiles = (ceil_div(sizes.queries, rows) + sizes.sequences for rows in (8, 128))
    per_head = strips * 8 * (sizes.padded_head_size + 1) + tiles * 128 * 3
    return sizes.batch * sizes.heads * per_head + 1


def choose_chunks(sizes: Sizes, window: Window, target: Target) -> Chunks:
    """The split with the least estimated time. One chunk, unless key tiles are scarce."""
    multiprocessors = target.multiprocessors
    tile_queries, tile_keys = sizes.backward_tile(target)
    group = sizes.heads // sizes.key_heads
    key_tiles = sizes.batch * sizes.key_heads * ceil_div(sizes.keys, tile_keys)
    reach = length = ceil_div(sizes.queries, max(sizes.sequences - 1, 1))
    if window.left is not None and window.right is not None:
        reach = min(reach, window.left + window.right + tile_keys + tile_queries)
    query_tiles = ceil_div(reach, tile_queries)
    is_triangle = not window.is_open and reach == length

    def time(chunks: Chunks) -> float:
        steps = group // chunks.heads * ceil_div(query_tiles, chunks.queries)
        overhead = _TILE_OVERHEAD if chunks.parts == 1 else _CHUNKED_OVERHEAD
        tiles = key_tiles * chunks.parts
        share = tiles / multiprocessors
        summing = 0 if chunks.parts == 1 else 1 + _SUMMING * share
        if is_triangle:
            # Falling lengths pack well, unless the longest alone is most of a block's share.
            return max(1.3 * steps + overhead, share * (steps / 2 + overhead)) + summing
        return ceil_div(tiles, multiprocessors) * (steps + overhead) + summing

    # The limit keeps the chunks' memory small: 128 KB at most for each of these tiles.
    most = max(1, 8 * multiprocessors // key_tiles)
    splits = [
        Chunks(heads, queries)
        for heads in range(1, min(group, most) + 1)
        if group % heads == 0
        for queries in range(1, min(query_tiles, most // heads) + 1)
    ]
    return min(splits, key=lambda chunks: (time(chunks), chunks.parts, chunks.queries))
