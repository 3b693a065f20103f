"""packed_attention, against the oracle sequence by sequence.

`samples.packed` also goes through the tests of vmap, sharding, export and the other transforms.
"""

import jax
import numpy as np
import pytest
from support import samples
from support.arrays import FUSED_TYPES, HALF_TYPES, Random
from support.lowering import handlers, largest_array, lowered_text
from support.problem import Mapped, check_tree, with_gradients
from support.strategies import HEAD_SIZES, offsets_of, packed_problem, random_packed_problem, scaled

import jax_fused

each_path = pytest.mark.parametrize(
    ("dtype", "implementation"), [("bfloat16", None), ("float32", None), ("float16", "xla")]
)


def small_problem(cu_seqlens, dtype="bfloat16", queries=40, keys=40, **options):
    shapes = (queries, 4, 8), (keys, 2, 16)
    return packed_problem(
        Random(), *shapes, dtype, cu_seqlens=np.int32(cu_seqlens), return_residual=True, **options
    )


@pytest.mark.parametrize("dtype", FUSED_TYPES)
@pytest.mark.parametrize("tiling", HEAD_SIZES)
@pytest.mark.parametrize("seed", range(scaled(1)))
def test_sweep_of_packed_options(seed, tiling, dtype, check_fused):
    check_fused(random_packed_problem(seed, dtype, tiling))


@pytest.mark.gpu
@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("tiling", HEAD_SIZES)
@pytest.mark.parametrize("seed", range(scaled(1)))
def test_sweep_of_the_portable_kernel_in_half_precision(seed, tiling, check_fused):
    dtype = HALF_TYPES[(seed + tiling // 128) % 2]
    check_fused(random_packed_problem(f"portable {seed}", dtype, tiling))


@pytest.mark.parametrize(
    "lengths",
    [[40], [0, 0, 9, 0, 0, 20, 0], [0, 0]],
    ids=["one", "some-empty", "all-empty"],
)
def test_empty_sequences_and_unused_rows(lengths, check_fused):
    check_fused(small_problem(offsets_of(lengths), sinks=Random().normal(4)))


@pytest.mark.parametrize("count", [70, pytest.param(1100, marks=pytest.mark.gpu)])
def test_many_short_sequences(count, check_fused):
    """A warp searches 32 offsets at a time, so these take two rounds and three."""
    offsets = offsets_of(Random().integers(count, 0, 4))
    total = int(offsets[-1]) + 3
    check_fused(small_problem(offsets, queries=total, keys=total, is_causal=True))


@each_path
def test_queries_are_the_last_positions_of_their_keys(dtype, implementation):
    """Sequences have fewer queries than keys, more, no keys, and no queries."""
    small_problem(
        offsets_of([3, 12, 5, 0, 7]),
        dtype,
        keys=50,
        cu_seqlens_kv=offsets_of([20, 4, 0, 6, 7]),
        is_causal=True,
        local_window_size=(9, None),
        scale=np.array(0.4, np.float32),
        alibi_slopes=Random().uniform(4, 0, 0.5),
        sinks=Random().normal(4),
        logits_soft_cap=3.0,
        implementation=implementation,
    ).check()


@each_path
@pytest.mark.parametrize("broadcast", [False, True], ids=["own-patterns", "one-pattern"])
def test_dropout_has_the_pattern_of_a_padded_batch(broadcast, dtype, implementation):
    """The oracle is given the factors of `dot_product_attention`, with a sequence an example."""
    small_problem(
        offsets_of([19, 0, 3, 17]),
        dtype,
        keys=50,
        cu_seqlens_kv=offsets_of([5, 2, 21, 18]),
        dropout_rate=0.4,
        dropout_rng=np.uint32([1, 2]),
        broadcast_dropout=broadcast,
        implementation=implementation,
    ).check()


@pytest.mark.parametrize(
    ("given", "clamped"),
    [
        ([0, 10, 99, 2**31 - 1], [0, 10, 40, 40]),
        ([0, 30, 10, 35], [0, 30, 30, 35]),
        ([5, -(2**31), 20, -1], [0, 0, 20, 20]),
    ],
    ids=["too-large", "decreasing", "negative"],
)
def test_offsets_on_the_device_are_clamped(given, clamped):
    problem = small_problem(clamped, is_causal=True)
    arrays = problem.arrays | {"cu_seqlens": np.int32(given)}
    problem.check_results(*jax.jit(with_gradients(problem.call))(arrays, problem.cotangent))


@pytest.mark.parametrize("convert", [np.int64, np.uint8, list], ids=["int64", "uint8", "list"])
def test_offsets_may_be_host_values(convert):
    problem = small_problem([0, 11, 37])
    on_host = {"cu_seqlens": convert([0, 11, 37])}
    check_tree(jax.jit(lambda x: problem.call(x | on_host))(problem.arrays), problem.expected)


def test_no_sequences_give_zeros():
    problem = small_problem([0, 0])
    check_tree(
        jax.jit(problem.call)(problem.arrays | {"cu_seqlens": np.int32([0])}), problem.expected
    )


@pytest.mark.parametrize("name", ["query", "key", "cu_seqlens", "cu_seqlens_kv"])
def test_each_argument_mapped_alone(name):
    Mapped(samples.packed(), {name: 0}).check()


def zeros(*shape):
    return np.zeros(shape, "bfloat16")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query", zeros(1, 9, 4, 8), r"\[total, N, H\].*\(1, 9, 4, 8\)"),
        ("key", zeros(12, 3, 8), "divide"),
        ("cu_seqlens", [1, 3, 3, 8], "start at 0"),
        ("cu_seqlens", [0, 5, 3, 8], "never decrease"),
        ("cu_seqlens", [0, 3, 3, 10], r"\[0, 9\], got 10"),
        ("cu_seqlens", [0.0, 3.0, 3.0, 8.0], "integer"),
        ("cu_seqlens", [[0, 3, 3, 8]], r"\[B \+ 1\]"),
        ("cu_seqlens_kv", [0, 5, 6, 13], r"\[0, 12\], got 13"),
        ("cu_seqlens_kv", [0, 5, 10], "as many offsets.*4, got 3"),
        ("alibi_slopes", zeros(3, 4), r"\(3, 4\)"),
        ("implementation", "triton", "'cuda'"),
        *((name, 0, "") for name in ("bias", "mask", "segment_ids", "query_offset")),
    ],
)
def test_bad_input(name, value, message):
    problem = samples.packed()
    with pytest.raises((ValueError, TypeError), match=f"{name}.*{message}"):
        jax.eval_shape(lambda x: problem.call(x | {name: value}), problem.arrays)


@pytest.mark.usefixtures("hopper")
def test_training_is_two_launches_in_linear_memory(recwarn):
    def loss(query, offsets):
        output = jax_fused.packed_attention(query, query, query, offsets, is_causal=True)
        return output.sum(dtype="float32")

    query = jax.ShapeDtypeStruct((131072, 8, 128), "bfloat16")
    program = jax.grad(loss), query, jax.ShapeDtypeStruct((101,), "int32")
    assert handlers(*program) == ["hopper_forward", "hopper_backward"]
    assert query.size <= largest_array(lowered_text(*program)) <= 2 * query.size
    assert not recwarn.list
