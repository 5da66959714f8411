"""The operators that can have a quantization point, and the function mode that intercepts them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_trt.capture.patching import Args, Function, Kwargs
from lightning_trt.internals import is_in_func_transform, run_decomposed_attention, tree_leaves


@dataclass(frozen=True)
class OperandLayout:
    """The argument indices and channel axes of a weighted operator's operands."""

    input_index: int
    weight_index: int
    # The weight's output channel axis, or None for a per-tensor scale.
    output_axis: int | None
    # The input's channel axis.
    channel_axis: int
    # Whether the third argument is an optional bias.
    has_bias_argument: bool = True


WEIGHTED_LAYOUTS = {
    "conv": OperandLayout(0, 1, output_axis=0, channel_axis=1),
    # TensorRT's versions disagree on the axis of a transposed convolution.
    "conv_transpose": OperandLayout(0, 1, output_axis=None, channel_axis=1),
    "linear": OperandLayout(0, 1, output_axis=0, channel_axis=-1),
    "matmul": OperandLayout(0, 1, output_axis=1, channel_axis=-1, has_bias_argument=False),
    "addmm": OperandLayout(1, 2, output_axis=1, channel_axis=-1, has_bias_argument=False),
    "product": OperandLayout(0, 1, output_axis=1, channel_axis=-1, has_bias_argument=False),
}
# These take their weight at any index and in any shape, and are quantized as `x @ weight`.
CONTRACTION_KINDS = ("matmul", "product")

ATTENTION = "attention"
UNCOUNTED = "uncounted"
# The kinds of weighted work that are never quantized, each with the reason.
UNQUANTIZED_WORK_REASONS = {
    "recurrent": "a recurrent layer, which TensorRT does not quantize",
    "deformable": "a deformable convolution, which TensorRT does not quantize",
    "constant_product": "a product with a constant that is not one learned matrix",
    UNCOUNTED: "TorchScript, a custom kernel or `torch.func`, whose work cannot be counted",
}

_FUNCTIONS_BY_KIND: dict[str, list[Any]] = {
    "conv": [F.conv1d, F.conv2d, F.conv3d],
    "conv_transpose": [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
    "linear": [F.linear],
    "matmul": [torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__],
    "addmm": [torch.addmm, Tensor.addmm],
    "product": [
        *(torch.einsum, torch.tensordot, F.bilinear),
        *(torch.bmm, Tensor.bmm, torch.baddbmm, Tensor.baddbmm),
    ],
    "add": [torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__],
    "mul": [torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__imul__],
    "pool": [
        *(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
        *(F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d),
        *(torch.mean, Tensor.mean),
    ],
    "resize": [F.interpolate],
    ATTENTION: [F.scaled_dot_product_attention],
}
_KINDS = {function: kind for kind, group in _FUNCTIONS_BY_KIND.items() for function in group}
IN_PLACE_FUNCTIONS = (Tensor.add_, Tensor.__iadd__, Tensor.mul_, Tensor.__imul__)
RANDOM_OPERATORS = re.compile(
    "(rand|randn|randint)(_like)?|randperm|random|normal|log_normal|uniform|bernoulli|binomial"
    "|multinomial|poisson|exponential|cauchy|geometric|gumbel_softmax"
)
_IN_PLACE_NAMES = re.compile(
    r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|div|mod|pow|and|or|xor)__"
)

# The names by which operands can also be passed, in order.
_OPERAND_NAMES = {
    **dict.fromkeys(("conv", "conv_transpose", "linear"), ("input", "weight", "bias")),
    **dict.fromkeys(("add", "mul", "matmul", "pool", "resize"), ("input", "other", "mat2")),
    "addmm": ("input", "mat1", "mat2"),
    ATTENTION: ("query", "key", "value"),
    "product": ("input", "input1", "input2", "mat2", "batch1", "batch2", "weight", "bias"),
}


def is_weighted(function: Any) -> bool:
    return _KINDS.get(function) in WEIGHTED_LAYOUTS


def classify_operator(function: Any, args: Args) -> str | None:
    """Return the kind of quantization point that this call of `function` could have.

    Points are identified by counting the calls of one kind, so the result must depend on nothing
    that differs between planning, training and export.
    """
    kind = _KINDS.get(function)
    if kind is None or len(args) == 0 or is_in_func_transform():
        return None
    if kind in WEIGHTED_LAYOUTS:
        return kind if len(args) > WEIGHTED_LAYOUTS[kind].weight_index else None
    operands = args[:2] if kind in ("add", "mul") else args[:1]
    is_float = all(isinstance(x, Tensor) and x.is_floating_point() for x in operands)
    return kind if is_float and all(x.ndim >= 3 for x in operands) else None


def list_written_arguments(name: str, args: Args, kwargs: Kwargs) -> list[Any]:
    """Return the arguments that a call of the torch function `name` writes to."""
    if kwargs.get("out") is not None:
        return tree_leaves(kwargs["out"])
    if not kwargs.get("inplace") and not _IN_PLACE_NAMES.fullmatch(name):
        return []
    # `nn.init` passes its tensor by keyword.
    return tree_leaves(args[:1] or [kwargs.get("tensor", kwargs.get("input"))])


class OperatorMode(TorchFunctionMode):
    """Passes each torch call to `handle_operator`, with quantizable operands as positional."""

    def handle_operator(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return run_decomposed_attention(*args, **kwargs)
        if func is Tensor.unflatten:
            # Under a mode, torch 2.11 cannot compile the method.
            func = torch.unflatten
        if func is torch.einsum and isinstance(args[-1], list | tuple):
            args = (args[0], *args[1])
        if kwargs and func in _KINDS:
            names = [name for name in _OPERAND_NAMES[_KINDS[func]] if name in kwargs]
            args = (*args, *[kwargs[name] for name in names])
            kwargs = {name: value for name, value in kwargs.items() if name not in names}
        return self.handle_operator(func, args, kwargs)
