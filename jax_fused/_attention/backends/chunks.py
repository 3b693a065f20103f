"""Splits the fused backward pass's work when its key tiles are too few to fill the GPU."""

from jax_fused._attention.backends.base import Chunks, ceil_div
from jax_fused._attention.problem import Sizes
from jax_fused._core.logits import Window

# Times are in steps: one query tile against one key tile, on one multiprocessor.
_TILE_OVERHEAD = 2
_CHUNKED_OVERHEAD = 6  # a chunk writes its dK and dV in float32
_SUMMING = 2  # and another kernel reads them again


def choose(
    sizes: Sizes, window: Window, tile_queries: int, tile_keys: int, multiprocessors: int
) -> Chunks:
    """The split with the least estimated time. One chunk, unless key tiles are scarce."""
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
