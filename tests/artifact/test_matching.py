"""Each row is compared with its nearest counterpart, at any index."""

import numpy as np
import pytest

from lightning_trt.artifact import matching

BOXES = np.arange(20.0)[:, None] * 30 + [0, 0, 10, 10]
DETECTIONS = {"boxes": BOXES, "scores": np.linspace(0.9, 0.5, 20), "labels": np.arange(20) % 3}
POINTS = np.random.default_rng(0).normal(300, 1, (400, 8))


def compute_box_error(actual):
    nms_outputs = matching.NmsOutputs("boxes", "scores", "labels")
    tables = (
        nms_outputs.build_tables({key: x[None] for key, x in detections.items()})
        for detections in (DETECTIONS, actual)
    )
    return matching.match_symmetrically(matching.match_boxes, *tables).error


def test_box_error_ignores_order():
    assert compute_box_error({key: x[::-1] for key, x in DETECTIONS.items()}) == 0


@pytest.mark.parametrize(
    "overrides",
    [
        {"boxes": BOXES + 3},
        {"scores": DETECTIONS["scores"] / 3},
        {"labels": DETECTIONS["labels"] + 1},
    ],
    ids=list(DETECTIONS),
)
def test_box_error_depends_on_coordinates_score_and_label(overrides):
    assert compute_box_error(DETECTIONS | overrides) > 0.4


@pytest.mark.parametrize(
    ("actual", "min_error", "max_error"),
    [
        (POINTS[:3:-1], 0, 0.02),
        (POINTS + 0.5, 0.4, 0.6),
        (np.tile(POINTS, (4, 1)), 0.3, 0.5),
        (POINTS[:0], 1, 1),
    ],
    ids=["four-missing", "shifted", "repeated", "empty"],
)
def test_point_error_is_relative_to_the_standard_deviation(actual, min_error, max_error):
    result = matching.match_symmetrically(matching.match_points, [POINTS], [actual])
    assert min_error <= result.error <= max_error
