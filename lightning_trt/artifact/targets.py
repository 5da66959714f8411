"""The GPU and TensorRT versions that the quantization formats in an ONNX file require."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from lightning_trt.artifact import nodes

Version = tuple[int, int]


@dataclass(frozen=True)
class Requirement:
    """The oldest compute capability and standard TensorRT that run a format or a combination."""

    format: str
    compute_capability: Version
    tensorrt: Version

    def __str__(self) -> str:
        capability, tensorrt = map(_format_version, (self.compute_capability, self.tensorrt))
        name = self.format.upper()
        return f"{name} needs compute capability {capability} and TensorRT {tensorrt}"

    def explain_rejection(
        self, capability: tuple[int, ...] | None, tensorrt: tuple[int, ...] | None
    ) -> str | None:
        """Return why these versions cannot run the format, or None. None skips a version check."""
        for component, actual, minimum in (
            ("a GPU of compute capability", capability, self.compute_capability),
            ("TensorRT", tensorrt, self.tensorrt),
        ):
            if actual is not None and actual < minimum:
                fix = _SINGLE_FORMAT_FIX if self == INT8_WITH_FP8 else _DEFAULT_FORMAT_FIX
                return (
                    f"{self.format.upper()} needs {component} {_format_version(minimum)} or later, "
                    f"and this is {_format_version(actual)}. Use a newer one, or {fix}."
                )
        return None


def _format_version(version: tuple[int, ...]) -> str:
    return f"{version[0]}.{version[1]}"


_DEFAULT_FORMAT_FIX = '`QATCallback(formats="int8")`'
_SINGLE_FORMAT_FIX = (
    'set new ranges with `QATCallback.calibrate` or a new `trainer.fit`, with "fp8" or "int8" in '
    '`formats` but not both. "int8-weights" counts as INT8'
)

# INT8 runs wherever TensorRT 10.3 does. Per-channel FP8 weight scales require 10.6.
FP8 = Requirement("fp8", (8, 9), (10, 6))
# TensorRT builds a network with both types only on Blackwell and later, which 10.8 added.
INT8_WITH_FP8 = Requirement("int8+fp8", (10, 0), (10, 8))
# A requirement applies to a file with all of its dtypes. The strictest is first, to be reported.
_REQUIREMENTS = {
    INT8_WITH_FP8: {ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN},
    FP8: {ir.DataType.FLOAT8E4M3FN},
    Requirement("int4", (8, 0), (10, 3)): {ir.DataType.INT4},
}


def list_requirements(dtypes: Iterable[ir.DataType | None]) -> tuple[Requirement, ...]:
    used = set(dtypes)
    return tuple(requirement for requirement, types in _REQUIREMENTS.items() if types <= used)


def list_graph_requirements(graph: ir.Graph) -> tuple[Requirement, ...]:
    dequantizers = (node for node in graph if node.op_type == nodes.DQ)
    return list_requirements(nodes.get_dtype(node.inputs[0]) for node in dequantizers)
