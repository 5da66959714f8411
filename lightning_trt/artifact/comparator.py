"""Measure how far an array is from its expected value, and define the tolerance of every check.

Outputs whose rows may be reordered are compared by `matching` instead.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from lightning_trt.artifact.arrays import Array


@dataclass(frozen=True)
class Tolerance:
    # The allowed fraction of a scale, which each check chooses.
    relative: float
    # The allowed multiple of the error that quantization or rounding is measured to cause.
    noise_factor: float = 0.0
    # The allowed number of elements that differ because a tie was broken the other way.
    tie_count: int = 0

    def compute_limit(self, scale: float = 1.0, noise: float = 0.0, count: float = 1) -> float:
        """Return the largest acceptable error of an output with `count` elements."""
        return self.relative * scale + self.noise_factor * noise + self.tie_count / count


# Each comment names the arrays that are compared, the error statistic, and its scale.
# Two runs of torch code, which a GPU may sum in another order: each error, to the magnitude.
REPEATED_RUN = Tolerance(1e-5)
# A result with and without FP16 rounding: the RMSE, to the variation. Among many channels, some
# have little noise by chance.
FP16_RESULT = Tolerance(0.02, noise_factor=1)
FP16_CHANNEL = Tolerance(0.1, noise_factor=5)
# Fixed-shape post-processing and torchvision's: the matching error.
DETECTIONS = Tolerance(0.02, tie_count=1)
# A graph and the simulation: the RMSE, to the variation, or else the mismatch fraction. Two correct
# runtimes differ by up to about the quantization noise, plus FP16's rounding error.
FLOAT_OUTPUT = Tolerance(0.03, noise_factor=2)
DISCRETE_OUTPUT = Tolerance(0.1, noise_factor=2, tie_count=3)
# A layer and its simulation on the same quantized inputs: the RMSE, to the RMS.
LAYER = Tolerance(0.03)
# An engine and a reference file: the RMSE, to the variation, or else the mismatch fraction.
REFERENCE = Tolerance(0.05, noise_factor=2)
# A one-layer FP16 engine and NumPy: the maximum error, to the standard deviation.
KNOWN_ANSWER = Tolerance(0.02)
# A sample alone and in a batch, which FP32 kernels sum in another order: the maximum error, to the
# absolute maximum.
BATCH_INVARIANCE = Tolerance(1e-3)


@dataclass(frozen=True)
class ElementErrors:
    rmse: float
    max_error: float
    mismatch_fraction: float


def compare_arrays(actual: Array, expected: Array) -> ElementErrors:
    """Compare by element. A wrong shape, a NaN or an unequal infinity is an infinite error."""
    if actual.shape != expected.shape:
        return ElementErrors(inf, inf, inf)
    is_unequal = actual != expected
    dtype = np.result_type(actual.dtype, expected.dtype, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.where(is_unequal, np.abs(np.subtract(actual, expected, dtype=dtype)), 0)
    errors[np.isnan(errors)] = inf
    fraction = int(np.count_nonzero(is_unequal)) / max(errors.size, 1)
    return ElementErrors(float(compute_rms(errors)), float(errors.max(initial=0)), fraction)


def compute_rms(values: Array, channel_axis: int | None = None) -> Any:
    """Return the root mean square of `values`, or of each channel. It is 0 if they are empty."""
    axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
    return np.sqrt(np.square(values, dtype=float).mean(axes)) if values.size else 0.0
