"""Rules as functions: against FlexAttention, and against our own calls without them."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import rule_set
from benchmarks.attention import fused
from benchmarks.case import Case, Function, Mean, forward_and_train, heads
from benchmarks.rule_set import Rule

MIN_SPEEDUP = 1.2
MEAN = Mean("the rules against FlexAttention", 1.5)


def mods(rule: Rule, array: Any = None) -> dict[str, Any]:
    return {
        "mask_mod": rule.mask and rule.mask(array),
        "score_mod": rule.score and rule.score(jnp, array, array),
    }


def attend(rule: Rule) -> Function:
    """The rule's array is an argument, so that XLA can't fold any work on it away."""
    return lambda q, k, v, *array: fused(q, k, v, **mods(rule, *array))


def arguments(rule: Rule) -> list[jax.Array]:
    return [*heads(rule.shape), *([jnp.asarray(rule.array())] if rule.array else [])]


@functools.cache
def terms(rule: Rule) -> int:
    """`Case.terms`, by asking the mask about every entry, a strip of queries at a time."""
    batch, length, num_heads, size = rule.shape
    if rule.mask is None:
        return batch * num_heads * length**2 * size
    make_mask, grid = rule.mask, (*rule.mask_shape, length)

    @jax.jit
    def count(array: Any) -> jax.Array:
        b, h, j = jnp.indices(grid, sparse=True)

        def keys_seen(i: jax.Array) -> jax.Array:
            return jnp.broadcast_to(make_mask(array)(b, h, i, j), grid).sum()

        return jax.lax.map(keys_seen, jnp.arange(length), batch_size=256)

    entries = int(np.asarray(count(rule.array and rule.array()), np.int64).sum())
    return entries * batch * num_heads // math.prod(rule.mask_shape) * size


def _cases_of(
    rule: Rule, note: str, peers: dict[str, Function], least: float, **more: Any
) -> Iterator[Case]:
    forward = Case(
        f"rule {rule.name}{note} {list(rule.shape)}",
        functools.partial(arguments, rule),
        attend(rule),
        peers,
        least,
        terms=functools.partial(terms, rule),
        **more,
    )
    return forward_and_train(forward, inputs=3 + rule.is_learned)


def cases() -> Iterator[Case]:
    for rule in rule_set.AGAINST_FLEX:
        yield from _cases_of(rule, "", {}, MIN_SPEEDUP, flex_rule=rule.name, mean=MEAN)
    flag: dict[str, Function] = {"is_causal": functools.partial(fused, is_causal=True)}
    yield from _cases_of(rule_set.CAUSAL, " over the flag", flag, 1 / 1.15)
    table = rule_set.RELATIVE_TABLE
    yield from _cases_of(
        table,
        " over no rule",
        {"no rule": lambda q, k, v, _: fused(q, k, v)},
        1 / 2,
        peer_arguments=functools.partial(arguments, table),
    )
