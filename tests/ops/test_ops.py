"""The fixed-shape operators, compared with torchvision's and exported in a custom detector."""

import runpy
from pathlib import Path

import pytest
import torch
import torchvision

from lightning_trt import ops
from lightning_trt.artifact import export_store


def make_boxes(batch_size, box_count, image_size=100):
    top_left = torch.rand(batch_size, box_count, 2) * image_size
    return torch.cat([top_left, top_left + torch.rand(batch_size, box_count, 2) * 40], 2)


def make_chained_candidates(box_count):
    """Return boxes and scores where each suppression depends on that of the previous box."""
    left = torch.arange(box_count).float()
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    return boxes[None], torch.linspace(1, 0.5, box_count)[None]


@pytest.mark.parametrize(
    ("make_candidates", "max_detections"),
    [
        (lambda: (make_boxes(3, 900), torch.rand(3, 900)), 300),
        (lambda: (make_boxes(2, 900), torch.rand(2, 900)), 7),
        (lambda: (make_boxes(2, 3), torch.rand(2, 3)), 10),
        (lambda: (make_boxes(2, 50), torch.zeros(2, 50)), 10),
        (lambda: (make_boxes(1, 0), torch.zeros(1, 0)), 10),
        (lambda: make_chained_candidates(300), 200),
    ],
    ids=["dense", "truncated", "padded", "below-threshold", "no-candidates", "chained"],
)
@pytest.mark.parametrize("class_count", [1, 3])
def test_nms_matches_torchvision(make_candidates, max_detections, class_count):
    boxes, scores = make_candidates()
    labels = torch.randint(class_count, scores.shape)
    result = ops.nms(boxes, scores, labels if class_count > 1 else None, 0.5, 0.2, max_detections)
    assert result.boxes.shape == (len(boxes), max_detections, 4)
    for index, count in enumerate(result.count):
        candidates = [x[index][scores[index] > 0.2] for x in (boxes, scores, labels)]
        kept_indices = torchvision.ops.batched_nms(*candidates, 0.5)[:max_detections]
        for actual, candidate_values in zip(result[:3], candidates, strict=True):
            assert torch.equal(actual[index, :count], candidate_values[kept_indices])


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_pools_each_box_from_its_level(aligned):
    feature_maps = [torch.randn(2, 4, 24, 30), torch.randn(2, 4, 12, 15)]
    scales = [0.25, 0.125]
    boxes = make_boxes(2, 20, image_size=130) - 15
    levels = torch.randint(2, (2, 20))
    level_0, level_1 = (
        torchvision.ops.roi_align(x, list(boxes), (3, 5), scale, 2, aligned)
        for x, scale in zip(feature_maps, scales, strict=True)
    )
    actual = ops.roi_align(feature_maps, boxes, (3, 5), scales, 2, aligned, levels)
    expected = level_0.where(levels.view(-1, 1, 1, 1) == 0, level_1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_operators_reject_torchvision_argument_conventions():
    with pytest.raises(ValueError, match=r"\[batch, candidates, 4\]"):
        ops.nms(torch.rand(9, 4), torch.rand(9))
    with pytest.raises(ValueError, match="`sampling_ratio` of at least 1"):
        ops.roi_align(torch.rand(1, 2, 8, 8), make_boxes(1, 3), 2, sampling_ratio=-1)


@pytest.mark.rtx_compile
def test_yolo_example_exports_one_engine_that_detects_the_digits(monkeypatch):
    examples_directory = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples_directory)
    namespace = runpy.run_path(str(examples_directory / "yolo.py"), run_name="__main__")
    manifest = export_store.read_manifest(Path("export"))
    report = namespace["callbacks"][1].report
    (partition,) = manifest.partitions
    (nms_outputs,) = partition.nms_outputs
    assert not manifest.fallback_modules
    assert nms_outputs.names == ["boxes", "scores", "count", "crops"]
    assert "uncompiled" not in {finding["kind"] for finding in report["findings"]}
    assert namespace["metrics"]["map_50"] > 0.8
    assert report["closeness"]["float"]["agreement"] > 0.9
