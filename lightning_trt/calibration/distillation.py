"""Distillation: improve a calibrated state against the frozen float model, without labels.

Two thirds of the steps measure the curvature of the output error. The ranges and the rounding are
then solved for, and the remaining steps train the biases. Only the state changes, so the user's
weights stay the same and the engine gains no operator.

Training the rounding or the ranges with straight-through gradients measured worse: a few thousand
samples determine too few of the weights, and the others oscillate.
"""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from itertools import chain

from lightning_trt import progress
from lightning_trt.calibration import rounding
from lightning_trt.calibration.bias_correction import correct_biases
from lightning_trt.calibration.bias_training import BiasTrainer
from lightning_trt.calibration.channels import ChannelStatistics
from lightning_trt.calibration.cost_model import Flows, compute_speed_credit
from lightning_trt.calibration.curvature import CurvatureProbe
from lightning_trt.calibration.holdout import measure_output_errors
from lightning_trt.calibration.range_fitting import fit_quantizer
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.spool import CallSpool
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import log
from lightning_trt.planning.plan import Plan
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState

# The held-out batches are at most a quarter of all, and hold about this many samples.
_HOLDOUT_SAMPLE_COUNT = 128
_MAX_HOLDOUT_BATCH_COUNT = 32
_MIN_BATCH_COUNT = 4
_BIAS_CORRECTION_BATCH_COUNT = 4


def count_required_batches(step_count: int) -> int:
    """Return the number of batches with which no step repeats one."""
    return step_count and step_count + _MAX_HOLDOUT_BATCH_COUNT


def check_batch_count(batch_count: int) -> None:
    if batch_count < _MIN_BATCH_COUNT:
        raise LightningTRTError(
            f"`distillation_steps` needs at least {_MIN_BATCH_COUNT} batches, since some are held "
            f"out, but the data has {batch_count}. Pass more batches, or `distillation_steps=0`."
        )


class Distiller:
    """Collects the batches of a calibration loop, and then distills on them."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count
        self.spool = CallSpool(count_required_batches(step_count))

    @progress.show_phase("Distilling the ranges and the rounding")
    def fit_state(
        self,
        modules: Modules,
        state: QuantizationState,
        statistics: Mapping[str, ChannelStatistics],
        plan: Plan,
    ) -> QuantizationState:
        """Return `state` with a new rounding and new ranges, each only if it helps under `plan`."""
        _, indices, _ = self._split_batches()
        probe = CurvatureProbe(state, statistics)
        for calls in self.spool.read_chunks(indices):
            probe.replay_calls(modules, calls, training=False)
        variants = [state.to(state.device) for _ in range(2 if probe.profiles else 1)]
        for group, profile in probe.profiles.items():
            names = (point.name for point in state.active_points if point.group == group)
            layers = [probe.layers[name].sensitivity for name in names if name in probe.layers]
            variants[-1].activation_quantizers[group] = fit_quantizer(profile, layers)
        for variant in variants:
            for name, layer in probe.layers.items():
                statistics[name].covariance = layer.covariance if layer.has_data else None
            for quantizer in variant.weight_quantizers.values():
                quantizer.bias_correction = None
            rounding.apply_gptq(variant, statistics)
            chunks = self.spool.read_chunks(indices[:_BIAS_CORRECTION_BATCH_COUNT])
            correct_biases(modules, variant, list(chain.from_iterable(chunks)))
        candidates = [state, *variants]
        errors = self._measure_errors(modules, [x.copy_with_plan(plan) for x in candidates])
        return candidates[errors.index(min(errors))]

    @progress.show_phase("Distilling the biases")
    def finish_state(
        self,
        modules: Modules,
        calibrated: QuantizationState,
        state: QuantizationState,
        alternatives: Sequence[QuantizationState],
        flows: Flows,
    ) -> QuantizationState:
        """Train the biases of `state`, and return the best state, which may be `calibrated`.

        The `alternatives` have fewer float layers. None may have more error than `calibrated`.
        """
        _, _, indices = self._split_batches()
        trainer = BiasTrainer(state, self.spool.count_calls(indices))
        for calls in self.spool.read_chunks(indices):
            trainer.run_steps(modules, calls)
        candidates = [calibrated, state, trainer.create_state(), *alternatives]
        errors = self._measure_errors(modules, candidates)
        costs = [
            error * compute_speed_credit(x, calibrated, flows) if error <= errors[0] else math.inf
            for x, error in zip(candidates, errors, strict=True)
        ]
        index = costs.index(min(costs))
        log.info(
            "Held-out output error: %.2f%% after calibration, %.2f%% after distillation%s.",
            100 * errors[0] ** 0.5,
            100 * (errors[index] if index else min(errors[1:])) ** 0.5,
            "" if index else ", so the calibrated ranges are kept",
        )
        return candidates[index]

    def _measure_errors(self, modules: Modules, states: Sequence[QuantizationState]) -> list[float]:
        float_state = QuantizationState(Plan(states[0].plan.export_targets, ()), states[0].device)
        calls = chain.from_iterable(self.spool.read_chunks(self._split_batches()[0]))
        return measure_output_errors(modules, Simulation(float_state), states, calls)

    def _split_batches(self) -> tuple[list[int], list[int], list[int]]:
        """Return the indices of the held-out batches, the curvature steps and the bias steps."""
        batch_count = len(self.spool)
        indices = random.Random(0).sample(range(batch_count), batch_count)
        count = math.ceil(_HOLDOUT_SAMPLE_COUNT * batch_count / max(self.spool.sample_count, 1))
        count = min(count, _MAX_HOLDOUT_BATCH_COUNT, batch_count // 4)
        training = indices[count:]
        steps = [training[index % len(training)] for index in range(self.step_count)]
        boundary = math.ceil(2 * self.step_count / 3)
        return indices[:count], steps[:boundary], steps[boundary:]
