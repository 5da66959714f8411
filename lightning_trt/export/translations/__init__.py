"""ONNX forms of ATen operators, where the exporter's own overflow, cancel or round differently.

A rewrite intercepts one alias of a torch function. A translation applies to the operator under all
its aliases, after type promotion, and also inside torch's decompositions of other operators.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from lightning_trt import internals
from lightning_trt.export.passes.optimize import optimize_model
from lightning_trt.export.translations import arithmetic, reductions, special

_TRANSLATIONS = arithmetic.TRANSLATIONS | reductions.TRANSLATIONS | special.TRANSLATIONS


def translate_program(program: Any, opset: int) -> Any:
    """Return the optimized `torch.onnx.ONNXProgram` of a `torch.export.ExportedProgram`."""
    onnx_program = internals.to_onnx(program, opset, _get_registry(opset))
    optimize_model(onnx_program.model)
    return onnx_program


@cache
def _get_registry(opset: int) -> Any:
    return internals.create_registry(opset, _TRANSLATIONS)
