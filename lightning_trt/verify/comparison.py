"""Compare the engines with PyTorch on some test batches, and raise if the error is too large."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_trt import progress
from lightning_trt.artifact import nodes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.capture.samples import SpacedSample
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import probing
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState
from lightning_trt.verify import class_scores, divergence, output_error
from lightning_trt.verify.output_error import (
    ErrorStatistics,
    is_within_tolerance,
)
from lightning_trt.verify.probes import evaluate_onnx
from lightning_trt.verify.results import OutputErrorSummary

# A partition is compared on its first calls up to these two limits, then only on new shapes.
_MAX_CALL_COUNT = 8
_MAX_SAMPLE_COUNT = 256
_MAX_NEW_SHAPE_COUNT = 4
# Beyond those, about this many calls are compared, evenly spaced over the iterations of a loop.
_MAX_ITERATION_COUNT = 8
# The number of samples per partition that are kept for the report's measurements.
_KEPT_SAMPLE_COUNT = 16
# FP16 rounds not only the weights, but also the activations, several times in each layer.
_FP16_NOISE_FACTOR = 3

# A call of a partition, and the engine's outputs.
_EngineCall = tuple[Partition, Call, list[Tensor]]


@dataclass(frozen=True)
class _OutputResult:
    """One output of one call. A pair counts top classes or boxes: simulation, then float."""

    statistics: ErrorStatistics
    equal_counts: tuple[int, ...] = (0, 0)
    total_counts: tuple[int, ...] = (0, 0)


class EngineComparison:
    def __init__(self, modules: Modules, state: QuantizationState | None, uses_half: bool) -> None:
        self._modules = modules
        self._state = state
        self._uses_half = uses_half
        self._pending: list[_EngineCall] = []
        # These are keyed by partition name, or by partition name and output index.
        self._batch_sizes: dict[str, list[int]] = defaultdict(list)
        self._iterations: dict[str, SpacedSample[_EngineCall]] = {}
        self._iteration_counts = Counter[str]()
        self._sample_counts = Counter[str]()
        self._shapes: dict[str, list[object]] = defaultdict(list)
        self._results: dict[tuple[str, int], list[_OutputResult]] = defaultdict(list)
        self._output_names: dict[tuple[str, int], tuple[str, str]] = {}
        # The parts of a KV cache are checked, but the summary is about the model's predictions.
        self._state_outputs: set[tuple[str, int]] = set()
        self._worst_calls: dict[str, tuple[float, Call]] = {}
        self.calls: dict[str, list[Call]] = defaultdict(list)

    def sample_call(self, partition: Partition, call: Call, outputs: list[Tensor]) -> None:
        """Queue an engine `call` and its `outputs` for comparison, within the limits above."""

        def copy_call() -> _EngineCall:
            return partition, call.map_tensors(Tensor.clone), [x.clone() for x in outputs]

        name = partition.name
        # A step may loop over timesteps, and a scalar input may be the timestep of a batch.
        is_iterated = name in self._iterations or () in call.shapes
        iterations = self._iterations.setdefault(name, SpacedSample(_MAX_ITERATION_COUNT))
        if self._is_within_limits(name, call):
            self._batch_sizes[name].append(call.batch_size)
            self._shapes[name].append(call.shapes)
            self._pending.append(copy_call())
        elif is_iterated and self._iteration_counts[name] < _MAX_ITERATION_COUNT:
            iterations.add_item(copy_call())

    def _is_within_limits(self, name: str, call: Call) -> bool:
        batch_sizes = self._batch_sizes[name]
        if len(batch_sizes) < _MAX_CALL_COUNT and sum(batch_sizes) < _MAX_SAMPLE_COUNT:
            return True
        # A new batch size has twice the allowance of other new shapes.
        allowance = (1 if call.batch_size in batch_sizes else 2) * _MAX_NEW_SHAPE_COUNT
        is_new = call.shapes not in self._shapes[name]
        return is_new and len(batch_sizes) < _MAX_CALL_COUNT + allowance

    def compare_pending(self, batch: object = None) -> None:
        """Compare the queued calls. The labels in `batch` identify outputs as class scores."""
        pending, self._pending = self._pending, []
        for name, iterations in self._iterations.items():
            pending += iterations.items
            self._iteration_counts[name] += len(iterations.items)
        self._iterations = {}
        for partition, call, outputs in pending:
            self._sample_counts[partition.name] += call.batch_size
            self._compare_call(partition, call, outputs, batch)

    @progress.show_phase("Comparing the engine with the model")
    def _compare_call(
        self, partition: Partition, call: Call, outputs: list[Tensor], batch: object
    ) -> None:
        simulation = Simulation(self._state) if self._state else None
        expected = self._run_model(partition, call)
        simulated = self._run_model(partition, call, simulation) if simulation else expected
        call = call.map_tensors(Tensor.cpu)
        labels = class_scores.find_labels(batch, call)
        module = self._modules[call.path]
        errors = output_error.measure_errors(partition, outputs, simulated, expected)
        total_error = 0.0
        for index, spec in enumerate(partition.outputs):
            if simulated[index].numel():
                axis = class_scores.find_class_axis(spec.name, expected[index], module, labels)
                tensors = outputs[index], simulated[index], expected[index]
                key = partition.name, index
                self._output_names[key] = partition.name, spec.name
                if spec.feeds is not None:
                    self._state_outputs.add(key)
                self._results[key].append(_count_agreement(errors[index], axis, tensors))
                total_error += errors[index].error / (errors[index].variation or 1)
        kept_calls = self.calls[partition.name]
        if kept_calls and not {spec.name for spec in partition.inputs} <= {
            *kept_calls[0].tensor_names
        }:
            # A partition with a number input has replaced the one with a constant.
            kept_calls.clear()
            self._worst_calls.pop(partition.name, None)
        if total_error >= self._worst_calls.get(partition.name, (0.0,))[0]:
            self._worst_calls[partition.name] = total_error, call
        if sum(kept.batch_size for kept in kept_calls) < _KEPT_SAMPLE_COUNT:
            kept_calls.append(call)

    def summarize_errors(self, against_float: bool) -> OutputErrorSummary | None:
        """Return the largest relative error of any output, and the last partition's agreement."""
        relative_errors = {}
        worst_call_error = 0.0
        agreements: dict[str, OutputErrorSummary] = {}
        sample_count = min(self._sample_counts.values(), default=0)
        empty = OutputErrorSummary(0.0, None, sample_count)
        for key, results in self._results.items():
            errors = [result.statistics for result in results]
            is_matched = errors[0].matches is not None
            if (errors[0].is_discrete and not is_matched) or key in self._state_outputs:
                continue
            name = self._output_names[key]
            values = [item.float_error if against_float else item.error for item in errors]
            squares = sum(x**2 * item.element_count for x, item in zip(values, errors, strict=True))
            mean_square = squares / sum(item.element_count for item in errors)
            relative_errors[name] = mean_square**0.5 / output_error.pool_variation(errors)
            if not is_matched:  # In a single call, one unmatched box is a large error.
                call_error = output_error.compute_worst_error(errors, values)
                worst_call_error = max(worst_call_error, call_error)
            totals = [result.total_counts[against_float] for result in results]
            # Values that resemble labels by coincidence do so only in a minority of batches.
            if sum(totals) and (is_matched or 2 * sum(map(bool, totals)) > len(results)):
                fraction = sum(x.equal_counts[against_float] for x in results) / sum(totals)
                summary = replace(
                    empty, agreement=fraction, agreement_output=name, prediction_count=sum(totals)
                )
                unit = "results" if is_matched else empty.agreement_unit
                agreements.setdefault(key[0], replace(summary, agreement_unit=unit))
        if not relative_errors:
            return None
        worst, error = max(relative_errors.items(), key=lambda item: item[1])
        summary = agreements.get(next(reversed(relative_errors))[0], empty)
        summary = replace(summary, relative_error=error, error_output=worst)
        return replace(summary, worst_call_error=max(worst_call_error, error))

    @progress.show_phase("Comparing the engine with the model")
    def check_errors(
        self, partitions: Mapping[str, Partition], directory: Path, backend_name: str
    ) -> None:
        """Raise if an engine differs from the simulation by more than rounding explains.

        `partitions` are the current ones, by name, and `directory` has their ONNX files.
        """
        for (name, index), results in self._results.items():
            partition = partitions.get(name)
            errors = [result.statistics for result in results]
            if partition is None or all(is_within_tolerance(item, errors) for item in errors):
                continue
            fp16_noise = self._estimate_fp16_noise(partition, index)
            if all(is_within_tolerance(item, errors, fp16_noise) for item in errors):
                continue
            module_name = format_module_path(partition.module)
            if math.isinf(error := max(item.error for item in errors)):
                raise LightningTRTError(
                    f"The engine's `{partition.outputs[index].name}` for {module_name} differs "
                    "from the model's in its shape or its non-finite elements. Check the test "
                    'data for NaN and very large values, or try `float_dtype="float32"`.'
                )
            if cause := self._explain_error(partition, directory, backend_name):
                variation = output_error.pool_variation(errors)
                noise = max(*(item.noise for item in errors), fp16_noise)
                raise LightningTRTError(
                    f"The engine of {module_name} differs from the simulated model by "
                    f"{error / variation:.1%}, where rounding explains {noise / variation:.1%}. "
                    + cause
                )

    def _run_model(
        self, partition: Partition, call: Call, simulation: Any = None, weights: Any = None
    ) -> list[Tensor]:
        result = replay.run_call(self._modules, simulation, call, weights)
        return probing.select_exported_outputs(partition, result)

    def _estimate_fp16_noise(self, partition: Partition, index: int) -> float:
        """Estimate the FP16 error of output `index`, by rounding the weights to FP16."""
        if not self._uses_half:
            return 0.0
        call = self._worst_calls[partition.name][1]
        parameters = self._modules[call.path].parameters()
        rounded = self._run_model(partition, call, weights={id(x): x.half() for x in parameters})
        exact = self._run_model(partition, call)
        errors = output_error.measure_errors(partition, rounded, exact, exact)
        return _FP16_NOISE_FACTOR * errors[index].error

    def _explain_error(self, partition: Partition, directory: Path, backend_name: str) -> str:
        """Name the layer or backend that causes the error, or return "" if there is no fault."""
        file_name = partition.onnx_name
        call = self._worst_calls[partition.name][1]
        model = nodes.load_model(directory / file_name)
        try:
            layer_errors = divergence.compare_layers(
                self._modules, self._state, model, partition, call, evaluate_onnx
            )
        except Exception as error:
            return f"ONNX Runtime cannot run {file_name} to find the layer ({error})."
        if (layer := divergence.find_first_divergence(layer_errors)) is not None:
            return (
                f"The first layer that diverges is {layer.name}, by {layer.relative_error:.1%}. If "
                f"{file_name} was edited, export it again with `TRTExportCallback.export`. "
                'Otherwise try `float_dtype="float32"`, or add the layer to `exclude`.'
            )
        if backend_name == "onnxruntime":
            return ""
        return (
            f"Every layer of {file_name} is correct on ONNX Runtime, so the fault is in "
            f'{backend_name}. Try `float_dtype="float32"` or another backend.'
        )


def _count_agreement(
    statistics: ErrorStatistics, class_axis: int | None, tensors: tuple[Tensor, ...]
) -> _OutputResult:
    """Count equal predictions in `tensors`, the outputs of the engine, the simulation and float."""
    if matches := statistics.matches:
        equal_counts = tuple(match.matched_count for match in matches)
        return _OutputResult(statistics, equal_counts, tuple(x.result_count for x in matches))
    if class_axis is None or math.isinf(statistics.error) or not tensors[2].numel():
        return _OutputResult(statistics)
    actual, *others = (x.argmax(class_axis).cpu() for x in tensors)
    equal_counts = tuple(int((actual == other).sum()) for other in others)
    return _OutputResult(statistics, equal_counts, (actual.numel(), actual.numel()))
