"""A costly mask rule that all examples and heads share, as the map of a mask.

It is then evaluated once in each mixed tile, where each head's kernel would evaluate it again.
"""

import dataclasses
import math

import jax.numpy as jnp

from jax_fused._attention import tile_map
from jax_fused._attention.backends import fused
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import generate, launch, program, tuning
from jax_fused._attention.rules.instance import Instance
from jax_fused._core.target import Target

_LEAST_SCORES = 2**28
_LEAST_PLANES = 4  # the examples times the heads
_LEAST_OPERATIONS = 6  # for each score; fewer take no longer than reading a bit does
# The map grows with T x S. This bound over the queries' bytes keeps the memory linear.
_MOST_MEMORY = 3


def pays(problem: Problem) -> bool:
    options, sizes, x = problem.options, problem.sizes, problem.x
    rule = options.mask_rule
    if rule is None or problem.given.is_packed or problem.given.mask_classes is not None:
        return False
    if sizes.scores < _LEAST_SCORES or sizes.batch * sizes.heads < _LEAST_PLANES:
        return False
    if x["offset"].size > 1 or any(
        math.prod(x[rule.name_of(n)].shape[:-1]) > 1 for n in rule.operands
    ):
        return False
    query_bytes = sizes.batch * sizes.queries * sizes.heads * sizes.head_size * sizes.entry_bytes
    bits = tile_map.types((), 1, sizes.queries, sizes.keys)["mask_bits"]
    if 4 * bits.size > _MOST_MEMORY * query_bytes:
        return False
    instance = launch.instance("map", tuning.tuned(problem), 0, 0)
    return generate.operations_for_each_score(instance) >= _LEAST_OPERATIONS


def masked(problem: Problem, target: Target) -> Problem:
    options, sizes, x = problem.options, problem.sizes, problem.x
    of_mask = tuning.tuned(problem.but(options=dataclasses.replace(options, score_rule=None)))
    instance = launch.instance("map", of_mask, 0, 0)
    # Nothing else matters to this kernel, so calls that differ in it share one.
    lean = Instance("map", instance.is_backward, "float32", 0, 0, mask=instance.mask)
    # The handler reads only the shapes of these, and the true arrays may be views.
    lengths = {name: jnp.zeros((x[name].shape[-3], 1, 1), jnp.uint8) for name in ("query", "key")}
    mask = fused.call_by_name(
        "rule_map",
        lengths | {"offset": x["offset"]} | launch.operands(of_mask),
        tile_map.types((1,) * len(problem.batch), 1, sizes.queries, sizes.keys),
        program.attributes(lean, target),
    )
    others = {name: array for name, array in x.items() if not name.startswith("rule_mask")}
    return problem.but(options=dataclasses.replace(options, mask_rule=None), x=others | mask)
