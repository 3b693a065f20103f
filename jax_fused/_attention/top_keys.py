"""The primitives of `top_keys`: one chooses keys, and one scores those with a derivative.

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
from jax_fused._attention.backends import listwise, plain
from jax_fused._attention.backends.base import ceil_div
from jax_fused._attention.higher_order import Smooth, Solver
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.problem import Options
from jax_fused._core import checks, gather, logits
from jax_fused._core.primitive import Arrays, Shapes
from jax_fused._core.target import Target

_LEAST_KEYS_OF_A_STEP = 1024
_STEP_OVER_COUNT = 16  # Each step sorts the best so far again, so it should bring many more.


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
    """Its operands must have no tangents."""

    count: int
    keys: int | None  # The most that a sequence has, unless that is symbolic.

    def results(self, x: Arrays) -> Shapes:
        return {"best_keys": ((*x["grouped_query"].shape[-4:-2], self.count), jnp.int32)}

    @property
    def step(self) -> tuple[int, int]:
        """How many blocks are merged with the best so far at a time, and the keys in each."""
        most = checks.INT32_MAX if self.keys is None else max(self.keys, 1)
        size = min(self.options.block_size[1], most)
        blocks = max(_STEP_OVER_COUNT * self.count, ceil_div(_LEAST_KEYS_OF_A_STEP, size))
        return min(blocks, ceil_div(most, size)), size

    def lower(self, x: Arrays, target: Target) -> Arrays:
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


@dataclasses.dataclass(frozen=True)
class ScoreKeys(_OverSlabs, name="score_keys"):
    def results(self, x: Arrays) -> Shapes:
        real = checks.compute_dtype(x["grouped_query"].dtype)
        return {"key_scores": (x["best_keys"].shape[-3:], real)}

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
