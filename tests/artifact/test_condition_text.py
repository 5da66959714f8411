"""Stored shape conditions are formatted by input and dimension, and simplified."""

import numpy as np
import pytest

from lightning_trt.artifact import conditions
from lightning_trt.artifact.condition_text import format_conditions
from lightning_trt.artifact.conditions import compute_truth_table
from lightning_trt.artifact.indices import evaluate_size
from lightning_trt.artifact.manifest import Input
from lightning_trt.errors import LightningTRTError

INPUTS = [Input("image", "float32", (1, 1, 1), (2, 16, 16), (8, 40, 40), ("batch", "h", "w"))]
CASES = [
    ("batch != 1", "image.shape[0] != 1"),
    ("(w % 4) == 0", "image.shape[2] % 4 == 0"),
    ("trunc(0.5*float(w)) != 0", "image.shape[2] >= 2"),
    ("(h + (((-1)*h) % 4)) != 16", "not 13 <= image.shape[1] <= 16"),
    ("2*(1 + (((-1) + h) // 2)) == h", "image.shape[1] % 2 == 0"),
    ("(1 + w) // 2 == 2*((3 + w) // 4)", "not 1 <= image.shape[2] % 4 <= 2"),
    ("(h // 8)*(w // 8) != 0", "image.shape[1] >= 8 and image.shape[2] >= 8"),
    ("max(h // 8, w // 8) > 2", "image.shape[1] >= 24 or image.shape[2] >= 24"),
    (
        "h + ((-1)*w) < ceil(0.5*float(batch))",
        "image.shape[1] - image.shape[2] < ceil(0.5 * image.shape[0])",
    ),
    ("max(0, w + ((-1)*max(0, (-2) + w))) <= 2", None),
]
SHORT_CIRCUITS = [
    "h % 2 == 0 or w // (h % 2) > 9",
    "(w // (h % 2) if h % 2 else 10) > 9 and not batch % 3",
]


@pytest.mark.parametrize(("condition", "expected"), CASES)
def test_condition_is_simplified_within_the_shape_profile(condition, expected):
    assert format_conditions([condition], INPUTS) == ([expected] if expected else [])


def test_condition_over_a_large_profile_is_simplified_syntactically():
    audio = Input("audio", "float32", (1,), (16000,), (10**7,), ("audio_0",))
    condition = "((audio_0 + ((-1)*(audio_0 % 320))) // 2) != 7"
    expected = "(audio.shape[0] - audio.shape[0] % 320) // 2 != 7"
    assert format_conditions([condition], [audio]) == [expected]


@pytest.mark.parametrize("condition", [*dict(CASES), *SHORT_CIRCUITS])
def test_truth_table_agrees_with_scalar_evaluation(condition):
    names = ("batch", "h", "w")
    points = np.random.default_rng(0).integers(0, 40, (50, 3))
    table = compute_truth_table(condition, dict(zip(names, points.T, strict=True)))
    size_assignments = (dict(zip(names, point, strict=True)) for point in points.tolist())
    assert table.tolist() == [
        conditions.evaluate_condition(condition, sizes) for sizes in size_assignments
    ]


def test_index_size_accepts_the_arithmetic_of_conditions():
    assert evaluate_size("Max(x_1 % 4, 2) ** 2", {"x": (1, 7)}) == 9
    with pytest.raises(LightningTRTError, match="is not arithmetic"):
        evaluate_size("y_0", {"x": (1, 7)})
