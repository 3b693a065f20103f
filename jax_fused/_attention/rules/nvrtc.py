"""NVIDIA's run-time compiler, which comes with JAX's CUDA wheels and needs no GPU."""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax_fused._core import extension

_FOLDERS = {13: "cu13/lib", 12: "cuda_nvrtc/lib"}  # within the package `nvidia`
_OLDEST = (12, 4)  # The kernels' headers need its `__maxnreg__`.


class Compiled(NamedTuple):
    code: bytes  # a cubin for an architecture "sm_...", and PTX for "compute_..."
    names: list[str]  # mangled
    log: str


def _candidates() -> Iterator[Path]:
    """The driver, not the extension's own CUDA, limits the version. JAX's wheels come first."""
    wheels = importlib.util.find_spec("nvidia")
    roots = list(wheels.submodule_search_locations or ()) if wheels else []
    majors = [major for major in _FOLDERS if extension.driver_loads(1000 * major)]
    for major in majors:
        yield from (Path(root, _FOLDERS[major], f"libnvrtc.so.{major}") for root in roots)
    yield from (Path(f"libnvrtc.so.{major}") for major in majors)


@functools.cache
def _library() -> ctypes.CDLL | None:
    for path in _candidates():
        with contextlib.suppress(OSError):
            # NVRTC opens its other half by name, which the loader wouldn't find in a wheel.
            for builtins in (
                path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ()
            ):
                ctypes.CDLL(str(builtins))
            if _version_of(library := ctypes.CDLL(str(path))) >= _OLDEST:
                return library
    return None


def why_missing() -> str | None:
    if _library() is None:
        package = "nvidia-cuda-nvrtc" if extension.driver_loads(13000) else "nvidia-cuda-nvrtc-cu12"
        return (
            "the kernels for rules, key_indices and quantized are compiled by NVRTC "
            f"{_OLDEST[0]}.{_OLDEST[1]} or newer, which was not found: "
            f"pip install --upgrade {package}"
        )
    return None


def _loaded() -> ctypes.CDLL:
    library = _library()
    if library is None:
        raise RuntimeError(why_missing())
    return library


def _call(name: str, *arguments: Any) -> None:
    library = _loaded()
    if status := getattr(library, f"nvrtc{name}")(*arguments):
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"nvrtc{name} failed: {library.nvrtcGetErrorString(status).decode()}")


def _version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def version() -> tuple[int, int]:
    return _version_of(_loaded())


def architectures() -> list[int]:
    """Those that it has machine code for, such as 80."""
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _call("GetSupportedArchs", numbers)
    return list(numbers)


def compile_source(
    source: str, headers: Mapping[str, str], names: Sequence[str], flags: Sequence[str]
) -> Compiled:
    """`names` are the C++ expressions to instantiate. The last flag is the architecture."""
    program = ctypes.c_void_p()
    included = len(headers), _strings([*headers.values()]), _strings([*headers])
    _call("CreateProgram", ctypes.byref(program), source.encode(), b"rule.cu", *included)
    try:
        for name in names:
            _call("AddNameExpression", program, name.encode())
        try:
            _call("CompileProgram", program, len(flags), _strings(flags))
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{_log(program)}") from None
        code = _output(program, "PTX" if "compute_" in flags[-1] else "CUBIN")
        return Compiled(code, [_mangled(program, name) for name in names], _log(program))
    finally:
        _call("DestroyProgram", ctypes.byref(program))


def _strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"Get{kind}", program, buffer)
    return buffer.raw


def _log(program: ctypes.c_void_p) -> str:
    return _output(program, "ProgramLog").rstrip(b"\0").decode()


def _mangled(program: ctypes.c_void_p, name: str) -> str:
    mangled = ctypes.c_char_p()
    _call("GetLoweredName", program, name.encode(), ctypes.byref(mangled))
    return (mangled.value or b"").decode()
