"""Decode a head's outputs into candidate boxes, with the same count for every image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_trt.ops.ranking import DROPPED_SCORE, gather_rows


def decode_boxes(coder: Any, deltas: Tensor, references: Tensor) -> Tensor:
    """Decode `[batch, count, 4 * classes]` regression `deltas` against their reference boxes."""
    decode = getattr(coder, "decode_single", coder.decode)
    return decode(deltas.flatten(0, 1), references.flatten(0, 1)).reshape(deltas.shape[0], -1, 4)


def decode_selected_boxes(coder: Any, deltas: Tensor, anchors: Tensor, indices: Tensor) -> Tensor:
    """Decode each image's `deltas` at `indices`, against the `anchors` that all images share."""
    return decode_boxes(coder, gather_rows(deltas, indices), anchors[indices])


def iterate_level_bounds(anchor_counts: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the start and end anchor index of each feature level."""
    return pairwise(accumulate(anchor_counts, initial=0))


def drop_small_boxes(boxes: Tensor, scores: Tensor, min_side: float) -> Tensor:
    """Return `scores`, with `DROPPED_SCORE` for each box that has a side below `min_side`."""
    x1, y1, x2, y2 = boxes.unbind(2)
    return scores.where(torch.minimum(x2 - x1, y2 - y1) >= min_side, DROPPED_SCORE)
