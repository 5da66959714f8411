"""Find the weighted operations that are not written as a convolution or a linear layer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt.capture.dataflow import RECURRENT_OPERATORS, Dataflow, Frame, Op, Value
from lightning_trt.capture.operators import CONTRACTION_KINDS, UNCOUNTED, is_weighted
from lightning_trt.capture.products import parse_product
from lightning_trt.internals import is_in_func_transform

_RECURRENT_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")


def classify_work(op: Op, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Set `linear_form` or `unquantized_work` of `op`, which records this call of `function`."""
    if op.weight is not None or all(value.is_static for value in op.inputs):
        return
    if op.name in (*RECURRENT_OPERATORS, *_RECURRENT_CELLS):
        operands = op.operands[2:4] if op.name in _RECURRENT_CELLS else op.inputs[1:]
        sizes = (math.prod(v.shape) for v in operands if v and v.is_static and len(v.shape) == 2)
        op.unquantized_work = "recurrent", math.prod(op.inputs[0].shape[:-1]) * sum(sizes)
    elif op.name == "deform_conv2d" and (weight := op.operands[1]) is not None:
        op.unquantized_work = "deformable", math.prod((*op.outputs[0].shape, *weight.shape[1:]))
    elif _is_registered_operator(function) or (is_in_func_transform() and is_weighted(function)):
        if any(v.is_static and v.is_learned and len(v.shape) > 1 for v in op.inputs):
            op.unquantized_work = UNCOUNTED, 0
    elif (product := parse_product(function, args, kwargs)) is not None:
        factors = {index: value for index in product.terms if (value := op.operands[index])}
        constants = [value for value in factors.values() if value.is_static]
        data_indices = [index for index, value in factors.items() if not value.is_static]
        # A product of activations alone, as in attention, has no weight.
        if not constants or not data_indices or not (macs := product.count_macs(args)):
            return
        is_quantizable = op.kind in CONTRACTION_KINDS and _is_float_weight(constants[0])
        if is_quantizable and (linear := product.to_linear_form(args, data_indices[0])) is not None:
            weight = Value(linear.shape, is_floating=True, is_static=True)
            op.linear_form = data_indices[0], weight, macs
        else:
            op.unquantized_work = "constant_product", macs


def mark_untraced_work(
    flow: Dataflow, modules: Mapping[str, nn.Module], values: Mapping[Tensor, Value]
) -> None:
    """Mark the frames that appear to use weights in TorchScript or in a custom kernel.

    Such a frame has a weight that no operator read, and a tensor that no operator computed.
    """
    for frame in flow.root.walk_frames():
        parameters = _list_direct_parameters(modules[frame.path])
        weights = (values.get(parameter) for parameter in parameters if parameter.ndim > 1)
        if not all(weight and weight.consumers for weight in weights):
            frame.has_untraced_work = _has_untraced_value(flow, frame)


def _is_registered_operator(function: Any) -> bool:
    """Whether `function` is in `torch.ops`, where packages register their kernels."""
    return hasattr(function, "overloads") or hasattr(function, "overloadpacket")


def _is_float_weight(value: Value) -> bool:
    """Whether `value` is a learned float, not sliced to a length that may depend on the input."""
    source = value
    while (op := source.producer) is not None and len(op.inputs) == 1:
        is_same_rank = len(source.shape) == len(op.inputs[0].shape)
        if op.name in ("getitem", "narrow") and is_same_rank and source.shape != op.inputs[0].shape:
            return False
        source = op.inputs[0]
    return value.is_floating and source.is_learned


def _list_direct_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `module`, and of those children whose calls cannot be traced."""
    parameters = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule):
            parameters += child.parameters()
        elif isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            parameters += _list_direct_parameters(child)
    return parameters


def _has_untraced_value(flow: Dataflow, frame: Frame) -> bool:
    ops = [op for op in flow.ops[frame.start : frame.end] if op.frame is frame]
    used = set(frame.outputs).union(*(x.inputs for x in frame.children), *(x.inputs for x in ops))
    received = set(frame.inputs).union(*(child.outputs for child in frame.children))
    return any(
        "empty" in v.producer.name and not v.is_overwritten if v.producer else not v.is_static
        for v in used - received
    )
