"""Encode the FP64 inputs that an ONNX file takes in fixed point, since TensorRT has no FP64."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lightning_trt.artifact import arrays
from lightning_trt.artifact.arrays import Tensor
from lightning_trt.artifact.manifest import Input, Partition

_SIGNIFICAND_BITS = 53
# An encoded input is below this magnitude. That is at least 64 times the sample's maximum, and
# leaves 4 bits of an INT64 for sums.
MAX_MAGNITUDE = 2.0**59


def choose_unit(abs_max: float) -> float:
    """Return the spacing of FP64 values at `abs_max`, or at 1 if larger."""
    return math.ldexp(1, math.frexp(max(abs_max, 1))[1] - _SIGNIFICAND_BITS)


def get_limit(spec: Input) -> float | None:
    """Return the exclusive limit of the magnitudes of a fixed-point input, or None for another."""
    return spec.fixed_point_unit and spec.fixed_point_unit * MAX_MAGNITUDE


def encode_input(spec: Input, tensor: Tensor) -> Tensor:
    """Return `tensor`, which has the dtype of `spec`, as the ONNX file takes it."""
    if spec.fixed_point_unit is None:
        return tensor
    return arrays.cast_tensor((tensor / spec.fixed_point_unit).round(), "int64")


def encode_inputs(partition: Partition, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {spec.name: encode_input(spec, inputs[spec.name]) for spec in partition.inputs}
