"""`python -m jax_fused`: what it reports, and that a wrong result fails it."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from support.lowering import RETIRED, launches

import jax_fused
from jax_fused import reference
from jax_fused.__main__ import main
from jax_fused._core import extension, target
from jax_fused._diagnostics import installation, self_check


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
    assert main(["--require-kernels"]) == 0
    assert "plain JAX" not in capsys.readouterr().out


@pytest.mark.extension
def test_lists_the_architectures_built(only_padding, capsys):
    main([])
    assert ", ".join(extension.build_info().architectures) in capsys.readouterr().out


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
    assert main([]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_absent_kernels_fail_only_when_required(only_padding, monkeypatch):
    monkeypatch.setattr(jax_fused, "pad_heads", reference.pad_heads)
    assert main([]) == 0
    assert main(["--require-kernels"]) == 1


def test_names_a_checkout_that_hides_the_installed_extension(tmp_path, monkeypatch):
    metadata = tmp_path / "jax_fused-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: jax-fused\nVersion: 0.1.0\n")
    (metadata / "RECORD").write_text("jax_fused/_ffi.abi3.so,,\n")
    (tmp_path / "jax_fused").mkdir()
    (tmp_path / "jax_fused" / "_ffi.abi3.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(extension, "build_info", lambda: None)
    reason = installation.explain_absence(jax.devices("cpu")[0])[0]
    assert f"hides the installed package in {tmp_path}" in reason


HOPPER = {
    "hopper_lists",
    "hopper_lists_backward",
    "light_forward",
    "hopper_forward_v3",
    "hopper_backward",
    "hopper_serving",
    "hopper_tangent",
}
PORTABLE = {
    "append_pages",
    "norm_rope_forward",
    "norm_rope_backward",
    "portable_forward_v3",
    "portable_backward",
    "portable_tangent",
    "short_forward",
    "short_backward",
    "decode_forward_v3",
    "merge_attention",
    "portable_serving",
    *("decode_lists", "portable_lists", "portable_lists_backward", "choose_keys"),
    *("reduce_dkv_chunks", "reduce_split_k", "resize_rows", "softmax", "softmax_backward"),
    "tile_map",
}


@pytest.fixture
def pretend(monkeypatch):
    def install(ran, why_not_hopper=None, switch="", **card):
        kernels = {f"jax_fused_{name}" for name in ran}
        monkeypatch.setattr(self_check, "check_device", lambda device: (0, kernels))
        monkeypatch.setattr(extension, "why_not_hopper", lambda devices: why_not_hopper)
        monkeypatch.setattr(target, "of_gpus", lambda devices: target.Target(**card))
        monkeypatch.setenv("JAX_FUSED_KERNEL", switch)

    return install


@pytest.mark.parametrize(
    ("machine", "report"),
    [
        ((HOPPER | PORTABLE,), "takes the Hopper kernel"),
        ((PORTABLE, "this is no Hopper"), "portable kernel here: this is no Hopper"),
        ((PORTABLE, None, "portable"), "portable kernel here: JAX_FUSED_KERNEL=portable"),
    ],
    ids=["hopper", "other-card", "switch"],
)
def test_says_which_fused_kernel_serves_and_why(machine, report, pretend, capsys):
    pretend(*machine)
    assert main(["--require-kernels"]) == 0
    assert report in capsys.readouterr().out


@pytest.mark.parametrize(
    ("why_no_cudnn", "report"),
    [(None, "cuDNN takes the plainest calls"), ("it is too old", "but it is too old.")],
)
def test_says_whether_cudnn_serves(why_no_cudnn, report, pretend, capsys):
    pretend(PORTABLE, "this is no Hopper", prefers_cudnn=True, why_no_cudnn=why_no_cudnn)
    assert main(["--require-kernels"]) == 0
    assert report in capsys.readouterr().out


@pytest.mark.parametrize("absent", sorted(HOPPER | PORTABLE))
def test_each_kernel_is_required_where_it_can_run(absent, pretend, capsys):
    pretend((HOPPER | PORTABLE) - {absent})
    assert main(["--require-kernels"]) == 1
    assert f"can run them: jax_fused_{absent}." in capsys.readouterr().out


def test_a_bad_switch_is_named(pretend, capsys):
    pretend(PORTABLE, switch="hopper")
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "JAX_FUSED_KERNEL must be" in capsys.readouterr().err


@pytest.mark.parametrize("capability", ["8.0", "9.0"])
@pytest.mark.usefixtures("uncompiled")
def test_the_checks_reach_every_handler(capability, lower_for):
    lower_for(capability)
    launched = set()
    for check in self_check.CHECKS:
        function = functools.partial(getattr(jax_fused, check.function), **check.options)

        def run(*operands, function=function, check=check):
            cotangent = function(*operands) if check.gradients else None
            return self_check._with_derivatives(function, check.tangents, cotangent, *operands)

        for dtype in check.dtypes:
            shapes = (jax.ShapeDtypeStruct(x, dtype) for x in check.shapes)
            launched.update(launch.target for launch in launches(run, *shapes))
    checked = extension.module().handlers.keys() - self_check.UNCHECKED
    built = {name.removeprefix("jax_fused_") for name in checked} - RETIRED
    unusable = set() if capability == "9.0" else HOPPER
    assert launched == built - unusable
