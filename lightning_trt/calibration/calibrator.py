"""Create and update a quantization state, keeping it identical on all ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from lightning_trt import progress
from lightning_trt.calibration import fine_tuning, optimization, refit, sensitivity
from lightning_trt.calibration.call_scales import set_call_scales
from lightning_trt.calibration.distillation import Distiller
from lightning_trt.calibration.distributed import broadcast_norm_statistics, run_unsharded
from lightning_trt.calibration.optimization import OptimizationResult, optimize_quantization
from lightning_trt.calibration.options import QuantizationOptions
from lightning_trt.calibration.ranks import Ranks
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.modules import Modules, format_module_path, get_module_device
from lightning_trt.capture.replica import Replica
from lightning_trt.capture.tracer import trace_call
from lightning_trt.errors import LightningTRTError
from lightning_trt.planning.plan import Plan
from lightning_trt.planning.planner import EXCLUDED_REASON, make_plan
from lightning_trt.quant.activations import choose_scales
from lightning_trt.quant.formats import SCHEMES
from lightning_trt.quant.observer import decay_observers
from lightning_trt.simulation.replay import WeightOverrides, replay_calls
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState


@dataclass(frozen=True)
class Calibrator:
    """Plans a model and chooses its scales. All `ranks` must call a method that takes `calls`."""

    modules: Modules
    options: QuantizationOptions = field(default_factory=QuantizationOptions)
    # The export targets that the `module` argument names.
    named_targets: tuple[str, ...] = ()
    ranks: Ranks = field(default_factory=Ranks)

    @run_unsharded
    @torch.inference_mode(False)
    @progress.show_phase("Finding the layers to quantize")
    def create_state(
        self, targets: tuple[str, ...] | None, calls: Sequence[Call], flows: Sequence[Dataflow]
    ) -> QuantizationState | None:
        """Plan from one step's `calls` and training `flows`. None if no rank has `targets`."""
        state = None
        ranges = self.options.ranges
        if targets is not None:
            try:
                eval_flows = [trace_call(self.modules, call) for call in calls]
            except Exception:
                if not flows:
                    raise
                eval_flows = list(flows)  # The model rejects its training arguments in eval mode.
            excluded = self.modules.match_patterns(self.options.exclude, targets)
            schemes = self.options.get_module_schemes(self.modules, targets)
            schemes |= ranges.get_module_schemes(self.modules, targets) if ranges else {}
            arguments = self.modules, targets, eval_flows, flows, excluded, schemes
            unmerged = ranges and make_plan(*arguments, merges_adapters=False)
            plan = make_plan(*arguments)
            if ranges and unmerged:  # A file with entries for adapters keeps them separate.
                plan = max(plan, unmerged, key=lambda x: ranges.count_matches(x, self.modules))
            state = QuantizationState(plan, get_module_device(self.modules.model))
        if (state := self._broadcast_state(state)) is None:
            return None
        plan = state.plan
        if not any(point.has_weight and not point.is_untraced for point in plan.quantized_points):
            reasons = {f"`{p.name}` is {p.reason}" for p in plan.points[:3] if not p.is_quantized}
            cause = "; ".join(sorted(reasons)) or "no convolution or linear layer runs"
            raise LightningTRTError(
                f"Nothing in {', '.join(map(format_module_path, plan.export_targets))} can be "
                f"quantized: {cause}. Check `module` and `exclude`, or remove QATCallback for an "
                "FP16 engine."
            )
        if ranges is not None:
            if {call.path for call in calls} >= set(plan.export_targets):
                ranges.check_names(state, self.modules)
            ranges.apply_ranges(state, self.modules)
        return state

    @torch.inference_mode(False)
    def adapt_state(self, state: QuantizationState) -> QuantizationState:
        """Return a copy of `state` on the model's device, restricted by `module` and `exclude`."""
        state.check_architecture(self.modules)
        state = state.to(get_module_device(self.modules.model))
        if self.named_targets and self.named_targets != state.plan.export_targets:
            scope = self.modules.get_subtrees(*self.named_targets)
            points = tuple(replace(point, uses_boundary=False) for point in state.plan.points)
            state.set_plan(Plan(self.named_targets, tuple(p for p in points if p.module in scope)))
        excluded = self.modules.match_patterns(self.options.exclude, state.plan.export_targets)
        names = [point.name for point in state.plan.quantized_points if point.module in excluded]
        state.set_plan(state.plan.disable_points(dict.fromkeys(names, EXCLUDED_REASON)))
        self._check_formats(state.plan)
        return state

    def _check_formats(self, plan: Plan) -> None:
        """Raise if `formats` conflicts with a stored `plan`, whose formats cannot change."""
        if set(self.options.formats.values()) <= {"int8"} or self.options.ranges is not None:
            return
        schemes = self.options.get_module_schemes(self.modules, plan.export_targets)
        for point in plan.points:
            requested = schemes.get(point.module, SCHEMES["int8"])
            if point.scheme not in (None, requested) and not point.reason:
                raise LightningTRTError(
                    f"`formats` asks for {requested} in `{point.name}`, but the ranges were made "
                    f"for {point.scheme}. Omit `formats`, or set new ranges with "
                    "`QATCallback.calibrate` or a new `trainer.fit`."
                )

    @run_unsharded
    def observe_calls(
        self, state: QuantizationState, calls: Sequence[Call], batch_statistics: bool = False
    ) -> None:
        simulation = Simulation(state, quantizing=False, observing=True)
        replay_calls(self.modules, simulation, calls, batch_statistics)

    @torch.inference_mode(False)
    def update_scales(
        self,
        state: QuantizationState,
        only_missing: bool = False,
        only_increase: bool = False,
        decay: bool = False,
    ) -> None:
        """Choose scales from all ranks' histograms. With `decay`, then halve the histograms."""
        self.merge_observers(state)
        quantizers = state.activation_quantizers.values()
        selected = (q for q in quantizers if q.scale is None or not only_missing)
        choose_scales(selected, self.options.calibration, only_increase)
        decay_observers([q.observer for q in quantizers if decay and q.observer.has_data])
        self.clear_duplicate_observers(state)

    @run_unsharded
    @torch.inference_mode(False)
    @progress.show_phase("Calibrating")
    def optimize_state(
        self,
        state: QuantizationState,
        calls: Sequence[Call],
        training: bool = False,
        distiller: Distiller | None = None,
    ) -> tuple[QuantizationState, OptimizationResult]:
        """Run `optimize_quantization` on rank 0, and return its state and result on all ranks."""
        result = OptimizationResult()
        if self.ranks.rank == 0 and calls:
            set_call_scales(self.modules, state, calls, training)
            settings = self.options.calibration == "auto", self.options.sensitivity
            result = optimize_quantization(
                self.modules, state, calls, *settings, training, distiller
            )
        with self.ranks.extend_timeout():
            state = self._broadcast_state(state) or state
        transformed = [q for q in state.activation_quantizers.values() if q.has_transform]
        # Their scales cover only rank 0's samples, which are enough only with distillation.
        if (
            transformed
            and self.ranks.world_size > 1
            and not self.ranks.gather_objects(bool(distiller))[0]
        ):
            self.observe_calls(state, calls, training)
            self.merge_observers(state)
            choose_scales(transformed, self.options.calibration, only_increase=True)
            self.clear_duplicate_observers(state)
        return state, self.ranks.gather_objects(result)[0]

    @run_unsharded
    @torch.inference_mode(False)
    def measure_training_error(
        self, state: QuantizationState, calls: Sequence[Call], rounds_int8_weights: bool
    ) -> float:
        """Return rank 0's estimate of the output error of `state` in a training step."""
        error = 0.0
        if self.ranks.rank == 0 and calls:
            _, holdout_calls = optimization.split_calls(self.modules, calls, training=True)
            errors = sensitivity.measure_errors(
                self.modules, state, holdout_calls, True, rounds_int8_weights
            )
            error = sum(point_error.output_error for point_error in errors.values())
        with self.ranks.extend_timeout():
            return self.ranks.gather_objects(error)[0]

    @run_unsharded
    def classify_weights(self) -> dict[str, bool]:
        """Return by module path whether rank 0's weights are trained."""
        result = {} if self.ranks.rank else fine_tuning.classify_weights(self.modules)
        return self.ranks.gather_objects(result)[0]

    @run_unsharded
    @torch.inference_mode(False)
    def prepare_fine_tuning(
        self, state: QuantizationState, calls: Sequence[Call]
    ) -> QuantizationState:
        """Return the state for the training steps that follow the calibration of `state`."""
        if self.ranks.rank == 0 and calls:
            fine_tuning.prepare_state(self.modules, state, calls)
        with self.ranks.extend_timeout():
            return self._broadcast_state(state) or state

    @run_unsharded
    @torch.inference_mode(False)
    def finalize_fine_tuning(
        self,
        state: QuantizationState,
        calls: Sequence[Call],
        weights: WeightOverrides,
        base_state: QuantizationState | None,
    ) -> QuantizationState:
        """Round the trained weights. With `base_state`, a new calibration of its plan competes."""
        fit_calls, holdout_calls = optimization.split_calls(self.modules, calls)
        recalibrated = base_state and self.recalibrate_state(base_state, fit_calls, weights)
        if self.ranks.rank == 0 and calls:
            modules = Replica(self.modules, "", precision="original", weights=weights).modules
            state = fine_tuning.finalize_state(
                modules, state, fit_calls, holdout_calls, recalibrated
            )
        with self.ranks.extend_timeout():
            return self._broadcast_state(state) or state

    @run_unsharded
    @progress.show_phase("Calibrating")
    def recalibrate_state(
        self, state: QuantizationState, calls: Sequence[Call], weights: WeightOverrides
    ) -> QuantizationState:
        """Calibrate the plan of `state` on `calls` alone, discarding the scales of training."""
        replica = Replica(self.modules, "", precision="original", weights=weights)
        calibrator = replace(self, modules=replica.modules)
        new_state = QuantizationState(state.plan, replica.device)
        with torch.inference_mode(False), torch.no_grad():
            calibrator.observe_calls(new_state, calls)
            calibrator.update_scales(new_state)
            return calibrator.optimize_state(new_state, calls)[0]

    @run_unsharded
    @torch.inference_mode(False)
    @progress.show_phase("Adjusting the ranges to eval mode")
    def refit_scales(
        self, state: QuantizationState, calls: Sequence[Call], weights: WeightOverrides = None
    ) -> None:
        weights = broadcast_norm_statistics(self.modules, self.ranks, weights)
        if any(point.is_repeated for point in state.plan.points):
            set_call_scales(self.modules, state, calls, weights=weights)
            state.set_plan(self.ranks.gather_objects(state.plan)[0])
        method = self.options.calibration
        refit.refit_scales(self.modules, state, calls, method, self.merge_observers, weights)

    @torch.inference_mode(False)
    def merge_observers(self, state: QuantizationState) -> None:
        """Replace each rank's histograms by the sum over all ranks."""
        if self.ranks.world_size == 1:
            return
        observers = [quantizer.observer for quantizer in state.activation_quantizers.values()]
        gathered = self.ranks.gather_objects([observer.to_dict() for observer in observers])
        state.clear_observers()
        for histograms in gathered:
            for observer, histogram in zip(observers, histograms, strict=True):
                observer.merge_dict(histogram)

    def clear_duplicate_observers(self, state: QuantizationState) -> QuantizationState:
        """Keep merged histograms only on rank 0, so that the next merge counts them once."""
        if self.ranks.rank:
            state.clear_observers()
        return state

    def _broadcast_state(self, state: QuantizationState | None) -> QuantizationState | None:
        """Return the state of the first rank that has one."""
        if self.ranks.world_size == 1:
            return state
        stored = state.to_dict(include_observers=True) if state else None
        if (stored := next(filter(None, self.ranks.gather_objects(stored)), None)) is None:
            return None
        return self.clear_duplicate_observers(self.adapt_state(QuantizationState.from_dict(stored)))
