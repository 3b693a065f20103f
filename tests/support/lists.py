"""Lists of chosen keys: random ones, and what they mean to the dense oracle."""

import numpy as np

from support.arrays import Random

WILD = (-1, -7, -(2**31), 2**31 - 1, 2**30 + 1)


def random_lists(random, shape, blocks):
    """They have repeats, and padding of every kind anywhere."""
    entries = random.integers(shape, 0, blocks)
    wild = np.int32(WILD)[random.integers(shape, 0, len(WILD) - 1)]
    return np.where(random.mask(shape, density=0.85), entries, wild)


def with_lists(problem, block_size, count, *, is_shared=False, seed=0):
    *batch, queries, _, _ = problem.arrays["query"].shape
    keys, key_heads = problem.arrays["key"].shape[-3:-1]
    shape = (*batch, -(-queries // block_size[0]), 1 if is_shared else key_heads, count)
    chosen = random_lists(Random(seed), shape, -(-keys // block_size[1]))
    return problem.replace(key_indices=chosen, block_size=block_size, cotangent=problem.cotangent)


def listed_keys(key_indices, block_size, scores):
    """`[*B, N, T, C, S]`: whether an entry of a query's list names a key."""
    *_, heads, queries, keys = scores
    of_queries, of_keys = block_size if isinstance(block_size, tuple) else (block_size,) * 2
    entries = key_indices[..., np.arange(queries) // of_queries, :, :].swapaxes(-2, -3)
    entries = entries.repeat(heads // max(entries.shape[-3], 1), -3)
    return entries[..., None] == np.arange(keys) // of_keys


def as_options(scores, key_indices=None, block_size=1, **options):
    """The oracle's options. A key that is listed n times has n times the weight."""
    if key_indices is None:
        return options
    counts = listed_keys(key_indices, block_size, scores).sum(-2)
    mask, before = options.get("mask"), options.get("final_logits") or (lambda z: z)
    return options | {
        "mask": (counts > 0) & (True if mask is None else mask.astype(np.float64) != 0),
        "final_logits": lambda z: before(z) + np.log(np.maximum(counts, 1)),
    }
