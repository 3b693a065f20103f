#!/usr/bin/env python3
"""Builds jax_fused into a private environment under build/, then runs a command there.

usage: python3 run.py COMMAND [ARGUMENT ...]

  train      train a small language model (examples/train_lm.py)
  generate   stream text from GPT-2 through a paged cache (examples/generate.py)
  test       run the tests (pytest)
  check      check the installation (python -m jax_fused)
  benchmark  time the kernels on a GPU (python -m benchmarks)
  python     run the environment's Python

The arguments go to the command. Only what changed since the last run is built again.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (this file is where an old Python is told so)
    sys.exit(f"run.py: jax_fused needs Python 3.11 or newer; this is {sys.version.split()[0]}.")

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tomllib
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent
WORK = ROOT / "build" / sys.implementation.cache_tag
# Two environments, because we build against the oldest jaxlib and run on the newest.
TOOLS = WORK / "tools"
RUNTIME = WORK / "runtime"
WHEELS = WORK / "wheel"

COMMANDS = {
    "train": [str(ROOT / "examples" / "train_lm.py")],
    "generate": [str(ROOT / "examples" / "generate.py")],
    "test": ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=8"],
    "check": ["-m", "jax_fused"],
    "benchmark": ["-m", "benchmarks"],
    "python": [],
}
PURE_PYTHON_HINT = "To go without the kernels, set JAX_FUSED_PURE_PYTHON=1."


class SetupError(Exception):
    """Something that the user has to mend before the environment can be built."""


def say(message: str) -> None:
    print(f"run.py: {message}", file=sys.stderr, flush=True)


def call(purpose: str, *command: str | Path) -> None:
    """Runs a step of the setup. Its output goes to stderr: stdout belongs to the user's command."""
    path = f"{TOOLS / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    step = subprocess.run(command, cwd=ROOT, env={**os.environ, "PATH": path}, stdout=sys.stderr)
    if step.returncode:
        raise SetupError(f"could not {purpose}; the reason is above.")


def pip_install(environment: Path, *arguments: str | Path) -> None:
    python = str(environment / "bin" / "python")
    if (environment / "bin" / "pip").exists():
        pip = [python, "-m", "pip"]
    else:
        pip = [sys.executable, "-m", "pip", "--python", python]
    options = ["--quiet", "--disable-pip-version-check"]
    call("install packages", *pip, "install", *options, *arguments)


def create_environment(environment: Path) -> None:
    # Debian and Ubuntu ship ensurepip apart from Python; a pip outside the environment will do.
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    if not has_ensurepip and importlib.util.find_spec("pip") is None:
        raise SetupError(
            "this Python has neither ensurepip nor pip. On Debian and Ubuntu: "
            f"apt install python{sysconfig.get_python_version()}-venv"
        )
    venv.create(environment, clear=True, symlinks=True, with_pip=has_ensurepip)


def when_changed(stamp: Path, inputs: object, action: Callable[[], object]) -> None:
    """Runs `action` unless it last ran to its end with the same `inputs`."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    stamp.unlink(missing_ok=True)
    action()
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text(digest)


def builds_kernels() -> bool:
    """The condition of the override in pyproject.toml."""
    switch = os.environ.get("JAX_FUSED_PURE_PYTHON", "")
    if switch not in ("", "0", "1"):
        raise SetupError(f"JAX_FUSED_PURE_PYTHON must be 0 or 1, not {switch!r}.")
    return sys.platform == "linux" and switch != "1"


def require_compiler_and_headers() -> None:
    if not (os.environ.get("CXX") or shutil.which("c++") or shutil.which("g++")):
        raise SetupError(
            f"found no C++ compiler. On Debian and Ubuntu: apt install g++. {PURE_PYTHON_HINT}"
        )
    header = Path(sysconfig.get_path("include")) / "Python.h"
    if not header.exists():
        raise SetupError(
            f"this Python has no C headers ({header} is missing). On Debian and Ubuntu: apt "
            f"install python{sysconfig.get_python_version()}-dev; on Fedora: dnf install "
            f"python3-devel. {PURE_PYTHON_HINT}"
        )


def choose_jax_cuda_extra() -> str | None:
    """Asks the NVIDIA driver which of JAX's CUDA builds can run here, if any."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, device, major, minor = (ctypes.c_int() for _ in range(4))
    capability_major, capability_minor = 75, 76  # Values of CUdevice_attribute.
    if status := (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), capability_major, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), capability_minor, device)
    ):
        say(f"the NVIDIA driver offers no GPU (CUDA error {status}), so JAX will use the CPU.")
        return None

    cuda = version.value // 1000
    if cuda >= 13 and (major.value, minor.value) >= (7, 5):
        return "cuda13"
    found = f"a driver for CUDA {cuda} and compute capability {major.value}.{minor.value}"
    needed = "The kernels need CUDA 13 (driver 580 or newer) and compute capability 8.0 or more"
    if cuda >= 12:
        say(f"found {found}. {needed}, so this GPU will run plain JAX, from jax[cuda12].")
        return "cuda12"
    say(f"found {found}. {needed}, and JAX needs CUDA 12, so it will use the CPU.")
    return None


def call_build_backend(purpose: str, statement: str) -> None:
    imports = "import pathlib; import scikit_build_core.build as backend"
    call(purpose, TOOLS / "bin" / "python", "-c", f"{imports}; {statement}")


def install_build_tools() -> None:
    """Does what pip's build isolation does, in a folder that stays, so that objects stay fresh."""
    say("installing the build tools")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    pip_install(TOOLS, *project["build-system"]["requires"])
    requirements = TOOLS / "requirements.txt"
    call_build_backend(
        "list the build requirements",
        f"pathlib.Path({str(requirements)!r})"
        ".write_text('\\n'.join(backend.get_requires_for_build_editable()))",
    )
    if requirements.read_text():
        pip_install(TOOLS, "--requirement", requirements)


def build_wheel() -> None:
    """An editable wheel: it joins the checkout's Python files to the built kernels."""
    say("building the kernels" if builds_kernels() else "building without the kernels")
    shutil.rmtree(WHEELS, ignore_errors=True)
    settings = {"build-dir": str(WORK / "cmake")}
    call_build_backend("build jax_fused", f"backend.build_editable({str(WHEELS)!r}, {settings!r})")


def describe_build_inputs() -> object:
    compiled = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt"]
    compiled += sorted([*ROOT.glob("cmake/*"), *ROOT.glob("ffi/**/*")])
    return (
        [(file, file.read_bytes()) for file in compiled if file.is_file()],
        sorted(ROOT.glob("jax_fused/**/*.py")),  # The wheel lists their names, not their contents.
        builds_kernels(),
        os.environ.get("JAX_FUSED_ARCHITECTURES"),
    )


def start_afresh() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    create_environment(TOOLS)


def prepare_runtime(project: bytes, wheel: Path) -> None:
    extra = choose_jax_cuda_extra()
    # JAX's builds for CUDA 12 and 13 overwrite each other's files, so a change starts anew.
    other = {"cuda12": "cuda13", "cuda13": "cuda12"}.get(extra or "")
    if other and any(RUNTIME.glob(f"lib/*/site-packages/jax_{other}_plugin")):
        shutil.rmtree(RUNTIME)
    when_changed(RUNTIME / "created.stamp", None, lambda: create_environment(RUNTIME))

    def install_dependencies() -> None:
        jax = f"jax[{extra}]" if extra else "jax"
        say(f"installing {jax}, Flax and the test tools")
        pip_install(RUNTIME, f"{wheel}[test]", jax)

    when_changed(
        RUNTIME / "package.stamp",
        hashlib.sha256(wheel.read_bytes()).digest(),
        lambda: pip_install(RUNTIME, "--force-reinstall", "--no-deps", wheel),
    )
    when_changed(RUNTIME / "dependencies.stamp", (project, extra), install_dependencies)


def prepare() -> None:
    if builds_kernels():
        require_compiler_and_headers()
    project = (ROOT / "pyproject.toml").read_bytes()
    # Environments and CMake's cache hold absolute paths, so neither survives a move.
    when_changed(WORK / "place.stamp", (ROOT, sys.base_prefix), start_afresh)
    when_changed(TOOLS / "tools.stamp", (project, builds_kernels()), install_build_tools)
    when_changed(WHEELS / "sources.stamp", describe_build_inputs(), build_wheel)
    (wheel,) = WHEELS.glob("*.whl")
    prepare_runtime(project, wheel)


def main(arguments: list[str]) -> None:
    if arguments in (["-h"], ["--help"]):
        print(__doc__)
        return
    if not arguments or arguments[0] not in COMMANDS:
        came = f"there is no command {arguments[0]!r}" if arguments else "give a command"
        sys.exit(f"run.py: {came}.\n\n{__doc__}")

    WORK.parent.mkdir(exist_ok=True)
    with open(f"{WORK}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second run waits for the first one's build.
        try:
            prepare()
        except SetupError as error:
            sys.exit(f"run.py: {error}")

    if arguments[0] == "test":
        os.chdir(ROOT)  # pytest looks for the tests in the current folder.
    python = str(RUNTIME / "bin" / "python")
    os.execv(python, [python, *COMMANDS[arguments[0]], *arguments[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
