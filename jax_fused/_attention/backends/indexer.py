"""The gradients of the scores of `top_keys`, by the backward kernel over lists."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._attention import places
from jax_fused._attention.backends import fused, list_order, lists
from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Options, Problem
from jax_fused._core import checks, logits
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target
from jax_fused._ops.pad import resize_rows

_PLAIN, _WITH_RELU = 1, 2


def gradients(options: Options, x: Arrays, d_scores: jax.Array, target: Target) -> Arrays | None:
    """In float32, from the operands of `ScoreKeys`. None if no kernel takes them."""
    query, weights = x["grouped_query"], Operands(x).head_weights
    # The kernel rounds the cotangents to the queries' type, and a loss's are too small for float16.
    if not target.is_gpu or options.implementation == "xla" or query.dtype == jnp.float16:
        return None
    if options.page_size or not all(a.size and not checks.is_symbolic(a.shape) for a in x.values()):
        return None
    problem = _as_attention(options, x, d_scores)
    backend = lists.first_able(lists.IN_ORDER, problem, target)
    if backend is None or fused.is_wide(problem):
        return None
    plan = backend.launch(problem, target)._replace(workspace_bytes=0)
    order = list_order.order_of(problem, 0, plan.tile.queries, target.multiprocessors)
    instance = backend.instance(problem)
    instance = dataclasses.replace(instance, indexer=_PLAIN if weights is None else _WITH_RELU)
    out = backend.call(problem, target, plan, problem.results, instance, list_run=order.run)
    d_query, d_key = (out[name][..., : query.shape[-1]] for name in ("d_query", "d_key"))
    d_query = d_query.reshape(*problem.batch, *query.shape[-4:])
    if weights is None:
        return {"grouped_query": d_query, "key": d_key}
    # A query that sees no key may hold anything.
    d_weights = jnp.where(d_query == 0, 0, d_query * query.astype(d_query.dtype)).sum(-1)
    d_query = jnp.where(d_query == 0, 0, d_query * weights[..., None])
    return {"grouped_query": d_query, "key": d_key, "head_weights": d_weights}


def _as_attention(options: Options, x: Arrays, d_scores: jax.Array) -> Problem:
    """Packed sequences become one, as their lists can name rows."""
    query, weights, best = x["grouped_query"], Operands(x).head_weights, x["best_keys"]
    weighted = query if weights is None else (query * weights[..., None]).astype(query.dtype)
    rows = places.of_keys(x, 0, x["query_sequences"][..., None, None], best).rows
    chosen, d_scores = jnp.broadcast_arrays(
        jnp.where(best >= 0, rows, list_order.PADDING), d_scores
    )
    size, rank = -(-query.shape[-1] // 8) * 8, best.ndim - 3

    def by_head(grouped: jax.Array) -> jax.Array:
        return resize_rows(jax.lax.collapse(grouped, rank + 1, rank + 3), size)

    key = resize_rows(x["key"], size)
    given = {"query": by_head(query), "key": key, "value": key, "d_output": by_head(weighted)}
    batch = jnp.broadcast_shapes(chosen.shape[:rank], *(a.shape[:rank] for a in given.values()))
    results = {
        f"d_{name}": jax.ShapeDtypeStruct((*batch, *given[name].shape[rank:]), jnp.float32)
        for name in ("query", "key")
    }
    given |= {"key_indices": chosen, "d_key_scores": d_scores}
    given |= {
        "scale": jnp.ones((1,) * rank, jnp.float32),
        "offset": jnp.zeros((1,) * rank, jnp.int32),
    }
    plainest = Options(logits.Window(), False, precision=options.precision, value_size=size)
    return Problem(plainest, given, results)
