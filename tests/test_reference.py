"""jax_fused.reference is held to the same oracle as the kernels."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import samples, strategies
from support.arrays import FLOAT_TYPES, Random
from support.problem import differentiable
from support.samples import each_sample

import jax_fused
from jax_fused import reference


def test_every_single_device_function_has_a_twin():
    for_rings = {"ring_attention", "to_zigzag", "from_zigzag"}
    twinned = (
        set(jax_fused.__all__)
        - {"explain", "export_checks", "install", "mods", "reference"}
        - for_rings
    )
    assert set(reference.__all__) == twinned


@each_sample
def test_samples_match_the_oracle(sample):
    sample().check(library=reference)


@pytest.mark.parametrize(
    "problems",
    [strategies.softmax_problems, strategies.split_k_problems, strategies.dkv_problems],
    ids=["softmax", "split_k", "dkv_chunks"],
)
@strategies.examples(8)
@given(st.data())
def test_building_blocks_match_the_oracle(problems, data):
    data.draw(problems(data.draw(st.sampled_from(FLOAT_TYPES)))).check(library=reference)


@pytest.mark.parametrize(
    ("problem", "library"),
    [
        *((sample("float64"), reference) for sample in (*samples.BLOCKS, samples.attention)),
        (samples.merge("float64"), reference),
        (samples.attention("float64").replace(implementation="xla"), jax_fused),
    ],
    ids=lambda x: getattr(x, "name", None),
)
def test_jvp_is_the_adjoint_of_the_oracles_pullback(problem, library):
    point = differentiable(problem.arrays)
    direction = jax.tree.map(Random(2).like, point)
    push = functools.partial(jax.jvp, lambda x: problem.call(problem.arrays | x, library))
    with jax.enable_x64(True):
        _, tangent = jax.jit(push)((point,), (direction,))
    gradients = jax.tree.map(lambda x: x.value, problem.expected_gradients(problem.cotangent))
    forward, backward = (
        sum(jax.tree.leaves(jax.tree.map(np.vdot, *pair)))
        for pair in ((tangent, problem.cotangent), (gradients, direction))
    )
    assert forward == pytest.approx(backward, rel=1e-10)
