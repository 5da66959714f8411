"""Unmodified torchvision detectors are exported as one engine."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torchvision.models import detection
from torchvision.ops import box_iou

from lightning_trt import LightningTRTError, load, quantize
from lightning_trt.artifact.images import trim_detections
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.export.detectors.calls import pack_detector_call
from tests.build.test_triton_batching import find_obstacle_in_export
from tests.detectors import (
    DetectionTask,
    DetectorWrapperTask,
    make_detection_batch,
    make_faster_rcnn,
    make_fcos,
    make_retinanet,
    make_smooth_images,
    make_ssd,
)
from tests.harness import export_ranges, fit_model

ONE_STAGE_FACTORIES = [make_retinanet, make_fcos, make_ssd]
CALIBRATION_SIZES = [(48, 64), (70, 50)]
UNSEEN_SIZES = [(33, 97), (150, 120), (64, 64)]
SCRIPT_WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
import numpy as np, lightning_trt
results = lightning_trt.load("export")(list(np.load("images.npz").values()))
print(json.dumps([{key: x.tolist() for key, x in result.items()} for result in results]))
"""


def compute_recall(actual_results, expected_results, min_iou=0.8):
    """Return the fraction of expected boxes that an actual box with the same label overlaps."""
    is_recalled = []
    for actual, expected in zip(actual_results, expected_results, strict=True):
        overlaps = box_iou(expected["boxes"], torch.as_tensor(actual["boxes"])) > min_iou
        has_same_label = expected["labels"][:, None] == torch.as_tensor(actual["labels"])
        is_recalled.append((overlaps & has_same_label).any(1))
    return float(torch.cat(is_recalled).float().mean())


def pack_images(net, images):
    return pack_detector_call(Modules(net), Call.from_arguments("", net, (images,), {}))


@pytest.mark.parametrize("make_detector", [make_faster_rcnn, *ONE_STAGE_FACTORIES])
@torch.no_grad()
def test_fixed_shape_detector_matches_torchvision(make_detector):
    net = make_detector().eval()
    images = make_smooth_images(*UNSEEN_SIZES)
    actual = trim_detections(pack_images(net, images).run_module(net))
    expected = net(images)
    assert [list(x) for x in actual] == [list(x) for x in expected]
    assert [len(x["boxes"]) for x in actual] == [len(x["boxes"]) for x in expected]
    assert compute_recall(actual, expected, min_iou=0.999) > 0.95


@pytest.mark.rtx_compile
@pytest.mark.parametrize("make_detector", ONE_STAGE_FACTORIES)
def test_one_stage_detector_is_one_engine(make_detector):
    net = make_detector().eval()
    batches = [make_smooth_images(*CALIBRATION_SIZES) for _ in range(2)]
    report = quantize(net, batches, "export", baseline=False, sensitivity=False)
    assert not report["partial"]
    assert len(report["parts"]) == 1
    layers = [row for row in report["layers"] if row["macs"] and not row["lowered"]]
    assert {row["precision"] for row in layers} == {"int8"}
    assert report["closeness"]["simulated"]["agreement"] > 0.8
    assert "uncompiled" not in {finding["kind"] for finding in report["findings"]}
    images = make_smooth_images(*UNSEEN_SIZES)
    assert compute_recall(load("export")(images), net(images)) > 0.6
    if make_detector is make_ssd:  # The three share their NMS loop.
        assert find_obstacle_in_export() is None


@pytest.mark.rtx_compile
def test_trained_faster_rcnn_is_one_engine_that_runs_without_torch():
    task = DetectionTask(make_faster_rcnn())
    run = fit_model(task, [make_detection_batch(*CALIBRATION_SIZES) for _ in range(3)])
    net = task.net.eval()
    (partition,) = run.manifest.partitions
    assert not run.manifest.fallback_modules
    assert {"net.backbone.body.1.0", "net.roi_heads.box_head.fc6"} < set(run.list_layers())
    assert "net.backbone.fpn:add0.1" in export_ranges(run.qat)
    assert not any(node.domain for node in run.graph.all_nodes())
    loops = [node for node in run.graph if node.op_type == "Loop"]
    assert len(loops) == 2
    assert find_obstacle_in_export() is None
    assert "FLOAT16" not in {value.dtype.name for loop in loops for value in loop.inputs if value}

    batch = make_detection_batch(*UNSEEN_SIZES[:2])
    images, _ = batch
    (simulated,) = run.run_test([batch], "simulated")
    (engine_results,) = run.run_test([batch])
    assert run.manifest.partitions == (partition,)
    assert compute_recall(engine_results, simulated) > 0.8
    assert "uncompiled" not in {finding["kind"] for finding in run.export.report["findings"]}

    np.savez("images.npz", *images)
    stdout = subprocess.check_output([sys.executable, "-c", SCRIPT_WITHOUT_TORCH], text=True)
    assert compute_recall(json.loads(stdout), engine_results, min_iou=0.999) == 1

    loaded = load("export")
    assert loaded([]) == []
    assert len(loaded(make_smooth_images(*[(20, 30)] * 5))) == 5
    with loaded.attach(task), torch.no_grad():
        assert compute_recall(net(images), engine_results, min_iou=0.999) == 1
    for arguments, message in [
        (batch, "Leave out any targets"),
        (([np.zeros((3, 9, 9), np.uint8)],), "list of float images"),
        (([torch.rand(3, 8, 5000)],), "5000"),
    ]:
        with pytest.raises(LightningTRTError, match=message):
            loaded(*arguments)


class CustomPostprocessingRetinaNet(detection.RetinaNet):
    def postprocess_detections(self, *args):
        return super().postprocess_detections(*args)[::-1]


class FlippingTask(DetectorWrapperTask):
    def forward(self, images):
        return self.net([x.flip(2) for x in images])


@pytest.mark.parametrize(
    ("make_model", "is_packed"),
    [
        (lambda: DetectorWrapperTask(make_ssd()), True),
        (lambda: FlippingTask(make_ssd()), False),
        (partial(make_retinanet, CustomPostprocessingRetinaNet), False),
        (partial(make_faster_rcnn, detection.MaskRCNN, mask_predictor=torch.nn.Identity()), False),
    ],
    ids=["wrapper", "custom-preprocessing", "custom-postprocessing", "masks"],
)
def test_only_unmodified_torchvision_code_is_replaced(make_model, is_packed):
    call = pack_images(make_model().eval(), make_smooth_images(*CALIBRATION_SIZES))
    assert (call is not None) == is_packed
