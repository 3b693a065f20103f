"""Does on one device what an automatic mesh does to queries that are split along the sequence."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention.primitives import AttentionPass
from jax_fused._core import target
from support.arrays import Random
from support.strategies import attention_problem, offsets_of, packed_problem


def with_dropout(queries=256, **options):
    """Four shards of 64 queries are the least that dropout allows."""
    return attention_problem(
        Random(),
        (2, queries, 2, 8),
        (2, 50, 1, 8),
        "bfloat16",
        query_seq_lengths=np.int32([queries, queries // 2 + 5]),
        dropout_rate=0.4,
        dropout_rng=np.uint32([3, 4]),
        return_residual=True,
        **options,
    )


def packed(with_positions):
    """In quarters, a sequence spans three shards, one ends on an edge, and rows are to spare."""
    options = {"local_window_size": (30, 4), "alibi_slopes": Random().uniform(2, 0, 0.1)}
    return packed_problem(
        Random(),
        (200, 2, 8),
        (260, 1, 8),
        "bfloat16",
        cu_seqlens=offsets_of([7, 0, 110, 33, 9, 21]),
        cu_seqlens_kv=offsets_of([20, 5, 150, 30, 0, 40]),
        return_residual=True,
        **(options if with_positions else {}),
    )


@contextlib.contextmanager
def split_queries_by_hand(monkeypatch, count, where=None):
    """Attention's primitives then call `on_shard` and `lower` for each part, and join the results.

    Yields a list that gets the name of each primitive that was split. `where` defaults to an H100.
    """
    where, split, lower = where or target.Target(), [], AttentionPass.lower

    def lower_in_parts(kernel, x, _):
        queries = x["query"].shape[-3]
        size = queries // count
        assert size * count == queries and size % kernel.granules(x)["t"] == 0
        kernel = dataclasses.replace(kernel, required=not where.why_no_kernels)

        def axis_of_queries(name, array):
            axes = kernel.axes(name)
            axis = axes.index("t") - len(axes) if "t" in axes else None
            return axis if axis and array.shape[axis] == queries else None

        def solve(part):
            own = {
                name: jax.lax.slice_in_dim(a, part * size, (part + 1) * size, axis=axis)
                if (axis := axis_of_queries(name, a))
                else a
                for name, a in x.items()
            }
            return lower(kernel, kernel.on_shard(own, {"t": jnp.int32(part)}), where)

        def join(name, like):
            arrays = [out[name] for out in outs]
            if axis := axis_of_queries(name, like):
                return jnp.concatenate(arrays, axis)
            return jnp.stack(arrays).sum(0, "float32").astype(like.dtype)

        outs = [solve(part) for part in range(count)]
        split.append(kernel.primitive.name)
        return {name: join(name, like) for name, like in kernel.shapes(x).items()}

    jax.clear_caches()  # JAX caches lowerings.
    try:
        with monkeypatch.context() as patch:
            patch.setattr(AttentionPass, "lower", lower_in_parts)
            yield split
    finally:
        jax.clear_caches()
