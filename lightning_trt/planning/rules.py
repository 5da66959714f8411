"""TensorRT's quantizer placement rules, over a dataflow.

TensorRT fuses a layer with the norm, activation and residual add that follow it into one kernel,
which reads and writes INT8 only if all its inputs are quantized and no intermediate value is.
For a new kind of point, add its functions to `capture/operators.py` and its rule to `RULES`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lightning_trt.capture.dataflow import Op, Value
from lightning_trt.capture.operators import ATTENTION

# Operators that fuse into the preceding convolution.
FUSIBLE_OPS = frozenset(
    "batch_norm relu relu6 hardtanh leaky_relu prelu silu gelu hardswish hardsigmoid sigmoid "  # noqa: SIM905
    "tanh mish elu selu softplus clamp clip add iadd radd sub isub mul imul rmul div truediv "
    "itruediv dropout dropout2d to float type_as contiguous clone".split()
)
# Operators that only move or select values, so that their input and output can share a scale.
COMMUTING_OPS = frozenset(
    "cat concat concatenate max_pool1d max_pool2d max_pool3d interpolate_nearest pad view "  # noqa: SIM905
    "interpolate_nearest-exact reshape flatten permute transpose contiguous squeeze unsqueeze "
    "pixel_shuffle clone".split()
)
# The input of one of these is a transformer's residual stream, which has outliers.
_RESIDUAL_STREAM_NORMS = frozenset({"layer_norm", "rms_norm"})

# The smallest weight dimension at which INT8 speeds up a matrix product.
MIN_FEATURE_COUNT = 16
# The limits of TensorRT's fused INT8 attention. It accepts up to 512 tokens, but has been measured
# to be faster only up to this many.
_INT8_HEAD_SIZES = (16, 32, 64)
_MAX_INT8_TOKENS = 325


class RuleContext:
    """The properties of a dataflow that the rules query, given its `int8_layers`."""

    def __init__(self, ops: list[Op], int8_layers: set[Op]) -> None:
        self.int8_layers = int8_layers
        # For each value, the INT8 convolution whose fused kernel computes it.
        self.kernels: dict[Value, Op] = {}
        # For each value, the largest number of layers on a path from the model's input.
        self.depths: dict[Value, int] = {}
        for op in ops:
            inputs = [value for value in op.inputs if not value.is_static]
            inputs.sort(key=lambda x: (_sum_sizes(x), self.depths.get(x, 0)), reverse=True)
            kernel = next((self.kernels[value] for value in inputs if value in self.kernels), None)
            if op in int8_layers and op.kind in ("conv", "conv_transpose"):
                kernel = op
            elif op.name not in FUSIBLE_OPS:
                kernel = None
            depth = max((self.depths.get(value, 0) for value in inputs), default=0)
            for value in op.outputs:
                self.depths[value] = depth + (op.weight is not None)
                if kernel is not None:
                    self.kernels[value] = kernel

    def has_int8_reader(self, op: Op) -> bool:
        return any(reader in self.int8_layers for reader in iterate_readers(op.outputs[0]))


def iterate_readers(value: Value) -> Iterator[Op]:
    """Yield the operators that read `value`, directly or through commuting operators."""
    pending = [value]
    visited = set()
    while pending:
        for op in pending.pop().consumers:
            if op not in visited:
                visited.add(op)
                yield op
                if op.name in COMMUTING_OPS:
                    pending += op.outputs


def is_narrow_layer(kind: str, weight_shape: tuple[int, ...]) -> bool:
    return not kind.startswith("conv") and min(weight_shape) < MIN_FEATURE_COUNT


def is_patch_embedding(op: Op) -> bool:
    """Return whether `op` convolves disjoint patches of few channels, which INT8 pads to 32."""
    if op.kind != "conv" or op.weight is None:
        return False
    kernel = op.weight.shape[2:]
    channel_count, *sizes = op.inputs[0].shape[-1 - len(kernel) :]
    patch_counts = tuple(size // extent for size, extent in zip(sizes, kernel, strict=True))
    is_disjoint = patch_counts == op.outputs[0].shape[-len(kernel) :] and max(kernel) > 1
    return is_disjoint and channel_count < MIN_FEATURE_COUNT and len(kernel) > 1


def find_data_readers(value: Value) -> list[Op]:
    return [op for op in iterate_readers(value) if op.name not in COMMUTING_OPS]


def find_gelu_readers(op: Op) -> list[Op]:
    """Return the readers of the GELU that follows the matrix product `op`, if one does."""
    if op.kind is None or op.kind.startswith("conv"):
        return []
    pending = find_data_readers(op.outputs[0])
    for reader in pending:
        if reader.name == "gelu":
            return find_data_readers(reader.outputs[0])
        if reader.name in ("add", "iadd") and any(value.is_static for value in reader.inputs):
            pending += find_data_readers(reader.outputs[0])
    return []


def _is_fusible_attention(op: Op) -> bool:
    shapes = [value.shape for value in op.operands[:3] if value is not None]
    if list(map(len, shapes)) != [4, 4, 4] or shapes[0][3] != shapes[2][3]:
        return False
    token_count = max(shape[2] for shape in shapes)
    return shapes[0][3] in _INT8_HEAD_SIZES and token_count <= _MAX_INT8_TOKENS


def _select_attention_operands(op: Op, context: RuleContext) -> list[int]:
    """Select query, key, value and probabilities. The fused kernel must also write INT8."""
    projections = find_data_readers(op.outputs[0])
    has_int8_output = len(projections) == 1 and projections[0] in context.int8_layers
    return [0, 1, 2, 3] if has_int8_output and _is_fusible_attention(op) else []


def _select_residual_operands(op: Op, context: RuleContext) -> list[int]:
    """Select the skip connection, so that the add fuses into the other operand's convolution."""
    left, right = op.operands[:2]
    if left is None or right is None or left.is_static or right.is_static:
        return []
    if left.shape != right.shape or context.kernels.get(left) is context.kernels.get(right):
        return []
    readers = (reader for value in (left, right, *op.outputs) for reader in iterate_readers(value))
    fusible = [x for x in (left, right) if x in context.kernels and x.consumers == [op]]
    if not fusible or any(reader.name in _RESIDUAL_STREAM_NORMS for reader in readers):
        return []
    return [1 if max(fusible, key=context.depths.__getitem__) is left else 0]


def _select_multiply_operands(op: Op, context: RuleContext) -> list[int]:
    """Select both operands of a squeeze-excite multiply, which fuses with no convolution."""
    left, right = op.operands[:2]
    if left is None or right is None or left.is_static or right.is_static:
        return []
    is_broadcast = left.shape != right.shape and max(left, right, key=_sum_sizes) in context.kernels
    return [0, 1] if is_broadcast and context.has_int8_reader(op) else []


def _select_resampling_operands(op: Op, context: RuleContext) -> list[int]:
    """Select the input of an average or linear resize, which does not commute with rounding."""
    if op.name in COMMUTING_OPS or op.operands[0] not in context.kernels:
        return []
    if op.name == "mean" and op.outputs[0].shape[:2] != op.inputs[0].shape[:2]:
        return []
    return [0] if context.has_int8_reader(op) else []


def _sum_sizes(value: Value) -> int:
    """Return a sort key that is larger for a feature map than for a tensor broadcast against it."""
    return sum(value.shape)


# For each kind of operator without a weight, the rule that selects its quantized operands.
RULES: dict[str, Callable[[Op, RuleContext], list[int]]] = {
    "add": _select_residual_operands,
    "mul": _select_multiply_operands,
    "pool": _select_resampling_operands,
    "resize": _select_resampling_operands,
    ATTENTION: _select_attention_operands,
}
