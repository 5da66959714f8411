"""The state of one loop over calibration data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from lightning_trt.calibration.calibrator import Calibrator
from lightning_trt.calibration.distillation import (
    Distiller,
    check_batch_count,
    count_required_batches,
)
from lightning_trt.capture.calls import Call
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState


@dataclass(frozen=True)
class CalibrationSettings:
    # The number of each loader's batches that calibrate, or None for all. Later ones only distill.
    batch_count: int | None = None
    distillation_steps: int = 0

    @property
    def total_batch_count(self) -> int | None:
        """The number of batches to read, or None for all."""
        required_count = count_required_batches(self.distillation_steps)
        return self.batch_count and max(self.batch_count, required_count)


class CalibrationLoop:
    """Observes the steps of a loop and keeps their calls for distillation, until it is closed."""

    def __init__(self, calibrator: Calibrator, settings: CalibrationSettings) -> None:
        self.state: QuantizationState | None = None
        # Whether the current step calibrates.
        self.is_observing = True
        self._calibrator = calibrator
        self._settings = settings
        self._simulation: Simulation | None = None
        self._simulation_stack = ExitStack()
        self._distiller: Distiller | None = None
        if settings.distillation_steps and calibrator.ranks.rank == 0:
            self._distiller = Distiller(settings.distillation_steps)

    def start_step(self, batch_index: int) -> None:
        limit = self._settings.batch_count or math.inf
        self.is_observing = batch_index < limit or self.state is None
        if self._simulation is not None:
            self._simulation.observing = self.is_observing

    def start_observing(self, state: QuantizationState, calls: Sequence[Call]) -> None:
        """Observe `calls`, from which `state` was planned, and then the model's own calls."""
        self.state = state
        self._calibrator.observe_calls(state, calls)
        self._simulation = Simulation(state, quantizing=False, observing=True)
        self._simulation_stack.enter_context(self._simulation.apply_plan(self._calibrator.modules))

    def finish_step(self, calls: list[Call]) -> None:
        if self._distiller is not None and calls:
            self._distiller.spool.add_batch(calls)

    def compute_state(self, calls: Sequence[Call]) -> QuantizationState:
        """Return the final ranges, optimized on `calls`. All ranks must call this."""
        assert self.state is not None
        self._simulation_stack.close()
        calibrator = self._calibrator
        if calibrator.options.ranges is not None:
            return self.state
        if self._settings.distillation_steps:
            batch_count = len(self._distiller.spool) if self._distiller else 0
            check_batch_count(calibrator.ranks.gather_objects(batch_count)[0])
        calibrator.update_scales(self.state)
        return calibrator.optimize_state(self.state, calls, distiller=self._distiller)[0]

    def close(self) -> None:
        self._simulation_stack.close()
        if self._distiller is not None:
            self._distiller.spool.close()
