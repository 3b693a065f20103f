"""The fused backward pass's workspace, and when its work is split into chunks."""

import itertools
import math

import pytest

from jax_fused._attention import plan
from jax_fused._logits import Window

WINDOWS = [Window(), Window(None, 0), Window(512, 0), Window(0, 0)]
SIZES = [
    plan.Sizes(batch, queries, keys, heads, key_heads, head_size)
    for batch, queries, keys, (heads, key_heads), head_size in itertools.product(
        [1, 3, 64],
        [1, 64, 65, 129, 4096],
        [1, 129, 4096, 131072],
        [(1, 1), (12, 1), (16, 4), (32, 32)],
        [8, 64, 72, 128, 136, 256],
    )
]


def tile_of(head_size):
    """The queries, keys and columns of `BackwardTiles` in backward_job.cuh."""
    if head_size <= 64:
        return 128, 128, 64
    return (64, 128, 128) if head_size <= 128 else (64, 64, 256)


def key_tiles(sizes):
    return sizes.batch * sizes.key_heads * math.ceil(sizes.keys / tile_of(sizes.head_size)[1])


def test_the_workspace_holds_what_the_kernel_lays_out():
    """`Workspace::lay_out`: dQ, three terms a row and a word a warp a tile, then a counter."""
    for sizes in SIZES:
        queries, _, columns = tile_of(sizes.head_size)
        tiles = sizes.batch * sizes.heads * math.ceil(sizes.queries / queries)
        needed = tiles * (queries * columns + 3 * queries + 8) + 1
        slack = 1.02 if sizes.queries % 128 == 0 else 2.04
        assert needed <= plan.workspace_words(sizes) <= slack * needed, sizes


@pytest.mark.parametrize("sequences", [1, 2, 9, 1000])
def test_the_workspace_has_a_slot_for_each_packed_tile(sequences):
    """`count_slots`: each sequence may start a tile of its own."""
    for sizes in SIZES:
        queries, _, columns = tile_of(sizes.head_size)
        tiles = sizes.batch * sizes.heads * (sizes.queries // queries + sequences)
        needed = tiles * (queries * columns + 3 * queries + 8) + 1
        assert needed <= plan.workspace_words(sizes._replace(sequences=sequences)), sizes


@pytest.mark.parametrize("multiprocessors", [16, 114, 132])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_chunks_are_valid_and_only_for_scarce_key_tiles(window, multiprocessors):
    for sizes in [*SIZES, *(sizes._replace(sequences=9) for sizes in SIZES[::7])]:
        chunks = plan.choose_chunks(sizes, window, multiprocessors)
        assert chunks.heads >= 1 and sizes.heads // sizes.key_heads % chunks.heads == 0, sizes
        assert 1 <= chunks.queries <= math.ceil(sizes.queries / tile_of(sizes.head_size)[0]), sizes
        # This also bounds the chunks' memory, whatever the size of the problem.
        assert chunks.parts == 1 or chunks.parts * key_tiles(sizes) <= 8 * multiprocessors, sizes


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
def test_chunks_fill_a_gpu_that_key_tiles_would_leave_idle(sizes, window):
    assert key_tiles(sizes) <= 16
    assert plan.choose_chunks(sizes, window, 132).parts * key_tiles(sizes) >= 100


def test_one_full_wave_of_equal_tiles_is_not_split():
    assert plan.choose_chunks(plan.Sizes(33, 4096, 512, 8, 1, 128), Window(), 132) == (1, 1)
