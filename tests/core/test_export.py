"""jax.export, and the checks that it has to skip for the kernels."""

import re

import jax
import pytest
from support import samples
from support.lowering import RETIRED
from support.problem import with_gradients
from support.samples import each_sample
from support.sparse_programs import SHAPE, WAYS
from support.tour import Tour

import jax_fused
from jax_fused._core import target


@each_sample
def test_one_export_serves_cpu_and_gpu(sample):
    problem = sample()
    exported = jax.export.export(
        jax.jit(with_gradients(problem.call)),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_fused.export_checks(),
    )(problem.arrays, problem.cotangent)
    problem.check_results(*exported.call(problem.arrays, problem.cotangent))


def export_tour(tour, platforms):
    checks = jax_fused.export_checks()
    return jax.export.export(tour.jitted(), platforms=platforms, disabled_checks=checks)(
        tour.inputs
    )


def through_bytes(exported):
    pytest.importorskip("flatbuffers")
    return jax.export.deserialize(exported.serialize())


@pytest.mark.parametrize(
    "carry", [through_bytes, pytest.param(lambda x: x, marks=pytest.mark.gpu, id="in_memory")]
)
def test_an_export_of_every_handler_runs_on_new_data(carry):
    exported, other = carry(export_tour(Tour(), ("cpu", "cuda"))), Tour(shift=1)
    other.check(exported.call(other.inputs))


def export_sparse_programs():
    def loss(x):
        return sum(way(x).sum() for way in WAYS.values())

    checks = jax_fused.export_checks()
    export = jax.export.export(jax.jit(jax.grad(loss)), platforms=("cuda",), disabled_checks=checks)
    return export(jax.ShapeDtypeStruct(SHAPE, "bfloat16"))


def export_large_programs():
    def program(x, bias):
        attend, start = jax_fused.dot_product_attention, x[:, :256]
        d_bias = jax.grad(lambda own: attend(start, start, start, own).sum())(bias)
        return attend(x, x, x, quantized=True), d_bias

    checks = jax_fused.export_checks()
    export = jax.export.export(jax.jit(program), platforms=("cuda",), disabled_checks=checks)
    shapes = (1, 2**14, 8, 128), (8, 256, 256)
    return export(*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))


@pytest.mark.usefixtures("hopper", "uncompiled")
def test_every_handler_survives_serialisation(monkeypatch):
    programs = [export_tour(Tour(), ("cuda",)), export_sparse_programs(), export_large_programs()]
    monkeypatch.setenv(target.SWITCH, "portable")
    programs.append(export_sparse_programs())
    text = "".join(through_bytes(program).mlir_module() for program in programs)
    built = {check.is_custom_call() for check in jax_fused.export_checks()}
    retired = {f"jax_fused_{name}" for name in RETIRED}
    assert set(re.findall(r"custom_call @(jax_fused_\w+)", text)) == built - retired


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
