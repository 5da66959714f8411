"""The user's validation metrics before and after training, which show any damage that it did."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from lightning_trt.report.schema import TrainingMetric


@dataclass(frozen=True)
class Validation:
    # The finite metrics, and the direction of each as in `MetricInfo`.
    metrics: dict[str, float]
    directions: dict[str, int]
    # The number of batches of each loader. Validations with other counts ran on other data.
    batch_counts: list[float]


@dataclass
class ValidationHistory:
    # The last complete validation that no training step preceded in its Trainer run.
    pending: Validation | None = None
    # The validation before the last `fit`, and the last one during it.
    initial: Validation | None = None
    final: Validation | None = None

    def add_validation(self, validation: Validation, is_training: bool) -> None:
        if is_training:
            self.final = validation
        else:
            self.pending = validation

    def start_training(self) -> None:
        self.initial, self.final, self.pending = self.pending, None, None

    def clear_training(self) -> None:
        """Discard the validations of the last `fit`, whose weights or ranges are being replaced."""
        self.initial = self.final = None

    def pair_metrics(self) -> dict[str, TrainingMetric]:
        initial, final = self.initial, self.final
        if initial is None or final is None or initial.batch_counts != final.batch_counts:
            return {}
        return {
            name: {
                "before": value,
                "after": final.metrics[name],
                "direction": final.directions[name],
            }
            for name, value in initial.metrics.items()
            if name in final.metrics
        }

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> ValidationHistory:
        return cls(**{key: Validation(**fields) for key, fields in stored.items()})
