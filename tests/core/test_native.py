"""Where the kernels can't run: one clear warning, right results, and a JAX that still starts."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from support import samples
from support.lowering import launches

import jax_fused
from jax_fused._attention.rules import nvrtc
from jax_fused._core import cudnn, extension, target
from jax_fused._core.warn import warn_once


def stand_in(architectures="80-real,90", driver=13000, jaxlib_version="0.10.2", cuda=13000):
    """Another build. It has the real one's tiles and limits, which tracing asks for."""
    build = {
        "architectures": architectures,
        "jaxlib_version": jaxlib_version,
        "runtime_version": cuda,
        "driver_version": lambda: driver,
        "handlers": {},
    }
    return SimpleNamespace(**vars(extension._extension) | build)


def with_kernels(*case):
    return pytest.param(*case, marks=pytest.mark.extension)


def gpu(capability="9.0"):
    return SimpleNamespace(compute_capability=capability, device_kind="Test GPU", core_count=132)


@pytest.fixture
def pretend(monkeypatch):
    def install(built, device):
        monkeypatch.setattr(extension, "_extension", built)
        monkeypatch.setattr(target, "_cuda_devices", lambda context: [device])

    warn_once.cache_clear()
    yield install
    warn_once.cache_clear()


@pytest.mark.parametrize(
    ("architectures", "capability", "usable"),
    [
        ("80-real", "8.0", True),
        ("80-real", "8.9", True),
        ("86-real", "8.0", False),
        ("80-real", "9.0", False),
        ("80-virtual", "12.0", True),
        ("80-real,90", "10.0", True),
        ("90a-real", "9.0", True),
        ("90a", "10.0", False),
        ("100-real", "10.3", True),
        ("100", "9.0", False),
        ("100f-real", "10.3", True),
        ("100f", "12.0", False),
        ("103f", "10.0", False),
        ("100a", "10.3", False),
        ("80-real", "8.7", False),
        ("87-real", "8.7", True),
        ("87-real", "8.9", False),
        ("80-virtual", "8.7", True),
    ],
)
def test_which_builds_serve_which_gpus(pretend, architectures, capability, usable):
    pretend(stand_in(architectures), gpu(capability))
    assert (extension.why_unusable(gpu(capability)) is None) == usable


@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "reason"),
    [
        (12090, 12020, "8.6", None),
        (12090, 12020, "9.0", None),
        (12090, 13000, "9.0", None),
        (12090, 12090, "10.0", None),
        (12090, 13000, "12.0", None),
        (12090, 12080, "10.0", r"CUDA 12\.8.* PTX.* CUDA 12\.9.*ARCHITECTURES=100"),
        (12090, 11080, "8.0", r"CUDA 11\.8.* need CUDA 12\.1: upgrade the driver\.$"),
        (12090, 12000, "9.0", r"CUDA 12\.0.* need CUDA 12\.1: upgrade the driver\.$"),
        (13000, 12090, "9.0", r"CUDA 12\.9.* need CUDA 13.*run\.py wheel"),
    ],
)
def test_which_builds_serve_which_drivers(pretend, cuda, driver, capability, reason):
    pretend(stand_in("80-real,90-real,90-virtual", driver, cuda=cuda), gpu(capability))
    found = extension.why_unusable(gpu(capability))
    assert re.search(reason, found) if reason else found is None


@pytest.mark.extension
@pytest.mark.parametrize("capability", ["10.0", "10.3", "12.0"])
def test_the_default_build_leaves_blackwell_no_ptx_to_compile(pretend, capability):
    if os.environ.get("JAX_FUSED_ARCHITECTURES"):
        pytest.skip("this is not the default build")
    pretend(stand_in(extension._extension.architectures, 12080, cuda=12090), gpu(capability))
    assert extension.why_unusable(gpu(capability)) is None


@pytest.mark.extension
def test_blackwell_keeps_cudnn_without_the_kernels(pretend, monkeypatch):
    monkeypatch.delenv(target.SWITCH, raising=False)
    monkeypatch.setattr(cudnn, "why_unusable", lambda: None)
    pretend(stand_in("90-virtual", 12080, cuda=12090), gpu("10.0"))
    x = jax.ShapeDtypeStruct((2, 256, 4, 64), "bfloat16")
    monkeypatch.setattr(target, "of_default_devices", lambda: target.of_gpus([gpu("10.0")]))
    (entry,) = jax_fused.explain(jax_fused.dot_product_attention, x, x, x)
    assert entry.backend == "cudnn" and "own accuracy" in entry.caveat


@pytest.mark.parametrize(("found", "taken"), [([(12, 2)], None), ([(12, 1), (12, 4)], (12, 4))])
def test_an_nvrtc_that_is_too_old_is_passed_over(monkeypatch, found, taken):
    monkeypatch.setattr(nvrtc, "_candidates", lambda: (Path(f"{x}.{y}") for x, y in found))
    monkeypatch.setattr(nvrtc.ctypes, "CDLL", lambda name: tuple(map(int, name.split("."))))
    monkeypatch.setattr(nvrtc, "_version_of", lambda library: library)
    assert nvrtc._library.__wrapped__() == taken


@pytest.mark.parametrize("cuda", [12090, 13000])
@pytest.mark.parametrize(("driver", "majors"), [(0, [13, 12]), (13000, [13, 12]), (12040, [12])])
def test_the_driver_alone_limits_nvrtc(pretend, cuda, driver, majors):
    pretend(stand_in(driver=driver, cuda=cuda), gpu())
    paths = list(nvrtc._candidates())
    assert list(dict.fromkeys(int(path.suffix[1:]) for path in paths)) == majors
    # One that came with JAX is taken before a newer one of the system's.
    assert paths == sorted(paths, key=lambda path: not path.is_absolute())


@pytest.mark.parametrize(("driver", "ending"), [(13000, "cuda-nvrtc"), (12040, "cuda-nvrtc-cu12")])
def test_a_missing_nvrtc_is_named_for_the_driver(pretend, monkeypatch, driver, ending):
    pretend(stand_in(driver=driver), gpu())
    monkeypatch.setattr(nvrtc, "_library", lambda: None)
    assert nvrtc.why_missing().endswith(ending)


def test_a_machine_with_no_driver_can_still_lower_for_a_gpu(pretend):
    pretend(stand_in(driver=0), gpu())
    problem = samples.pad()
    assert launches(problem.call, problem.arrays)


@pytest.mark.parametrize(
    ("built", "device", "fragments"),
    [
        (ModuleNotFoundError(), gpu(), ["no CUDA extension", "reinstall"]),
        (ImportError("undefined symbol"), gpu(), ["undefined symbol", "reinstall"]),
        with_kernels(stand_in(), gpu("7.5"), ["Test GPU", "sm_75", "sm_80 or newer"]),
        with_kernels(stand_in("80-real"), gpu(), ["sm_90", "rebuild", "=90"]),
        with_kernels(stand_in(driver=12080), gpu(), ["CUDA 12.8", "CUDA 13", "upgrade the driver"]),
        (stand_in(jaxlib_version="99.0.0"), gpu(), ["jaxlib 99.0.0", "pip install"]),
    ],
    ids=["no-extension", "broken", "old-gpu", "other-gpu", "old-driver", "old-jaxlib"],
)
def test_one_warning_and_right_results(pretend, recwarn, built, device, fragments):
    pretend(built, device)
    for problem in (
        samples.softmax(),
        samples.split_k(),
        samples.dense_attention(),
        samples.fused_options(),
        samples.packed(),
    ):
        assert not launches(problem.call, problem.arrays)
    samples.softmax().check()
    (warning,) = recwarn.list
    assert [text for text in fragments if text not in str(warning.message)] == []


def test_build_info(pretend):
    pretend(stand_in(), gpu())
    assert extension.build_info() == extension.BuildInfo(("80-real", "90"), "0.10.2", "13.0")
    pretend(ModuleNotFoundError(), gpu())
    assert extension.build_info() is None


def stderr_of_importing_with(stand_in):
    """Imports and uses jax_fused in a new process, with `stand_in` for its extension."""
    script = f"""
        import sys, types
        sys.modules["jax_fused._ffi"] = {stand_in}
        import jax_fused
        assert jax_fused.masked_softmax([0.0, 0.0]).tolist() == [0.5, 0.5]
    """
    command = [sys.executable, "-P", "-c", textwrap.dedent(script)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_a_pure_python_install_is_silent_on_a_cpu():
    assert "jax_fused" not in stderr_of_importing_with("None")


def test_handlers_newer_than_jaxlib_are_never_registered():
    """The stand-in has no handlers, so asking for them would fail the import."""
    stderr = stderr_of_importing_with("types.SimpleNamespace(jaxlib_version='99.0.0')")
    assert stderr.count("headers of jaxlib 99.0.0") == 1
