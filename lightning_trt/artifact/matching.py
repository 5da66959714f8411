"""Compare results in which rounding may add, drop or reorder rows, by nearest-neighbor matching.

These are detections, and results whose length depends on the data. In an elementwise comparison,
two swapped scores would count as a large error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_trt.artifact.arrays import Array, Tensor, to_numpy

# A table has four box coordinates, these columns, and then any other outputs for the box.
SCORE_COLUMN, LABEL_COLUMN, DETECTED_COLUMN, _EXTRA_COLUMN = range(4, 8)
# Larger outputs are subsampled to these sizes.
_MAX_COLUMN_COUNT = 16
_MAX_ROW_COUNT = 256
# Scores within this relative distance are tied, so correct runtimes may keep different boxes.
_TIE_TOLERANCE = 1e-6
# The similarity from which two boxes show the same object, like the usual IoU threshold.
_MIN_MATCH_SIMILARITY = 0.5


@dataclass(frozen=True)
class NmsOutputs:
    """The outputs that come from one non-maximum suppression, and so share an order of rows."""

    boxes: str
    scores: str | None = None
    labels: str | None = None
    count: str | None = None
    others: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [x for x in (self.boxes, self.scores, self.labels, self.count, *self.others) if x]

    def build_tables(self, outputs: Mapping[str, Array]) -> Array:
        """Return a table for each image, with a row for each box."""
        boxes = outputs[self.boxes]
        rank = np.broadcast_to(np.arange(boxes.shape[1]), boxes.shape[:2])
        columns = [
            outputs[self.scores] if self.scores else 1 / (1 + rank),
            outputs[self.labels] if self.labels else 0 * rank,
            rank < outputs[self.count][:, None] if self.count else rank >= 0,
        ]
        extras = (boxes[..., 4:], *map(outputs.get, self.others))
        flat = (x.reshape(*rank.shape, -1) for x in extras if x is not None and x.size)
        sampled = (x[..., :: -(-x.shape[2] // _MAX_COLUMN_COUNT)] for x in flat)
        tables = np.concatenate([boxes[..., :4], np.stack(columns, 2), *sampled], 2, dtype=float)
        return np.nan_to_num(tables, posinf=0, neginf=0)


@dataclass(frozen=True)
class MatchResult:
    # The weighted mean of 1 minus each row's similarity to its best match, from 0 to 1.
    error: float
    # The effective sample size of those weights.
    effective_row_count: float
    # The number of rows that are detections, and of those that have a match of the same object.
    result_count: int
    matched_count: int


# For each query row: its weight, whether it is a detection, and its highest similarity.
RowMatches = tuple[Array, Array, Array]


def match_symmetrically(
    matcher: Callable[[Array, Array], RowMatches], first: Iterable[Array], second: Iterable[Array]
) -> MatchResult:
    """Match each pair of tables in both directions, so that a row missing from either counts."""
    pairs = list(zip(first, second, strict=True))
    return summarize_matches(matcher(*pair) for a, b in pairs for pair in ((a, b), (b, a)))


def match_detections(*results: Iterable[Mapping[str, Tensor]]) -> MatchResult:
    """Match two results of a detector, which have a dict of torch tensors for each image."""
    outputs = NmsOutputs("boxes", "scores", "labels")

    def build_table(detections: Mapping[str, Tensor]) -> Array:
        return outputs.build_tables({key: to_numpy(x)[None] for key, x in detections.items()})[0]

    return match_symmetrically(match_boxes, *(map(build_table, result) for result in results))


def summarize_matches(matches: Iterable[RowMatches]) -> MatchResult:
    columns = [np.concatenate(column) for column in zip(*matches, strict=True)]
    if not columns:
        return MatchResult(0.0, 0.0, 0, 0)
    weights, is_result, similarity = columns
    total_weight = float(weights.sum())
    return MatchResult(
        error=float(weights @ (1 - similarity)) / (total_weight or 1),
        effective_row_count=total_weight**2 / (float(weights @ weights) or 1),
        result_count=int(is_result.sum()),
        matched_count=int((is_result & (similarity >= _MIN_MATCH_SIMILARITY)).sum()),
    )


def match_boxes(queries: Array, candidates: Array) -> RowMatches:
    """Match the boxes of table `queries` to `candidates`, weighted by their squared scores."""
    similarity = _compute_box_similarity(queries[:, None], candidates[None]).max(1, initial=0)
    scores = queries[:, SCORE_COLUMN]
    is_tied = np.isclose(scores[:, None], scores, rtol=_TIE_TOLERANCE, atol=0).sum(1) > 1
    is_counted = ~is_tied | np.isclose(similarity, 1, atol=0.1)
    return scores**2 * is_counted, queries[:, DETECTED_COLUMN] > 0, similarity


def match_points(queries: Array, candidates: Array) -> RowMatches:
    """Match a sample of `queries` to `candidates`, by distance relative to their deviation."""
    sample = queries[:: -(-len(queries) // _MAX_ROW_COUNT) or 1]
    similarity = np.zeros(len(sample))
    if len(queries) and len(candidates):
        center = candidates.mean(0) if len(candidates) > 1 else 0
        centered = candidates - center
        squared_norms = (centered**2).sum(1)
        nearest = [(squared_norms - 2 * centered @ x).min() + x @ x for x in sample - center]
        distances = np.sqrt(np.array(nearest).clip(0) / (squared_norms.mean() or 1e-30))
        # Queries beyond the number of candidates have no match, however near a candidate is.
        similarity = (1 - distances).clip(0, len(candidates) / len(queries))
    return np.ones(len(sample)), np.ones(len(sample), bool), similarity


def _compute_box_similarity(a: Array, b: Array) -> Array:
    """Return the similarity, from 0 to 1, of the table rows `a` and `b`, which broadcast.

    For nearby boxes it approximates IoU. Unlike IoU, it is also defined for boxes with no area.
    """
    side_lengths = sum(np.abs(x[..., 2:4] - x[..., :2]).sum(2) for x in (a, b))
    distance = 4 * np.abs(a[..., :4] - b[..., :4]).sum(2) / (side_lengths + 1e-30)
    similarity = (1 - distance).clip(0) * (a[..., LABEL_COLUMN] == b[..., LABEL_COLUMN])
    # Being on opposite sides of the score threshold halves the similarity.
    similarity *= 1 - np.abs(a[..., DETECTED_COLUMN] - b[..., DETECTED_COLUMN]) / 2
    for columns in (slice(SCORE_COLUMN, SCORE_COLUMN + 1), slice(_EXTRA_COLUMN, None)):
        x, y = (rows[..., columns] for rows in (a, b))
        similarity *= 1 - np.abs(x - y).sum(2) / ((np.abs(x) + np.abs(y)).sum(2) + 1e-30)
    return similarity
