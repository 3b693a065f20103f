"""Programs that earlier releases exported still run, and are right."""

import jax
import pytest
from released import programs
from support.lowering import RETIRED, launches_in

import jax_fused
from jax_fused._core import extension

pytestmark = pytest.mark.extension
each_program = pytest.mark.parametrize("name", programs.PROGRAMS)


def load(name):
    pytest.importorskip("flatbuffers")
    return jax.export.deserialize(bytearray(programs.path_of(name).read_bytes()))


@pytest.mark.gpu
@each_program
def test_a_released_program_matches_the_oracle(name):
    if name.startswith("hopper") and (reason := extension.why_not_hopper(jax.devices()[:1])):
        pytest.skip(reason)
    problem = programs.problem_of(name)
    problem.check_results(*load(name).call(problem.arrays, problem.cotangent))


@each_program
def test_a_released_program_takes_the_problem_that_describes_it(name):
    problem = programs.problem_of(name)
    outputs, gradients = jax.eval_shape(load(name).call, problem.arrays, problem.cotangent)
    expected = problem.expected, problem.expected_gradients(problem.cotangent)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), (outputs, gradients)) == jax.tree.map(
        lambda x: (x.value.shape, x.dtype), expected
    )


@pytest.mark.usefixtures("hopper")
def test_the_programs_call_every_retired_handler_and_none_that_is_gone():
    texts = [load(name).mlir_module() for name in programs.PROGRAMS]
    called = {launch.target for text in texts for launch in launches_in(text)}
    built = {check.is_custom_call() for check in jax_fused.export_checks()}
    assert called >= RETIRED
    assert {f"jax_fused_{name}" for name in called} <= built
