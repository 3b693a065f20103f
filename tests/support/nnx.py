"""Flax's NNX, or None: it fails to import on some releases of JAX where Linen works."""

import re

import pytest

try:
    from flax import nnx

    WHY_NO_NNX = ""
except ImportError as error:
    nnx, WHY_NO_NNX = None, f"NNX can't be imported: {error}"

needs_nnx = pytest.mark.skipif(nnx is None, reason=WHY_NO_NNX)


def can_run(sample):
    """Whether NNX is there, if this sample of the manual uses it."""
    return nnx is not None or not re.search(r"\bnnx\b", sample)
