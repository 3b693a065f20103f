"""When the decode kernel runs and how it splits keys, whatever the constants of its model."""

import itertools

import jax
import pytest

from jax_fused._attention.plan import plan
from jax_fused._attention.problem import Options, Sizes, forward_problem
from jax_fused._core import extension
from jax_fused._core.logits import Window
from jax_fused._core.target import Target

SIZES = [
    Sizes(batch, queries, keys, *heads, head_size, head_size, 0, entry_bytes)
    for batch, queries, keys, heads, (head_size, entry_bytes) in itertools.product(
        [1, 7, 256],
        [1, 5, 128],
        [1, 129, 4096, 2**20],
        [(1, 1), (32, 1), (32, 8), (32, 32)],
        [(8, 2), (128, 2), (256, 4)],
    )
]

each_target = pytest.mark.parametrize(
    "target",
    [
        Target(multiprocessors=20, why_not_hopper="no"),
        Target(multiprocessors=108, why_not_hopper="no"),
        Target(multiprocessors=132),
    ],
    ids=str,
)
each_kind = pytest.mark.parametrize("is_ragged", [False, True], ids=["full", "ragged"])
pytestmark = [pytest.mark.extension, pytest.mark.usefixtures("long_kernels"), each_target]


def choose_splits(sizes, window, target, is_ragged):
    """None where another back end is chosen."""
    dtype = {2: "bfloat16", 4: "float32"}[sizes.entry_bytes]
    shapes = {
        "query": ((sizes.queries, sizes.heads, sizes.head_size), dtype),
        "key": ((sizes.keys, sizes.key_heads, sizes.head_size), dtype),
        "value": ((sizes.keys, sizes.key_heads, sizes.value_size), dtype),
    }
    if is_ragged:
        shapes["key_lengths"] = (), "int32"
    if sizes.sequences:
        shapes |= dict.fromkeys(["query_starts", "key_starts"], ((sizes.sequences + 1,), "int32"))
    x = {
        name: jax.ShapeDtypeStruct((sizes.batch, *own), kind)
        for name, (own, kind) in shapes.items()
    }
    problem = forward_problem(Options(window, traced_scale=False), x)
    choice = plan(problem, target)
    return choice.launch.splits if choice.name == "decode" else None


def workspace_bytes(sizes, splits):
    return extension.module().workspace_bytes("decode_forward", sizes, splits, False, False)


@each_kind
@pytest.mark.parametrize("window", [Window(), Window(None, 0), Window(0, 0)], ids=str)
def test_splits_are_valid_and_their_memory_is_bounded(window, is_ragged, target):
    for sizes in SIZES:
        splits = choose_splits(sizes, window, target, is_ragged)
        if splits is None:
            is_too_large = sizes.batch * sizes.keys * sizes.key_heads > 2**30
            assert sizes.queries * sizes.heads // sizes.key_heads > 16 or is_too_large, sizes
            continue
        assert 1 <= splits <= sizes.keys, sizes
        size = workspace_bytes(sizes, splits)
        rows = sizes.batch * sizes.queries * sizes.heads
        assert (splits > 1) * splits * rows * 4 * (sizes.value_size + 2) <= size <= 2**28, sizes


def test_many_queries_and_packed_sequences_are_left_to_large_tiles(target):
    for sizes in SIZES:
        for other in (sizes._replace(queries=129), sizes._replace(sequences=1)):
            assert choose_splits(other, Window(), target, False) is None, other


@each_kind
@pytest.mark.parametrize("key_heads", [1, 2, 8])
def test_one_long_sequence_fills_the_gpu(key_heads, is_ragged, target):
    sizes = Sizes(1, 1, 2**17, 4 * key_heads, key_heads, 128, 128)
    splits = choose_splits(sizes, Window(), target, is_ragged)
    assert splits * key_heads >= target.multiprocessors / 2


def test_few_visible_keys_are_not_split(target):
    short, long = (Sizes(1, 1, keys, 8, 2, 128, 128) for keys in (16, 2**17))
    assert choose_splits(short, Window(), target, False) == 1
    assert choose_splits(long, Window(15, 0), target, False) == 1


def test_a_batch_that_fills_the_gpu_many_times_is_not_split(target):
    assert choose_splits(Sizes(1024, 1, 2048, 32, 8, 128, 128), Window(), target, False) == 1
