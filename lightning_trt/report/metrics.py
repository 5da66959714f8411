"""Compare the user's metrics on the float model and on the quantized one."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_trt.errors import LightningTRTError
from lightning_trt.report.formatting import format_metric
from lightning_trt.report.schema import Report

# The allowed absolute degradation of every metric, or of each named metric.
Tolerance = float | Mapping[str, float]

# The words in a metric's name that determine its direction.
_CLASS_SCORE = re.compile(
    r"\w*acc(uracy)?|f1\w*|m?ap|m?ar|m?iou|dice|jaccard|auc|auroc|precision|recall"
)
_OTHER_SCORE = re.compile(r"psnr|ssim|bleu|rouge\w*|r2|ndcg|mrr")
_REGRESSION_ERROR = re.compile(r"r?mse|mae|s?mape")
_OTHER_ERROR = re.compile(r"loss|err(or)?|nll|ppl|perplexity|wer|cer")
# An accuracy, unless another word makes it an error rate.
_TOP_K = re.compile(r"top\d+")
_NEGATED = re.compile(r"neg(ative)?")

# The default tolerances, as fractions of the float value.
SCORE_DECREASE = 0.02
_ERROR_INCREASE = 0.05
# The absolute tolerance of a classifier's loss or error rate, which may be near zero. An increase
# of the cross-entropy by 0.02 lowers the probability of the true class by `SCORE_DECREASE`.
_CLASSIFIER_ERROR_INCREASE = 0.02
# A perfect score as a fraction and as a percentage.
_PERFECT_SCORES = (1, 100)


@dataclass(frozen=True)
class MetricInfo:
    """A metric's properties apart from its value."""

    # 1 if torchmetrics or a monitor declares that higher is better, -1 if lower, and otherwise 0.
    direction: int = 0
    # Whether the logged value differed between steps. None if it was logged only once.
    varies: bool | None = None
    # Whether its torchmetrics object began the loop with updates from an earlier loop.
    stale: bool = False


@dataclass(frozen=True)
class MetricChange:
    """One metric on the float and on the quantized model. A non-finite value is None."""

    name: str
    float_value: float | None
    quantized_value: float | None
    tolerance: float | None = None
    info: MetricInfo = field(default_factory=MetricInfo)
    is_classifier: bool = False

    @property
    def direction(self) -> int:
        """1 if higher is better, -1 if lower is, and 0 if that is unknown."""
        if self.info.direction:
            return self.info.direction
        if _has_word(self.name, _NEGATED) or self._is_ambiguous:
            return 0
        if _has_word(self.name, _REGRESSION_ERROR, _OTHER_ERROR):
            return -1
        return int(_has_word(self.name, _CLASS_SCORE, _OTHER_SCORE, _TOP_K))

    @property
    def degradation(self) -> float:
        """The amount by which the metric became worse. With no direction, any change counts."""
        if self.float_value is None or self.quantized_value is None:
            return 0.0 if self.float_value is None else math.inf
        decrease = self.float_value - self.quantized_value
        return decrease * self.direction if self.direction else abs(decrease)

    @property
    def default_tolerance(self) -> float:
        magnitude = abs(self.float_value or 0)
        if self.direction >= 0:
            return SCORE_DECREASE * magnitude
        if not magnitude or (self.is_classifier and not _has_word(self.name, _REGRESSION_ERROR)):
            return max(_ERROR_INCREASE * magnitude, _CLASSIFIER_ERROR_INCREASE)
        return _ERROR_INCREASE * magnitude

    @property
    def has_limit(self) -> bool:
        """Whether it has a tolerance, or is known to be a score or an error."""
        return self.tolerance is not None or bool(self.direction) or self._is_ambiguous

    @property
    def has_failed(self) -> bool:
        """Whether it exceeds its limit, or is finite only in float."""
        if not self.has_limit:
            return math.isinf(self.degradation)
        limit = self.default_tolerance if self.tolerance is None else self.tolerance
        # Metrics are logged in FP32, where 0.91 - 0.9 is more than 0.01.
        return self.degradation > limit + 1e-6 * abs(self.float_value or 0)

    @property
    def is_unexplained(self) -> bool:
        """Whether it has no limit, yet has changed by more than a score may."""
        return not self.has_limit and self.degradation > self.default_tolerance

    @property
    def is_class_score(self) -> bool:
        return self.direction > 0 and _has_word(self.name, _CLASS_SCORE, _TOP_K)

    def explain_uninformative(self, classes_differ: bool) -> str | None:
        """Return why this metric does not show the quality of the engine, or None if it does.

        `classes_differ` says whether so many top classes differ from float's that a score which
        counts them should have changed.
        """
        if self.float_value is None:
            return "is not finite in float"
        if self.float_value == 0:
            return "is zero in float"
        if self.info.stale:
            return "includes an earlier loop, since its `reset()` was not called"
        if not self.has_limit:
            return "has no known direction and no `tolerance`"
        if self.quantized_value != self.float_value or self.info.varies:
            return None
        may_be_equal = self.info.varies is None or self.float_value in _PERFECT_SCORES
        is_plausible = self.is_class_score and may_be_equal and not classes_differ
        return None if is_plausible else "is constant"

    @property
    def _is_ambiguous(self) -> bool:
        """Whether the name has a score word and an error word, unless it ends like `dice_loss`."""
        return (
            _has_word(self.name, _CLASS_SCORE, _OTHER_SCORE)
            and _has_word(self.name, _REGRESSION_ERROR, _OTHER_ERROR)
            and _split_words(self.name.partition("/dataloader_idx_")[0])[-1] != "loss"
        )

    def format_values(self) -> str:
        before, after = map(format_metric, (self.float_value, self.quantized_value))
        return f"`{self.name}` from {before} to {after}"

    def __str__(self) -> str:
        limit = "" if self.tolerance is None else f" (tolerance {self.tolerance:g})"
        float_text, quantized_text = map(format_metric, (self.float_value, self.quantized_value))
        return f"`{self.name}` goes from {float_text} in float to {quantized_text}{limit}"


def pair_metrics(
    float_metrics: Mapping[str, Any],
    quantized_metrics: Mapping[str, Any],
    tolerance: Tolerance | None,
    info: Mapping[str, MetricInfo],
    is_classifier: bool = False,
) -> list[MetricChange]:
    """Return a `MetricChange` for each metric that both runs have logged."""
    return [
        MetricChange(
            name,
            _to_finite(float_metrics[name]),
            _to_finite(quantized_metrics[name]),
            tolerance.get(name) if isinstance(tolerance, Mapping) else tolerance,
            info.get(name, MetricInfo()),
            is_classifier,
        )
        for name in float_metrics
        if name in quantized_metrics
    ]


def get_changes(report: Report) -> list[MetricChange]:
    """Return the metrics that a report has both in float and on the engine."""
    info = {name: MetricInfo(**fields) for name, fields in report["metric_info"].items()}
    arguments = report["float_metrics"], report["metrics"], report["tolerance"], info
    float_error = report["closeness"]["float"]
    has_classes = float_error is not None and float_error["agreement"] is not None
    has_class_score = any(c.is_class_score and c.float_value for c in pair_metrics(*arguments))
    return pair_metrics(*arguments, is_classifier=has_classes or has_class_score)


def get_training_changes(report: Report) -> list[MetricChange]:
    """Return the validation metrics before and after training, in the order for display."""
    items = report["training_metrics"].items()
    changes = [
        MetricChange(k, x["before"], x["after"], info=MetricInfo(x["direction"])) for k, x in items
    ]
    is_classifier = any(change.is_class_score for change in changes)
    return rank_changes([replace(change, is_classifier=is_classifier) for change in changes])


def rank_changes(changes: list[MetricChange]) -> list[MetricChange]:
    """Sort `changes` for display: those with a tolerance, then scores, then errors."""
    return sorted(changes, key=lambda c: (c.tolerance is None, not c.direction, -c.direction))


def has_required_metrics(tolerance: Tolerance, logged: Mapping[str, Any]) -> bool:
    return logged.keys() >= tolerance.keys() if isinstance(tolerance, Mapping) else bool(logged)


def check_required_metrics(tolerance: Tolerance, logged: Mapping[str, Any], steps: str) -> None:
    """Raise if a metric of `tolerance` is missing from `logged`, or is not finite there."""
    if not has_required_metrics(tolerance, logged):
        raise LightningTRTError(
            f"`tolerance` is {tolerance}, but {steps} logged {list(logged) or 'no metric'}. Name "
            "a metric that is passed to `self.log` there."
        )
    for change in pair_metrics(logged, logged, tolerance, {}):
        if change.tolerance is not None and change.float_value is None:
            message = f"`{change.name}` is not finite in float. Remove it from `tolerance`."
            raise LightningTRTError(message)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+\d*", re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def _has_word(name: str, *patterns: re.Pattern[str]) -> bool:
    words = _split_words(name)
    words += [word.rstrip("0123456789") for word in words]
    return any(pattern.fullmatch(word) for pattern in patterns for word in words)


def _to_finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
