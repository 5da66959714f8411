"""Number formats. A `Format` holds all format-specific arithmetic and kernel constraints."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import prod

import onnx_ir as ir
import torch
from torch import Tensor

Shape = tuple[int, ...]

# Below this, an FP16 scale has fewer than five significant bits, so its region runs in FP32.
MIN_FP16_SCALE = 2.0**-20
MIN_SCALE = 2.0**-120
# NVIDIA's ModelOpt excludes a convolution from FP8 beyond these limits.
_FP8_MAX_KERNEL_VOLUME = 32
_FP8_MIN_CHANNELS = 17


def round_scale_to_fp16(scale: Tensor) -> Tensor:
    """Make `scale` positive, and round it to FP16 where it is within FP16's usable range."""
    scale = scale.clamp(min=MIN_SCALE)
    is_in_range = (scale >= MIN_FP16_SCALE) & (scale <= torch.finfo(torch.float16).max)
    return torch.where(is_in_range, scale.half().float(), scale)


@dataclass(frozen=True, eq=False)
class Format:
    """A symmetric format: a real value is a quantized value times a positive scale.

    The arithmetic is TensorRT's: divide in FP32, round ties to even, and saturate.
    """

    name: str
    onnx_type: ir.DataType
    quant_min: int
    quant_max: int
    # The lowest ONNX opset in which the export can write this format.
    opset: int = 20
    # The number of weights along the reduced axis that share a scale. 0 means per-channel scales.
    block_size: int = 0
    # Whether TensorRT also has pools, adds and concats in it, so tensors stay quantized throughout.
    has_weightless_kernels: bool = False

    def __str__(self) -> str:
        return self.name.upper()

    def __reduce__(self) -> str:
        """Pickle and copy by global name, so that each format stays a singleton."""
        return str(self)

    @property
    def weight_quant_min(self) -> int:
        """Per-channel weights are symmetric, since a folded BatchNorm may negate a channel."""
        return self.quant_min if self.block_size else -self.quant_max

    def compute_scale(self, amax: Tensor) -> Tensor:
        return round_scale_to_fp16(amax.float() / self.quant_max)

    def round_values_(self, scaled: Tensor) -> Tensor:
        """Round `scaled`, which is divided by its scale and within bounds, in place."""
        return scaled.round_()

    def quantize_values(self, x: Tensor, scale: Tensor, overwrite: bool = False) -> Tensor:
        """Return the quantized values of `x` as FP32. With `overwrite`, `x` may be modified."""
        x_fp32 = x.float()
        scaled = x_fp32.div_(scale) if overwrite or x.dtype != x_fp32.dtype else x_fp32 / scale
        return self.round_values_(scaled.clamp_(self.quant_min, self.quant_max))

    def compute_deltas(self, quantized: Tensor, targets: Tensor) -> Tensor:
        """Return the signed number of quantization levels from `quantized` to `targets`."""
        return targets - quantized

    def apply_deltas(self, quantized: Tensor, deltas: Tensor) -> Tensor:
        """Move the weights `quantized` by `deltas` levels. `quantized` may be modified."""
        return quantized.add_(deltas).clamp_(self.weight_quant_min, self.quant_max)

    def estimate_rounding_error(self, values: Tensor, amax: Tensor) -> Tensor:
        """Return the mean squared rounding error at the magnitudes `values`."""
        return torch.minimum(values.square(), (amax / self.quant_max).square() / 12)

    def explain_missing_kernel(self, kind: str, shape: Shape, groups: int) -> str | None:
        """Return why TensorRT has no kernel for a layer with a weight of `shape`, or None."""
        if kind == "conv_transpose" and groups > 1:
            return f"TensorRT has no {self} kernel for a grouped transposed convolution"
        group_channels = shape[1], shape[0] // groups
        if kind == "conv" and groups > 1 and shape[1] > 1 and any(n % 4 for n in group_channels):
            return f"{self} needs a multiple of 4 channels in each group"
        if kind == "conv":  # The export writes a pointwise convolution as a matrix product.
            in_features = shape[1] if groups == prod(shape[2:]) == 1 else 0
        else:
            in_features = shape[kind == "linear"] if len(shape) == 2 else 0
        # With one block, TensorRT unpacks the weights in a separate kernel.
        if (size := self.block_size) and (in_features % size or in_features < 2 * size):
            return (
                f"{self} needs a linear or pointwise layer with 2 or more blocks of {size} inputs"
            )
        return None

    def explain_slowdown(self, kind: str, shape: Shape) -> str | None:
        """Return why such a layer builds but is no faster than in FP16, or None if it is faster."""
        return None


class _E4M3(Format):
    """8-bit floats with three mantissa bits, and subnormal steps of 2⁻⁹ below 2⁻⁶."""

    def round_values_(self, scaled: Tensor) -> Tensor:
        # A cast to FP8 and back would compile only for GPUs that support FP8.
        exponent_bits = scaled.abs().clamp_(min=2.0**-6).view(torch.int32) & 0x7F800000
        spacing = exponent_bits.view(torch.float32).mul_(0.125)
        return scaled.div_(spacing).round_().mul_(spacing)

    def compute_deltas(self, quantized: Tensor, targets: Tensor) -> Tensor:
        return self._to_levels(targets) - self._to_levels(quantized)

    def apply_deltas(self, quantized: Tensor, deltas: Tensor) -> Tensor:
        levels = self._to_levels(quantized) + deltas
        bits = levels.abs().clamp_(max=0x7E).to(torch.uint8)
        return bits.view(torch.float8_e4m3fn).float().copysign_(levels)

    def _to_levels(self, values: Tensor) -> Tensor:
        """Return each value's signed level index. Magnitudes have the same order as their bits."""
        return values.abs().to(torch.float8_e4m3fn).view(torch.uint8).float().copysign_(values)

    def estimate_rounding_error(self, values: Tensor, amax: Tensor) -> Tensor:
        return values.square() * 7e-4 + super().estimate_rounding_error(values, amax / 512)

    def explain_missing_kernel(self, kind: str, shape: Shape, groups: int) -> str | None:
        if kind == "conv_transpose" or groups > 1:
            return f"TensorRT has no {self} kernel for a transposed or grouped convolution"
        return None

    def explain_slowdown(self, kind: str, shape: Shape) -> str | None:
        prefix = f"{self} has no fast kernel for a convolution"
        if kind == "conv" and prod(shape[2:]) > _FP8_MAX_KERNEL_VOLUME:
            return f"{prefix} whose kernel volume exceeds {_FP8_MAX_KERNEL_VOLUME}"
        if kind == "conv" and min(shape[:2]) < _FP8_MIN_CHANNELS:
            return f"{prefix} with {_FP8_MIN_CHANNELS - 1} or fewer input or output channels"
        return None


INT8 = Format("int8", ir.DataType.INT8, -128, 127, has_weightless_kernels=True)
FP8 = _E4M3("fp8", ir.DataType.FLOAT8E4M3FN, -448, 448)
INT4 = Format("int4", ir.DataType.INT4, -8, 7, opset=21, block_size=64)

FORMATS = {format.name: format for format in (INT8, FP8, INT4)}


@dataclass(frozen=True)
class Scheme:
    """A value of the `formats` argument: a weight format and an optional input format."""

    name: str
    input_format: Format | None
    weight_format: Format
    # The scheme for a layer that has no kernel in this one. None is float.
    fallback: Scheme | None = field(default=None, compare=False)
    # If set, no layer is planned in this scheme, and this is the reason.
    disabled_reason: str = field(default="", compare=False)
    # Whether a layer keeps this scheme even where it is slow, as its stored ranges require.
    is_pinned: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.weight_format}{'' if self.input_format else ' weights'}"

    def select_for_layer(self, kind: str, shape: Shape, groups: int) -> tuple[Scheme | None, str]:
        """Return this scheme or a fallback that supports a layer, and the reason for a fallback."""
        format = self.weight_format
        reason = self.disabled_reason or format.explain_missing_kernel(kind, shape, groups)
        if not reason and not self.is_pinned:
            reason = format.explain_slowdown(kind, shape)
        if not reason:
            return self, ""
        if self.fallback is None:
            return None, reason
        scheme, fallback_reason = self.fallback.select_for_layer(kind, shape, groups)
        return scheme, fallback_reason or reason

    def disable_format(self, format: Format, reason: str) -> Scheme:
        """Return a copy that leaves a layer in float where this scheme would select `format`."""
        reason_here = reason if self.weight_format is format else self.disabled_reason
        fallback = self.fallback and self.fallback.disable_format(format, reason)
        return replace(self, disabled_reason=reason_here, fallback=fallback)


# Standard TensorRT documents weight-only kernels for INT4 alone. INT8 weights shrink the ONNX file,
# but the builder may dequantize them ahead of time, which leaves an FP16 engine.
_INT8_WEIGHTS = Scheme("int8-weights", None, INT8)
SCHEMES = {
    "int8": Scheme("int8", INT8, INT8),
    # It does not fall back to INT8, since TensorRT combines the two only from SM 10.0.
    "fp8": Scheme("fp8", FP8, FP8),
    "int8-weights": _INT8_WEIGHTS,
    "int4-weights": Scheme("int4-weights", None, INT4, _INT8_WEIGHTS),
}
