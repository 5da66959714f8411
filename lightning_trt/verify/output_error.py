"""Measure the error of a graph's outputs, and decide whether rounding explains it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_trt.artifact import arrays, comparator, matching
from lightning_trt.artifact.arrays import Array, Tensor
from lightning_trt.artifact.comparator import DISCRETE_OUTPUT, FLOAT_OUTPUT, compare_arrays
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.matching import MatchResult

# The smallest variation, relative to the output's magnitude, that FP32 resolves after a few layers.
_MIN_RELATIVE_VARIATION = 1e-4
# From this many elements, the standard deviation of one call's output is within about 5%.
_MIN_VARIATION_ELEMENT_COUNT = 256


@dataclass(frozen=True)
class ErrorStatistics:
    """The errors of one output of one call: RMS values, or mismatch fractions if `is_discrete`."""

    # Between the graph and the simulation, the simulation and float, and the graph and float.
    error: float
    noise: float
    float_error: float
    # The standard deviation of the output across samples, and the number of those samples.
    variation: float
    sample_count: int
    element_count: int
    is_discrete: bool = False
    # For outputs whose rows are matched: the match with the simulation, and that with float.
    matches: tuple[MatchResult, MatchResult] | None = None


def measure_errors(
    partition: Partition,
    actual: Sequence[Tensor],
    simulated: Sequence[Tensor],
    expected: Sequence[Tensor],
    is_real: bool = True,
) -> list[ErrorStatistics]:
    """Compare each output of `partition`. The outputs of one NMS share their statistics."""
    results = {}
    errors = {}
    for spec, *tensors in zip(partition.outputs, actual, simulated, expected, strict=True):
        results[spec.name] = list(map(arrays.to_numpy, tensors))
        # Variation is measured along axis 0.
        axis = partition.find_batch_axis(spec) if spec.ragged_axis is None else None
        moved = [
            np.moveaxis(x, axis, 0) if axis and axis < x.ndim else x for x in results[spec.name]
        ]
        errors[spec.name] = _measure_output(moved, spec.ragged_axis, is_real)
    for nms in partition.nms_outputs:
        if not any(math.isinf(errors[name].error) for name in nms.names):
            tables = [nms.build_tables({n: results[n][i] for n in nms.names}) for i in range(3)]
            # One unmatched box uses up all the ties that a discrete output is allowed.
            statistics = _match_rows(matching.match_boxes, tables, DISCRETE_OUTPUT.tie_count)
            errors |= dict.fromkeys(nms.names, statistics)
    return list(errors.values())


def _measure_output(results: list[Array], ragged: int | None, is_real: bool) -> ErrorStatistics:
    """Compare `results` by element, or by matching rows along the data-dependent `ragged` axis."""
    if ragged is not None and len({x.ndim for x in results}) == 1:
        rows = [np.moveaxis(x, ragged, 0).astype(float) for x in results]
        is_comparable = np.isfinite(rows[0]).all() or not np.isfinite(rows[2]).all()
        if is_comparable and len({x.shape[1:] for x in rows}) == 1:
            width = math.prod(rows[0].shape[1:])
            tables = [[np.nan_to_num(x, posinf=0, neginf=0).reshape(len(x), width)] for x in rows]
            # Each row is matched in both directions, so it has half the weight.
            return _match_rows(matching.match_points, tables, 0.5)
    return _compare_elements(results, is_real)


def _compare_elements(results: list[Array], is_real: bool) -> ErrorStatistics:
    """Compare the `results` of the graph, the simulation and float, where the last two are finite.

    Unless the input `is_real` data, the output's magnitude is used as its variation.
    """
    actual, simulated, expected = results
    if not actual.shape == simulated.shape == expected.shape:
        return ErrorStatistics(math.inf, 0.0, math.inf, 1.0, 0, 1)
    count = max(expected.size, 1)
    if not arrays.is_floating(expected.dtype.name):
        fractions = (compare_arrays(*pair).mismatch_fraction for pair in _list_pairs(results))
        error, noise, float_error = fractions
        return ErrorStatistics(error, noise, float_error, 1.0, 0, count, is_discrete=True)
    is_compared = np.isfinite(simulated) & np.isfinite(expected)
    masked = [np.where(is_compared, x, np.float32(0)) for x in results]
    error, noise, float_error = (compare_arrays(*pair).rmse for pair in _list_pairs(masked))
    if np.isnan(expected).any():  # The graph may propagate a NaN further, but must not drop it.
        drops_nan = (np.isnan(expected) & np.isfinite(actual)).any()
        patched = np.where(np.isfinite(actual), masked[0], masked[1])
        error = float_error = math.inf if drops_nan else compare_arrays(patched, masked[1]).rmse
    values = masked[2]
    sample_count = len(values) if is_real and count > 1 else 0
    # A single sample has no variation across the batch, so its other axes are used.
    axes = [axis for axis, size in enumerate(values.shape) if is_real and size > 1 and count > 1]
    axes = [0] if sample_count > 1 else axes
    std = math.sqrt(min((values.var(axis, float, ddof=1).mean() for axis in axes), default=0))
    magnitude = float(comparator.compute_rms(values))
    variation = max(std, _MIN_RELATIVE_VARIATION * magnitude) if std else magnitude
    return ErrorStatistics(error, noise, float_error, variation, sample_count if std else 0, count)


def _list_pairs(results: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return the pairs of `results` that give `error`, `noise` and `float_error`."""
    actual, simulated, expected = results
    return [(actual, simulated), (simulated, expected), (actual, expected)]


def _match_rows(
    match: Callable[[Array, Array], matching.RowMatches], tables: Sequence[Any], row_weight: float
) -> ErrorStatistics:
    """Match the `tables` of graph, simulation and float. A row counts as `row_weight` elements."""
    matches = [matching.match_symmetrically(match, *pair) for pair in _list_pairs(tables)]
    error, noise, float_error = (result.error for result in matches)
    count = round(row_weight * (matches[0].effective_row_count + 2))
    return ErrorStatistics(error, noise, float_error, 1.0, 0, count, True, (matches[0], matches[2]))


def pool_variation(errors: Sequence[ErrorStatistics]) -> float:
    """Return the variation of one output over calls, preferring calls with several samples."""
    batched = [item for item in errors if item.sample_count > 1] or errors
    squares = sum(item.variation**2 * item.element_count for item in batched)
    return math.sqrt(squares / sum(item.element_count for item in batched)) or 1e-30


def compute_worst_error(errors: Sequence[ErrorStatistics], values: Sequence[float]) -> float:
    """Return the largest of `values`, one RMS error for each call, relative to its variation.

    A call with too few elements to estimate its own variation uses that of all `errors`.
    """
    pooled_variation = pool_variation(errors)
    has_batches = any(item.sample_count > 1 for item in errors)

    def get_variation(item: ErrorStatistics) -> float:
        is_comparable = item.sample_count > 1 or not has_batches
        is_reliable = is_comparable and item.element_count >= _MIN_VARIATION_ELEMENT_COUNT
        return item.variation if is_reliable and item.sample_count else pooled_variation

    return max(value / get_variation(item) for value, item in zip(values, errors, strict=True))


def compute_tolerance(
    measured: ErrorStatistics, others: Sequence[ErrorStatistics] = (), min_noise: float = 0.0
) -> float:
    """Return the largest error that rounding explains, given `others` of the same output."""
    noise = max(*(item.noise for item in (measured, *others)), min_noise)
    count = measured.element_count
    if measured.is_discrete:
        return DISCRETE_OUTPUT.compute_limit(noise=noise, count=count)
    sampling_margin = 1 + 2 / math.sqrt(count)  # The RMS of few elements fluctuates more.
    call_variation = measured.variation if measured.sample_count > 1 else 0
    variation = max(pool_variation(others or [measured]), call_variation)
    return sampling_margin * FLOAT_OUTPUT.compute_limit(variation, noise)


def is_within_tolerance(
    measured: ErrorStatistics, others: Sequence[ErrorStatistics] = (), min_noise: float = 0.0
) -> bool:
    return measured.error <= compute_tolerance(measured, others, min_noise)
