"""`python -m jax_fused`: what it reports, and that a wrong result fails it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_fused
from jax_fused import __main__ as self_check
from jax_fused import _native, reference


@pytest.fixture
def only_padding(monkeypatch):
    check = self_check.Check("pad_heads", ((3, 26),), {"size": 32}, ("float32",))
    monkeypatch.setattr(self_check, "CHECKS", (check,))


def test_passes_on_a_cpu_and_says_that_no_kernel_ran():
    result = subprocess.run(
        [sys.executable, "-m", "jax_fused"],
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in (jax_fused.__version__, jax.__version__, "did NOT run", "jax[cuda13]"):
        assert expected in result.stdout
    for check in self_check.CHECKS:
        assert check.function in result.stdout


@pytest.mark.gpu
@pytest.mark.extension
def test_runs_every_kernel_on_a_gpu(capsys):
    assert self_check.main(["--require-kernels"]) == 0
    assert "plain JAX" not in capsys.readouterr().out


@pytest.mark.extension
def test_lists_the_architectures_built(only_padding, capsys):
    self_check.main([])
    assert ", ".join(_native.build_info().architectures) in capsys.readouterr().out


def wrong_entry(x, size):
    return reference.pad_heads(x, size).at[1, 30].set(0.01)


def nan_entry(x, size):
    return reference.pad_heads(x, size).at[1, 30].set(jnp.nan)


def wrong_gradient(x, size):
    return reference.pad_heads(jax.lax.stop_gradient(x), size)


def nan_gradient(x, size):
    return reference.pad_heads(jnp.where(True, x, jnp.sqrt(-jnp.abs(x))), size)


@pytest.mark.parametrize("fault", [wrong_entry, nan_entry, wrong_gradient, nan_gradient])
def test_a_mismatch_fails(only_padding, monkeypatch, capsys, fault):
    monkeypatch.setattr(jax_fused, "pad_heads", fault)
    assert self_check.main([]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_absent_kernels_fail_only_when_required(only_padding, monkeypatch):
    monkeypatch.setattr(jax_fused, "pad_heads", reference.pad_heads)
    assert self_check.main([]) == 0
    assert self_check.main(["--require-kernels"]) == 1


def test_names_a_checkout_that_hides_the_installed_extension(tmp_path, monkeypatch):
    metadata = tmp_path / "jax_fused-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: jax-fused\nVersion: 0.1.0\n")
    (metadata / "RECORD").write_text("jax_fused/_ffi.abi3.so,,\n")
    (tmp_path / "jax_fused").mkdir()
    (tmp_path / "jax_fused" / "_ffi.abi3.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_native, "build_info", lambda: None)
    reason = self_check.explain_absence(jax.devices("cpu")[0])[0]
    assert f"hides the installed package in {tmp_path}" in reason


def test_says_why_only_the_fused_kernel_did_not_run(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "check_device", lambda device: (0, {"jax_fused_softmax"}))
    monkeypatch.setattr(_native, "why_not_hopper", lambda devices: "this is no Hopper")
    assert self_check.main(["--require-kernels"]) == 0
    assert "composed path: this is no Hopper" in capsys.readouterr().out


@pytest.mark.parametrize("fused_ran", [False, True])
def test_the_fused_kernel_is_required_where_it_can_run(monkeypatch, fused_ran):
    kernels = {"jax_fused_softmax"}
    if fused_ran:
        kernels |= {"jax_fused_attention", "jax_fused_attention_backward"}
    monkeypatch.setattr(self_check, "check_device", lambda device: (0, kernels))
    monkeypatch.setattr(_native, "why_not_hopper", lambda devices: None)
    assert self_check.main(["--require-kernels"]) == (0 if fused_ran else 1)
