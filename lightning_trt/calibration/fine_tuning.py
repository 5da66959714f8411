"""Quantized training of weights that are already trained, starting from calibration's solution.

The steps use calibration's placement, transforms and ranges. The ranges do not follow observed
values, since shifts and bias corrections are exact only for the scales that they were fitted to.
The weights of a step depend on the format:

- INT8 weights stay in float, and GPTQ rounds them for each evaluation. Their quantization step is
  so small that a few updates invalidate a stored rounding, and rounding to nearest would train the
  weights to cancel an error that GPTQ then replaces.
- Other formats keep GPTQ's offsets from the nearest values, and are deployed as they were trained.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_trt import progress
from lightning_trt.calibration import channels, rounding
from lightning_trt.calibration.bias_correction import correct_biases, correct_weight_biases
from lightning_trt.calibration.cost_model import compute_speed_credit, trace_flows
from lightning_trt.calibration.holdout import measure_output_errors
from lightning_trt.calibration.optimization import split_calls
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.planning.plan import Plan
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.formats import INT8
from lightning_trt.simulation.simulation import BoundPoint, Simulation
from lightning_trt.simulation.state import QuantizationState

# A block of at most this many rows and columns represents a weight. With fewer than the minimum,
# the statistic of `_is_trained` is too noisy.
_MAX_BLOCK_SIZE = 256
_MIN_BLOCK_SIZE = 16
# The statistic is near 1 for a random matrix, and lower for an orthogonal one.
_TRAINED_THRESHOLD = 1.15
# New ranges must reduce the squared error by this factor. They have seen fewer samples than those
# of training, so they clip more often than a small held-out set can show.
_RECALIBRATION_MARGIN = 1.25


def classify_weights(modules: Modules) -> dict[str, bool]:
    """Return by module path whether its largest weight is trained, if large enough to tell."""
    return {
        path: _is_trained(weight.detach().flatten(1))
        for path, module in modules.get_all_modules().items()
        if (weight := max(_list_matrices(module), key=Tensor.numel, default=None)) is not None
    }


def _list_matrices(module: torch.nn.Module) -> list[Tensor]:
    return [
        weight
        for weight in module.parameters(recurse=False)
        if not torch.nn.parameter.is_lazy(weight) and weight.ndim > 1
        if min(weight.flatten(1).shape) >= _MIN_BLOCK_SIZE
    ]


def _is_trained(matrix: Tensor) -> bool:
    """Whether the singular values of `matrix` vary more than those of a random initialization.

    For m × n independent values, ‖W Wᵀ‖² / ‖W‖⁴ has the mean (m + n + 1) / (m n).
    """
    block = matrix[:_MAX_BLOCK_SIZE, :_MAX_BLOCK_SIZE].to("cpu", torch.float64)
    expected = (sum(block.shape) + 1) / block.numel() * block.norm() ** 4
    return bool((block @ block.T).square().sum() > _TRAINED_THRESHOLD * expected)


def is_mostly_trained(plan: Plan, is_trained_by_path: dict[str, bool]) -> bool:
    """Whether trained layers do most of the work of those layers that could be classified."""
    points = [point for point in plan.points if point.module in is_trained_by_path]
    trained_macs = sum(point.macs for point in points if is_trained_by_path[point.module])
    return 2 * trained_macs > sum(point.macs for point in points)


def prepare_state(modules: Modules, state: QuantizationState, calls: Sequence[Call]) -> None:
    """Convert a calibrated `state` to the weights of a fine-tuning step, in place."""
    had_corrections = any(q.bias_correction is not None for q in state.weight_quantizers.values())
    for quantizer in state.weight_quantizers.values():
        quantizer.weight_checksum = quantizer.bias_correction = None
        if quantizer.format is INT8:
            quantizer.rounding_deltas = None
    if had_corrections:
        fit_calls, holdout_calls = split_calls(modules, calls)
        correct_biases(modules, state, fit_calls[: len(holdout_calls)], rounds_int8_weights=False)


@progress.show_phase("Rounding the trained weights")
def finalize_state(
    modules: Modules,
    state: QuantizationState,
    fit_calls: Sequence[Call],
    holdout_calls: Sequence[Call],
    recalibrated: QuantizationState | None,
) -> QuantizationState:
    """Return the state that is closest, on `holdout_calls`, to the network that `state` trained.

    The candidates are `state` with GPTQ and bias correction, `state` itself, and `recalibrated`.
    A lower latency of the last one compensates for error, at calibration's rate.
    """
    statistics = channels.measure_channels(modules, state, fit_calls, training=False)
    for point in state.active_points:
        layer = statistics.get(point.name)
        quantizer = state.weight_quantizers.get(point.name)
        if layer and quantizer and quantizer.format is not INT8:
            layer.covariance = None
            if quantizer.rounding_deltas is not None:
                weight = rounding.get_smoothed_weight(BoundPoint(point, state), layer)
                quantizer.store_rounding(quantizer.quantize_weight(weight)[0], weight)
    corrected = state.to(state.device)
    rounding.apply_gptq(corrected, statistics)
    correct_weight_biases(modules, corrected, fit_calls[: len(holdout_calls)])
    candidates = [corrected, state, *([recalibrated] if recalibrated else [])]
    errors = measure_output_errors(modules, _UnroundedSimulation(state), candidates, holdout_calls)
    if recalibrated:
        # It has only the float layers and transforms that the trained weights need.
        credit = compute_speed_credit(recalibrated, state, trace_flows(modules, holdout_calls))
        errors[-1] *= _RECALIBRATION_MARGIN * credit
    return candidates[errors.index(min(errors))]


class _UnroundedSimulation(Simulation):
    """The function that straight-through gradients train: activations clip, but are not rounded.

    The float model is no valid reference, since the weights may have come to rely on clipping.
    """

    rounds_int8_weights = False

    def quantize_activation(
        self,
        quantizer: ActivationQuantizer,
        x: Tensor,
        inplace_gradient: bool = False,
        clamp_max: float | None = None,
    ) -> Tensor:
        return x if quantizer.scale is None else x.clamp(-quantizer.amax, quantizer.amax)
