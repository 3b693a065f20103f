"""Keys that are equal where options are, for JAX's caches."""

import hashlib
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jax_fused._core import checks


def of_array(array: Any) -> Hashable:
    """One whose entries can't be read counts by its address, so the caller must keep it alive."""
    if checks.is_traced(array) or not getattr(array, "is_fully_addressable", True):
        return id(array)
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    entries = np.asarray(jax.random.key_data(array) if is_key else array)
    return str(array.dtype), entries.shape, hashlib.sha256(entries.tobytes()).digest()


def is_ready_made(option: Any) -> bool:
    """Only this package's own rules are sure to depend on nothing but their closures."""
    return isinstance(option, types.FunctionType) and str(option.__module__).startswith(
        "jax_fused.mods"
    )


def of_option(option: Any) -> Hashable:
    if isinstance(option, jax.Array | np.ndarray):
        return of_array(option)
    if isinstance(option, tuple | list):
        return tuple(map(of_option, option))
    if is_ready_made(option):
        return option.__code__, of_option([cell.cell_contents for cell in option.__closure__ or ()])
    return option if isinstance(option, Hashable) else id(option)
