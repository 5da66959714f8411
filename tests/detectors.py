"""Tiny detectors of torchvision's four families, and batches for them."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import MultiScaleRoIAlign

from tests.harness import Task
from tests.models import make_conv_block

CLASS_COUNT = 3
_SIZE_LIMITS = {"min_size": 64, "max_size": 96}


def make_fpn_backbone(width=16):
    body = nn.Sequential(make_conv_block(3, 16, 5, stride=4), make_conv_block(16, 16, stride=2))
    return BackboneWithFPN(body, {"0": "0", "1": "1"}, [16, 16], width)


def make_anchor_generator(*aspect_ratios):
    return AnchorGenerator(((12,), (24,), (48,)), (aspect_ratios,) * 3)


def make_faster_rcnn(detector_class=detection.FasterRCNN, **options):
    defaults = {
        "rpn_anchor_generator": make_anchor_generator(0.5, 2.0),
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_train": 24,
        "rpn_post_nms_top_n_test": 24,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=48),
        "box_head": TwoMLPHead(16 * 3 * 3, 32),
        "box_predictor": FastRCNNPredictor(32, CLASS_COUNT),
        "box_detections_per_img": 20,
    }
    return detector_class(make_fpn_backbone(), **_SIZE_LIMITS | defaults | options)


def make_retinanet(detector_class=detection.RetinaNet):
    head = RetinaNetHead(16, 2, CLASS_COUNT)
    for branch in (head.classification_head, head.regression_head):
        del branch.conv[1:]
    # The default initialization makes all scores equal.
    nn.init.normal_(head.classification_head.cls_logits.weight, std=3)
    limits = {"score_thresh": 0.005, "topk_candidates": 50, "detections_per_img": 20}
    components = {"anchor_generator": make_anchor_generator(0.5, 2.0), "head": head}
    return detector_class(make_fpn_backbone(), CLASS_COUNT, **_SIZE_LIMITS | components | limits)


def make_fcos():
    head = FCOSHead(32, 1, CLASS_COUNT, num_convs=1)
    nn.init.ones_(head.regression_head.bbox_reg.bias)
    limits = {"score_thresh": 0.05, "topk_candidates": 50, "detections_per_img": 20}
    components = {"anchor_generator": make_anchor_generator(1.0), "head": head}
    return detection.FCOS(make_fpn_backbone(32), CLASS_COUNT, **_SIZE_LIMITS | components | limits)


def make_ssd():
    backbone = nn.Sequential(make_conv_block(3, 16, 5, stride=4), make_conv_block(16, 16, stride=2))
    backbone.out_channels = [16]
    limits = {"topk_candidates": 50, "detections_per_img": 20}
    anchor_generator = DefaultBoxGenerator([[2]])
    return detection.ssd.SSD(backbone, anchor_generator, (64, 48), CLASS_COUNT, **limits)


def make_smooth_images(*sizes):
    """Return an image of low-frequency noise, which resizing barely changes, for each size."""
    return [F.interpolate(torch.rand(1, 3, 12, 12), size, mode="bicubic")[0] for size in sizes]


def make_detection_batch(*sizes):
    target = {"boxes": torch.tensor([[4.0, 4, 24, 20]]), "labels": torch.tensor([1])}
    return make_smooth_images(*sizes), [
        {key: x.clone() for key, x in target.items()} for _ in sizes
    ]


class DetectionTask(Task):
    def compute_loss(self, batch):
        return sum(self.net(*batch).values())


class DetectorWrapperTask(Task):
    """The export target is the LightningModule, whose `forward` only calls the detector."""

    def forward(self, images, targets=None):
        return self.net(list(images), targets)

    def compute_loss(self, batch):
        return sum(self(*batch).values())

    def test_step(self, batch):
        self.results.append(self(*batch))
