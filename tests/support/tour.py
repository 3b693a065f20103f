"""A few problems that between them launch every dense handler on Hopper, but for retired ones."""

import jax
import numpy as np

from support import samples
from support.arrays import Random
from support.problem import check_tree, with_gradients, with_tangents
from support.strategies import attention_problem


def _problems():
    random = Random()
    many, few = ((1, 130, 2, 8), (1, 140, 1, 8)), ((1, 1, 2, 64), (1, 4099, 1, 64))
    return [
        *(sample() for sample in (samples.softmax, samples.split_k, samples.dkv_chunks)),
        *(sample() for sample in (samples.pad, samples.merge, samples.paged)),
        *(sample() for sample in (samples.norm_rope, samples.append)),
        attention_problem(random, *many, "bfloat16", mask=random.mask((130, 140))),
        attention_problem(random, *many, "float32", is_causal=True, reproducible=True),
        attention_problem(random, (140, 9, 2, 8), (140, 20, 2, 8), "bfloat16"),
        attention_problem(random, *many, "float16", forward_only=True),
        attention_problem(random, *few, "float16", forward_only=True),
        *(samples.paged(dtype).replace(reproducible=True) for dtype in ("bfloat16", "float32")),
    ]


def _moving_problems():
    shapes = (1, 70, 2, 8), (1, 90, 1, 8)
    return [attention_problem(Random(), *shapes, dtype) for dtype in ("bfloat16", "float32")]


class Tour:
    """Each `shift` gives other data for the same program."""

    def __init__(self, shift=0):
        def shifted(problem):
            name, main = next(iter(problem.arrays.items()))
            return problem.replace(**{name: np.roll(main, shift)})

        self.problems = [shifted(problem) for problem in _problems()]
        self.moving = list(map(shifted, _moving_problems()))
        self.inputs = [(problem.arrays, problem.cotangent) for problem in self.problems]
        self.inputs += [(problem.arrays, problem.tangents()) for problem in self.moving]

    def jitted(self):
        steps = [with_gradients(problem.call) for problem in self.problems]
        steps += [with_tangents(problem.call) for problem in self.moving]

        def tour(inputs):
            return [step(*x) for step, x in zip(steps, inputs, strict=True)]

        return jax.jit(tour)

    def check(self, results):
        count = len(self.problems)
        for problem, result in zip(self.problems, results[:count], strict=True):
            problem.check_results(*result)
        for problem, result in zip(self.moving, results[count:], strict=True):
            check_tree(result, (problem.expected, problem.expected_tangents(problem.tangents())))
