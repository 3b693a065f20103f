"""Sets JAX up before it starts, and skips what this machine cannot run."""

import importlib.util
import os

# Several workers share one GPU, and their time goes to compiling, not to running.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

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
