"""Measure the mAP that a trained torchvision detector loses through quantization and `load`.

    python -m benchmarks.detection DIRECTORY [--weights FILE]

DIRECTORY contains Fashion-MNIST's gzipped IDX files. A scene is an image of random size with one to
three items. A small Faster R-CNN is trained until its mAP@50 exceeds 0.5 on validation items,
quantized without further training, and called from a new process on scenes of test items.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

import lightning_trt
from benchmarks.common import print_header, print_row
from benchmarks.serving import call_in_subprocess
from examples.fashion_mnist import FashionMNIST

BATCH_SIZE = 8
VALIDATION_ITEM_COUNT = 2000
STEPS_PER_EPOCH = 300
MAX_EPOCHS = 10
# Includes a margin, so that mAP@50 exceeds 0.5 on the test items too.
TARGET_MAP_50 = 0.6


def make_detector():
    layers = [(3, 16, 3, 2), (16, 32, 3, 2), (32, 32, 3, 1), (32, 64, 3, 2), (64, 64, 3, 1)]
    body = nn.Sequential(*(Conv2dNormActivation(*layer) for layer in layers))
    return FasterRCNN(
        BackboneWithFPN(body, {"2": "0", "4": "1"}, [32, 64], 32),
        min_size=80,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator([(20,), (28,), (40,)], [(0.5, 1.0, 2.0)] * 3),
        rpn_pre_nms_top_n_train=100,
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_train=40,
        rpn_post_nms_top_n_test=40,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 5, 2, canonical_scale=128),
        box_head=TwoMLPHead(32 * 5 * 5, 128),
        box_predictor=FastRCNNPredictor(128, 11),
        box_batch_size_per_image=24,
        box_positive_fraction=0.5,
    )


def make_scene(items, classes):
    """Return an image and its detection target, with each item in a different quadrant."""
    quadrant_size = torch.randint(32, 45, (2,))
    image = 0.2 * torch.rand(3, *(2 * quadrant_size).tolist())
    indices = torch.randint(len(items), (int(torch.randint(1, 4, ())),))
    boxes = []
    for item, quadrant in zip(items[indices], torch.randperm(4).tolist(), strict=False):
        size = int(torch.randint(22, 33, ()))
        patch = F.interpolate(item[None] / 2 + 0.5, size, mode="bilinear")[0]
        origin = torch.tensor(divmod(quadrant, 2)) * quadrant_size
        top, left = (origin + torch.rand(2) * (quadrant_size - size)).long().tolist()
        image[:, top : top + size, left : left + size] += 0.8 * patch
        y, x = (patch[0] > 0.1).nonzero().T
        boxes.append([left + x.min(), top + y.min(), left + x.max() + 1, top + y.max() + 1])
    return image, {"boxes": torch.tensor(boxes).float(), "labels": classes[indices] + 1}


def generate_batches(tensors, batch_count):
    """Yield `(images, targets)` pairs of lists. `tensors` is `(items, classes)`."""
    for _ in range(batch_count):
        scenes = [make_scene(*tensors) for _ in range(BATCH_SIZE)]
        yield tuple(map(list, zip(*scenes, strict=True)))


def compute_map(predictions, batches):
    """Return mAP@50 and mAP@50:95."""
    metric = MeanAveragePrecision()
    for detections, (_, targets) in zip(predictions, batches, strict=True):
        metric.update(detections, targets)
    scores = metric.compute()
    return float(scores["map_50"]), float(scores["map"])


@torch.no_grad()
def evaluate_detector(net, batches):
    return compute_map([net.eval()(images) for images, _ in batches], batches)


def train_detector(net, dataset):
    validation_batches = list(generate_batches(dataset[:VALIDATION_ITEM_COUNT], 25))
    optimizer = torch.optim.AdamW(net.parameters(), 2e-3)
    for _ in range(MAX_EPOCHS):
        for batch in generate_batches(dataset[VALIDATION_ITEM_COUNT:], STEPS_PER_EPOCH):
            optimizer.zero_grad()
            sum(net.train()(*batch).values()).backward()
            optimizer.step()
        map_50, _ = evaluate_detector(net, validation_batches)
        if map_50 > TARGET_MAP_50:
            return
    raise SystemExit(
        f"mAP@50 is {map_50:.2f} after {MAX_EPOCHS} epochs; expected > {TARGET_MAP_50}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    cache_path = Path.home() / ".cache/lightning_trt/detection.pt"
    parser.add_argument("--weights", type=Path, default=cache_path, help="trained if missing")
    arguments = parser.parse_args()
    datamodule = FashionMNIST(arguments.directory, image_size=28)
    torch.manual_seed(0)
    net = make_detector()
    train_set = datamodule.read_split("train")
    if not arguments.weights.exists():
        train_detector(net, train_set)
        arguments.weights.parent.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), arguments.weights)
    net.load_state_dict(torch.load(arguments.weights))
    torch.manual_seed(1)
    calibration_inputs = [images for images, _ in generate_batches(train_set.tensors, 16)]
    test_batches = list(generate_batches(datamodule.read_split("t10k").tensors, 125))
    with tempfile.TemporaryDirectory() as directory:
        report = lightning_trt.quantize(net, calibration_inputs, directory, baseline=False)
        predictions = call_in_subprocess(directory, [batch[:1] for batch in test_batches])
    int8_scores = compute_map(predictions, test_batches)
    float_scores = evaluate_detector(net, test_batches)
    print_header(f"{BATCH_SIZE * len(test_batches)} scenes", "mAP@50", "mAP@50:95")
    for name, scores in (("torchvision, float", float_scores), ("`load`, INT8", int8_scores)):
        print_row(name, *(f"{100 * score:.1f}" for score in scores))
    raise SystemExit(report["partial"] or not 0.5 < float_scores[0] <= int8_scores[0] + 0.01)
