"""The fused backward pass's workspace, and when its work is split into chunks."""

import itertools
import math

import pytest

from jax_fused._attention.backends import chunks
from jax_fused._attention.problem import Sizes
from jax_fused._core import extension
from jax_fused._core.logits import Window

WINDOWS = [Window(), Window(None, 0), Window(512, 0), Window(0, 0)]
SIZES = [
    Sizes(batch, queries, keys, heads, key_heads, head_size, head_size, 0, entry_bytes)
    for batch, queries, keys, (heads, key_heads), head_size, entry_bytes in itertools.product(
        [1, 3, 64],
        [1, 17, 64, 65, 129, 4096],
        [1, 129, 4096, 131072],
        [(1, 1), (12, 1), (16, 4), (32, 32)],
        [8, 64, 72, 128, 136, 256],
        [2, 4],
    )
]

# The queries and keys of the two `BackwardTraits`, by the columns and by the bytes of a row.
HOPPER_TILES = {64: (128, 128), 128: (64, 128), 256: (64, 64)}
PORTABLE_TILES = {128: (64, 128), 256: (32, 128), 512: (16, 64), 1024: (16, 32)}

each_family = pytest.mark.parametrize("runs_hopper", [True, False], ids=["hopper", "portable"])


def tile_of(sizes, runs_hopper):
    """Queries, keys and columns."""
    columns = max(64, 2 ** math.ceil(math.log2(sizes.head_size)))
    if runs_hopper and sizes.entry_bytes == 2:
        return *HOPPER_TILES[columns], columns
    return *PORTABLE_TILES[columns * sizes.entry_bytes], columns


def key_tiles(sizes, runs_hopper):
    return sizes.batch * sizes.key_heads * math.ceil(sizes.keys / tile_of(sizes, runs_hopper)[1])


def choose(sizes, window, runs_hopper, multiprocessors=132):
    return chunks.choose(sizes, window, *tile_of(sizes, runs_hopper)[:2], multiprocessors)


def handler_for(sizes, runs_hopper):
    return "hopper_backward" if runs_hopper and sizes.entry_bytes == 2 else "portable_backward"


def workspace_words(sizes, runs_hopper):
    return (
        extension.module().workspace_bytes(handler_for(sizes, runs_hopper), sizes, 1, False, False)
        / 4
    )


def words_needed(sizes, runs_hopper, count):
    """dQ and a semaphore for each strip of 8 rows, three terms for a tile's rows, and a counter."""
    queries, _, columns = tile_of(sizes, runs_hopper)
    per_head = count(8) * (8 * columns + 1) + count(queries) * 3 * queries
    return sizes.batch * sizes.heads * per_head + 1


@pytest.mark.extension
@each_family
def test_the_extension_reports_these_tiles(runs_hopper):
    for sizes in SIZES:
        handler = handler_for(sizes, runs_hopper)
        tile = extension.module().tile(
            handler, sizes.entry_bytes, sizes.head_size, sizes.value_size
        )
        assert tuple(tile[:3]) == tile_of(sizes, runs_hopper)


@pytest.mark.extension
@each_family
def test_the_workspace_holds_what_the_kernel_lays_out(runs_hopper):
    for sizes in SIZES:
        needed = words_needed(sizes, runs_hopper, lambda rows, x=sizes: math.ceil(x.queries / rows))
        assert needed <= workspace_words(sizes, runs_hopper) <= 1.02 * needed, sizes


@pytest.mark.extension
@each_family
@pytest.mark.parametrize("sequences", [1, 2, 9, 1000])
def test_the_workspace_has_a_slot_for_each_packed_tile(sequences, runs_hopper):
    """`count_slots`: each sequence may start a strip and a tile of its own."""
    for sizes in SIZES:
        needed = words_needed(
            sizes, runs_hopper, lambda rows, x=sizes: x.queries // rows + sequences
        )
        packed = sizes._replace(sequences=sequences)
        assert needed <= workspace_words(packed, runs_hopper) <= 1.02 * needed, sizes


@pytest.mark.parametrize(
    ("multiprocessors", "runs_hopper"), [(16, False), (108, False), (114, True), (132, True)]
)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_chunks_are_valid_and_only_for_scarce_key_tiles(window, multiprocessors, runs_hopper):
    for sizes in [*SIZES, *(sizes._replace(sequences=9) for sizes in SIZES[::7])]:
        split = choose(sizes, window, runs_hopper, multiprocessors)
        query_tiles = math.ceil(sizes.queries / tile_of(sizes, runs_hopper)[0])
        assert split.heads >= 1 and sizes.heads // sizes.key_heads % split.heads == 0, sizes
        assert 1 <= split.queries <= query_tiles, sizes
        # This also bounds the chunks' memory, whatever the size of the problem.
        tiles = split.parts * key_tiles(sizes, runs_hopper)
        assert split.parts == 1 or tiles <= 8 * multiprocessors, sizes


@each_family
@pytest.mark.parametrize("window", WINDOWS[:2], ids=["open", "causal"])
@pytest.mark.parametrize(
    "sizes",
    [
        Sizes(1, 16384, 128, 4, 4, 64, 64),
        Sizes(1, 2048, 2048, 32, 1, 128, 128),
        Sizes(2, 4096, 77, 8, 2, 256, 256),
    ],
    ids=["few-keys", "one-key-head", "both"],
)
def test_chunks_fill_a_gpu_that_key_tiles_would_leave_idle(sizes, window, runs_hopper):
    tiles = key_tiles(sizes, runs_hopper)
    assert tiles <= 16
    assert choose(sizes, window, runs_hopper).parts * tiles >= 100


def test_one_full_wave_of_equal_tiles_is_not_split():
    assert choose(Sizes(33, 4096, 512, 8, 1, 128, 128), Window(), runs_hopper=True) == (1, 1)
