import math

import pytest

from lightning_trt.calibration.schedule import Schedule


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((0, None, 1.0, 1000), Schedule(0, 16, math.inf, math.inf)),
        ((0.5, 10, 0.9, 1000), Schedule(500, 510, 891, 900)),
        ((0, None, 0.5, math.inf), Schedule(0, 16, math.inf, math.inf)),
        ((2, None, 2, 3), Schedule(2, 3, 3, 3)),
    ],
)
def test_schedule_resolves_options_to_batch_indices(options, expected):
    assert Schedule.from_options(*options) == expected
