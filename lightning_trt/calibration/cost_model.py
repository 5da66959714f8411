"""Estimate an engine's latency from its bytes moved, multiply-accumulates and kernel launches.

The latency is the mean under two sets of fusion rules, since both runtimes load the same file.

Standard TensorRT, by its documentation and by others' reports:
1. An elementwise epilogue and one quantizer fuse into the preceding convolution or matrix product.
2. A convolution whose input and output differ in format is followed by a reformat.
3. A transform that does not fold into a weight or a bias needs a separate kernel.

TensorRT-RTX, by its compiled plans:
4. An epilogue fuses only into a float layer, and only if no quantizer or transpose is in it.
5. Transforms and quantizers fuse into the kernel of the epilogue.
6. Depthwise layers are lowered to float, and so is a stem unless only quantizers read its result.
"""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product

from lightning_trt.calibration.error_budget import ErrorBudget
from lightning_trt.calibration.folding import is_foldable
from lightning_trt.calibration.kernels import Kernel, Reader, count_elements, partition_kernels
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow, Op, Value
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.operators import ATTENTION
from lightning_trt.capture.tracer import trace_call
from lightning_trt.lowering.float_layers import is_depthwise, is_stem
from lightning_trt.planning.adapters import merge_adapters
from lightning_trt.planning.plan import QuantizationPoint
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.simulation.state import QuantizationState

# From the A100 data sheet: 100 FP16 multiply-accumulates per byte. An RTX 4090, an L4 and an AGX
# Orin have 80 to 200.
_BYTES_PER_SECOND = 1.555e12
_FLOAT_MACS_PER_SECOND = 156e12
_QUANTIZED_MACS_PER_SECOND = 312e12
# The typical minimum duration of a kernel in a CUDA graph.
_LAUNCH_SECONDS = 2.5e-6
_FLOAT_BYTES = 2
# Quantized inputs help when the GPU is saturated, and weight-only quantization when it is not.
_BATCH_SIZE = 32
_WEIGHT_ONLY_BATCH_SIZE = 1

# New input quantizers by point name. None makes a point's input and weight float.
Changes = Mapping[str, ActivationQuantizer | None]
# The result of `trace_flows`.
Flows = Sequence[tuple[Dataflow, int]]


@dataclass
class KernelCost:
    traffic_bytes: float = 0.0  # Activations only, as a compiled plan counts them.
    weight_bytes: float = 0.0
    float_macs: float = 0.0
    quantized_macs: float = 0.0
    launch_count: int = 0

    @property
    def seconds(self) -> float:
        return (
            (self.traffic_bytes + self.weight_bytes) / _BYTES_PER_SECOND
            + self.float_macs / _FLOAT_MACS_PER_SECOND
            + self.quantized_macs / _QUANTIZED_MACS_PER_SECOND
            + self.launch_count * _LAUNCH_SECONDS
        )


class CostModel:
    """Estimates the latency of `state` and of changes to it, given the result of `trace_flows`."""

    def __init__(self, state: QuantizationState, flows: Flows) -> None:
        self.ops = [op for flow, _ in flows for op in flow.ops]
        self._points = {(point.key, point.operand): point for point in state.active_points}
        self._quantizers = {p.name: state.get_input_quantizer(p) for p in state.active_points}
        batch_size = _BATCH_SIZE if any(self._quantizers.values()) else _WEIGHT_ONLY_BATCH_SIZE
        # Each kernel, with the factor from its call's batch size to `batch_size`.
        factors = ((flow, batch_size / max(traced_size, 1)) for flow, traced_size in flows)
        self._kernels = {k: factor for flow, factor in factors for k in partition_kernels(flow)}
        self._kernels_by_core = {kernel.core: kernel for kernel in self._kernels}
        self._is_foldable = cache(is_foldable)
        self._affected_kernels: dict[str, dict[Kernel, None]] = defaultdict(dict)
        for kernel in self._kernels:
            cores = (op for op in (kernel.core, *kernel.siblings) if op is not None)
            readers = [*kernel.side_inputs.values(), *map(_get_data_reader, cores)]
            readers += [reader for group in kernel.outputs.values() for reader in group]
            for point in filter(None, (self._get_point(reader, {}) for reader in readers)):
                self._affected_kernels[point.name][kernel] = None
        self.seconds = self._estimate_seconds(self._kernels, {})

    def estimate_slowdown(self, changes: Changes, base: Changes | None = None) -> float:
        """Return the fraction of the latency that `changes` add, after the changes in `base`."""
        kernels = {kernel: None for name in changes for kernel in self._affected_kernels[name]}
        base = base or {}
        merged: Changes = ChainMap(changes, base)  # type: ignore[arg-type]
        seconds = self._estimate_seconds(kernels, merged) - self._estimate_seconds(kernels, base)
        return seconds / (self.seconds or 1)

    def estimate_rtx_traffic(self) -> float:
        """Return the bytes of activations that TensorRT-RTX's plan moves at batch size 32."""
        costs = (self._estimate_kernel(kernel, {}, is_rtx=True) for kernel in self._kernels)
        return sum(cost.traffic_bytes for cost in costs)

    def _estimate_seconds(self, kernels: Collection[Kernel], changes: Changes) -> float:
        cases = product(kernels, (False, True))
        return sum(self._estimate_kernel(k, changes, is_rtx).seconds for k, is_rtx in cases) / 2

    def _estimate_kernel(self, kernel: Kernel, changes: Changes, is_rtx: bool) -> KernelCost:
        core = kernel.core
        cost = KernelCost()

        def get_encoding(reader: Reader) -> Hashable:
            """Return a key that is equal for readers that share one tensor, or None for float."""
            point = self._get_point(reader, changes)
            quantizer = point and (changes.get(point.name) or self._quantizers[point.name])
            if not point or not quantizer or (is_rtx and self._is_lowered(reader[0], changes)):
                return None
            return quantizer if quantizer.has_transform else point.group

        def add_traffic(value: Value, encoding: Hashable, count: int = 1) -> None:
            item_bytes = _FLOAT_BYTES if encoding is None else 1
            cost.traffic_bytes += count * count_elements(value) * item_bytes * self._kernels[kernel]

        reads = ((value, reader) for value in kernel.outputs for reader in kernel.outputs[value])
        encodings = dict.fromkeys((value, get_encoding(reader)) for value, reader in reads)
        for value, encoding in encodings:
            add_traffic(value, encoding)
        for value, reader in kernel.side_inputs.items():
            add_traffic(value, get_encoding(reader))
        if core is None:
            for value in dict.fromkeys(value for value, _ in encodings):
                add_traffic(value, None, count=2)  # The model's inputs are FP32.
            return cost

        input_key = get_encoding(_get_data_reader(core))
        # A product that shares its kernel with an earlier one reads no further input.
        if all(get_encoding(_get_data_reader(op)) != input_key for op in kernel.siblings):
            cost.launch_count += 1
            for value in (value for value in core.inputs if not value.is_static):
                add_traffic(value, input_key)
        macs = kernel.macs * self._kernels[kernel]
        cost.float_macs = macs if input_key is None else 0
        cost.quantized_macs = macs - cost.float_macs
        if core.weight is not None:
            point = self._get_point(_get_data_reader(core), changes)
            bits = point.weight_format.onnx_type.bitwidth if point and point.weight_format else 16
            cost.weight_bytes = count_elements(core.weight) * bits / 8

        is_float = [encoding is None for _, encoding in encodings]
        is_fused = _can_fuse_epilogue(kernel, input_key is None, is_float, is_rtx)
        # Each further kernel reads a float tensor that the previous kernel wrote.
        intermediates = [] if is_fused else [core.outputs[0]]
        if not is_rtx and (is_fused or not kernel.is_elementwise):
            intermediates += [
                value
                for value, encoding in encodings
                if isinstance(encoding, ActivationQuantizer)
                and (len(encodings) > 1 or not self._is_foldable(value, encoding))
            ]
        for value in intermediates:
            add_traffic(value, None, count=2)
            cost.launch_count += 1
        if not is_rtx and isinstance(input_key, ActivationQuantizer) and input_key.is_per_token:
            # Computing the per-token maxima reads the input once more.
            add_traffic(core.operands[core.data_index] or core.inputs[0], None)
        return cost

    def _is_lowered(self, op: Op | None, changes: Changes) -> bool:
        """Return whether TensorRT-RTX runs the quantized operator `op` in float."""
        if not _is_convolution_of(op, is_stem):
            return _is_convolution_of(op, is_depthwise)
        kernel = self._kernels_by_core[op]
        return any(
            not self._get_point(reader, changes) or _is_convolution_of(reader[0], is_depthwise)
            for readers in kernel.outputs.values()
            for reader in readers
        )

    def _get_point(self, reader: Reader, changes: Changes) -> QuantizationPoint | None:
        """Return the point at which `reader` is quantized, or None if it is float."""
        op, operand = reader
        point = self._points.get((op.key, operand)) if op else None
        return None if point is None or changes.get(point.name, point) is None else point


def compute_speed_credit(state: QuantizationState, base: QuantizationState, flows: Flows) -> float:
    """Return the factor, at most 1, by which a lower latency than that of `base` offsets error."""
    seconds, base_seconds = (CostModel(x, flows).seconds for x in (state, base))
    latency_weight = ErrorBudget.from_plan(base.plan, training=False).latency_weight
    return (seconds / base_seconds) ** latency_weight if 0 < seconds < base_seconds else 1


def trace_flows(modules: Modules, calls: Sequence[Call]) -> list[tuple[Dataflow, int]]:
    """Return the dataflow and the batch size of one of `calls` per export target."""
    flows = []
    for call in {call.path: call for call in calls}.values():
        with suppress(Exception):  # Some models reject their training arguments in eval mode.
            flow = trace_call(modules, call)
            merge_adapters(flow)
            flows.append((flow, call.batch_size))
    return flows


def _can_fuse_epilogue(
    kernel: Kernel, is_core_float: bool, is_output_float: Sequence[bool], is_rtx: bool
) -> bool:
    if kernel.core is None or not kernel.is_elementwise:
        return False
    if kernel.core.kind == ATTENTION:
        return all(is_float == is_core_float for is_float in is_output_float)
    if is_rtx:
        return is_core_float and all(is_output_float) and not kernel.has_transpose
    if (kernel.core.kind or "").startswith("conv"):
        return list(is_output_float) == [is_core_float]
    return len(set(is_output_float)) <= 1


def _get_data_reader(op: Op) -> Reader:
    return op, 0 if op.weight is None else op.data_index


def _is_convolution_of(op: Op | None, is_selected: Callable[[int, int], bool]) -> bool:
    if op is None or op.kind != "conv" or op.weight is None:
        return False
    group_size = op.weight.shape[1]
    group_count = math.ceil(op.inputs[0].shape[1 - len(op.weight.shape)] / group_size)
    return is_selected(group_count, group_size)
