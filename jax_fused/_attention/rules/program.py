"""Compiles an instance, and packs it as the `program` attribute of its call.

A program is JSON, compressed and in base 64. It has the instance and its compiled images, so XLA's
cache and an exported function hold all that they need. An image fits only the headers that it was
compiled with, as those lay out its parameters. With other headers, on a card that no image
serves, or under a driver too old for it, the instance is compiled again when the program is loaded.
"""

import base64
import functools
import hashlib
import json
import re
import zlib
from typing import Any, NamedTuple

from jax_fused._attention.rules import cache, nvrtc, source
from jax_fused._attention.rules.instance import Instance
from jax_fused._core import extension
from jax_fused._core.target import Target

# This covers the JSON, and the layout that launch.py gives the operands.
VERSION = 1
_FLAGS = ("-std=c++17", "-default-device", "--device-int128")


class Build(NamedTuple):
    architecture: str
    adds_vectors: bool  # as in ffi/kernels/attention/backward/workspace.cuh

    def serves(self, capability: tuple[int, ...]) -> bool:
        kind, _, number = self.architecture.partition("_")
        return extension.runs_on(f"{number}-{'real' if kind == 'sm' else 'virtual'}", capability)


class Image(NamedTuple):
    """ffi/rule_support.cc reads these fields."""

    code: bytes
    name: str
    shared_bytes: int
    parameter_bytes: int


@functools.cache
def _headers() -> dict[str, str]:
    headers: dict[str, str] = extension.module().kernel_headers()
    return headers


@functools.cache
def fingerprint() -> str:
    return hashlib.sha256(json.dumps(_headers(), sort_keys=True).encode()).hexdigest()


def compile_instance(instance: Instance, build: Build, *flags: str) -> nvrtc.Compiled:
    names = source.kernel_name(instance), source.SIZES
    return nvrtc.compile_source(
        source.source(instance), _headers(), names, [*flags, *_flags(build)]
    )


def _flags(build: Build) -> list[str]:
    return [*_FLAGS, f"-DJF_ADDS_VECTORS={build.adds_vectors:d}", f"-arch={build.architecture}"]


def _stored_image(instance: Instance, build: Build) -> dict[str, Any]:
    def make() -> bytes:
        code, (name, sizes), _ = compile_instance(instance, build)
        shared, parameter = map(int, re.findall(r"Li(\d+)E", sizes))
        image = Image(code, name, shared, parameter)._asdict()
        return json.dumps(image | {"code": base64.b64encode(code).decode()}).encode()

    key = json.dumps([source.source(instance), fingerprint(), nvrtc.version(), _flags(build)])
    stored: dict[str, Any] = json.loads(cache.cached(key, make))
    return stored


def _adds_vectors(instance: Instance, capability: tuple[int, ...]) -> bool:
    if instance.family in ("short", "map"):
        return False
    if instance.family == "hopper" or not instance.is_backward:
        return instance.is_backward
    return extension.built_for(capability) >= (9, 0)


def build_for(instance: Instance, capability: tuple[int, ...]) -> Build:
    adds_vectors = _adds_vectors(instance, capability)
    if instance.family == "hopper":
        return Build("sm_90a", adds_vectors)
    number = 10 * capability[0] + capability[1]
    known = max(own for own in nvrtc.architectures() if own <= number)
    return Build(f"{'sm' if known == number else 'compute'}_{known}", adds_vectors)


def attributes(instance: Instance, target: Target) -> dict[str, str]:
    builds = [build_for(instance, target.capability)]
    if target.is_exported and instance.family != "hopper":
        builds.append(Build("compute_80", False))
        builds += [Build("compute_90", True)] * _adds_vectors(instance, (9, 0))
    return dict(_attributes(instance, tuple(builds)))


@functools.lru_cache(maxsize=256)
def _attributes(instance: Instance, builds: tuple[Build, ...]) -> dict[str, str]:
    program = {
        "version": VERSION,
        "instance": instance.to_json(),
        "fingerprint": fingerprint(),
        "nvrtc": nvrtc.version(),
        "images": [[*build, _stored_image(instance, build)] for build in builds],
    }
    text = base64.b64encode(zlib.compress(json.dumps(program).encode()))
    return {"program": text.decode(), "digest": hashlib.sha256(text).hexdigest()}


def _driver_loads(architecture: str, major: int, minor: int) -> bool:
    return extension.driver_loads(1000 * major + 10 * minor, is_ptx="compute" in architecture)


def resolve(text: str, capability: tuple[int, ...]) -> Image:
    """The image of a program for a card. The handlers call this as XLA loads the program."""
    program = json.loads(zlib.decompress(base64.b64decode(text)))
    if program["version"] > VERSION:
        raise ValueError("the program was made by a later release: upgrade jax_fused")
    instance = Instance.from_json(program["instance"])
    fitting = (
        image
        for architecture, adds_vectors, image in program["images"]
        if program["fingerprint"] == fingerprint()
        and adds_vectors == _adds_vectors(instance, capability)
        and Build(architecture, adds_vectors).serves(capability)
        and _driver_loads(architecture, *program["nvrtc"])
    )
    stored = next(fitting, None) or _stored_image(instance, build_for(instance, capability))
    return Image(**stored | {"code": base64.b64decode(stored["code"])})


if extension.why_unusable(None) is None:
    extension.module().set_program_resolver(resolve)
