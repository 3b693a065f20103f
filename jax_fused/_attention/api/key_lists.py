"""Checks the lists of keys that a model chooses."""

from typing import Any

import jax

from jax_fused._core import checks, logits
from jax_fused._core.primitive import Arrays


def check_block_size(block_size: Any) -> tuple[int, int]:
    sides = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size,) * 2
    if len(sides) != 2 or not all(map(checks.is_integer, sides)):
        raise TypeError(
            f"block_size must be an int or a pair (queries, keys) of ints, got {block_size!r}"
        )
    if not all(1 <= side <= logits.MAX_OFFSET for side in sides):
        raise ValueError(f"block_size must lie in [1, {logits.MAX_OFFSET}], got {block_size!r}")
    return int(sides[0]), int(sides[1])


def require_single_queries(function: str, block_size: Any) -> None:
    queries, keys = check_block_size(block_size)
    if queries != 1:
        raise ValueError(
            f"{function} takes a list for each query, so block_size must be (1, keys), such as "
            f"(1, {keys}), got {block_size!r}"
        )


def check(
    key_indices: Any,
    block_size: tuple[int, int],
    with_key_weights: bool,
    query: jax.Array,
    key_heads: int,
) -> Arrays:
    if key_indices is None:
        if with_key_weights or block_size != (1, 1):
            given = "return_key_weights=True" if with_key_weights else f"block_size={block_size}"
            raise ValueError(f"{given} needs key_indices, got None")
        return {}
    lists = checks.integers("key_indices", key_indices)
    batch, blocks = query.shape[:-3], -(-query.shape[-3] // block_size[0])
    if lists.ndim < 3 or lists.shape[-3] != blocks or lists.shape[-2] not in (1, key_heads):
        raise ValueError(
            f"key_indices must be [*B, ceil(T / {block_size[0]}), K or 1, C], with *B = {batch}, "
            f"{blocks} blocks of queries and K = {key_heads}, got shape {lists.shape}"
        )
    shape, axes = (*batch, *lists.shape[-3:]), "[*B, blocks of queries, K or 1, C]"
    return {"key_indices": checks.broadcastable("key_indices", checks.ids(lists), shape, axes)}
