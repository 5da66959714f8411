"""Parse the torch calls that apply a constant affine map to the channels of a tensor.

A *branch* is a sequence of such steps. Branches that read one tensor and are summed equal a single
layer, if `can_merge_branch` accepts each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_trt.capture.operators import WEIGHTED_LAYOUTS, classify_operator
from lightning_trt.capture.patching import Args, Function, Kwargs
from lightning_trt.capture.products import parse_product

# Returns whether a tensor is independent of the model's input.
ConstantTest = Callable[[Tensor], bool]
# The kinds of step that keep each row's values.
IDENTITY_KINDS = ("cast", "reshape")

_CAST_NAMES = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous")
_RESHAPE_NAMES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten")
_DROPOUT_NAMES = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_SIGN_BY_NAME = {"add": 1, "iadd": 1, "radd": 1, "sub": -1, "isub": -1}
_MULTIPLY_NAMES = ("mul", "imul", "rmul")
_DIVIDE_NAMES = ("div", "truediv", "itruediv")


@dataclass(frozen=True, eq=False)
class ConvGeometry:
    """The arguments of a convolution, with one value per spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    # The padding of both sides together.
    padding: tuple[int, ...]
    groups: int

    @property
    def is_pointwise(self) -> bool:
        return max(self.kernel) == max(self.stride) == 1 and not max(self.padding)

    def has_centered_kernel(self, inner: ConvGeometry) -> bool:
        """Whether zeros around the kernel of `inner` give an equal convolution of this geometry."""
        for axis, size in enumerate(inner.kernel):
            margin = self.kernel[axis] - size
            dilation = self.dilation[axis]
            if margin < 0 or margin % 2 or (size > 1 and inner.dilation[axis] != dilation):
                return False
            if self.padding[axis] - inner.padding[axis] != margin * dilation:
                return False
        return self.stride == inner.stride


@dataclass(frozen=True, eq=False)
class AffineStep:
    """A torch call that computes `factor * args[data_index] + offset`, in the sense of `kind`.

    - "layer": `factor` is a weight, and `offset` its bias.
    - "scale" and "offset": the constant is a scalar, or has one value per channel.
    - "sum": `args[0] + factor * args[1]`, where both depend on the input.
    - "dropout": the identity in expectation.
    - `IDENTITY_KINDS`: the identity.
    """

    kind: str
    data_index: int = 0
    factor: Any = None
    offset: Any = None
    # Counted from the last axis. None if the step treats all axes alike.
    channel_axis: int | None = None
    has_offset: bool = False
    # For a layer: its output channel count, and whether its weight is inputs × outputs.
    output_count: int = 0
    is_transposed: bool = False
    geometry: ConvGeometry | None = None

    def drop_tensors(self) -> AffineStep:
        return replace(self, factor=None, offset=None)


def get_operator_name(function: Function) -> str:
    return getattr(function, "__name__", "").strip("_")


def parse_step(
    function: Function, args: Args, kwargs: Kwargs, is_constant: ConstantTest
) -> AffineStep | None:
    """Return the step that this call computes, if `has_valid_result` then accepts its result."""
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        return None
    if (kind := classify_operator(function, args)) in WEIGHTED_LAYOUTS:
        step = _parse_layer(kind, function, args, kwargs, is_constant)
    else:
        step = _parse_elementwise(get_operator_name(function), args, kwargs, is_constant)
    if step is None or len(args) <= step.data_index:
        return None
    x = args[step.data_index]
    is_data = isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 0 and not x.is_nested
    return step if is_data and not is_constant(x) else None


def has_valid_result(step: AffineStep, x: Tensor, result: Any) -> bool:
    """Whether a step of `IDENTITY_KINDS` has kept the rows of `x` as floats."""
    if step.kind not in IDENTITY_KINDS:
        return True
    if not isinstance(result, Tensor) or not result.is_floating_point() or not result.ndim:
        return False
    if step.kind == "cast":
        return result.device == x.device
    # Comparing symbolic sizes would add a guard to an export.
    is_static = isinstance(result.shape[-1], int) and isinstance(x.shape[-1], int)
    return is_static and result.dtype == x.dtype and result.shape[-1] == x.shape[-1]


def can_merge_branch(base: AffineStep, steps: Sequence[AffineStep]) -> bool:
    """Whether `steps`, applied to the input of the layer `base`, equal a layer of its geometry."""
    layers = [step for step in steps if step.kind == "layer"]
    if not layers or layers[-1].output_count != base.output_count:
        return False
    if any(step.channel_axis not in (None, base.channel_axis) for step in steps):
        return False
    if any(step is base for step in steps):
        return len(layers) == 1 and all(step.kind != "dropout" for step in steps)
    if base.geometry is None:
        return True
    spatial = None
    has_offset = False
    for step in steps:
        if (geometry := step.geometry) is not None:
            if geometry.groups != base.geometry.groups:
                return False
            if not geometry.is_pointwise:
                # The padding lacks an earlier offset, so no bias could replace that offset.
                if spatial is not None or (has_offset and max(geometry.padding) > 0):
                    return False
                spatial = geometry
        has_offset = has_offset or step.has_offset
    inner = spatial or layers[0].geometry
    return inner is not None and base.geometry.has_centered_kernel(inner)


def _parse_layer(
    kind: str | None, function: Function, args: Args, kwargs: Kwargs, is_constant: ConstantTest
) -> AffineStep | None:
    if kind == "product":
        return _parse_contraction(function, args, kwargs, is_constant)
    if kind is None or kind == "conv_transpose" or (kwargs and kind != "conv"):
        return None
    layout = WEIGHTED_LAYOUTS[kind]
    weight = args[layout.weight_index]
    bias = args[0] if kind == "addmm" else args[2] if len(args) > 2 else None
    if not (isinstance(weight, Tensor) and weight.is_floating_point() and is_constant(weight)):
        return None
    if kind != "conv" and weight.ndim != 2:
        return None
    if bias is not None and not (isinstance(bias, Tensor) and bias.ndim == 1 and is_constant(bias)):
        return None
    return AffineStep(
        "layer",
        layout.input_index,
        weight,
        bias,
        channel_axis=1 - weight.ndim,
        has_offset=bias is not None,
        output_count=weight.shape[layout.output_axis or 0],
        is_transposed=layout.output_axis == 1,
        geometry=_parse_geometry(weight, args, kwargs) if kind == "conv" else None,
    )


def _parse_contraction(
    function: Function, args: Args, kwargs: Kwargs, is_constant: ConstantTest
) -> AffineStep | None:
    """Parse an einsum or a tensordot that maps the last axis of its data."""
    product = parse_product(function, args, kwargs)
    if product is None or product.epilogue is not None or len(product.terms) != 2:
        return None
    data_index, weight_index = product.terms
    if is_constant(args[data_index]):
        data_index, weight_index = weight_index, data_index
    weight = args[weight_index]
    data_term = product.terms[data_index]
    weight_term = product.terms[weight_index]
    labels = [*data_term, *product.result[-1:]]
    if not is_constant(weight) or len(set(labels)) != len(data_term) + 1:
        return None
    if product.result[:-1] != data_term[:-1] or sorted(weight_term) != sorted(labels[-2:]):
        return None
    output_axis = weight_term.index(labels[-1])
    if weight.shape[1 - output_axis] != args[data_index].shape[-1]:
        return None
    return AffineStep(
        "layer",
        data_index,
        weight,
        channel_axis=-1,
        output_count=weight.shape[output_axis],
        is_transposed=output_axis == 1,
    )


def _parse_geometry(weight: Tensor, args: Args, kwargs: Kwargs) -> ConvGeometry:
    names = "stride", "padding", "dilation", "groups"
    options = {**dict(zip(names, args[3:], strict=False)), **kwargs}
    kernel = tuple(weight.shape[2:])

    def expand_option(value: Any) -> tuple[int, ...]:
        values = tuple(value) if isinstance(value, list | tuple) else (value,)
        return values * len(kernel) if len(values) == 1 else values

    dilation = expand_option(options.get("dilation", 1))
    padding = options.get("padding", 0)
    if padding == "same":
        total = tuple(step * (size - 1) for step, size in zip(dilation, kernel, strict=True))
    else:
        total = tuple(2 * side for side in expand_option(0 if padding == "valid" else padding))
    stride = expand_option(options.get("stride", 1))
    return ConvGeometry(kernel, stride, dilation, total, options.get("groups", 1))


def _parse_elementwise(
    name: str, args: Args, kwargs: Kwargs, is_constant: ConstantTest
) -> AffineStep | None:
    if name in _CAST_NAMES:
        return AffineStep("cast")
    if name in _RESHAPE_NAMES:
        return AffineStep("reshape", channel_axis=-1)
    if name in _DROPOUT_NAMES:
        is_training = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train"))
        return AffineStep("dropout" if is_training else "cast")
    if len(args) != 2 or any(key != "alpha" for key in kwargs):
        return None
    if name not in (*_SIGN_BY_NAME, *_MULTIPLY_NAMES, *_DIVIDE_NAMES):
        return None
    sign = _SIGN_BY_NAME.get(name, 1) * kwargs.get("alpha", 1)
    is_data = [isinstance(x, Tensor) and not is_constant(x) for x in args]
    if all(is_data):
        return AffineStep("sum", factor=sign) if name in _SIGN_BY_NAME else None
    data_index = 0 if is_data[0] else 1
    if not is_data[data_index] or (data_index == 1 and (sign != 1 or name in _DIVIDE_NAMES)):
        return None
    x = args[data_index]
    constant = args[1 - data_index]
    axis = None
    if isinstance(constant, Tensor):
        if constant.ndim > x.ndim or not constant.is_floating_point():
            return None
        if not all(isinstance(size, int) for size in constant.shape):
            return None
        axes = [dim for dim in range(-constant.ndim, 0) if constant.shape[dim] != 1]
        if len(axes) > 1 or any(constant.shape[dim] != x.shape[dim] for dim in axes):
            return None
        axis = axes[0] if axes else None
    elif not isinstance(constant, int | float):
        return None
    if name in _SIGN_BY_NAME:
        offset = constant if sign == 1 else constant * sign
        return AffineStep("offset", data_index, offset=offset, channel_axis=axis, has_offset=True)
    if name in _DIVIDE_NAMES:
        # Not `isinstance`, which a traced number passes although it has no value to compare.
        if issubclass(type(constant), int | float) and constant == 0:
            return None
        constant = 1 / constant
    return AffineStep("scale", data_index, constant, channel_axis=axis)
