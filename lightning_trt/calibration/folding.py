"""Predict whether the export folds a quantizer's transform into the preceding weights.

`export/passes/fold.py` does the folding, by the same rules on the ONNX graph.
"""

from __future__ import annotations

from lightning_trt.capture.dataflow import Op, Value
from lightning_trt.quant.activations import ActivationQuantizer

_AFFINE_NORMS = ("layer_norm", "batch_norm")
_HOMOGENEOUS_OPS = ("relu", "leaky_relu", "prelu", "mul")


def is_foldable(value: Value, quantizer: ActivationQuantizer) -> bool:
    """Return whether the transform of `quantizer` leaves no operator between `value` and its Q."""
    op = value.producer
    if op is None or quantizer.is_per_token:
        return False
    return _can_fold_scale(op) if quantizer.shift is None else _can_fold_shift(op)


def _can_fold_shift(op: Op) -> bool:
    return op.weight is not None or op.name in _AFFINE_NORMS


def _can_fold_scale(op: Op) -> bool:
    if _can_fold_shift(op) or op.name == "rms_norm":
        return True
    if op.name == "mul" and any(value.is_static for value in op.inputs):
        return True
    exclusive_producers = [x.producer for x in op.inputs if x.producer and x.consumers == [op]]
    return op.name in _HOMOGENEOUS_OPS and any(map(_can_fold_scale, exclusive_producers))
