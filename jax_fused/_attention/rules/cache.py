"""Keeps compiled kernels on disk. Whatever goes wrong with a file costs only a compile."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

SWITCH = "JAX_FUSED_CACHE_DIR"
_CHECKSUM_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get(SWITCH):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_fused")


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    # A process may have no home directory, which raises RuntimeError.
    with contextlib.suppress(OSError, RuntimeError):
        stored = (folder() / name).read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(name, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    value = make()
    with contextlib.suppress(OSError, RuntimeError):
        _write(folder() / name, _checksum(name, value) + value)
    return value


def _checksum(name: str, value: bytes) -> bytes:
    return hashlib.sha256(name.encode() + value).digest()


def _write(path: Path, content: bytes) -> None:
    """Renaming is atomic, so no other process reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
