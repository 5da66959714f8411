"""The error statistics that all checks share."""

from math import inf, nan

import numpy as np
import pytest

from lightning_trt.artifact.comparator import ElementErrors, Tolerance, compare_arrays


@pytest.mark.parametrize(
    ("actual", "expected", "errors"),
    [
        ([1.0, 2.0, 3.0, 8.0], [1.0, 2.0, 3.0, 4.0], (2, 4, 0.25)),
        (np.uint8([0]), np.uint8([255]), (255, 255, 1)),
        (True, False, (1, 1, 1)),
        ([], [], (0, 0, 0)),
        ([inf, 1.0], [inf, 1.0], (0, 0, 0)),
        ([-inf, 1.0], [inf, 1.0], (inf, inf, 0.5)),
        ([nan, 1.0], [0.0, 1.0], (inf, inf, 0.5)),
        ([[1.0, 2.0]], [1.0, 2.0], (inf, inf, inf)),
    ],
)
def test_compare_arrays_returns_rmse_max_error_and_mismatch_fraction(actual, expected, errors):
    assert compare_arrays(np.array(actual), np.array(expected)) == ElementErrors(*errors)


def test_limit_is_sum_of_relative_noise_and_tie_terms():
    tolerance = Tolerance(0.5, noise_factor=2, tie_count=3)
    assert tolerance.compute_limit(scale=4, noise=10, count=6) == 2 + 20 + 0.5
