"""ALiBi as a generated rule, which is faster than the built kernel that serves every option."""

import dataclasses

from jax_fused._attention.operands import Operands
from jax_fused._attention.problem import Problem
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules import launch, nvrtc
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule
from jax_fused._attention.rules.relax import SCORE
from jax_fused._core.target import Target

# A smaller call wouldn't earn back the seconds of compiling.
_LEAST_SCORES = 2**27

_SLOPE = Node("operand", e.FLOAT32, param=("head", 0, ()))
_NAME = "rule_score_head_0"
GRADIENT = f"d_{_NAME}"


def as_rule(problem: Problem, target: Target) -> Problem | None:
    """The same problem, with `d_slopes` named GRADIENT. None where the built kernel is better."""
    options, x, given = problem.options, dict(problem.x), problem.given
    if given.slopes is None or given.bias is not None or options.soft_cap or options.dropout:
        return None
    # An exported program would need NVRTC wherever a later release loads it.
    if problem.sizes.scores < _LEAST_SCORES or target.is_exported or nvrtc.why_missing():
        return None
    distance = e.apply("sub", e.input_node("i"), e.input_node("j"))
    if options.window.right != 0:
        distance = e.apply("abs", distance)
    logit = e.apply("sub", SCORE, e.apply("mul", _SLOPE, e.convert(distance, e.FLOAT32)))
    x[_NAME], results = x.pop("slopes")[..., 0], dict(problem.results)
    if Operands(results).d_slopes is not None:
        like = results.pop("d_slopes")
        results[GRADIENT] = like.update(shape=like.shape[:-1])
    rule = Rule("score", logit, (_SLOPE,), None)
    ruled = problem.but(options=dataclasses.replace(options, score_rule=rule), x=x, results=results)
    return None if launch.refusal(ruled) else ruled
