"""Draws problems of inference: few queries over long keys, paged caches, and parts to merge."""

import math

import numpy as np

from support import oracle
from support.arrays import with_nans
from support.problem import Problem
from support.strategies import BATCH_SHAPES, MASK_TYPES, Choices, attention_problem

GROUPS = [1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 24, 32]
PAGE_SIZES = [1, 2, 3, 5, 8, 13, 16, 16, 24, 32, 48, 64, 100, 128, 129, 255, 256]
KEY_COUNTS = [64, 128, 256, 512, 768, 1024, 1536, 2048, 4096, 8192]
UNUSED_IDS = [-1, 2**31 - 1, -(2**31), 2**20]


def paged_problem(random, query_shape, page_shape, dtype, seq_lengths, **options):
    """`query_shape` is `(T, N, H)`, `page_shape` `(page_size, K, Hv)`, and pages are shuffled.

    Slots that no sequence uses hold NaN. So do the first and the last page, to which the
    table entries past a sequence's end would be clamped.
    """
    lengths, page_size = np.asarray(seq_lengths, np.int32), page_shape[0]
    needed = -(-lengths // page_size)
    in_use = oracle.within_lengths(needed.max() + int(random.integers((), 1, 3)), needed)
    count = int(in_use.sum()) + 3
    tables = np.resize(np.int32(UNUSED_IDS), in_use.shape)
    tables[in_use] = 1 + random.uniform(count - 2, 0, 1).argsort()[:-1]
    is_live = np.zeros((count, page_size), bool)
    slots = oracle.within_lengths(tables.shape[-1] * page_size, lengths)
    is_live[tables[in_use]] = slots.reshape(*tables.shape, page_size)[in_use]

    def pages(size):
        data = random.normal((count, *page_shape[:2], size), dtype)
        return with_nans(data, ~is_live[..., None, None])

    is_new = oracle.within_lengths(query_shape[0], options.get("query_seq_lengths"))
    query = random.normal((*lengths.shape, *query_shape), dtype)
    return Problem(
        "paged_attention",
        query=with_nans(query, ~is_new[..., None, None]),
        key_pages=pages(query_shape[-1]),
        value_pages=pages(page_shape[-1]),
        block_tables=tables,
        seq_lengths=lengths,
        **({"return_residual": True, "forward_only": True} | options),
    )


def merge_problem(random, shape, dtype, empty=0.3, level=0.0, spread=2.0):
    """A share of the parts is empty, and holds NaN."""
    real = oracle.accumulator_for(np.dtype(dtype))
    is_empty = random.mask(shape[:-1], density=empty)
    residuals = level + random.normal(shape[:-1], real, spread)
    return Problem(
        "merge_attention",
        outputs=with_nans(random.normal(shape, dtype), is_empty[..., None]),
        residuals=np.where(is_empty, real(-np.inf), residuals),
    )


def _sizes(choose, tiling, queries, budget):
    """Batch, key heads, heads, keys and head sizes, with at most `budget` scores."""
    head_size, value_size = choose.head_sizes(tiling)
    while True:
        batch = choose.one_of([*BATCH_SHAPES[:5], (2,), (3,), (5,)])
        key_heads, group = choose.one_of([1, 1, 2, 3]), choose.one_of(GROUPS)
        keys = choose.near(KEY_COUNTS) if choose.chance(0.6) else choose.between(20, 3000)
        rows = math.prod(batch) * key_heads * keys
        if rows * group * queries <= budget and rows * max(head_size, value_size) <= 1_000_000:
            return batch, key_heads, key_heads * group, keys, head_size, value_size


def _lengths(choose, batch, keys):
    """Full, anywhere, at the edge of a tile, tiny or zero. The first is long."""

    def draw():
        edge = 64 * choose.between(0, keys // 64) + choose.between(-1, 1)
        return choose.one_of([keys, choose.between(0, keys), edge, edge, choose.between(0, 3)])

    lengths = [choose.between(keys // 2, keys), *(draw() for _ in range(math.prod(batch) - 1))]
    return np.int32(lengths).clip(0, keys).reshape(batch)


def _logit_options(choose, batch, heads, keys, head_size, dtype, share):
    """The residual is nearly always checked: it shows one wrong key among thousands."""
    options = {"return_residual": choose.chance(0.85)}
    if choose.chance():
        # With the larger factors a few keys get all the weight, and the splits' maxima differ.
        options["scale"] = choose.number([x * head_size**-0.5 for x in (0.5, 3, 8, -2)], dtype)
    if choose.chance(share):
        left = choose.one_of([0, choose.near([16, 64, 128, 256]), choose.between(0, keys)])
        options["local_window_size"] = choose.one_of([left, (left, 0), (left, None)])
    if choose.chance(share):
        shape, most = choose.one_of([heads, (*batch, heads)]), choose.one_of([4 / keys, 0.5])
        options["alibi_slopes"] = choose.random.uniform(shape, 0, most)
    if choose.chance(share):
        options["logits_soft_cap"] = choose.one_of([0.5, 3, 30.0])
    if choose.chance(share):
        # Near the log-sum-exp of the keys, or the sink would hardly show.
        options["sinks"] = choose.random.normal(heads, scale=3) + np.float32(math.log(keys))
    if dtype == "float32":
        options["precision"] = choose.one_of([None, None, None, "highest"])
    return options


def _decode_mask(choose, scores, lengths):
    *batch, heads, queries, keys = scores
    kind = choose.one_of(["flax", "flax", "left-padded", "random", "sparse", "blocks"])
    if kind in ("flax", "left-padded"):
        starts = choose.random.integers(batch, 0, keys // 3) * (kind == "left-padded")
        live = oracle.within_lengths(keys, lengths) & ~oracle.within_lengths(keys, starts)
        return live[..., None, None, :].astype(choose.one_of(["float32", "bool"]))
    shape = (*batch, choose.one_of([1, heads]), choose.one_of([1, queries]), keys)
    shape = shape[choose.one_of([0, 0, len(batch)]) :]
    density = choose.block_mask(shape) if kind == "blocks" else 0.5 if kind == "random" else 0.01
    return choose.random.mask(shape, choose.one_of(MASK_TYPES), density=1 * density)


def decode_problem(seed, dtype, tiling, gradients=False):
    choose = Choices(seed=f"decode {seed} {dtype} {tiling} {gradients}")
    while True:
        shapes, scores, options = _draw_decode(choose, dtype, tiling, gradients)
        # Together the rules often hide nearly everything, and zeros would then pass.
        if oracle.visible_keys(scores, **options).any(-1).mean() > 0.3:
            return attention_problem(
                choose.random, *shapes, dtype, forward_only=not gradients, **options
            )


def _draw_decode(choose, dtype, tiling, gradients):
    random, share = choose.random, choose.one_of([0.1, 0.25, 0.5])
    queries = choose.one_of([1, 1, 1, 2, 3, 4, choose.near([8, 16, 32]), choose.between(5, 40)])
    # The oracle's gradients take an array of the keys' size for each query head.
    cost = max(queries, tiling // 8) if gradients else queries
    batch, key_heads, heads, keys, head_size, value_size = _sizes(choose, tiling, cost, 400_000)
    scores, lengths = (*batch, heads, queries, keys), _lengths(choose, batch, keys)

    options = _logit_options(choose, batch, heads, keys, head_size, dtype, share)
    options["is_causal"] = choose.chance()
    options["query_offset"] = choose.one_of(
        [keys - queries, *[np.asarray(lengths - queries)] * 3, random.integers(batch, -2, keys)]
    )
    if choose.chance(0.6):
        options["key_value_seq_lengths"] = lengths
    if choose.chance(share):
        options["query_seq_lengths"] = random.integers(batch, 0, queries + 1)
    if choose.chance(0.4):
        options["mask"] = _decode_mask(choose, scores, lengths)
    if choose.chance(share):
        options["bias"] = choose.bias(scores, dtype)
    if choose.chance(share):
        ids = choose.documents(batch, keys)
        places = random.integers((*batch, queries), 0, keys - 1)
        options["segment_ids"] = np.take_along_axis(ids, places, -1), ids
    shapes = (*batch, queries, heads, head_size), (*batch, keys, key_heads, value_size)
    return shapes, scores, options


def random_paged_problem(seed, dtype, tiling, prefill):
    """With `prefill`, up to 300 queries, and often a batch that mixes prompts with decoding."""
    choose = Choices(seed=f"paged {seed} {dtype} {tiling} {prefill}")
    queries = choose.one_of([1, 1, 1, 2, 3, 4, choose.between(5, 16)])
    if prefill:
        queries = choose.one_of([choose.near([32, 64, 128, 256]), choose.between(17, 300), 300])
    batch, key_heads, heads, keys, head_size, value_size = _sizes(choose, tiling, queries, 600_000)
    lengths = _lengths(choose, batch, keys)
    options = _logit_options(choose, batch, heads, keys, head_size, dtype, 0.3)
    if choose.chance(0.7 if prefill else 0.3):
        counts = [queries, 1, 1, 0, *(choose.between(1, queries) for _ in range(2))]
        new = [choose.one_of(counts if row else counts[::4]) for row in range(lengths.size)]
        options["query_seq_lengths"] = np.int32(new).reshape(batch)
    if prefill:  # The lengths so far are what was cached before, which is often nothing.
        new = options.get("query_seq_lengths", queries)
        lengths = lengths * choose.random.mask(batch) + new
    page_shape = choose.one_of(PAGE_SIZES), key_heads, value_size
    query_shape = queries, heads, head_size
    return paged_problem(choose.random, query_shape, page_shape, dtype, lengths, **options)


def random_merge_problem(seed, dtype):
    choose = Choices(seed=f"merge {seed} {dtype}")
    parts = choose.one_of([1, 2, 2, 3, 8, 31, 32, 33, 132, 300])
    rows = choose.one_of([(), (1,), (37,), (5, 3), (2, 1, 8), (2, 3, 2, 2)])
    size = choose.one_of([1, 3, 8, 26, 64, 128, 129, 256, 520])
    return merge_problem(
        choose.random,
        (parts, *rows, size),
        dtype,
        empty=choose.one_of([0, 0.3, 0.7]),
        level=choose.one_of([0.0, 0.0, -300.0, 1000.0]),
        spread=choose.one_of([0.5, 2.0, 60.0]),
    )
