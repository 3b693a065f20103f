"""Ragged and misaligned launches of every kernel, few and small enough for compute-sanitizer."""

import jax
import numpy as np
import pytest
from support.arrays import Random
from support.inference import merge_problem
from support.problem import Problem, with_gradients
from support.strategies import (
    Choices,
    attention_problem,
    dkv_problem,
    offsets_of,
    packed_problem,
    softmax_problem,
)

OTHER_KERNELS = ["portable", "float32"]


def check_in_one_program(problems):
    @jax.jit
    def run(inputs):
        return [with_gradients(p.call)(*x) for p, x in zip(problems, inputs, strict=True)]

    results = run([(problem.arrays, problem.cotangent) for problem in problems])
    for problem, result in zip(problems, results, strict=True):
        print(problem)  # Pytest shows it on failure.
        problem.check_results(*result)


def test_softmax_rows_of_odd_length():
    random = Random()
    sizes = [(1, "float16"), (7, "bfloat16"), (33, "float32"), (255, "float16"), (1025, "float32")]
    check_in_one_program([softmax_problem(random, (3, 5, keys), dtype) for keys, dtype in sizes])


def test_softmax_operands_aligned_unlike_the_scores():
    random = Random()
    shape = (2, 3, 5, 67)
    options = [
        {"bias": random.normal((3, 1, 67)), "mask": random.mask((2, 1, 5, 67))},
        {"bias": (random.normal((5, 1), "float16"), random.normal(shape, "float8_e4m3fn"))},
        {"mask": random.mask(67, "float32"), "alibi_slopes": random.uniform((2, 3), 0, 0.1)},
        {"local_window_size": (9, 2), "query_offset": np.int32([-4, 65]), "in_place": True},
    ]
    check_in_one_program([softmax_problem(random, shape, "bfloat16", **x) for x in options])


def test_softmax_rows_that_span_blocks_and_rounds():
    random = Random()
    check_in_one_program(
        [
            softmax_problem(random, (3, 16383), "float16"),
            softmax_problem(random, (3, 16387), "float32", is_causal=True, query_offset=9001),
            softmax_problem(random, (2, 70001), "bfloat16", mask=random.mask(70001)),
            softmax_problem(random, (2, 140001), "bfloat16", bias=random.normal(140001)),
        ]
    )


def test_eight_byte_elements():
    random = Random()
    with jax.enable_x64(True):
        check_in_one_program(
            [
                softmax_problem(random, (3, 37), "float64", bias=random.normal(37, "float16")),
                softmax_problem(random, (3, 37), "float16", bias=random.normal(37, "float64")),
                Problem("reduce_split_k", partials=random.normal((3, 37), "float64")),
            ]
        )


# Few sums have a kernel of their own.
@pytest.mark.parametrize("times", [1, 4099])
def test_split_k_widths(times):
    random = Random()
    cases = [
        (random.normal((1, times, 9), "float16"), {}),
        (random.normal((5, 3 * times, 27), "bfloat16"), {"source": random.normal(27)}),
        (random.normal((3, 4 * times, 26)), {"source": random.normal((4 * times, 1), "float16")}),
        (
            random.normal((9, 3 * times, 8), "float16"),
            {"source": random.normal(8), "activation": "gelu"},
        ),
        (random.normal((2, times, 103), scale=99), {"dtype": np.int8}),
        (random.normal((67, times, 9)), {"source": random.normal((times, 9))}),
        (random.integers((7, 5 * times, 13), -999, 999), {}),
        (random.integers((4, times, 40), -999, 999), {"alpha": 0.1, "dtype": np.uint8}),
    ]
    check_in_one_program([Problem("reduce_split_k", partials=x, **rest) for x, rest in cases])


@pytest.mark.parametrize("times", [1, 1001])
def test_dkv_hidden_sizes_and_ends(times):
    random = Random()
    check_in_one_program(
        [
            dkv_problem(random, (times, 1, 1, 1), "float16", [0, 1]),
            dkv_problem(random, (7 * times, 3, 3, 13), "bfloat16", [0, 2, 5 * times]),
            dkv_problem(random, (5 * times, 5, 1, 26), "float16", [0, 99], "float32"),
            dkv_problem(random, (9 * times, 2, 3, 8), "float32", [0, -4], "bfloat16"),
            dkv_problem(random, (3 * times, 17, 2, 8), "bfloat16", [0, 2 * times]),
        ]
    )


def test_row_pitches():
    """Each gradient launches the opposite resize."""
    random = Random()
    cases = [
        (1, 2, "float8_e5m2"),
        (13, 16, "float8_e5m2"),
        (26, 32, "float16"),
        (7, 9, "bfloat16"),
        (6, 10, "float32"),
        (24, 1032, "float16"),
    ]
    check_in_one_program(
        [Problem("pad_heads", x=random.normal((11, 3, n), t), size=size) for n, size, t in cases]
    )


@pytest.fixture(params=["half", *(pytest.param(x, marks=pytest.mark.gpu) for x in OTHER_KERNELS)])
def typed(request, large_tiles):
    """Chooses a kernel with large tiles, and gives the type that stands for a half type in it."""
    if request.param == "portable":
        request.getfixturevalue("portable")
    return lambda dtype: "float32" if request.param == "float32" else dtype


def fused_problems(typed, **options):
    """One for each tiling. Lengths end inside a tile, on its edge, and out of range."""
    random = Random()
    lengths = {
        "query_seq_lengths": np.int32([2**31 - 1, 65, -3]),
        "key_value_seq_lengths": np.int32([128, 999, 70]),
    }
    offsets = {"query_offset": np.int32([-(2**31), 2**31 - 1, -9]), "is_causal": True}
    window = {"local_window_size": (70, 3), "scale": np.array(-0.1, np.float32)}
    cases = [
        ((3, 131, 2, 26), (3, 257, 1, 40), "float16", lengths | {"return_residual": True}),
        ((3, 131, 2, 72), (3, 133, 1, 128), "bfloat16", offsets),
        ((3, 67, 2, 256), (3, 131, 1, 136), "bfloat16", lengths | window),
    ]
    return [
        attention_problem(random, *shapes, typed(dtype), **own, **options)
        for *shapes, dtype, own in cases
    ]


@pytest.mark.parametrize(
    ("chunks", "reproducible"),
    [
        ((1, 1), False),
        pytest.param((1, 1), True, marks=pytest.mark.gpu),
        pytest.param((2, 2), False, marks=pytest.mark.gpu),
        pytest.param((1, 2), True, marks=pytest.mark.gpu),
    ],
    ids=["plain", "reproducible", "chunks", "reproducible-chunks"],
)
def test_fused_attention(chunks, reproducible, force_chunks, typed):
    force_chunks(*chunks)
    check_in_one_program(fused_problems(typed, reproducible=reproducible))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "extra",
    [{"logits_soft_cap": 5.0}, {"dropout_rate": 0.25, "dropout_rng": np.uint32([5, 6])}],
    ids=["cap", "dropout"],
)
def test_extras_with_instances_of_their_own(extra, large_tiles):
    check_in_one_program(fused_problems(lambda dtype: dtype, **extra))


def test_fused_attention_of_one_row_and_of_more_tiles_than_multiprocessors(typed):
    random = Random()
    shape, lengths = (70, 5, 3, 8), random.integers(70, -1, 6)
    check_in_one_program(
        [
            attention_problem(random, (1, 1, 8), (1, 1, 8), typed("float16")),
            attention_problem(
                random, shape, shape, typed("float16"), key_value_seq_lengths=lengths
            ),
        ]
    )


each_split = pytest.mark.parametrize(
    ("chunks", "reproducible"), [((1, 1), False), ((2, 2), True)], ids=["plain", "chunks"]
)


def head_options(random, reproducible):
    """A reproducible call that wanted the gradients of these constants would leave the kernel."""
    return {
        "alibi_slopes": random.uniform(2, 0, 0.05),
        "sinks": random.normal(2),
        "logits_soft_cap": 5.0,
        "dropout_rate": 0.25,
        "dropout_rng": np.uint32([5, 6]),
        "return_residual": True,
        "reproducible": reproducible,
        "constants": ("bias", "alibi_slopes") if reproducible else (),
    }


@pytest.mark.gpu
@each_split
def test_fused_attention_with_every_option(chunks, reproducible, force_chunks, typed):
    """Each tiling gets another way to broadcast the bias and the mask."""
    force_chunks(*chunks)
    choose = Choices(seed=0)
    random = choose.random
    shared = head_options(random, reproducible) | {
        "query_seq_lengths": np.int32([2**31 - 1, 65, -3]),
        "key_value_seq_lengths": np.int32([999, 129, 70]),
        "query_offset": np.int32([100, -9, -(2**31)]),
        "segment_ids": tuple(
            np.tile(np.arange(n, dtype="int32") // 129, (3, 1)) for n in (131, 259)
        ),
    }
    cases = [
        (26, "float16", (3, 2, 131, 259), "float16", (3, 1, 131, 259), "bool"),
        (72, "bfloat16", (2, 1, 259), "float32", (131, 259), "float32"),
        (136, "bfloat16", (3, 1, 131, 1), "bfloat16", (3, 2, 1, 259), "float16"),
    ]
    check_in_one_program(
        [
            attention_problem(
                random,
                (3, 131, 2, size),
                (3, 259, 1, size),
                typed(dtype),
                bias=random.normal(bias_shape, bias_type),
                mask=choose.block_mask(mask_shape).astype(mask_type),
                **shared,
            )
            for size, dtype, bias_shape, bias_type, mask_shape, mask_type in cases
        ]
    )


@pytest.mark.gpu
@each_split
def test_packed_attention(chunks, reproducible, force_chunks, typed):
    """The later offsets start above 0, fall, and leave the arrays on both sides."""
    force_chunks(*chunks)
    random = Random()
    cases = [
        (26, offsets_of([1, 0, 129, 64]), offsets_of([130, 5, 0, 128]), {"is_causal": True}),
        (
            72,
            [7, 131, 60, -(2**31), 2**31 - 1],
            [-4, 3, 999, 5, 0],
            head_options(random, reproducible),
        ),
        (136, [0, -1, -9], [0, 2**31 - 1, 2**31 - 1], {}),
        (256, [0, 65, 999], [0, 131, 140], {"local_window_size": (70, 3)}),
        (8, offsets_of([1, 3, 0] * 15), offsets_of([2, 0, 5] * 15), {}),
    ]
    check_in_one_program(
        [
            packed_problem(
                random,
                (197, 2, size),
                (263, 1, size),
                typed("bfloat16"),
                cu_seqlens=np.int32(of_queries),
                cu_seqlens_kv=np.int32(of_keys),
                **({"reproducible": reproducible} | options),
            )
            for size, of_queries, of_keys, options in cases
        ]
    )


def test_decoding():
    """Lengths end inside a tile and out of range, and a group's rows fill no whole tile."""
    random = Random()
    lengths = {"key_value_seq_lengths": np.int32([2**31 - 1, 517, -(2**31)])}
    offsets = {"query_offset": np.int32([2**31 - 1, 600, -(2**31)]), "is_causal": True}
    terms = {
        "query_seq_lengths": np.int32([99, 2, -1]),
        "bias": random.normal((3, 1, 3, 1031), "float16"),
        "alibi_slopes": random.uniform(5, 0, 0.01),
        "sinks": random.normal(5),
        "logits_soft_cap": 5.0,
    }
    cases = [
        ((3, 1, 6, 26), (3, 1031, 2, 40), "float16", lengths),
        ((3, 1, 17, 72), (3, 1031, 1, 128), "bfloat16", {"mask": random.mask((3, 1, 1, 1031))}),
        ((3, 5, 3, 256), (3, 1031, 1, 136), "bfloat16", offsets | {"local_window_size": 333}),
        ((3, 3, 5, 8), (3, 1031, 1, 8), "float16", lengths | terms),
        ((3, 2, 2, 24), (3, 1031, 2, 24), "float32", lengths),
        ((3, 1, 3, 72), (3, 1031, 1, 100), "float32", offsets),
        ((3, 1, 2, 136), (3, 1031, 1, 256), "float32", lengths),
    ]
    check_in_one_program(
        [
            attention_problem(random, *case, **own, return_residual=True, forward_only=True)
            for *case, own in cases
        ]
    )


def test_page_ids_and_lengths_out_of_range():
    """No slot holds NaN, so only a missing page can give one."""
    random = Random()
    wild = np.int32([-(2**31), -1, 2**31 - 1, 2**30, 2**24, 65536])
    cases = [
        (1, 1, 26, "float16"),
        (16, 1, 128, "bfloat16"),
        (7, 3, 136, "bfloat16"),
        (48, 131, 72, "float16"),
        (256, 2, 8, "float32"),
        (5, 131, 136, "float32"),
    ]
    problems = []
    for page_size, queries, size, dtype in cases:
        width = -(-600 // page_size)
        tables = np.arange(4 * width, dtype="int32")[::-1].reshape(4, width).copy()
        strays = tables[:, :: max(2, width // 6)]
        strays[:] = np.resize([*wild, tables.size], strays.shape)
        key_pages, value_pages = random.normal((2, tables.size, page_size, 1, size), dtype)
        problems.append(
            Problem(
                "paged_attention",
                query=random.normal((4, queries, 3, size), dtype),
                key_pages=key_pages,
                value_pages=value_pages,
                block_tables=tables,
                seq_lengths=np.int32([2**31 - 1, -(2**31), 333, width * page_size + 1]),
                query_seq_lengths=np.int32([2**31 - 1, 1, -(2**31), queries]),
                return_residual=True,
                forward_only=True,
            )
        )
    check_in_one_program(problems)


def test_merged_rows_of_odd_length():
    random = Random()
    cases = [((1, 1), "float16"), ((3, 5, 27), "bfloat16"), ((37, 3, 2, 130), "float32")]
    check_in_one_program([merge_problem(random, *case) for case in cases])
