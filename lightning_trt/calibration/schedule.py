"""The phases of quantized training, as pure functions of the number of completed batches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

Phase = Literal["float", "calibrate", "train", "finalize", "frozen"]

DEFAULT_CALIBRATION_BATCHES = 16
# In the "train" phase, observers record and ranks merge them on one batch in this many.
UPDATE_INTERVAL_BATCHES = 16


@dataclass(frozen=True)
class Schedule:
    """The batch counts at which each phase begins. An infinite count is the end of the run."""

    calibration_start: int
    training_start: int
    finalization_start: float
    freeze_start: float

    @classmethod
    def from_options(
        cls, start: float, calibration_batches: int | None, freeze: float, total: float
    ) -> Schedule:
        """Convert batches (int) and fractions (float) to counts, for a run of `total` batches."""
        if isinstance(start, float) and start > 0 and math.isinf(total):
            raise ValueError(
                f"QATCallback(start={start}) is a fraction of the run, but this run's length is "
                "unknown. Pass `start` in batches, or set the Trainer's `max_steps`."
            )
        first = int(start * total) if start and isinstance(start, float) else int(start)
        default_length = min(DEFAULT_CALIBRATION_BATCHES, (total - first) / 8)
        length = calibration_batches or int(max(1, default_length))
        if isinstance(freeze, float):
            freeze = math.inf if freeze == 1 or math.isinf(total) else int(freeze * total)
        freeze = max(freeze, first + length)
        return cls(first, first + length, max(freeze - length + 1, first + length), freeze)

    def get_phase(self, batch_count: int) -> Phase:
        """Return the phase of the batch that follows `batch_count` completed batches."""
        if batch_count < self.calibration_start:
            return "float"
        if batch_count < self.training_start:
            return "calibrate"
        if batch_count < self.finalization_start:
            return "train"
        return "finalize" if batch_count < self.freeze_start else "frozen"

    def should_update(self, batch_count: int) -> bool:
        elapsed = batch_count - self.training_start
        return elapsed > 0 and elapsed % UPDATE_INTERVAL_BATCHES == 0

    def should_reoptimize(self, batch_count: int) -> bool:
        """Return True each time that the batch count since `calibration_start` has doubled."""
        length = self.training_start - self.calibration_start
        multiple, remainder = divmod(batch_count - self.calibration_start, length or 1)
        is_training = self.training_start < batch_count < self.finalization_start
        return is_training and not remainder and multiple.bit_count() == 1

    def should_decay(self, batch_count: int) -> bool:
        """Return whether this update halves the histograms: whenever the run has grown by 25%.

        So they decay quickly while the weights change quickly, and eventually span whole epochs,
        so that the order of the data does not matter.
        """
        count = batch_count - self.training_start
        return int(math.log(count + UPDATE_INTERVAL_BATCHES, 1.25)) != int(math.log(count, 1.25))
