"""Insert placeholder nodes for quantized tensors into the graph that torch exports.

The quantized weights come from an eager run, so they equal the simulation's, however the weight
is computed: tied, sliced, normalized or parametrized.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_trt.planning.plan import QuantizationPoint
from lightning_trt.quant.formats import Format
from lightning_trt.simulation.branches import Operands
from lightning_trt.simulation.simulation import Args, BoundPoint, Function, Simulation
from lightning_trt.simulation.state import QuantizationState

DOMAIN = "lightning_trt"


@dataclass(frozen=True)
class Marker:
    """The data of a placeholder: a quantized activation or weight, or a float layer's input."""

    point: QuantizationPoint
    call_index: int
    format: Format | None = None
    scale: np.ndarray | None = None
    quantized_values: np.ndarray | None = None
    # The axis along which a weight's scale varies.
    axis: int | None = None


def format_call_name(point_name: str, call_index: int) -> str:
    return f"{point_name}@{call_index}"


class MarkerSimulation(Simulation):
    """Collects `markers` in an eager run. After `start_emitting`, emits their placeholders."""

    intercepts_float_layers = True

    def __init__(self, state: QuantizationState) -> None:
        super().__init__(state)
        self.markers: list[Marker] = []
        self._marker_indices: dict[tuple[str, bool, int], int] = {}
        self._call_counts: dict[tuple[str, bool], int] = defaultdict(int)
        self._bias_offsets: dict[tuple[str, float], Tensor | None] = {}
        self._merged_operands: list[Operands] = []
        self._merge_count = 0
        self._is_emitting = False

    def start_emitting(self) -> None:
        self._call_counts.clear()
        self._merge_count = 0
        self._is_emitting = True

    def merge_operands(self, compute: Callable[[], Operands]) -> Operands:
        """Return the eager run's weight and bias as constants, so that the graph has no adapter."""
        if not self._is_emitting:
            self._merged_operands.append(compute())
        self._merge_count += 1
        return self._merged_operands[self._merge_count - 1]

    def run_operator(
        self, points: Sequence[BoundPoint], function: Function, args: Args, kwargs: Any
    ) -> Any:
        if ready := [bound for bound in points if bound.point.is_quantized and bound.is_ready]:
            return super().run_operator(ready, function, args, kwargs)
        operands = list(args)
        if (bound := points[0]).layout is not None:
            operands[bound.operand] = self._mark_tensor(bound.point, args[bound.operand], tuple)
        return function(*operands, **kwargs)

    def quantize_input(self, bound: BoundPoint, x: Tensor) -> Tensor:
        def get_fields() -> tuple[Any, ...]:
            quantizer = bound.input_quantizer
            assert quantizer is not None and quantizer.scale is not None
            scale = quantizer.scale.numpy(force=True) * np.float32(bound.call_scale)
            return quantizer.format, np.asarray(scale)

        return self._mark_tensor(bound.point, x, get_fields)

    def quantize_weight(self, bound: BoundPoint, weight: Tensor) -> Tensor:
        def get_fields() -> tuple[Any, ...]:
            quantizer = bound.weight_quantizer
            assert quantizer is not None
            quantized, scale = quantizer.quantize_weight(bound.smooth_weight(weight))
            array = quantized.numpy(force=True).astype(quantizer.format.onnx_type.numpy())
            axis = quantizer.axis
            if (block_size := quantizer.format.block_size) and axis is not None:
                scale = scale[::block_size] if axis else scale[:, ::block_size]
                axis = 1 - axis
            else:
                scale = scale.reshape(() if axis is None else -1)
            return quantizer.format, scale.contiguous().numpy(force=True), array, axis

        return self._mark_tensor(bound.point, weight, get_fields, is_weight=True)

    def compute_bias_offset(self, bound: BoundPoint, weight: Tensor) -> Tensor | None:
        """Return the eager run's offset as a constant, so that the graph needs no float weight."""
        key = bound.point.name, bound.call_scale
        if not self._is_emitting:
            self._bias_offsets[key] = bound.compute_bias_offset(weight)
        return self._bias_offsets[key]

    def _mark_tensor(
        self, point: QuantizationPoint, x: Tensor, get_fields: Callable, is_weight: bool = False
    ) -> Tensor:
        """Record a marker for `x` with the optional fields from `get_fields`, or emit its node."""
        call_index = self._call_counts[point.name, is_weight]
        self._call_counts[point.name, is_weight] += 1
        key = point.name, is_weight, call_index
        if not self._is_emitting:
            self._marker_indices[key] = len(self.markers)
            self.markers.append(Marker(point, call_index, *get_fields()))
            return x
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{'Weight' if is_weight else 'Activation'}",
            [] if is_weight else [x],
            {"marker": self._marker_indices[key]},
            dtype=x.dtype,
            shape=x.shape,
            version=1,
        ).to(x.device)
