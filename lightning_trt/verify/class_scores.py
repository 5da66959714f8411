"""Detect outputs that are class scores. Top-class agreement is meaningless for other outputs."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_trt.capture.calls import Call
from lightning_trt.capture.structure import flatten_value

_CLASSIFIER_NAME_PATTERN = re.compile(r"logit|class|lm_head")
# In segmentation datasets this marks a pixel without a class, as a negative label does.
_IGNORE_LABEL = 255


def find_labels(batch: object, call: Call) -> list[Tensor]:
    """Return the tensors of `batch` that are not among the arguments of `call`."""
    inputs = [tensor.cpu() for tensor in call.tensors]
    tensors = flatten_value(batch)[0]
    dense = (x.cpu() for x in tensors if x.layout == torch.strided and not x.is_nested)
    return [x for x in dense if not any(x.dtype == y.dtype and x.equal(y) for y in inputs)]


def find_class_axis(
    name: str, output: Tensor, module: nn.Module, labels: Sequence[Tensor]
) -> int | None:
    """Return the class axis of `output`, if its values, `labels` or a name indicate one."""
    if output.ndim < 2 or not output.is_floating_point():
        return None
    axes = [axis for axis in ((2, 1) if output.ndim == 3 else (1,)) if output.shape[axis] > 1]
    for axis in axes:
        if _is_distribution(output, axis) or any(_is_label_for(x, output, axis) for x in labels):
            return None if _is_unit_embedding(output, axis) else axis
    width = _get_classifier_width(module)
    has_classifier_name = _CLASSIFIER_NAME_PATTERN.search(name)
    return next((axis for axis in axes if output.shape[axis] == width or has_classifier_name), None)


def _is_distribution(output: Tensor, axis: int) -> bool:
    """Whether `output` contains probabilities or log-probabilities along `axis`."""
    candidates = output.float(), output.float().exp()
    return any(bool((x >= 0).all()) and _is_close_to_one(x.sum(axis)) for x in candidates)


def _is_unit_embedding(output: Tensor, axis: int) -> bool:
    """Whether `output` contains normalized embeddings, whose entries are not classes."""
    return bool((output < 0).any()) and _is_close_to_one(output.float().norm(dim=axis))


def _is_close_to_one(values: Tensor) -> bool:
    return bool(((values - 1).abs() < 0.01).all())


def _is_label_for(labels: Tensor, scores: Tensor, axis: int) -> bool:
    """Whether `labels` are valid soft labels or class indices for `scores` along `axis`."""
    if labels.shape == scores.shape:
        return bool((labels >= 0).all()) and _is_close_to_one(labels.float().sum(axis))
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        return False
    labels = labels.long()
    is_valid = (labels < scores.shape[axis]) | (labels == _IGNORE_LABEL)
    label_shapes = labels.shape, labels.squeeze(min(axis, labels.ndim - 1)).shape
    return scores.select(axis, 0).shape in label_shapes and bool(is_valid.all())


def _get_classifier_width(module: nn.Module) -> int | None:
    """Return the output width of the last layer of `module`, if its name denotes a classifier."""
    for path, child in reversed(list(module.named_modules())):
        width = getattr(child, "out_features", None) or getattr(child, "out_channels", None)
        if isinstance(width, int) and not any(child.children()):
            return width if _CLASSIFIER_NAME_PATTERN.search(path) else None
    return None
