"""jax.export, and the checks that it has to skip for the kernels."""

import jax
import pytest
from support import samples
from support.problem import with_gradients
from support.samples import each_sample

import jax_fused


@each_sample
def test_one_export_serves_cpu_and_gpu(sample):
    problem = sample()
    exported = jax.export.export(
        jax.jit(with_gradients(problem.call)),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_fused.export_checks(),
    )(problem.arrays, problem.cotangent)
    problem.check_results(*exported.call(problem.arrays, problem.cotangent))


@pytest.mark.extension
def test_the_checks_are_what_admits_a_kernel():
    problem = samples.softmax()

    def export(**options):
        exporter = jax.export.export(jax.jit(problem.call), platforms=("cuda",), **options)
        return exporter(problem.arrays)

    assert "@jax_fused_softmax" in export(disabled_checks=jax_fused.export_checks()).mlir_module()
    with pytest.raises(ValueError, match="jax_fused_softmax"):
        export()


@pytest.mark.extension
def test_the_checks_admit_only_our_handlers():
    assert all(
        check.is_custom_call().startswith("jax_fused_") for check in jax_fused.export_checks()
    )
