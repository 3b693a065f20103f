"""Draws whole problems, with their options in combination."""

import math
import os
from random import Random as Source

import hypothesis
import numpy as np
from hypothesis import strategies as st

from support import oracle
from support.arrays import FLOAT_TYPES, HALF_TYPES, Random, with_nans
from support.problem import Problem

INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
BIAS_TYPES = ["float32", *HALF_TYPES, "float8_e4m3fn", "float8_e5m2"]
MASK_TYPES = ["bool", "float32", "int8", "uint8", "int16", "int32", *HALF_TYPES]
BATCH_SHAPES = [(2,), (), (1,), (3,), (2, 3), (2, 1, 2)]
HEAD_SIZES = {
    64: (64, 64, 8, 26, 32, 40),
    128: (128, 128, 72, 80, 96, 100),
    256: (256, 256, 129, 160, 192),
}


# Keys' and values' sizes that only half precision has kernels of its own for.
SPECIAL_SIZES = {
    "latent": [(192, 128), (192, 128), (136, 64), (160, 100)],
    "wide": [(512, 512), (576, 512), (320, 320), (264, 40), (64, 448), (530, 260)],
}


def scaled(count):
    """JAX_FUSED_TEST_SCALE multiplies the number of random problems."""
    return math.ceil(count * float(os.environ.get("JAX_FUSED_TEST_SCALE", "1")))


def examples(count):
    """Settings for a repeatable property."""
    return hypothesis.settings(
        max_examples=scaled(count),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # Shrinking would compile hundreds of programs.
        suppress_health_check=list(hypothesis.HealthCheck),
    )


class Choices:
    """Draws the parts of a problem.

    Hypothesis supplies a seeded generator, and no more. Left to itself it would spend the few
    examples that compilation allows on minimal problems and near copies of them.
    """

    def __init__(self, draw=None, *, seed=None):
        self._source = draw(st.randoms(use_true_random=True)) if draw else Source(seed)
        self.random = Random(self._source.getrandbits(32))

    def one_of(self, values):
        return self._source.choice(values)

    def between(self, low, high):
        return self._source.randint(low, high)

    def chance(self, probability=0.5):
        return self._source.random() < probability

    def near(self, edges):
        return max(1, self.one_of(edges) + self.between(-1, 1))

    def broadcastable(self, shape):
        shape = tuple(1 if self.chance(0.3) else size for size in shape)
        return shape[self.between(0, len(shape)) :] if self.chance(0.25) else shape

    def number(self, values, dtype):
        """A static number, or a traced one."""
        value = self.one_of(values)
        return np.array(value, oracle.accumulator_for(np.dtype(dtype))) if self.chance() else value

    def type_beside(self, dtype, types):
        """An operand's type. Float64 needs x64 mode, which gets a share of the problems."""
        return self.one_of([dtype, *types, *(["float64"] if self.chance(0.3) else [])])

    def bias(self, shape, dtype):
        shape, dtype = self.broadcastable(shape), self.type_beside(dtype, BIAS_TYPES)
        bias = self.random.normal(shape, dtype)
        if dtype != "float8_e4m3fn" and self.chance():  # That type has no infinity.
            wide = dtype in ("float32", "float64")
            hiding = self.one_of([-np.inf, -1e30, np.finfo(np.float32).min]) if wide else -np.inf
            bias = np.where(self.random.mask(shape), bias, np.array(hiding, dtype))
        return bias

    def positions(self, batch, queries, keys):
        options = {"is_causal": self.chance()}
        if self.chance(0.4):
            left, right = (self.between(0, self.one_of([3, keys // 2, keys])) for _ in range(2))
            options["local_window_size"] = self.one_of(
                [left, (left, right), (left, None), (None, right)]
            )
        if self.chance(0.7):
            options["query_offset"] = self.one_of(
                [
                    keys - queries,
                    self.between(-queries, keys),
                    self.random.integers((), -queries // 2, keys),
                    self.random.integers(batch, -queries // 2, keys),
                ]
            )
        return options

    def logit_operands(self, shape, dtype):
        options = {}
        if self.chance():
            options["bias"] = self.bias(shape, dtype)
        if self.chance():
            mask_type = self.type_beside("bool", MASK_TYPES)
            options["mask"] = self.random.mask(self.broadcastable(shape), mask_type)
        if len(shape) >= 3 and self.chance(0.4):
            slopes_shape = self.one_of([shape[-3:-2], shape[:-2]])
            options["alibi_slopes"] = self.random.uniform(slopes_shape, 0, min(1, 8 / shape[-1]))
        return options

    def block_mask(self, shape):
        """Blocks that are empty, full, random, or one entry short of empty or full."""
        *planes, queries, keys = shape
        side = self.one_of([128, 128, 128, 64, 150])
        grid = (*planes, -(-queries // side), -(-keys // side))
        density = np.array([0, 0, 1, 1, 0.5, side**-2, 1 - side**-2])
        blocks = density[self.random.integers(grid, 0, len(density) - 1)]
        spread = blocks.repeat(side, -2).repeat(side, -1)[..., :queries, :keys]
        return self.random.uniform(shape, 0, 1, "float64") < spread

    def documents(self, batch, size):
        """Runs of ids, in any order and with repeats, that often end near the edge of a tile."""
        rows = []
        for _ in range(math.prod(batch)):
            runs = [self.one_of([128, 256, self.near([2, 64, 128, 200])]) for _ in range(4)]
            ids = [self.one_of([0, 1, 2, -5, 2**31 - 1]) for _ in runs]
            rows.append(np.resize(np.repeat(ids, runs), size))
        return np.array(rows, np.int32).reshape(*batch, size)

    def head_options(self, heads, probability):
        """What packed and batched attention share, beyond positions and slopes."""
        options = {}
        if self.chance(probability):
            options["logits_soft_cap"] = self.one_of([0.5, 3, 30.0])
        if self.chance(probability):
            options["sinks"] = self.random.normal(heads)
        if self.chance(probability * 0.7):
            options["dropout_rate"] = self.one_of([0.1, 0.25, 0.6])
            options["dropout_rng"] = self.random.integers(2, 0, 2**32 - 1, "uint32")
            options["broadcast_dropout"] = self.chance(0.3)
        return options

    def head_sizes(self, tiling):
        """Of the keys and of the values, with the larger one in this tiling of the fused kernel."""
        if tiling in SPECIAL_SIZES:
            return self.one_of(SPECIAL_SIZES[tiling])
        size, other = self.one_of(HEAD_SIZES[tiling]), self.one_of([8, 26, 64, tiling])
        return self.one_of([(size, size)] * 4 + [(size, other), (other, size)])

    def lengths(self, batch, queries, keys):
        """Some are out of range, which the device clamps."""
        sizes = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
        return {
            name: self.random.integers(batch, -1, size + 1 + size // 4)
            for name, size in sizes.items()
            if self.chance(0.4)
        }


def softmax_problem(random, shape, dtype, **options):
    """Hidden scores and their cotangents hold NaN."""
    hidden = ~oracle.visible_keys(shape, **options)
    return Problem(
        "masked_softmax",
        scores=with_nans(random.normal(shape, dtype, scale=2), hidden),
        cotangent=with_nans(random.normal(shape, dtype), hidden),
        **options,
    )


def attention_problem(random, query_shape, value_shape, dtype, **options):
    """Whatever lies beyond a length holds NaN, cotangents included."""

    def padded(shape, lengths, dtype=dtype):
        real = oracle.within_lengths(shape[-3], options.get(lengths))[..., None, None]
        return with_nans(random.normal(shape, dtype), ~real)

    cotangent = padded((*query_shape[:-1], value_shape[-1]), "query_seq_lengths")
    if options.get("return_residual"):
        real = oracle.accumulator_for(np.dtype(dtype))
        cotangent = cotangent, padded((*query_shape[:-1], 1), "query_seq_lengths", real)[..., 0]
    return Problem(
        "dot_product_attention",
        query=padded(query_shape, "query_seq_lengths"),
        key=padded((*value_shape[:-1], query_shape[-1]), "key_value_seq_lengths"),
        value=padded(value_shape, "key_value_seq_lengths"),
        cotangent=cotangent,
        **options,
    )


def with_first_features(problem, query, key):
    """Adds `query[i] * key[j]` to the scores, in place of what the first feature gave."""
    heads = {name: problem.arrays[name].copy() for name in ("query", "key")}
    for rows, feature in zip(heads.values(), (query, key), strict=True):
        rows[..., 0] = np.reshape(feature, (-1, 1))
    return problem.replace(**heads)


def packed_problem(random, query_shape, value_shape, dtype, **options):
    """Unused rows hold NaN, cotangents included."""
    query_rows, key_rows = oracle.packed_rows(
        range(query_shape[0]), range(value_shape[0]), **options
    )
    ends = {"query_seq_lengths": query_rows[-1].stop, "key_value_seq_lengths": key_rows[-1].stop}
    with_residual = options.get("return_residual", False)
    whole = attention_problem(
        random, query_shape, value_shape, dtype, return_residual=with_residual, **ends
    )
    return Problem("packed_attention", cotangent=whole.given_cotangent, **whole.arrays, **options)


def offsets_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def dkv_problem(random, shape, dtype, cu_seqlens, chunk_type=None):
    """`shape` is `(total, chunks, N, H)`. Whatever must not be read holds NaN."""
    total, chunks, *hidden = shape
    unused = ~oracle.within_lengths(total, cu_seqlens[-1])[:, None, None, None]
    replaced = (np.arange(3) > 0)[:, None, None]
    dkv_chunks = random.normal((total, chunks, 2, *hidden), chunk_type or dtype)
    return Problem(
        "reduce_dkv_chunks",
        dqkv=with_nans(random.normal((total, 3, *hidden), dtype), unused | replaced),
        dkv_chunks=with_nans(dkv_chunks, unused[..., None]),
        cu_seqlens=np.array(cu_seqlens, np.int32),
        cotangent=with_nans(random.normal((total, 3, *hidden), dtype), unused),
    )


@st.composite
def softmax_problems(draw, dtype, key_counts=(1, 8, 16, 32, 64, 100, 128, 256, 512, 1024)):
    choose = Choices(draw)
    keys = choose.near(key_counts)
    batch = choose.one_of(BATCH_SHAPES if keys < 2000 else BATCH_SHAPES[:3])
    queries = choose.between(1, 40 if keys < 2000 else 4)
    shape = (*batch, choose.between(1, 3), queries, keys)
    options = choose.positions(batch, queries, keys) | choose.logit_operands(shape, dtype)
    if "bias" in options and choose.chance(0.4):
        options["bias"] = options["bias"], choose.bias(shape, dtype)
    options["scale"] = choose.number([1.0, 0.125, 1.7, -0.6, 0.0], dtype)
    return softmax_problem(choose.random, shape, dtype, in_place=choose.chance(0.25), **options)


def _common_attention_options(choose, batch, queries, keys, head_size, dtype):
    options = choose.positions(batch, queries, keys) | choose.lengths(batch, queries, keys)
    if choose.chance():
        factors = [0.5, 2.0, -1.0]
        options["scale"] = choose.number([factor * head_size**-0.5 for factor in factors], dtype)
    return options | {"return_residual": choose.chance(), "reproducible": choose.chance(0.3)}


@st.composite
def attention_problems(draw, dtype, dropout=False):
    """Small problems with any of the options."""
    choose = Choices(draw)
    random, batch = choose.random, choose.one_of(BATCH_SHAPES)
    queries = choose.near([1, 5, 16, 40])
    keys = queries if choose.chance(0.3) else choose.near([1, 8, 32, 70, 130])
    key_heads = choose.between(1, 3)
    heads = key_heads * choose.between(1, 3)
    head_size, value_size = (choose.one_of([1, 3, 8, 26, 32, 64]) for _ in range(2))

    options = _common_attention_options(choose, batch, queries, keys, head_size, dtype)
    options |= choose.logit_operands((*batch, heads, queries, keys), dtype)
    if choose.chance(0.3):
        ids = tuple(7 * random.integers((*batch, size), -1, 1) for size in (queries, keys))
        options["segment_ids"] = ids[0] if queries == keys else ids
    if choose.chance(0.3):
        options["logits_soft_cap"] = choose.one_of([0.5, 3, 30.0])
    if choose.chance(0.3):
        options["sinks"] = random.normal(heads, choose.one_of([dtype, "float32"]))
    if dropout:
        options["dropout_rate"] = choose.one_of([0.1, 0.25, 0.6])
        options["dropout_rng"] = random.integers(2, 0, 2**32 - 1, "uint32")
        options["broadcast_dropout"] = choose.chance(0.3)
    options["precision"] = choose.one_of([None, "highest"])
    options["implementation"] = choose.one_of([None, None, None, "xla"])
    shapes = (*batch, queries, heads, head_size), (*batch, keys, key_heads, value_size)
    return attention_problem(random, *shapes, dtype, **options)


@st.composite
def dense_attention_problems(draw, dtype, head_sizes):
    """Problems without masks or biases, whose lengths straddle the edges of a kernel's tiles."""
    choose = Choices(draw)
    batch = choose.one_of([(2,), (2,), (), (1,), (2, 1)])
    queries, keys = (
        choose.near([1, 64, 80, 128, 176, 192, 256, 384])
        if choose.chance(0.7)
        else choose.between(1, 520)
        for _ in range(2)
    )
    key_heads, group = choose.one_of([(1, 1), (2, 1), (3, 1), (1, 3), (2, 2)])
    head_size = choose.one_of(head_sizes)
    value_size = head_size if choose.chance(0.7) else choose.one_of([8, 26, 64, 128, 192, 256])
    options = _common_attention_options(choose, batch, queries, keys, head_size, dtype)
    shapes = (*batch, queries, key_heads * group, head_size), (*batch, keys, key_heads, value_size)
    return attention_problem(choose.random, *shapes, dtype, **options)


def tiled_problem(seed, dtype, tiling):
    """Any options, over a few tiles of the fused kernel. Few heads keep the oracle quick."""
    choose = Choices(seed=f"tiled {seed} {dtype} {tiling}")
    while True:
        problem, scores = _draw_tiled(choose, dtype, tiling)
        # Together the rules often hide nearly everything, and zeros would then pass.
        if oracle.visible_keys(scores, **problem.arrays, **problem.options).mean() > 0.02:
            return problem


def _draw_tiled(choose, dtype, tiling):
    random, share = choose.random, choose.one_of([0.25, 0.5, 0.5, 1])
    queries, keys = (
        choose.near([1, 64, 128, 128, 192, 256, 256, 384])
        if choose.chance(0.7)
        else choose.between(100, 400)
        for _ in range(2)
    )
    keys = queries if choose.chance(0.3) else keys
    layouts = [
        (batch, key_heads, key_heads * group)
        for batch in [(), (2,), (2,), (3,), (2, 1)]
        for key_heads, group in [(1, 1), (2, 1), (1, 2), (1, 3), (2, 2)]
        if math.prod(batch) * key_heads * group * queries * keys <= 350_000
    ]
    batch, key_heads, heads = choose.one_of(layouts)
    head_size, value_size = choose.head_sizes(tiling)
    scores = (*batch, heads, queries, keys)

    options = _common_attention_options(choose, batch, queries, keys, head_size, dtype)
    if choose.chance(share):
        options["bias"] = choose.bias(scores, dtype)
    if choose.chance(share):
        shape = choose.broadcastable(scores)
        visible = choose.block_mask((1,) * (2 - len(shape)) + shape).reshape(shape)
        options["mask"] = random.mask(shape, choose.one_of(MASK_TYPES), density=1 * visible)
    if choose.chance(share):
        ids = tuple(choose.documents(batch, size) for size in (queries, keys))
        same = choose.documents(batch, max(queries, keys))
        alike = same if queries == keys else (same[..., :queries], same[..., :keys])
        options["segment_ids"] = ids if choose.chance(0.3) else alike
    if choose.chance(share):
        shape = choose.one_of([heads, (*batch, heads)])
        options["alibi_slopes"] = random.uniform(shape, 0, choose.one_of([0.02, 0.5]))
    options |= choose.head_options(heads, share)
    shapes = (*batch, queries, heads, head_size), (*batch, keys, key_heads, value_size)
    return attention_problem(random, *shapes, dtype, **options), scores


def short_problem(seed, dtype):
    """Any options, on sequences that the kernels for short ones have room for."""
    choose = Choices(seed=f"short {seed} {dtype}")
    while True:
        problem, scores = _draw_short(choose, dtype)
        if oracle.visible_keys(scores, **problem.arrays, **problem.options).mean() > 0.05:
            return problem


def _draw_short(choose, dtype):
    random, share = choose.random, choose.one_of([0, 0.25, 0.5, 0.5, 1])
    queries, keys = (min(choose.near([1, 8, 16, 24, 32, 48, 64]), 64) for _ in range(2))
    keys = queries if choose.chance(0.3) else keys
    batch = choose.one_of([(), (3,), (7,), (2, 3)])
    key_heads, heads = choose.one_of([(1, 1), (3, 3), (2, 2), (1, 3), (2, 4)])
    # The bytes of a row that surely fit, with a group's sums.
    room = 512 if max(queries, keys) <= 16 else 256 if key_heads == heads else 128
    most = room // np.dtype(dtype).itemsize // (2 if dtype == "float32" and room == 256 else 1)
    sizes = [size for size in (8, 16, 26, 32, 40, 64, 72, 96, 128, 200, 256) if size <= most]
    head_size = choose.one_of(sizes)
    value_size = head_size if choose.chance(0.6) else choose.one_of(sizes)
    scores = (*batch, heads, queries, keys)

    options = _common_attention_options(choose, batch, queries, keys, head_size, dtype)
    if choose.chance(share):
        options |= choose.logit_operands(scores, dtype)
    if choose.chance(share / 2):
        options["segment_ids"] = tuple(random.integers((*batch, n), 0, 1) for n in (queries, keys))
    options |= choose.head_options(heads, share)
    shapes = (*batch, queries, heads, head_size), (*batch, keys, key_heads, value_size)
    return attention_problem(random, *shapes, dtype, **options), scores


def random_packed_problem(seed, dtype, tiling):
    choose = Choices(seed=f"packed {seed} {dtype} {tiling}")
    count, edges = choose.one_of([(1, [128, 256]), (3, [1, 64, 128, 256]), (7, [1, 20, 64, 128])])

    def side():
        offsets = offsets_of(choose.near(edges) * choose.chance(0.85) for _ in range(count))
        return offsets, max(1, int(offsets[-1]) + choose.one_of([0, 0, 1, 140]))

    cu_seqlens, queries = side()
    cu_seqlens_kv, keys = side() if choose.chance() else (None, queries)
    key_heads, heads = choose.one_of([(1, 1), (2, 2), (1, 2), (1, 3), (2, 4)])
    head_size, value_size = choose.head_sizes(tiling)
    options = _common_attention_options(choose, (), 128, 128, head_size, dtype)
    for name in ("query_offset", "query_seq_lengths", "key_value_seq_lengths"):
        options.pop(name, None)
    if choose.chance(0.4):
        options["alibi_slopes"] = choose.random.uniform(heads, 0, 0.1)
    options |= choose.head_options(heads, 0.4)
    shapes = (queries, heads, head_size), (keys, key_heads, value_size)
    return packed_problem(
        choose.random, *shapes, dtype, cu_seqlens=cu_seqlens, cu_seqlens_kv=cu_seqlens_kv, **options
    )


@st.composite
def split_k_problems(draw, dtype):
    choose = Choices(draw)
    width = choose.one_of([1, 3, 8, 26, 64, 129, 256, 1000, 4099])
    shape = choose.one_of([(), (width,), (5, width), (32, width), (2, 3, width), (2, 3, 2, width)])
    stacked = (choose.one_of([1, 2, 3, 4, 5, 8, 9, 17]), *shape)
    if dtype == "int32":
        partials = choose.random.integers(stacked, -300, 300)
    else:
        partials = choose.random.normal(stacked, dtype, scale=choose.one_of([1, 1, 30]))
    options = {"activation": choose.one_of([None, None, "relu", "gelu", "silu"])}
    if choose.chance(0.6):
        options["alpha"] = choose.number([0.25, -1.3, 0.01], dtype)
    if choose.chance(0.7):
        source_type = choose.type_beside("float32", HALF_TYPES)
        options["source"] = choose.random.normal(choose.broadcastable(shape), source_type)
        options["beta"] = choose.number([1.0, -0.7, 2.0, 0.0], dtype)
    if choose.chance(0.6):
        options["dtype"] = np.dtype(choose.one_of(FLOAT_TYPES * 2 + INTEGER_TYPES))
    return Problem("reduce_split_k", partials=partials, **options)


@st.composite
def dkv_problems(draw, dtype):
    choose = Choices(draw)
    total, heads = choose.between(1, 70), choose.between(1, 5)
    shape = total, choose.between(1, 9), heads, choose.one_of([1, 3, 8, 26, 64, 80, 257])
    end = choose.one_of([total, total + 5, choose.between(0, total), choose.between(0, total)])
    cu_seqlens = [0, *sorted(choose.between(0, end) for _ in range(choose.between(0, 3))), end]
    chunk_type = choose.one_of([dtype, dtype, "float32", *HALF_TYPES])
    return dkv_problem(choose.random, shape, dtype, cu_seqlens, chunk_type)
