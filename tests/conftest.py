"""Sets JAX up before it starts, and skips what this machine cannot run."""

import collections
import gc
import hashlib
import importlib.util
import math
import os
from types import SimpleNamespace

# Several workers share one GPU, and their time goes to compiling, not to running.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# For a CPU, XLA's older code generator in one piece takes little more than half of the time.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_cpu_parallel_codegen_split_count=1"
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import pytest

from jax_fused._attention.backends import (
    blockwise,
    chunks,
    composed,
    decode,
    fused,
    light,
    short,
    short_packed,
    tiled,
)
from jax_fused._attention.rules import program
from jax_fused._core import extension, target
from jax_fused._core.warn import warn_once

jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--one-case-in",
        type=int,
        default=1,
        metavar="N",
        help="run every test function, but only one in N of its parametrised cases",
    )


def pytest_configure(config):
    if (stride := config.getoption("one_case_in")) < 1:
        raise pytest.UsageError(f"--one-case-in must be 1 or more, not {stride}")
    config.addinivalue_line("markers", "gpu: needs a GPU as JAX's default backend")
    config.addinivalue_line("markers", "extension: needs the compiled extension, but no GPU")
    config.addinivalue_line("markers", "absent_gpus: needs JAX's CUDA plugin, but no GPU")
    config.addinivalue_line("markers", "keras: needs Keras")
    config.addinivalue_line("filterwarnings", "ignore:jax_fused. .* is split between devices")
    config.addinivalue_line("filterwarnings", "ignore:jax_fused. attention takes the .* path")
    config.addinivalue_line("filterwarnings", "ignore:jax_fused. attention's second derivatives")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Draws by a hash, as a fixed stride would always meet the same value of some parameter."""
    groups = collections.defaultdict(list)
    for item in items:
        # Cases with other marks may be skipped, so they can't stand in for the rest.
        marks = frozenset(mark.name for mark in item.iter_markers())
        groups[item.nodeid.partition("[")[0], marks].append(item)
    left_out = set()
    for cases in groups.values():
        cases.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
        left_out.update(cases[math.ceil(len(cases) / config.getoption("one_case_in")) :])
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Tracing makes many small objects, and each full collection would walk every module too."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    if jax.default_backend() != "gpu":
        terminalreporter.section("NO KERNEL WAS TESTED", red=True, bold=True)
        terminalreporter.line(
            "JAX has no GPU here, so every result above came from plain JAX or from the host.\n"
            "A change to a kernel needs a run on a GPU: see CONTRIBUTING.md."
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("keras") and not has_module("keras"):
        missing("Keras is not installed")
    if item.get_closest_marker("extension") and not importlib.util.find_spec("jax_fused._ffi"):
        pytest.skip("jax_fused is installed as pure Python, without its CUDA extension")
    plugins = ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13")
    if item.get_closest_marker("absent_gpus") and not any(map(has_module, plugins)):
        missing("jax-cuda13-plugin and jax-cuda13-pjrt, or those for CUDA 12, are not installed")


def has_module(name):
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def missing(reason):
    """CI installs what these tests need, so there a skip would hide a broken environment."""
    (pytest.fail if os.environ.get("JAX_FUSED_TEST_REQUIRE") == "1" else pytest.skip)(reason)


@pytest.fixture
def fresh_warnings():
    """Lets the warnings that a process gives once be given again."""
    warn_once.cache_clear()
    yield
    warn_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def compile_quickly_for_a_cpu():
    """Each program runs once on little data, and unoptimised code takes half the time to make."""
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # This reaches the tests' subprocesses.


@pytest.fixture(scope="session", autouse=True)
def own_kernel_cache(tmp_path_factory):
    """The user's cache is left alone, unless the environment names one."""
    os.environ.setdefault("JAX_FUSED_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache of compiled rules."""
    monkeypatch.setenv("JAX_FUSED_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def force_chunks(monkeypatch):
    """Fixes how the fused backward pass splits its work, which would depend on the GPU."""

    def force(heads, queries):
        monkeypatch.setattr(chunks, "choose", lambda *_: chunks.Chunks(heads, queries))

    return force


@pytest.fixture
def force_splits(monkeypatch):
    """Fixes between how many blocks the tiled forward pass splits a tile's keys."""

    def force(splits):
        monkeypatch.setattr(tiled.TiledBackend, "splits", lambda *_: splits)

    return force


@pytest.fixture
def stale_memory(request, monkeypatch):
    """Fills each attention handler's results and workspace with junk before it runs.

    The junk is NaN as any float, and negative as an integer. A parameter replaces its 32-bit word.
    """
    call, word = fused.call_by_name, getattr(request, "param", -(2**20))

    def on_junk(kernel, operands, results, attributes, earlier=None):
        junk = {}
        for name, like in results.items():
            size = like.dtype.itemsize
            bits = np.full((), word if size == 4 else -1, f"i{size}")
            junk[name] = jax.numpy.full(like.shape, bits.view(like.dtype))
        return call(kernel, operands, results, attributes, junk | (earlier or {}))

    for module in (fused, short_packed):
        monkeypatch.setattr(module, "call_by_name", on_junk)


@pytest.fixture
def short_kernels(monkeypatch):
    """Gives the kernels for short sequences every problem that they can take."""
    monkeypatch.setattr(short.Short, "cost", lambda *_: -1)


@pytest.fixture
def long_kernels(monkeypatch):
    """Keeps the kernels for short sequences from taking problems that are short to be quick."""
    monkeypatch.setattr(short.Short, "is_offered", lambda *_: False)


@pytest.fixture
def persistent_kernel(monkeypatch):
    """Keeps the light kernel from taking problems that are small to be quick."""
    monkeypatch.setattr(light.Light, "is_offered", lambda *_: False)


@pytest.fixture
def large_tiles(long_kernels, persistent_kernel, monkeypatch):
    """Keeps the decode kernel away too."""
    monkeypatch.setattr(decode.Decode, "refusal", lambda *_: "a test wants large tiles")


@pytest.fixture
def small_blocks(monkeypatch):
    """Sends all that isn't fused to the blockwise back end, in blocks of about 40 x 40."""
    for name in (
        "_WEIGHTS_ON_A_CPU",
        "_WEIGHTS_ON_AN_ACCELERATOR",
        "_WEIGHTS_IN_PLACE_OF_A_KERNEL",
    ):
        monkeypatch.setattr(composed, name, 0)
    for name, value in (
        ("_SCORES_ON_A_CPU", 1),
        ("_SCORES_ON_AN_ACCELERATOR", 1),
        ("_LEAST_SIDE", 40),
    ):
        monkeypatch.setattr(blockwise, name, value)
    jax.clear_caches()  # The composed back end may be chosen while tracing, which JAX caches.
    yield
    jax.clear_caches()


@pytest.fixture
def portable(large_tiles, monkeypatch):
    """Forces the portable kernel. JAX caches lowerings, so jit a new function, as `check` does."""
    monkeypatch.setenv(target.SWITCH, "portable")


_OTHER_KERNELS = ("short_kernels", "long_kernels", "large_tiles", "portable")


@pytest.fixture(
    params=[
        "chosen",
        *(pytest.param(x, marks=pytest.mark.gpu) for x in _OTHER_KERNELS),
    ]
)
def each_kernel(request):
    """Takes a small problem through the short, the decode, the Hopper and the portable kernel."""
    if request.param != "chosen":
        request.getfixturevalue(request.param)


@pytest.fixture
def lower_for(monkeypatch):
    """Sets the GPU that programs are lowered for, whatever the machine and its environment."""

    def choose(capability):
        device = SimpleNamespace(
            compute_capability=capability, device_kind="Test GPU", core_count=132
        )
        monkeypatch.setattr(target, "_cuda_devices", lambda context: [device])

    if reason := extension.why_unusable(None) or extension.why_not_hopper([]):
        pytest.skip(reason)
    monkeypatch.delenv(target.SWITCH, raising=False)
    monkeypatch.setattr(extension._extension, "architectures", "80-real,90-real,90-virtual")
    warn_once.cache_clear()
    yield choose
    warn_once.cache_clear()


@pytest.fixture
def hopper(lower_for):
    lower_for("9.0")


@pytest.fixture
def uncompiled(monkeypatch):
    """Spares NVRTC's seconds, for a test that only reads which handlers a program calls."""
    monkeypatch.setattr(program, "attributes", lambda *_: {})
    yield
    jax.clear_caches()  # JAX caches lowerings.


@pytest.fixture
def check_fused():
    """Checks a problem. Where the kernels can run, leaving them is an error too."""
    can_run = jax.default_backend() == "gpu" and not extension.why_any_unusable(jax.devices())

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
