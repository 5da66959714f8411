"""Faster R-CNN, from features to detections. Proposals are padded to their maximum count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_trt.export.detectors import candidates
from lightning_trt.export.detectors.canvas import Canvas, get_resizing
from lightning_trt.ops import Detections, nms, roi_align
from lightning_trt.ops.ranking import DROPPED_SCORE, select_top_k

# torchvision's minimum side of a detection on the canvas.
_MIN_SIDE_PIXELS = 0.01


def is_supported(model: Any) -> bool:
    """Whether `model` predicts only boxes, with a fixed number of RoI sampling points."""
    heads = model.roi_heads
    return not (heads.has_mask() or heads.has_keypoint()) and heads.box_roi_pool.sampling_ratio > 0


def run_faster_rcnn(model: Any, canvas: Canvas, features: Mapping[str, Tensor]) -> Detections:
    heads = model.roi_heads
    proposals = _run_rpn(model.rpn, canvas, list(features.values()))
    pooled = _pool_rois(model, canvas, features, proposals.boxes)
    shape = proposals.scores.shape
    logits, deltas = (x.reshape(*shape, -1) for x in heads.box_predictor(heads.box_head(pooled)))
    # Class 0 is the background.
    boxes = candidates.decode_boxes(heads.box_coder, deltas[..., 4:], proposals.boxes)
    boxes = canvas.clip_boxes(boxes)
    is_valid = torch.arange(shape[1], device=logits.device) < proposals.count[:, None]
    scores = logits.softmax(2)[..., 1:].where(is_valid[..., None], DROPPED_SCORE)
    labels = torch.arange(1, logits.shape[2], device=logits.device).expand_as(scores)
    scores = candidates.drop_small_boxes(boxes, scores.flatten(1), _MIN_SIDE_PIXELS)
    limits = heads.nms_thresh, heads.score_thresh, heads.detections_per_img
    return nms(boxes, scores, labels.flatten(1), *limits)


def _run_rpn(rpn: Any, canvas: Canvas, maps: list[Tensor]) -> Detections:
    objectness, level_deltas = (
        [x.detach().permute(0, 2, 3, 1).flatten(1) for x in output] for output in rpn.head(maps)
    )
    bounds = candidates.iterate_level_bounds([x.shape[1] for x in objectness])
    top_k = [select_top_k(x, rpn.pre_nms_top_n()) for x in objectness]
    logits = torch.cat([values for values, _ in top_k], 1)
    indices = torch.cat([start + x for (start, _), (_, x) in zip(bounds, top_k, strict=True)], 1)
    levels = torch.cat([torch.full_like(x, level) for level, (_, x) in enumerate(top_k)], 1)
    deltas = torch.cat([x.reshape(x.shape[0], -1, 4) for x in level_deltas], 1)
    anchors = canvas.generate_anchors(rpn.anchor_generator, maps)
    boxes = candidates.decode_selected_boxes(rpn.box_coder, deltas, anchors, indices)
    boxes = canvas.clip_boxes(boxes)
    scores = logits.sigmoid()
    scores = scores.where((logits > DROPPED_SCORE) & (scores >= rpn.score_thresh), DROPPED_SCORE)
    scores = candidates.drop_small_boxes(boxes, scores, rpn.min_size)
    return nms(boxes, scores, levels, rpn.nms_thresh, DROPPED_SCORE, rpn.post_nms_top_n())


def _pool_rois(model: Any, canvas: Canvas, features: Mapping[str, Tensor], boxes: Tensor) -> Tensor:
    pool = model.roi_heads.box_roi_pool
    if pool.scales is None or pool.map_levels is None:
        # The pooler infers its scales in its first call, from the image size on the canvas.
        resizing = get_resizing(model.transform)
        side = resizing.compute_resized_size(1, 1)[0]
        fill_fraction = side / (resizing.count_cells(side) * resizing.multiple)
        pool(features, [boxes[0, :1]], [[size * fill_fraction for size in canvas.pixels.shape[2:]]])
    maps = [x for name, x in features.items() if name in pool.featmap_names]
    levels = pool.map_levels([boxes.flatten(0, 1)]).reshape(boxes.shape[:2]) if maps[1:] else None
    return roi_align(maps, boxes, pool.output_size, pool.scales, pool.sampling_ratio, levels=levels)
