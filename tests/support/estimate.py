"""Float64 values that carry the variance of the rounding errors an implementation may make.

Every element gets a tolerance of its own, which follows from the types involved. Errors add in
quadrature, since worst-case bounds on long bfloat16 sums would accept anything. An element that no
rounding reaches, such as a hidden key's weight, has to be exact.
"""

import dataclasses

import ml_dtypes
import numpy as np

# A rounding counts at its worst, over twice its standard deviation: chance never gets this far.
MARGIN = 6


def unit_roundoff(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def rounding_error(value, dtype):
    """The most that storing `value` as `dtype` may change it."""
    info = ml_dtypes.finfo(dtype)
    # Types with float32's range may flush subnormals. Squares of less than 1e-150 would vanish.
    floor = info.smallest_normal if info.minexp < -100 else info.smallest_subnormal
    return unit_roundoff(dtype) * np.abs(value) + max(float(floor), 1e-150) * (value != 0)


@dataclasses.dataclass
class Expected:
    """An array as it should come out."""

    value: np.ndarray
    tolerance: np.ndarray | float
    dtype: np.dtype
    has_nans: bool = (
        False  # Otherwise one in `value` is the oracle's own fault, and matches nothing.
    )

    @staticmethod
    def joined(parts, axis):
        """Stacked along `axis`, or added up in their own type if it is None."""
        values, dtype = np.stack([part.value for part in parts]), parts[0].dtype
        tolerances = np.stack([np.broadcast_to(x.tolerance, x.value.shape) for x in parts])
        if axis is not None:
            values, tolerances = (np.moveaxis(x, 0, axis) for x in (values, tolerances))
            return Expected(values, tolerances, dtype, any(part.has_nans for part in parts))
        additions = (len(parts) - 1) * rounding_error(np.abs(values).sum(0), dtype)
        return Expected(values.sum(0), tolerances.sum(0) + additions, dtype)

    def admitting(self, other):
        """With room for the step to `other`, as well as for the errors that it allowed before."""
        with np.errstate(invalid="ignore"):
            step = np.where(other.value == self.value, 0, np.abs(other.value - self.value))
        return Expected(self.value, self.tolerance + step, self.dtype)

    def check(self, actual, label="result"):
        assert (actual.shape, actual.dtype) == (self.value.shape, self.dtype), label
        actual = np.asarray(actual).astype(np.float64)
        tolerance = np.broadcast_to(self.tolerance, actual.shape)
        with np.errstate(invalid="ignore"):
            close = np.isfinite(self.value) & (np.abs(actual - self.value) <= tolerance)
        close |= self.has_nans & np.isnan(self.value) & np.isnan(actual)
        wrong = np.argwhere(~(close | (actual == self.value)))
        examples = [
            f"  at {index}: {actual[index]} for {self.value[index]} +- {tolerance[index]:.2g}"
            for index in map(tuple, wrong[:5].tolist())
        ]
        if examples:
            headline = f"{label}: {len(wrong)} of {actual.size} elements are wrong"
            raise AssertionError("\n".join([headline, *examples]))


def exactly(array):
    return Expected(array.astype(np.float64), 0.0, array.dtype)


class Estimate:
    __array_ufunc__ = None  # Makes `array * estimate` come here.

    def __init__(self, value, variance=0.0):
        self.value, self.variance = np.broadcast_arrays(
            np.asarray(value).astype(np.float64, copy=False), variance
        )

    @staticmethod
    def of(value):
        return value if isinstance(value, Estimate) else Estimate(value)

    def __add__(self, other):
        other = Estimate.of(other)
        return Estimate(self.value + other.value, self.variance + other.variance)

    def __sub__(self, other):
        return self + Estimate.of(other) * -1

    def __mul__(self, other):
        other = Estimate.of(other)
        variance = self.variance * other.value**2 + self.value**2 * other.variance
        return Estimate(self.value * other.value, variance)

    __rmul__ = __mul__

    def noisy(self, error):
        return Estimate(self.value, self.variance + error**2)

    def rounded(self, dtype):
        return self.noisy(rounding_error(self.value, dtype))

    def rearranged(self, function, *arguments):
        """Applies a function that only moves, copies or drops elements."""
        return Estimate(function(self.value, *arguments), function(self.variance, *arguments))

    def where(self, condition):
        return self.rearranged(lambda array: np.where(condition, array, 0))

    def _as_terms(self, count, accumulator):
        """Each of `count` additions rounds a partial sum that holds the term."""
        return self.noisy(count**0.5 * rounding_error(self.value, accumulator))

    def matmul(self, other, accumulator):
        terms = self._as_terms(self.value.shape[-1], accumulator)
        variance = terms.variance @ other.value**2 + self.value**2 @ other.variance
        return Estimate(self.value @ other.value, variance)

    def sum(self, axis, accumulator):
        """Sums over one or more axes, and keeps them."""
        count = np.prod(np.take(self.value.shape, np.asarray(axis, int)))
        terms = self._as_terms(count, accumulator)
        return terms.rearranged(lambda array: array.sum(axis, keepdims=True))

    def gradient_of(self, operand, accumulator):
        """Undoes the broadcasting of `operand`, and takes its type."""
        shape = (1,) * (self.value.ndim - operand.ndim) + operand.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        total = self.sum(axes, accumulator).rearranged(np.reshape, operand.shape)
        return total.stored_as(operand.dtype)

    def stored_as(self, dtype):
        """Ends the computation with a single rounding."""
        dtype, tolerance = np.dtype(dtype), MARGIN * np.sqrt(self.variance)
        if np.issubdtype(dtype, np.integer):
            limits = np.iinfo(dtype)
            saturated = np.clip(self.value, float(limits.min), float(limits.max))
            return Expected(saturated, tolerance + 0.5, dtype)
        return Expected(self.value, tolerance + rounding_error(self.value, dtype), dtype)
