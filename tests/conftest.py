"""Sets JAX up before it starts, and skips what this machine cannot run."""

import importlib.util
import os
from types import SimpleNamespace

# Several workers share one GPU, and their time goes to compiling, not to running.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

from jax_fused import _native, _primitive
from jax_fused._attention import plan

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU as JAX's default backend")
    config.addinivalue_line("markers", "extension: needs the compiled extension, but no GPU")
    config.addinivalue_line("filterwarnings", "ignore:jax_fused. attention takes the composed path")
    # The slow properties are neighbours, and xdist would hand them all to one worker.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("extension") and not importlib.util.find_spec("jax_fused._ffi"):
        pytest.skip("jax_fused is installed as pure Python, without its CUDA extension")


@pytest.fixture(scope="session", autouse=True)
def compile_quickly_for_a_cpu():
    """Each program runs once on little data, and unoptimised code takes half the time to make."""
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def force_chunks(monkeypatch):
    """Fixes how the fused backward pass splits its work, which would depend on the GPU."""

    def force(heads, queries):
        monkeypatch.setattr(plan, "choose_chunks", lambda *_: plan.Chunks(heads, queries))

    return force


@pytest.fixture
def lower_for(monkeypatch):
    """Sets the GPU that programs are lowered for, whichever this machine has."""

    def choose(capability):
        device = SimpleNamespace(
            compute_capability=capability, device_kind="Test GPU", core_count=132
        )
        monkeypatch.setattr(_primitive, "_cuda_devices", lambda context: [device])

    if reason := _native.why_unusable(None) or _native.why_not_hopper([]):
        pytest.skip(reason)
    _native.warn_once.cache_clear()
    yield choose
    _native.warn_once.cache_clear()


@pytest.fixture
def hopper(lower_for):
    lower_for("9.0")


@pytest.fixture
def check_fused():
    """Checks a problem. On Hopper, leaving the fused kernel is an error too."""
    devices = jax.devices()
    can_run = jax.default_backend() == "gpu" and not (
        _native.why_any_unusable(devices) or _native.why_not_hopper(devices)
    )

    def check(problem):
        print(problem)  # Pytest shows it on failure.
        options = {"implementation": "cuda"} if can_run else {}
        problem.check(lambda arrays: problem.call(arrays | options))

    return check


@pytest.fixture
def check_inference(check_fused):
    """As `check_fused` in half precision. Wider types may take whichever path fits."""

    def check(problem):
        if problem.arrays["query"].dtype.itemsize == 2:
            check_fused(problem)
        else:
            print(problem)
            problem.check()

    return check
