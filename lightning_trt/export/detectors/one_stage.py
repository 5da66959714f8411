"""RetinaNet, FCOS and SSD, from features to detections."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_trt.export.detectors.candidates import decode_selected_boxes, iterate_level_bounds
from lightning_trt.export.detectors.canvas import Canvas
from lightning_trt.ops import Detections, nms
from lightning_trt.ops.ranking import DROPPED_SCORE, gather_rows, select_top_k


def run_retinanet(model: Any, canvas: Canvas, features: Mapping[str, Tensor]) -> Detections:
    maps = list(features.values())
    outputs = model.head(maps)
    candidates = _select_per_level(model, maps, outputs["cls_logits"].sigmoid())
    return _run_nms(model, canvas, maps, outputs["bbox_regression"], candidates)


def run_fcos(model: Any, canvas: Canvas, features: Mapping[str, Tensor]) -> Detections:
    maps = list(features.values())
    outputs = model.head(maps)
    scores = (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
    candidates = _select_per_level(model, maps, scores)
    return _run_nms(model, canvas, maps, outputs["bbox_regression"], candidates)


def run_ssd(model: Any, canvas: Canvas, features: Mapping[str, Tensor]) -> Detections:
    """Run NMS on the top-scoring anchors of each class except the background."""
    maps = list(features.values())
    outputs = model.head(maps)
    class_scores = outputs["cls_logits"].softmax(2)[..., 1:].mT
    scores, indices = select_top_k(class_scores, model.topk_candidates)
    classes = torch.arange(1, scores.shape[1] + 1, device=scores.device)
    candidates = [x.flatten(1) for x in (scores, indices, classes[:, None].expand_as(indices))]
    return _run_nms(model, canvas, maps, outputs["bbox_regression"], candidates)


def _select_per_level(model: Any, maps: list[Tensor], scores: Tensor) -> list[Tensor]:
    """Return the scores, anchor indices and labels of each level's top (anchor, class) pairs."""
    class_count = scores.shape[2]
    per_location = model.anchor_generator.num_anchors_per_location()[0]
    levels = []
    for start, end in iterate_level_bounds([per_location * x.shape[2] * x.shape[3] for x in maps]):
        level = scores.index_select(1, torch.arange(start, end, device=scores.device))
        # The top pairs belong to the anchors with the top maxima, which are far fewer to rank.
        maxima, anchor_indices = select_top_k(level.amax(2), model.topk_candidates)
        pairs = gather_rows(level, anchor_indices)
        pairs = pairs.where(maxima[..., None] > DROPPED_SCORE, DROPPED_SCORE)
        top_scores, pair_indices = select_top_k(pairs.flatten(1), model.topk_candidates)
        indices = start + anchor_indices.gather(1, pair_indices // class_count)
        levels.append((top_scores, indices, pair_indices % class_count))
    return [torch.cat(tensors, 1) for tensors in zip(*levels, strict=True)]


def _run_nms(
    model: Any, canvas: Canvas, maps: list[Tensor], deltas: Tensor, candidates: Iterable[Tensor]
) -> Detections:
    scores, indices, labels = candidates
    anchors = canvas.generate_anchors(model.anchor_generator, maps)
    boxes = canvas.clip_boxes(decode_selected_boxes(model.box_coder, deltas, anchors, indices))
    return nms(
        boxes, scores, labels, model.nms_thresh, model.score_thresh, model.detections_per_img
    )
