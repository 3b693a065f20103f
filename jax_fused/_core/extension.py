"""Loads the CUDA extension, registers its handlers, and says where they can't run."""

import dataclasses
import importlib
import re
from collections.abc import Sequence
from types import ModuleType

import jax
import jaxlib

from jax_fused._core.warn import warn_once

# Some kernels take over 4 KB of parameters, which drivers allow from release 530 on.
OLDEST_DRIVER = 12010
# NVIDIA promises no binary compatibility between these Jetson chips and any other.
_TEGRAS = {(8, 7), (10, 1), (11, 0)}


@dataclasses.dataclass(frozen=True)
class BuildInfo:
    architectures: tuple[str, ...]  # as CMake spells them: "80-real", "90-virtual", "90"
    jaxlib_version: str
    cuda_version: str


def warn_of_plain_jax(reason: str) -> None:
    warn_once(f"running plain JAX in place of the CUDA kernels. {reason}")


def _import_extension() -> ModuleType | ImportError:
    try:
        return importlib.import_module("jax_fused._ffi")
    except ImportError as error:
        return error


_extension = _import_extension()


def module() -> ModuleType:
    """The extension. Only for code that runs where `why_unusable` has found no fault."""
    if isinstance(_extension, ImportError):
        raise _extension
    return _extension


def build_info() -> BuildInfo | None:
    """What the extension was built for, or None if there is none."""
    if isinstance(_extension, ImportError):
        return None
    return BuildInfo(
        tuple(_extension.architectures.split(",")),
        _extension.jaxlib_version,
        _cuda_release(_extension.runtime_version),
    )


def _cuda_release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def compute_capability(device: jax.Device) -> tuple[int, ...]:
    return _numbers(device.compute_capability)


def runs_on(architecture: str, capability: tuple[int, ...]) -> bool:
    number, _, kind = architecture.partition("-")
    built = divmod(_numbers(number)[0], 10)
    # Ordinary PTX serves every later card.
    if number.isdigit() and kind != "real":
        return built <= capability
    # A target such as 90a serves one chip.
    if number.endswith("a") or _TEGRAS & {built, capability}:
        return built == capability
    # Machine code, and a family's target such as 100f, serve later minor versions.
    return built[0] == capability[0] and built <= capability


def built_for(capability: tuple[int, ...]) -> tuple[int, ...]:
    """The architecture whose code a card runs, of those that the extension has."""
    usable = [own for own in module().architectures.split(",") if runs_on(own, capability)]
    return max((divmod(_numbers(own)[0], 10) for own in usable), default=capability)


def why_unusable(device: jax.Device | None) -> str | None:
    """Why the kernels can't run on a CUDA device (or, given None, on any), and what would help."""
    if isinstance(_extension, ModuleNotFoundError):
        return (
            "This install has no CUDA extension: reinstall jax_fused on Linux, "
            "without JAX_FUSED_PURE_PYTHON."
        )
    if isinstance(_extension, ImportError):
        return f"The CUDA extension failed to load ({_extension}): reinstall jax_fused."
    if _numbers(jaxlib.__version__) < _numbers(_extension.jaxlib_version):
        return (
            f"The kernels were built with the headers of jaxlib {_extension.jaxlib_version}, but "
            f"jaxlib {jaxlib.__version__} is installed: pip install "
            f"'jax>={_extension.jaxlib_version}'."
        )
    if device is None:
        return None
    capability = compute_capability(device)
    if not any(runs_on(built, capability) for built in _extension.architectures.split(",")):
        number = "".join(map(str, capability))
        remedy = (
            "they need sm_80 or newer"
            if capability < (8, 0)
            else f"rebuild with JAX_FUSED_ARCHITECTURES={number}"
        )
        return (
            f"The kernels were built for {_extension.architectures}, and {device.device_kind} "
            f"is sm_{number}: {remedy}."
        )
    return _why_driver_is_too_old(capability)


def driver_loads(version: int, *, is_ptx: bool = False) -> bool:
    """Whether the driver takes what a compiler of `version`, such as 12090 for CUDA 12.9, made."""
    driver: int = module().driver_version()
    # No driver at all means compiling ahead of time, for another machine. A driver takes all the
    # machine code of its major version, but no PTX that is newer than itself.
    return driver == 0 or driver >= (version if is_ptx else _oldest_driver(version))


def _oldest_driver(version: int) -> int:
    return max(version - version % 1000, OLDEST_DRIVER)


def _why_driver_is_too_old(capability: tuple[int, ...]) -> str | None:
    version, architectures = module().runtime_version, module().architectures.split(",")
    machine_code = [own.partition("-")[0] for own in architectures if not own.endswith("-virtual")]
    is_ptx = not any(runs_on(f"{own}-real", capability) for own in machine_code)
    if driver_loads(version, is_ptx=is_ptx):
        return None
    found = f"The NVIDIA driver supports CUDA {_cuda_release(module().driver_version())}"
    if driver_loads(version):
        number = "".join(map(str, capability))
        return (
            f"{found}, and on sm_{number} it has to compile the kernels' PTX, which is of CUDA "
            f"{_cuda_release(version)}: upgrade the driver, or rebuild with "
            f"JAX_FUSED_ARCHITECTURES={number}."
        )
    other = ", or install the wheel that `python3 run.py wheel` builds" * driver_loads(12000)
    needed = _cuda_release(_oldest_driver(version))
    return f"{found}, and the kernels need CUDA {needed}: upgrade the driver{other}."


def why_any_unusable(devices: Sequence[jax.Device]) -> str | None:
    return why_unusable(None) or next(filter(None, map(why_unusable, devices)), None)


def why_not_hopper(devices: Sequence[jax.Device]) -> str | None:
    """Why the Hopper kernels can't run, where the others can."""
    for device in devices:
        if compute_capability(device) != (9, 0):
            return f"the Hopper kernel needs sm_90, not {device.device_kind}"
    if (
        isinstance(_extension, ImportError)
        or "jax_fused_hopper_backward" not in _extension.handlers
    ):
        return "the Hopper kernel was not built, as JAX_FUSED_ARCHITECTURES left out 90"
    return None


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this package's kernels."""
    names = () if isinstance(_extension, ImportError) else _extension.handlers
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]


def _register() -> None:
    if isinstance(_extension, ImportError):
        return
    if reason := why_unusable(None):
        # A handler newer than XLA would stop every JAX backend from starting.
        warn_of_plain_jax(reason)
        return
    for name, handler in _extension.handlers.items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")


_register()
