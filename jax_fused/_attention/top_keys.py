"""The primitives of `top_keys`: one chooses keys, and the other gives their scores a derivative.

A query's `query_reach` is how many of its sequence's first keys it may see, which covers lengths,
causality and padding. `best_keys` has the position of the best key of each chosen block.
"""

import dataclasses
import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_fused._attention import places, slabs
from jax_fused._attention.backends import fused, indexer, listwise, plain
from jax_fused._attention.backends.base import ceil_div
from jax_fused._attention.higher_order import Smooth, Solver, blockwise_tangents
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.problem import Options
from jax_fused._core import broadcast, checks, custom_call, extension, gather, logits
from jax_fused._core.primitive import Arrays, Shapes
from jax_fused._core.target import Target
from jax_fused._core.warn import warn_once
from jax_fused._ops.pad import resize_rows

_LEAST_KEYS_OF_A_STEP = 1024
_STEP_OVER_COUNT = 16  # Each step sorts the best so far again, so it should bring many more.
_MOST_RANKS = 2**27  # in the kernel's workspace, unless one query of each example has more
_OF_VISIBILITY = ("query_reach", "query_segments", "key_segments")


@dataclasses.dataclass(frozen=True)
class _OverSlabs(Smooth):
    warning: ClassVar[str | None] = None

    options: Options

    def argument(self, name: str) -> str | None:
        return operand(name).argument

    def granules(self, x: Arrays) -> dict[str, int]:
        return {"t": 1}

    def moves(self, name: str) -> bool:
        return operand(name).has_gradient

    def plain(self, x: Arrays) -> Arrays:
        return self.lower(x, Target())

    def smoothly(self, x: Arrays, solve: Solver) -> Arrays:
        return self.plain(listwise.widened(x))

    def scores(self, equation: str, x: Arrays, key: jax.Array, is_seen: jax.Array) -> jax.Array:
        """`[*B, T, K, keys]`, and 0 where a key isn't seen, whatever it or the query holds."""
        query = x["grouped_query"]
        products = plain.product(self.options, equation, query, key.astype(query.dtype))
        products = jnp.where(is_seen[..., None, :], products, 0)
        if (weights := Operands(x).head_weights) is not None:
            products = weights[..., None] * jax.nn.relu(products)
        return products.sum(-2)


@dataclasses.dataclass(frozen=True)
class ChooseKeys(_OverSlabs, name="choose_keys"):
    count: int
    keys: int | None  # The most that a sequence has, unless that is symbolic.

    def results(self, x: Arrays) -> Shapes:
        query = x["grouped_query"]
        shape = (*query.shape[-4:-2], self.count)
        real = checks.compute_dtype(query.dtype)
        return {"best_keys": (shape, jnp.int32), "key_scores": (shape, real)}

    def jvp(self, x: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        out = self.bind(x)
        like = {"key_scores": out["key_scores"]}
        return out, blockwise_tangents(ScoreKeys(self.options), _scored(x, out), tangents, like)

    @property
    def step(self) -> tuple[int, int]:
        """How many blocks are merged with the best so far at a time, and the keys in each."""
        most = checks.INT32_MAX if self.keys is None else max(self.keys, 1)
        size = min(self.options.block_size[1], most)
        blocks = max(_STEP_OVER_COUNT * self.count, ceil_div(_LEAST_KEYS_OF_A_STEP, size))
        return min(blocks, ceil_div(most, size)), size

    def lower(self, x: Arrays, target: Target) -> Arrays:
        is_asked = target.is_gpu and self.options.implementation != "xla"
        if is_asked and self.count and all(array.size for array in x.values()):
            if target.why_no_kernels:
                extension.warn_of_plain_jax(target.why_no_kernels)
            elif reason := self._why_not_fused(x):
                warn_once(f"top_keys takes a path in plain JAX: {reason}.")
            else:
                return self.cuda(x, self.shapes(x))
        best = self._best_keys(x, target)
        return best | ScoreKeys(self.options).lower(_scored(x, best), target)

    def _why_not_fused(self, x: Arrays) -> str | None:
        query, key, limits = x["grouped_query"], x["key"], extension.module()
        if self.keys is None or any(checks.is_symbolic(array.shape) for array in x.values()):
            return "its kernel needs fixed sizes"
        if reason := fused.why_wrong_type(query.dtype, self.options.precision):
            return reason
        if query.shape[-1] > (most := limits.max_indexer_row_bytes // query.dtype.itemsize):
            return f"its kernel takes {query.dtype} heads of up to {most}, not {query.shape[-1]}"
        if query.dtype.itemsize == 4 and key.dtype.itemsize == 1:
            return "its kernel reads float8 pages for half-precision queries, not float32"
        rows = math.prod((*self.batch(x), *query.shape[-4:-1])), math.prod(key.shape[:-1])
        if max(self.keys, query.shape[-4]) > limits.max_length or max(rows) > limits.max_rows:
            return "the arrays are too large for its kernel"
        return None

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        assert self.keys is not None
        batch, (queries, key_heads, _, size) = self.batch(x), x["grouped_query"].shape[-4:]
        if extra := -size % (16 if x["key"].dtype.itemsize == 1 else 8):
            x = x | {name: resize_rows(x[name], size + extra) for name in ("grouped_query", "key")}
        by_query = {
            name: jnp.broadcast_to(x[name], (*x[name].shape[:-1], queries))
            for name in ("query_sequences", "query_reach")
        }
        given = Operands(broadcast.batch_indexable(x | by_query, batch))
        block = min(self.options.block_size[1], self.keys)
        each = math.prod(batch) * key_heads * extension.module().rank_width(self.keys, block)
        ranks = each * slabs.even_size(queries, each, _MOST_RANKS)
        return custom_call.call(
            "choose_keys",
            [
                *(given.grouped_query, given.key, given.head_weights, given.query_sequences),
                *(given.query_reach, given.query_segments, given.key_segments, given.key_starts),
                given.sequence_tables if given.is_ragged else given.block_tables,
            ],
            out | {"workspace": jax.ShapeDtypeStruct((ranks,), jnp.uint32)},
            keys=self.keys,
            block_keys=block,
            page_size=self.options.page_size,
            is_ragged=given.is_ragged,
        )

    def _best_keys(self, x: Arrays, target: Target) -> Arrays:
        batch, (queries, key_heads, group, _) = self.batch(x), x["grouped_query"].shape[-4:]
        entries = math.prod(batch) * key_heads * (group * math.prod(self.step) + self.count)
        size = slabs.even_size(queries, entries, slabs.entries_for(target))
        choose = functools.partial(self._choose, (*batch, size, key_heads, self.count))
        return slabs.over_queries(choose, x, queries, size)

    def _choose(self, shape: tuple[int, ...], x: Arrays) -> Arrays:
        """A slab takes its sequences one by one, each only as far as its rows reach."""
        first = x["query_sequences"][..., :1]

        def take_sequence(turn: jax.Array, best: Arrays) -> Arrays:
            reach = jnp.where(x["query_sequences"] == first + turn, x["query_reach"], 0)
            steps = -(-reach.max(initial=0) // math.prod(self.step))
            merge = functools.partial(self._merged, x, first + turn, reach)
            merged: Arrays = jax.lax.fori_loop(jnp.int32(0), steps, merge, best)
            return merged

        real = checks.compute_dtype(x["grouped_query"].dtype)
        best = {"ranks": jnp.full(shape, -jnp.inf, real), "keys": jnp.zeros(shape, jnp.int32)}
        turns = (x["query_sequences"] - first).max(initial=0) + 1
        best = jax.lax.fori_loop(jnp.int32(0), turns, take_sequence, best)
        in_order = jnp.sort(jnp.where(best["ranks"] > -jnp.inf, best["keys"], checks.INT32_MAX))
        return {"best_keys": jnp.where(in_order == checks.INT32_MAX, -1, in_order)}

    def _merged(
        self, x: Arrays, sequence: jax.Array, reach: jax.Array, step: jax.Array, best: Arrays
    ) -> Arrays:
        blocks, size = self.step
        start = step * (blocks * size)
        position = start + logits.indices(blocks * size, -1, reach.ndim)
        ranks = plain.split_axis(self._ranks(x, sequence, reach, position), -1, blocks, size)
        starts = start + size * logits.indices(blocks, -1, ranks.ndim - 1)
        new = {"ranks": ranks.max(-1), "keys": starts + ranks.argmax(-1).astype(jnp.int32)}
        shape = (*best["ranks"].shape[:-1], blocks)
        both = {n: jnp.concatenate([best[n], jnp.broadcast_to(new[n], shape)], -1) for n in best}
        # The choice is stable, and the earlier keys come first, so they win a tie.
        top, chosen = jax.lax.top_k(both["ranks"], self.count)
        return {"ranks": top, "keys": gather.clamped(both["keys"], chosen, -1)}

    def _ranks(
        self, x: Arrays, sequence: jax.Array, reach: jax.Array, position: jax.Array
    ) -> jax.Array:
        """The scores, with -inf for hidden keys alone. A NaN comes first, so that it shows."""
        where = places.of_keys(x, self.options.page_size, sequence, position)
        is_seen = position[..., None, None, :] < reach[..., None, None]
        if Operands(x).has_segments:
            of_keys = gather.clamped(x["key_segments"], position, -1)
            is_seen &= x["query_segments"][..., None, None] == of_keys[..., None, None, :]
        key = gather.clamped(x["key"], where.rows[..., None, None], -3)
        scores = self.scores("...tkgh,...skh->...tkgs", x, key, is_seen)
        if where.is_missing is not None:
            scores = jnp.where(where.is_missing[..., None, None, :], jnp.nan, scores)
        ranks = jnp.where(jnp.isnan(scores), jnp.inf, scores.clip(jnp.finfo(scores.dtype).min))
        # `top_k` puts -0 after 0, which would break their tie.
        return jnp.where(is_seen, jnp.where(ranks == 0, 0, ranks), -jnp.inf)


def _scored(x: Arrays, chosen: Arrays) -> Arrays:
    """The operands of `ScoreKeys`."""
    others = {name: array for name, array in x.items() if name not in _OF_VISIBILITY}
    return others | {"best_keys": chosen["best_keys"]}


@dataclasses.dataclass(frozen=True)
class ScoreKeys(_OverSlabs):
    def results(self, x: Arrays) -> Shapes:
        real = checks.compute_dtype(x["grouped_query"].dtype)
        return {"key_scores": (x["best_keys"].shape[-3:], real)}

    def pulled_by_kernels(self, x: Arrays, cotangents: Arrays, target: Target) -> Arrays | None:
        return indexer.gradients(self.options, x, cotangents["key_scores"], target)

    def lower(self, x: Arrays, target: Target) -> Arrays:
        queries, key_heads, group, size = x["grouped_query"].shape[-4:]
        entries = math.prod(self.batch(x)) * key_heads * x["best_keys"].shape[-1] * (group + size)
        rows = slabs.even_size(queries, entries, slabs.entries_for(target))
        return slabs.over_queries(self._score, x, queries, rows)

    def _score(self, x: Arrays) -> Arrays:
        position, is_chosen = x["best_keys"].mT, x["best_keys"] >= 0
        sequence = x["query_sequences"][..., None, None]
        where = places.of_keys(x, self.options.page_size, sequence, position)
        rows = jax.lax.collapse(where.rows, position.ndim - 3, position.ndim - 1)
        key = gather.clamped(x["key"], rows[..., None], -3)
        key = plain.split_axis(key, -3, *position.shape[-3:-1]).astype(x["grouped_query"].dtype)
        key = jnp.where(is_chosen.mT[..., None], key, 0)
        scores = self.scores("...tkgh,...tskh->...tkgs", x, key, is_chosen)
        if where.is_missing is not None:
            scores = jnp.where(where.is_missing.mT, jnp.nan, scores)
        return {"key_scores": jnp.where(is_chosen, scores, -jnp.inf)}
