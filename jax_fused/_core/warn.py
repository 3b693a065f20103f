"""Warnings that a process gives only once."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    # Lowering is far from the caller's line, so no stack level would point at it.
    warnings.warn(f"jax_fused: {message}", stacklevel=1)
