from dataclasses import replace

import pytest

from lightning_trt.artifact import shapes
from lightning_trt.artifact.shape_profile import ShapeProfile
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import dynamic_shapes
from tests.artifact import graphs

TEXT = "(float[n, t, 3] x, float[n, t] mask, float[k] table) => (float[k] y) { y = Neg(table) }"
PARTITION = graphs.make_partition(graphs.make_model(TEXT), conditions=("t % 2 == 0",))


def list_profiles(partition):
    return [spec.profile_text for spec in partition.inputs]


def test_requested_profile_changes_only_dimensions_of_the_same_name():
    profile = ShapeProfile.from_inputs({"mask": ((2, 2), (3, 8), (3, 16))})
    partition = shapes.apply_requested_profile(PARTITION, profile)
    assert list_profiles(partition) == ["[2..3, 2..16, 3]", "[2..3, 2..16]", "[1..4]"]
    _, opt_shapes, _ = partition.profile
    assert opt_shapes == {"x": (3, 8, 3), "mask": (3, 8), "table": (2,)}


@pytest.mark.parametrize(
    "requested_profile",
    [
        {"x": ((1, 2, 3), (1, 2, 3), (1, 2, 4))},
        {"mask": ((1, 2), (1, 2), (1, 7))},
        {"x": ((1, 2, 3),) * 3, "mask": ((1, 2), (1, 2), (8, 2))},
    ],
    ids=["static-dimension", "condition", "shared-dimension"],
)
def test_requested_profile_outside_the_valid_shapes_is_rejected(requested_profile):
    with pytest.raises(LightningTRTError, match="Change only dynamic dimensions"):
        shapes.apply_requested_profile(PARTITION, ShapeProfile.from_inputs(requested_profile))


def test_find_nearest_accepted_returns_the_closest_shapes_that_meet_the_conditions():
    partition = replace(PARTITION, conditions=("t % 2 == 0", "n != 4"))
    min_shapes, _, max_shapes = partition.profile
    assert shapes.find_nearest_accepted(partition, min_shapes)["mask"] == (1, 2)
    assert shapes.find_nearest_accepted(partition, max_shapes)["mask"] == (3, 4)


def test_extend_lower_bounds_shrinks_dimensions_of_one_condition_together():
    observed = {"x": (2, 4, 3), "mask": (2, 4), "table": (3,)}
    partition = replace(PARTITION, conditions=("t == k + 1",))
    partition = partition.replace_profile(ShapeProfile.from_shapes(observed))
    extended = dynamic_shapes.extend_lower_bounds(partition)
    assert list_profiles(extended) == ["[1..2, 2..4, 3]", "[1..2, 2..4]", "[1..3]"]


def test_empty_batch_is_substituted_by_two_supported_batch_sizes():
    empty_shapes = {"x": (0, 2, 3), "mask": (0, 2), "table": (1,)}
    even_partition = replace(PARTITION, conditions=("n % 2 == 0",))
    assert not even_partition.supports_shapes(empty_shapes)
    assert shapes.find_empty_batch_substitutes(even_partition, empty_shapes) == {
        n: {"x": (n, 2, 3), "mask": (n, 2), "table": (1,)} for n in (2, 4)
    }
    for invalid_shapes in ({"mask": (1, 2)}, {"x": (0, 2, 4)}, {"x": (0,)}):
        assert not shapes.find_empty_batch_substitutes(PARTITION, empty_shapes | invalid_shapes)
