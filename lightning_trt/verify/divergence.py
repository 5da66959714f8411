"""Compare an ONNX file with the simulation, one layer at a time.

One flipped rounding propagates with depth, so two correct runtimes soon differ everywhere. The
simulation therefore continues from the file's quantized values, which isolates each layer's error.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from lightning_trt.artifact import nodes
from lightning_trt.artifact.comparator import LAYER, compare_arrays, compute_rms
from lightning_trt.artifact.manifest import Partition
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.export import probing
from lightning_trt.export.markers import format_call_name
from lightning_trt.export.passes.naming import QUANTIZED_SUFFIX
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import BoundPoint, Simulation
from lightning_trt.simulation.state import QuantizationState
from lightning_trt.verify.output_error import is_within_tolerance, measure_errors
from lightning_trt.verify.probes import Evaluator, evaluate_values


@dataclass(frozen=True)
class LayerError:
    """The error of the file against the simulation, at one quantization point or output."""

    # The layers since the previous quantization points, or the point's own if its scale is wrong.
    layers: tuple[str, ...]
    relative_error: float
    # The largest difference of two quantized values, and the fraction that differ. 0 at an output.
    max_difference: int = 0
    mismatch_fraction: float = 0.0

    @property
    def name(self) -> str:
        return " or ".join(map(format_module_path, self.layers)) or "an operation without weights"


def find_first_divergence(errors: Sequence[LayerError]) -> LayerError | None:
    return next((error for error in errors if not error.relative_error <= LAYER.relative), None)


def compare_layers(
    modules: Modules,
    state: QuantizationState | None,
    model: ir.Model,
    partition: Partition,
    call: Call,
    evaluate: Evaluator,
) -> list[LayerError]:
    """Return the error at each quantizer of `model` in execution order, then at each output."""
    # After an NMS loop, the order of rows may differ between the file and the simulation.
    ordered = takewhile(lambda n: not partition.nms_outputs or n.op_type != "Loop", model.graph)
    quantizers = {
        name.removesuffix(QUANTIZED_SUFFIX): node
        for node in ordered
        if (name := node.outputs[0].name or "").endswith(QUANTIZED_SUFFIX)
    }
    values = [node.outputs[0] for node in quantizers.values()]
    inputs = probing.get_input_arrays(partition, call)
    (arrays,) = evaluate_values(model, values, evaluate, [inputs])
    lockstep = _LockstepSimulation(state, quantizers, arrays) if state else None
    expected = probing.select_exported_outputs(partition, replay.run_call(modules, lockstep, call))
    layer_errors = lockstep.layer_errors if lockstep else []
    outputs = model.graph.outputs
    actual = [torch.from_numpy(np.array(arrays[output.name or ""])) for output in outputs]
    for index, statistics in enumerate(measure_errors(partition, actual, expected, expected)):
        if statistics.is_discrete and is_within_tolerance(statistics):
            error = 0.0  # A tie between two classes or two boxes is not a fault.
        elif statistics.matches:
            error = statistics.error
        else:
            error = _compute_relative_error(actual[index], expected[index])
        layer_errors.append(LayerError(_find_preceding_layers(outputs[index]), error))
    return layer_errors


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    a, b = (x.float().nan_to_num(0, 0, 0).numpy(force=True) for x in (actual, expected))
    return compare_arrays(a, b).rmse / max(float(compute_rms(b)), 1e-30)


class _LockstepSimulation(Simulation):
    """Records the error of each quantized input, and continues with the file's from `arrays`."""

    def __init__(
        self, state: QuantizationState, quantizers: dict[str, ir.Node], arrays: probing.Arrays
    ) -> None:
        super().__init__(state)
        self.layer_errors: list[LayerError] = []
        self._quantizers = quantizers
        self._arrays = arrays
        self._call_counts: Counter[str] = Counter()
        # Points that share a tensor share a Q node, which is named after the first of them.
        self._shared_inputs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def quantize_input(self, bound: BoundPoint, x: Tensor) -> Tensor:
        assert bound.input_quantizer is not None
        name = format_call_name(bound.point.name, self._call_counts[bound.point.name])
        self._call_counts[bound.point.name] += 1
        key = id(x), id(bound.input_quantizer)
        if (scale := bound.scale) is None or (node := self._quantizers.get(name)) is None:
            shared = self._shared_inputs.get(key)
            return shared[1] if shared else super().quantize_input(bound, x)
        actual = torch.from_numpy(np.array(self._arrays[name + QUANTIZED_SUFFIX], np.float32)).to(x)
        if actual.shape != x.shape:
            # The file quantizes before a padding that was folded into the convolution.
            return super().quantize_input(bound, x)
        expected = bound.input_quantizer.format.quantize_values(x, scale)
        file_scale = nodes.get_scalar_scale(node, nodes.Q) or 0.0
        if file_scale == float(scale):
            layers = _find_preceding_layers(node.inputs[0])
            error = _compute_relative_error(actual, expected)
        else:
            layers = (bound.point.module,)
            error = abs(file_scale / float(scale) - 1)
        difference = (actual - expected).abs()
        fraction = float(difference.bool().float().mean())
        self.layer_errors.append(LayerError(layers, error, int(difference.max()), fraction))
        self._shared_inputs[key] = x, actual * scale
        return self._shared_inputs[key][1]


def _find_preceding_layers(value: ir.Value | None) -> tuple[str, ...]:
    """Return the paths of up to two weighted nodes between `value` and the previous quantizers."""
    queue = deque([value.producer() if value else None])
    visited = set()
    paths = []
    while queue:
        if (node := queue.popleft()) is None or node in visited:
            continue
        if (node.outputs[0].name or "").endswith(QUANTIZED_SUFFIX):
            continue
        visited.add(node)
        is_weighted = node.op_type in nodes.WEIGHTED_OPS
        if is_weighted and nodes.get_stored_tensor(node.inputs[1]) is not None:
            paths.append(nodes.get_module_path(node.name or ""))
        else:
            queue += node.predecessors()
    return tuple(dict.fromkeys(paths))[:2]
