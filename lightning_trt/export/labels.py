"""Detect label arguments and loss outputs, which training and tests need but deployment omits."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

from lightning_trt.artifact.trees import KeyPath
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow, Op, Value
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.tracer import trace_call
from lightning_trt.export.omission import omit_values, replace_arguments

_CLASS_LOSSES = ("cross_entropy", "nll_loss", "ctc_loss")
# An optional argument with such a name is a label even if its loss is returned per sample.
_LABEL_NAME_PATTERN = re.compile(r"(.*_)?(labels?|targets?|gt)(_.*)?|y(_true)?")
# A Hugging Face encoder-decoder derives `decoder_input_ids` from its labels with this method.
_SHIFT_METHOD = "prepare_decoder_input_ids_from_labels"


@dataclass(frozen=True)
class Labels:
    """The key paths of the arguments that a call needs only for its loss."""

    paths: tuple[KeyPath, ...] = ()
    # The submodule with `_SHIFT_METHOD`, relative to the called module.
    shift_module_path: str | None = None

    def remove_from_call(self, module: nn.Module, call: Call) -> Call:
        if not self.paths:
            return call
        names = list(call.arguments)
        positional_count = call.positional_count
        arguments = omit_values(call, self.paths).arguments
        while positional_count and names[positional_count - 1] not in arguments:
            positional_count -= 1
        arguments = dict.fromkeys(names[:positional_count]) | arguments
        if self.shift_module_path is not None:
            shift_labels = getattr(module.get_submodule(self.shift_module_path), _SHIFT_METHOD)
            arguments["decoder_input_ids"] = shift_labels(call.arguments["labels"])
        return replace_arguments(call, arguments, positional_count)


def find_labels(modules: Modules, call: Call) -> Labels:
    """Return the labels of `call`, if the module also runs without them."""
    if len(call.tensors) < 2:
        return Labels()
    module = modules[call.path]
    flow = trace_call(modules, call)
    paths = list(call.structure.iterate_tensor_paths())
    label_paths = set()
    for index, value in enumerate(flow.root.inputs):
        # A language model often receives its input a second time, as its labels.
        if index == call.first_indices[index] and call.first_indices.count(index) > 1:
            continue
        has_label_name = any(_LABEL_NAME_PATTERN.fullmatch(str(key)) for key in paths[index])
        is_loss_input = _is_loss_only_input(flow, value) or _is_class_target(flow, value)
        if is_loss_input and (has_label_name or not _has_per_sample_loss(flow, value)):
            label_paths.add(paths[index])
    if not label_paths:
        return Labels()
    # An argument that contains only labels is removed entirely.
    needed_arguments = {path[:1] for path in paths if path not in label_paths}
    removed = tuple({path if path[:1] in needed_arguments else path[:1] for path in label_paths})
    shift_paths = (path for path, child in module.named_modules() if hasattr(child, _SHIFT_METHOD))
    for labels in (Labels(removed), *(Labels(removed, path) for path in shift_paths)):
        with suppress(Exception):  # The module requires the labels.
            flow = trace_call(modules, labels.remove_from_call(module, call))
            if flow.has_weights and flow.root.outputs and not find_loss_indices(flow):
                return labels
    return Labels()


def find_loss_indices(flow: Dataflow) -> set[int]:
    """Return the indices of the output tensors that depend on labels.

    A label reaches no layer, and only scalar outputs. An input from which the model computes a
    value per sample, such as an anomaly score, is an ordinary input.
    """
    indices: set[int] = set()
    for source in (value for value in flow.root.inputs if _is_loss_only_input(flow, value)):
        values = flow.find_downstream(source)[1].difference(flow.root.inputs)
        outputs = {index: value for index, value in enumerate(flow.root.outputs) if value in values}
        if all(_is_scalar(output, source) for output in outputs.values()):
            indices.update(outputs)
    return indices


def has_only_class_losses(flow: Dataflow) -> bool:
    """Whether every output is a scalar class loss, as in a `forward` that is a training step."""
    sources = (value for op in flow.ops if op.name in _CLASS_LOSSES for value in op.outputs)
    values = flow.find_downstream(*sources)[1]
    return all(output in values and not output.shape for output in flow.root.outputs)


def _is_loss_only_input(flow: Dataflow, source: Value) -> bool:
    """Whether `source` reaches no layer, and reaches a loss function or only scalar outputs."""
    ops, values = flow.find_downstream(source)
    outputs = [output for output in flow.root.outputs if output in values]
    has_only_scalars = bool(outputs) and all(y.is_floating and not y.shape for y in outputs)
    return (has_only_scalars or any(map(_is_loss, ops))) and not any(op.macs for op in ops)


def _has_per_sample_loss(flow: Dataflow, source: Value) -> bool:
    """Whether a loss function of the input `source` leads to an output that is not a scalar."""
    loss_ops = filter(_is_loss, flow.find_downstream(source)[0])
    values = flow.find_downstream(*(value for op in loss_ops for value in op.outputs))[1]
    return any(output in values and not _is_scalar(output, source) for output in flow.root.outputs)


def _is_scalar(output: Value, source: Value) -> bool:
    """Whether `output` is one value for the whole batch of the input `source`."""
    return not output.shape or (math.prod(output.shape) == 1 and source.shape[:1] != (1,))


def _is_class_target(flow: Dataflow, source: Value) -> bool:
    """Whether `source` supplies the class indices of a loss, regardless of its other uses."""
    targets = (op.operands[1] for op in flow.ops if op.name in _CLASS_LOSSES and op.operands[1:])
    class_indices = (x for x in targets if x is not None and not x.is_floating)
    return not source.is_floating and any(_is_derived_from(x, source) for x in class_indices)


def _is_derived_from(value: Value, source: Value) -> bool:
    """Whether `value` is `source`, possibly reshaped, shifted or masked."""
    first_inputs = value.producer.inputs[:1] if value.producer is not None else ()
    return value is source or any(_is_derived_from(x, source) for x in first_inputs)


def _is_loss(op: Op) -> bool:
    return op.name.endswith("_loss") or "cross_entropy" in op.name
