"""Greedy non-maximum suppression, exact for any number of candidates, in one fixed-shape loop.

Each iteration takes the highest-scoring undecided candidates. Those that no higher-scoring one
overlaps are kept, and suppress all that they overlap. The top candidate is always kept, so there
are at most `max_detections` iterations, and for most images only a few.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lightning_trt import internals
from lightning_trt.capture.operators import OperatorMode
from lightning_trt.ops import ranking
from lightning_trt.ops.ranking import DROPPED_SCORE

# An iteration takes `max_detections // 4` candidates, within these bounds.
_MIN_BLOCK_SIZE = 64
_MAX_BLOCK_SIZE = 256


class Detections(NamedTuple):
    """Each image's boxes by descending score. Only its first `count` rows are detections."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    count: Tensor  # type: ignore[assignment]


def nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None = None,
    iou_threshold: float = 0.5,
    score_threshold: float = 0.0,
    max_detections: int = 100,
) -> Detections:
    """Apply `torchvision.ops.batched_nms` to each image's boxes above `score_threshold`.

    Args:
        boxes: `[batch, candidates, 4]`, as x1, y1, x2, y2. Further columns are passed through.
        scores: `[batch, candidates]`.
        labels: Integers with the shape of `scores`. Only boxes of one label suppress each other.
        iou_threshold: A box is suppressed if its IoU with a higher-scoring kept box exceeds this.
        score_threshold: The exclusive lower bound of a detection's score.
        max_detections: The number of output rows per image.

    Returns:
        FP32 `boxes` and `scores` and int64 `labels`, with `max_detections` rows for each image,
        and an int64 `count` of the rows that are detections. The other rows hold the top boxes
        below `score_threshold`, so that an engine can be verified on an empty image, then zeros.
    """
    if boxes.ndim != 3 or boxes.shape[-1] < 4 or scores.ndim != 2 or max_detections < 1:
        raise ValueError(
            "`nms` expects boxes [batch, candidates, 4], scores [batch, candidates] and a positive "
            f"`max_detections`, not {list(boxes.shape)}, {list(scores.shape)} and {max_detections}."
        )
    arguments = boxes, scores, labels, iou_threshold, score_threshold, max_detections
    # The iteration count depends on the data, so planning and the simulation see one operator.
    if torch.compiler.is_exporting():
        return internals.call_without_mode(OperatorMode, _suppress_boxes, *arguments)
    if has_torch_function((boxes, scores)):
        return handle_torch_function(nms, (boxes, scores), *arguments)
    return _suppress_boxes(*arguments)


def _suppress_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, iou: float, threshold: float, count: int
) -> Detections:
    block_size = min(max(count // 4, _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
    labels = torch.zeros_like(scores, dtype=torch.int64) if labels is None else labels.long()
    boxes = F.pad(boxes.float(), (0, 0, 0, block_size))
    labels = F.pad(labels, (0, block_size))
    scores = F.pad(scores.float(), (0, block_size), value=DROPPED_SCORE)
    scores = scores.where(scores > DROPPED_SCORE, DROPPED_SCORE)
    threshold = max(threshold, DROPPED_SCORE)

    order = torch.arange(scores.shape[1], device=scores.device)
    corners = [boxes.detach()[..., i].clone() for i in range(4)]
    constants = (scores.detach(), *corners, labels, order)
    # The scores of the undecided candidates, and a mask of the candidates that are not suppressed.
    state = scores.detach().where(scores > threshold, DROPPED_SCORE), scores > DROPPED_SCORE
    condition = partial(_is_unfinished, count)
    body = partial(_run_iteration, block_size, iou)
    if torch.compiler.is_exporting():
        state = torch.ops.higher_order.while_loop(condition, body, state, constants)
    else:
        while condition(*state, *constants):
            state = body(*state, *constants)

    top_scores, indices = ranking.select_top_k(scores.where(state[1], DROPPED_SCORE), count)
    is_valid = top_scores > DROPPED_SCORE
    return Detections(
        ranking.gather_rows(boxes, indices).where(is_valid[..., None], 0),
        top_scores.where(is_valid, 0),
        labels.gather(1, indices).where(is_valid, 0),
        (top_scores > threshold).sum(1),
    )


def _is_unfinished(count: int, pending: Tensor, is_live: Tensor, scores: Tensor, *rest: Any) -> Any:
    """Return whether fewer than `count` kept boxes outrank some image's top undecided candidate."""
    top_score, index = pending.max(1, keepdim=True)
    is_ahead = is_live & ((scores > top_score) | ((scores == top_score) & (rest[-1] < index)))
    return ((top_score > DROPPED_SCORE) & (is_ahead.sum(1, keepdim=True) < count)).sum() > 0


def _run_iteration(
    block_size: int, iou: float, pending: Tensor, is_live: Tensor, _: Tensor, *constants: Tensor
) -> tuple[Tensor, Tensor]:
    *columns, order = constants
    top_scores, indices = ranking.select_top_k_unpadded(pending, block_size)
    block = [column.gather(1, indices) for column in columns]
    rank = torch.arange(block_size, device=pending.device)
    is_overlapped = (_find_overlaps(block, block, iou) & (rank[:, None] < rank)).any(1)
    is_kept = ((top_scores > DROPPED_SCORE) & ~is_overlapped).unsqueeze(2)
    is_accepted = (is_kept & (indices.unsqueeze(2) == order)).any(1)
    is_suppressed = (is_kept & _find_overlaps(block, columns, iou)).any(1) & ~is_accepted
    return pending.where(~(is_suppressed | is_accepted), DROPPED_SCORE), is_live & ~is_suppressed


def _find_overlaps(first: list[Tensor], second: list[Tensor], iou: float) -> Tensor:
    """Return which pairs have one label and an IoU above `iou`. A set is x1, y1, x2, y2, label."""
    a = [x.unsqueeze(2) for x in first]
    b = [x.unsqueeze(1) for x in second]
    width, height = ((a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).relu() for i in (0, 1))
    area_a, area_b = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    intersection = width * height
    return (intersection / (area_a + area_b - intersection) > iou) & (a[4] == b[4])
