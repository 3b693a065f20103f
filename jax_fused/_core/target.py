"""What a program is lowered for: all that the choice of a kernel depends on, beside the problem."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_fused._core import _compat, cudnn, extension

SWITCH = "JAX_FUSED_KERNEL"

# Blackwell's data-centre cards, whose tensor cores have instructions that only cuDNN uses.
_CARDS_FOR_CUDNN = {(10, 0), (10, 3)}
# Each one's compute capability, and its multiprocessors.
CARDS = {
    "A100": ("8.0", 108),
    "A10": ("8.6", 72),
    "L4": ("8.9", 58),
    "L40S": ("8.9", 142),
    "RTX 4090": ("8.9", 128),
    "H100": ("9.0", 132),
    "H200": ("9.0", 132),
    "B200": ("10.0", 148),
    "RTX 5090": ("12.0", 170),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """The defaults are an H100's, which is assumed when there is no GPU to ask."""

    platform: str = "cuda"
    why_no_kernels: str | None = None
    why_not_hopper: str | None = None
    capability: tuple[int, ...] = (9, 0)
    multiprocessors: int = 132
    is_exported: bool = False  # It may then run on any card.
    prefers_cudnn: bool = False
    forces_cudnn: bool = False
    why_no_cudnn: str | None = None  # Only a target that prefers it has looked.

    @property
    def is_gpu(self) -> bool:
        return self.platform == "cuda"


def switch() -> str:
    choice = os.environ.get(SWITCH) or "fastest"
    if choice not in ("fastest", "portable", "cudnn"):
        raise ValueError(f"{SWITCH} must be 'fastest', 'portable' or 'cudnn', got {choice!r}")
    return choice


def of_gpus(devices: Sequence[jax.Device]) -> Target:
    choice = switch()
    forced = f"{SWITCH} is 'portable'" if choice == "portable" else None
    if reason := extension.why_any_unusable(devices):
        target = Target(why_no_kernels=reason)
    else:
        target = Target(why_not_hopper=forced or extension.why_not_hopper(devices))
    cards = set(map(extension.compute_capability, devices))
    if choice == "cudnn" or (choice == "fastest" and cards and cards <= _CARDS_FOR_CUDNN):
        target = dataclasses.replace(
            target,
            prefers_cudnn=True,
            forces_cudnn=choice == "cudnn",
            why_no_cudnn=cudnn.why_unusable(),
        )
    if not devices:
        return target
    return dataclasses.replace(target, capability=min(cards), multiprocessors=devices[0].core_count)


def of_card(name: str) -> Target:
    """A card that need not be here, in a machine that has cuDNN."""
    if not isinstance(name, str) or name not in CARDS:
        raise ValueError(f"card must be one of {', '.join(map(repr, CARDS))}, got {name!r}")
    capability, count = CARDS[name]
    card: Any = SimpleNamespace(device_kind=name, compute_capability=capability, core_count=count)
    return dataclasses.replace(of_gpus([card]), why_no_cudnn=None)


def of_platforms(platforms: Sequence[str]) -> Target:
    names = " or ".join(platform for platform in platforms if platform != "cuda")
    return Target(names, why_no_kernels=f"it needs an NVIDIA GPU, not {names}")


def default_device() -> jax.Device:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def is_cuda(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def of_default_devices() -> Target:
    device = default_device()
    return of_gpus([device]) if is_cuda(device) else of_platforms([device.platform])


def prefers_cudnn() -> bool:
    """Whether the default devices do."""
    return _prefers_cudnn(default_device(), switch())


@functools.cache
def _prefers_cudnn(device: jax.Device, choice: str) -> bool:
    return is_cuda(device) and of_gpus([device]).prefers_cudnn


def of_lowering(ctx: mlir.LoweringRuleContext, cuda: bool) -> Target:
    if cuda:
        context = ctx.module_context
        is_exported = context.lowering_parameters.for_export
        return dataclasses.replace(of_gpus(_cuda_devices(context)), is_exported=is_exported)
    return of_platforms(ctx.platforms or ctx.module_context.platforms)


def _cuda_devices(context: mlir.ModuleContext) -> list[jax.Device]:
    """The GPUs that the program runs on, or others of their kind. Empty if there is none to ask."""
    where = context.axis_context
    mesh = getattr(where, "mesh", None)
    if isinstance(mesh, jax.sharding.Mesh):
        devices = list(mesh.devices.flat)
    elif assignment := getattr(where, "device_assignment", None):
        devices = list(assignment)
    else:
        devices = list(context.backend.devices()) if context.backend is not None else []
        if card := getattr(mesh, "abstract_device", None):
            devices = [device for device in devices if device.device_kind == card.device_kind]
    return [device for device in devices if device.platform == "gpu"]


def ask_for_devices_if_mixed(primitive: Primitive) -> None:
    """Only on a machine with several kinds of GPU does it matter which ones a program runs on."""
    # Before the backends start, no array can have been put on any device but the default one.
    if _compat.backends_have_started() and _has_mixed_devices():
        _compat.require_devices(primitive)


@functools.cache
def _has_mixed_devices() -> bool:
    return len({device.device_kind for device in jax.local_devices()}) > 1
