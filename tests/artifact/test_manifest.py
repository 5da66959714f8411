import json
import math
from dataclasses import replace

import pytest

from lightning_trt.artifact.conditions import evaluate_condition
from lightning_trt.artifact.indices import IndexUse
from lightning_trt.artifact.manifest import (
    FORMAT,
    FileDigest,
    Input,
    Manifest,
    Output,
    Partition,
    Signature,
)
from lightning_trt.errors import LightningTRTError

PARTITION = Partition(
    name="model",
    module="",
    arguments={"ids": {"tensor": "ids"}, "mask": {"tensor": "mask"}, "cap": {"constant": math.inf}},
    result={"dict": [["logits", {"tensor": "y"}], [3, {"tuple": [{"constant": None}]}]]},
    inputs=(
        Input("ids", "int64", (1, 1), (2, 8), (4, 64), ("batch", "length")),
        Input("mask", "bool", (1, 5), (2, 5), (4, 5), ("batch", None)),
    ),
    outputs=(Output("y", "float32", batch_input="ids"),),
    signature=Signature(("ids", "mask"), {"cap": {"constant": None}}),
    indices=(IndexUse("ids", "mask_1 + 1", False, ((None, None, 1), (1, -1, 2)), [[3]]),),
)
MANIFEST = Manifest(
    "abc", (PARTITION,), 0.5, {"net": "branches"}, files={"model.onnx": FileDigest(3, "ff")}
)


def serialize_with_keys(**overrides):
    return json.dumps(json.loads(MANIFEST.to_json()) | overrides)


def serialize_with_partition(**overrides):
    return replace(MANIFEST, partitions=(replace(PARTITION, **overrides),)).to_json()


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ((1, 1), (1, 5), None),
        ((4, 64), (4, 5), None),
        ((5, 8), (5, 5), "'ids' has shape [5, 8], outside [1..4, 1..64]"),
        ((2, 8), (2, 6), "'mask' has shape [2, 6], outside [1..4, 5]"),
        ((2,), (2, 5), "'ids' has shape [2]"),
        ((2, 8), (3, 5), "'batch' is 2 in input 'ids' but 3 in input 'mask'"),
    ],
)
def test_partition_supports_only_consistent_shapes_in_its_profile(ids, mask, message):
    shapes = {"ids": ids, "mask": mask}
    assert PARTITION.supports_shapes(shapes) == (message is None)
    assert (message or "") in (PARTITION.explain_rejection(shapes) or "")


def test_partition_rejects_missing_input():
    assert not PARTITION.supports_shapes({"ids": (2, 8)})


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("length % 8 == 0", True),
        ("(length + 1) // 2 * 2 - length != 0", False),
        ("2 <= batch ** 2 < 5 and not length == 1", True),
        ("min(batch, length) > 2 or max(batch, length) > 8", False),
        ("length // (batch - 2) > 0", False),
    ],
)
def test_partition_evaluates_shape_conditions(condition, expected):
    partition = replace(PARTITION, conditions=(condition,))
    assert partition.supports_shapes({"ids": (2, 8), "mask": (2, 5)}) is expected


@pytest.mark.parametrize("condition", ["print(1)", "batch.real", "width > 1", "'a' * 9", "1 +"])
def test_non_arithmetic_condition_is_rejected(condition):
    with pytest.raises(LightningTRTError, match="is not arithmetic"):
        replace(PARTITION, conditions=(condition,)).supports_shapes({"ids": (2, 8), "mask": (2, 5)})


@pytest.mark.parametrize("condition", ["3999999**3999999 > 0", "1 << 9999", "(length**60)**60"])
def test_condition_with_huge_integers_is_rejected(condition):
    with pytest.raises(LightningTRTError, match="more than 256 bits"):
        replace(PARTITION, conditions=(condition,)).supports_shapes({"ids": (2, 8), "mask": (2, 5)})


def test_manifest_round_trips_through_json():
    assert Manifest.from_json(MANIFEST.to_json()) == MANIFEST


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MANIFEST.to_json()[:200], "truncated"),
        (b"\x89PNG\xff", "not JSON"),
        ('{"name": "a web app"}', "not written by lightning-trt"),
        ("[1]", "not written by lightning-trt"),
        (serialize_with_keys(format=FORMAT + 1, parts="new"), "Upgrade"),
        (serialize_with_keys(parts=[{"name": "model"}]), "parts.0.module"),
        (serialize_with_keys(parts=[]), "`parts` is empty"),
        (serialize_with_partition(result={"tensor": "other"}), "unknown tensors"),
        (serialize_with_partition(result={"dict": [1]}), "damaged"),
        (
            serialize_with_partition(conditions=("1+" * 20000 + "1",)),
            "40001 characters; limit 4000",
        ),
        (serialize_with_partition(conditions=("1+" * 1900 + "1",)), "nested more than"),
        (serialize_with_partition(conditions=("-" * 3900 + "1",)), "the condition '---"),
        (
            serialize_with_partition(conditions=("batch > 0",) * 20000),
            "the conditions have 180000 characters",
        ),
        (
            serialize_with_partition(inputs=(replace(PARTITION.inputs[0], rejects=("zero",)),)),
            "can only reject",
        ),
        (serialize_with_partition(indices=(IndexUse("other", "2", False, ()),)), "unknown inputs"),
        (
            serialize_with_partition(indices=(IndexUse("ids", "2", False, ()),)),
            "differ from it in rank",
        ),
        (serialize_with_partition(indices=(IndexUse("ids", "a.b", False, ()),)), "not arithmetic"),
        (
            serialize_with_partition(signature=Signature((), {"cap": {"tensor": "ids"}})),
            "holds a tensor",
        ),
        (serialize_with_keys(build={"optimization_level": 9}), "`optimization_level` is 9"),
        (serialize_with_partition(name="../model"), "inside the directory"),
        *(
            (serialize_with_keys(files={name: {"size": 1, "sha256": ""}}), "inside the directory")
            for name in ("..", "/abs", "a/b", "..\\b", "C:b", "", "a\x9bb")
        ),
    ],
    ids=lambda value: value[:25],
)
def test_invalid_manifest_raises_one_line_error(text, message):
    with pytest.raises(LightningTRTError, match=message) as exception_info:
        Manifest.from_json(text, "here/manifest.json")
    assert str(exception_info.value).startswith("here/manifest.json ")
    assert "\n" not in str(exception_info.value)


def test_chained_comparison_skips_operands_after_first_false():
    assert evaluate_condition("not (0 < a < 8 // a)", {"a": 0})
    assert not evaluate_condition("not (0 < a < 8 // a)", {"a": 2})
