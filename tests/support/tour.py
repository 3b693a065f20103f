"""A few problems that between them launch every handler on Hopper, but for the retired ones."""

import jax
import numpy as np

from support import samples
from support.arrays import Random
from support.problem import with_gradients
from support.strategies import attention_problem


def _problems():
    random = Random()
    many, few = ((1, 130, 2, 8), (1, 140, 1, 8)), ((1, 1, 2, 64), (1, 4099, 1, 64))
    return [
        *(sample() for sample in (samples.softmax, samples.split_k, samples.dkv_chunks)),
        *(sample() for sample in (samples.pad, samples.merge, samples.paged)),
        attention_problem(random, *many, "bfloat16", mask=random.mask((130, 140))),
        attention_problem(random, *many, "float32", is_causal=True, reproducible=True),
        attention_problem(random, *few, "float16", forward_only=True),
        *(samples.paged(dtype).replace(reproducible=True) for dtype in ("bfloat16", "float32")),
    ]


class Tour:
    """Each `shift` gives other data for the same program."""

    def __init__(self, shift=0):
        def shifted(problem):
            name, main = next(iter(problem.arrays.items()))
            return problem.replace(**{name: np.roll(main, shift)})

        self.problems = [shifted(problem) for problem in _problems()]
        self.inputs = [(problem.arrays, problem.cotangent) for problem in self.problems]

    def jitted(self):
        def tour(inputs):
            return [with_gradients(p.call)(*x) for p, x in zip(self.problems, inputs, strict=True)]

        return jax.jit(tour)

    def check(self, results):
        for problem, result in zip(self.problems, results, strict=True):
            problem.check_results(*result)
