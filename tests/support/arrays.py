"""Seeded test data."""

import jax.numpy as jnp
import numpy as np

HALF_TYPES = ["float16", "bfloat16"]
FUSED_TYPES = [*HALF_TYPES, "float32"]
FLOAT_TYPES = [*FUSED_TYPES, "float64"]


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def with_nans(array, where):
    return np.where(where, np.array(np.nan, array.dtype), array)


class Random:
    def __init__(self, seed=0):
        self._generator = np.random.default_rng(seed)

    def normal(self, shape, dtype="float32", scale=1.0):
        return np.asarray(scale * self._generator.standard_normal(shape)).astype(dtype)

    def uniform(self, shape, low, high, dtype="float32"):
        return np.asarray(self._generator.uniform(low, high, shape)).astype(dtype)

    def integers(self, shape, low, high, dtype="int32"):
        """Both ends are included."""
        return np.asarray(self._generator.integers(low, high, shape, endpoint=True)).astype(dtype)

    def mask(self, shape, dtype="bool", density=0.7):
        """Non-zero entries have either sign, and some have a low byte of zero."""
        values = self._generator.choice([1, -2, 256 if np.dtype(dtype).itemsize > 1 else 2], shape)
        return np.asarray(values * (self._generator.random(shape) < density)).astype(dtype)

    def like(self, array):
        """Other data of the same kind: integers and masks keep their set of values."""
        if is_float(array):
            return self.normal(array.shape, array.dtype)
        return np.asarray(self._generator.choice(array.ravel(), array.shape))
