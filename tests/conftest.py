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
from jax_fused._attention import decode_plan, plan, target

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
def large_tiles(monkeypatch):
    """Keeps the decode kernel from taking problems that are small only to be quick."""
    monkeypatch.setattr(decode_plan, "choose_splits", lambda *_: None)


@pytest.fixture
def portable(large_tiles, monkeypatch):
    """Forces the portable kernel. JAX caches lowerings, so jit a new function, as `check` does."""
    monkeypatch.setenv(target.SWITCH, "portable")


@pytest.fixture(
    params=[
        "chosen",
        *(pytest.param(x, marks=pytest.mark.gpu) for x in ("large_tiles", "portable")),
    ]
)
def each_kernel(request):
    """Takes a problem with few queries through the decode, the Hopper and the portable kernel."""
    if request.param != "chosen":
        request.getfixturevalue(request.param)


@pytest.fixture
def lower_for(monkeypatch):
    """Sets the GPU that programs are lowered for, whatever the machine and its environment."""

    def choose(capability):
        device = SimpleNamespace(
            compute_capability=capability, device_kind="Test GPU", core_count=132
        )
        monkeypatch.setattr(_primitive, "_cuda_devices", lambda context: [device])

    if reason := _native.why_unusable(None) or _native.why_not_hopper([]):
        pytest.skip(reason)
    monkeypatch.delenv(target.SWITCH, raising=False)
    monkeypatch.setattr(_native._extension, "architectures", "80-real,90-real,90-virtual")
    _native.warn_once.cache_clear()
    yield choose
    _native.warn_once.cache_clear()


@pytest.fixture
def hopper(lower_for):
    lower_for("9.0")


@pytest.fixture
def check_fused():
    """Checks a problem. Where the kernels can run, leaving them is an error too."""
    can_run = jax.default_backend() == "gpu" and not _native.why_any_unusable(jax.devices())

    def check(problem):
        print(problem)  # Pytest shows it on failure.
        options = {"implementation": "cuda"} if can_run else {}
        problem.check(lambda arrays: problem.call(arrays | options))

    return check


@pytest.fixture
def check_inference(check_fused):
    """As `check_fused`, unless the problem asks for more than TF32."""

    def check(problem):
        if problem.options.get("precision") is None:
            check_fused(problem)
        else:
            print(problem)
            problem.check()

    return check
