"""The fused backward pass's workspace, and when its work is split into chunks."""

import itertools
import math

import pytest

from jax_fused._attention import plan
from jax_fused._core.logits import Window
from jax_fused._core.target import Target

WINDOWS = [Window(), Window(None, 0), Window(512, 0), Window(0, 0)]
SIZES = [
    plan.Sizes(batch, queries, keys, heads, key_heads, head_size, 0, entry_bytes)
    for batch, queries, keys, (heads, key_heads), head_size, entry_bytes in itertools.product(
        [1, 3, 64],
        [1, 17, 64, 65, 129, 4096],
        [1, 129, 4096, 131072],
        [(1, 1), (12, 1), (16, 4), (32, 32)],
        [8, 64, 72, 128, 136, 256],
        [2, 4],
    )
]

# The queries and keys of the two `BackwardTiles`, by the columns and by the bytes of a row.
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


@each_family
def test_the_workspace_holds_what_the_kernel_lays_out(runs_hopper):
    """`BackwardWorkspace::lay_out`: dQ, three terms a row, a word a warp a tile, and a counter."""
    for sizes in SIZES:
        queries, _, columns = tile_of(sizes, runs_hopper)
        tiles = sizes.batch * sizes.heads * math.ceil(sizes.queries / queries)
        needed = tiles * (queries * columns + 3 * queries + 8) + 1
        slack = 1.02 if sizes.queries % 128 == 0 else 1.02 * 128 / queries
        assert needed <= plan.workspace_words(sizes) <= slack * needed, sizes


@each_family
@pytest.mark.parametrize("sequences", [1, 2, 9, 1000])
def test_the_workspace_has_a_slot_for_each_packed_tile(sequences, runs_hopper):
    """`count_slots`: each sequence may start a tile of its own."""
    for sizes in SIZES:
        queries, _, columns = tile_of(sizes, runs_hopper)
        tiles = sizes.batch * sizes.heads * (sizes.queries // queries + sequences)
        needed = tiles * (queries * columns + 3 * queries + 8) + 1
        assert needed <= plan.workspace_words(sizes._replace(sequences=sequences)), sizes


@pytest.mark.parametrize(
    "target",
    [
        Target(multiprocessors=16, why_not_hopper="no"),
        Target(multiprocessors=108, why_not_hopper="no"),
        Target(multiprocessors=114),
        Target(multiprocessors=132),
    ],
    ids=str,
)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_chunks_are_valid_and_only_for_scarce_key_tiles(window, target):
    for sizes in [*SIZES, *(sizes._replace(sequences=9) for sizes in SIZES[::7])]:
        chunks = plan.choose_chunks(sizes, window, target)
        query_tiles = math.ceil(sizes.queries / tile_of(sizes, target.runs_hopper)[0])
        assert chunks.heads >= 1 and sizes.heads // sizes.key_heads % chunks.heads == 0, sizes
        assert 1 <= chunks.queries <= query_tiles, sizes
        # This also bounds the chunks' memory, whatever the size of the problem.
        tiles = chunks.parts * key_tiles(sizes, target.runs_hopper)
        assert chunks.parts == 1 or tiles <= 8 * target.multiprocessors, sizes


@each_family
@pytest.mark.parametrize("window", WINDOWS[:2], ids=["open", "causal"])
@pytest.mark.parametrize(
    "sizes",
    [
        plan.Sizes(1, 16384, 128, 4, 4, 64),
        plan.Sizes(1, 2048, 2048, 32, 1, 128),
        plan.Sizes(2, 4096, 77, 8, 2, 256),
    ],
    ids=["few-keys", "one-key-head", "both"],
)
def test_chunks_fill_a_gpu_that_key_tiles_would_leave_idle(sizes, window, runs_hopper):
    tiles = key_tiles(sizes, runs_hopper)
    assert tiles <= 16
    assert (
        plan.choose_chunks(
            sizes, window, Target(multiprocessors=132, why_not_hopper=None if runs_hopper else "no")
        ).parts
        * tiles
        >= 100
    )


def test_one_full_wave_of_equal_tiles_is_not_split():
    assert plan.choose_chunks(
        plan.Sizes(33, 4096, 512, 8, 1, 128), Window(), Target(multiprocessors=132)
    ) == (1, 1)
