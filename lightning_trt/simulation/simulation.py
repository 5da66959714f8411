"""Apply a plan to a model: observe and fake-quantize at its quantization points."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, matmul, nn

from lightning_trt import internals
from lightning_trt.capture import operators
from lightning_trt.capture.attention import disable_fast_path
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.operators import ATTENTION
from lightning_trt.capture.patching import Patches, uses_forward_of
from lightning_trt.capture.products import needs_linear_form, parse_product
from lightning_trt.internals import is_in_backward, is_in_checkpoint, is_in_func_transform
from lightning_trt.planning.plan import QuantizationPoint
from lightning_trt.planning.relu_fusion import get_clamp_max
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.arithmetic import apply_relu, fake_quantize
from lightning_trt.quant.formats import INT8
from lightning_trt.quant.observer import ObservationBatch
from lightning_trt.quant.weight_batch import WeightBatch
from lightning_trt.simulation.attention import compute_attention
from lightning_trt.simulation.branches import Operands
from lightning_trt.simulation.merging import AdapterMerger, list_tensor_attributes
from lightning_trt.simulation.state import QuantizationState

Args = tuple[Any, ...]
Function = Callable[..., Any]
_ATTENTION_OPTIONS = "attn_mask", "dropout_p", "is_causal"


class BoundPoint:
    """A point with its quantizers. Calls do no lookup by name, so compiled blocks share code."""

    def __init__(
        self, point: QuantizationPoint, state: QuantizationState, uses_boundary: bool = False
    ) -> None:
        self.point = point
        self.input_quantizer = state.get_input_quantizer(point)
        self.weight_quantizer = state.weight_quantizers.get(point.name)
        self.uses_boundary = uses_boundary
        self.layout = operators.WEIGHTED_LAYOUTS.get(point.kind)
        self.operand = self.layout.input_index if self.layout else point.operand
        if point.kind == ATTENTION:  # Each operand passes through a separate identity operator.
            self.operand = 0
        self.call_scales = point.call_scales
        self.call_scale = 1.0
        self.call_index = 0
        self.has_adapters = bool(point.merge_scopes)
        # False for a float layer that is bound only to delimit the branches that are merged.
        self.is_intercepted = True

    def advance_call(self) -> None:
        """Select the next call scale. A recomputation has no valid call index, so it uses 1."""
        if scales := self.call_scales:
            is_unknown = self.call_index >= len(scales) or is_in_backward() or is_in_checkpoint()
            self.call_scale = 1.0 if is_unknown else scales[self.call_index]
            self.call_index += 1

    @property
    def scale(self) -> Tensor | None:
        scale = self.input_quantizer.scale if self.input_quantizer else None
        return scale if scale is None or self.call_scale == 1 else scale * self.call_scale

    @property
    def is_ready(self) -> bool:
        """Whether the input is calibrated. Until it is, the weight also stays in float."""
        return self.input_quantizer is None or self.input_quantizer.scale is not None

    @property
    def trailing_axis_count(self) -> int:
        """The number of axes after the channel axis of the layer's input and output."""
        is_channels_last = self.layout is None or self.layout.channel_axis == -1
        return 0 if is_channels_last else len(self.point.weight_shape) - 2

    def compute_bias_offset(self, weight: Tensor) -> Tensor | None:
        """Return the bias correction plus the compensation for the input's shift."""
        assert self.layout is not None and self.weight_quantizer is not None
        correction = self.weight_quantizer.bias_correction if self.call_scale == 1 else None
        if self.input_quantizer is None or (shift := self.input_quantizer.shift) is None:
            return correction
        matrix = (weight.T if self.layout.output_axis == 1 else weight).float()
        matrix = matrix.flatten(2).sum(2) if matrix.ndim > 2 else matrix
        shifts = shift.view(-1, 1, matrix.shape[1]) * self.call_scale
        offset = (matrix.reshape(len(shifts), -1, matrix.shape[1]) * shifts).sum(2).flatten()
        return offset if correction is None else offset + correction

    def smooth_weight(self, weight: Tensor) -> Tensor:
        quantizer = self.input_quantizer
        if quantizer is None or (scales := quantizer.smoothing_scales) is None:
            return weight
        assert self.layout is not None
        if self.layout.output_axis == 1:
            return (weight * scales[:, None]).to(weight.dtype)
        # Each convolution group reads its own slice of the input channels.
        scales = scales.view(-1, 1, weight.shape[1], *[1] * (weight.ndim - 2))
        grouped = weight.reshape(len(scales), -1, *weight.shape[1:])
        return (grouped * scales).reshape(weight.shape).to(weight.dtype)


# The points of one operator.
Points = Sequence[BoundPoint]


class Simulation:
    """Fake-quantizes at the points of a state. Subclasses export or measure there instead."""

    # Whether `run_operator` is also called for the layers that stay in float.
    intercepts_float_layers = False
    # Whether a training step may round all its weights in one `WeightBatch`.
    batches_weights = True
    # False in fine-tuning, after which GPTQ rounds these weights.
    rounds_int8_weights = True

    def __init__(
        self, state: QuantizationState, quantizing: bool = True, observing: bool = False
    ) -> None:
        self.state = state
        self.quantizing = quantizing
        self.observing = observing
        # Whether quantizers without a scale observe even if `observing` is False.
        self.observing_uncalibrated = False
        self.is_inside_target = False
        # Set during the call of a module that sums a layer and its adapters.
        self.merger: AdapterMerger | None = None
        self._observations = ObservationBatch()
        self._weight_batch: WeightBatch | None = None

    def enter_target(self) -> None:
        """Begin an outermost call of an export target."""
        self.is_inside_target = True
        if self._weight_batch is not None and self.quantizing and not torch.compiler.is_compiling():
            self._weight_batch.round_weights()

    def exit_target(self) -> None:
        self.is_inside_target = False
        if not torch.compiler.is_compiling():
            self._observations.flush_pending()
            if self._weight_batch is not None:
                self._weight_batch.release_weights()

    def quantize_activation(
        self,
        quantizer: ActivationQuantizer,
        x: Tensor,
        inplace_gradient: bool = False,
        clamp_max: float | None = None,
    ) -> Tensor:
        should_observe = self.observing or (self.observing_uncalibrated and quantizer.scale is None)
        if should_observe and self.is_inside_target and not is_in_backward():
            self._observations.add_tensor(quantizer.observer, x, clamp_max)
        if self.quantizing and quantizer.scale is not None:
            return fake_quantize(x, quantizer.scale, inplace_gradient, clamp_max, quantizer.format)
        return apply_relu(x, clamp_max)

    def quantize_input(self, bound: BoundPoint, x: Tensor) -> Tensor:
        assert bound.input_quantizer is not None
        if (call_scale := bound.call_scale) != 1:
            return self.quantize_activation(bound.input_quantizer, x / call_scale) * call_scale
        return self.quantize_activation(bound.input_quantizer, x, bound.layout is not None)

    def quantize_weight(self, bound: BoundPoint, weight: Tensor) -> Tensor:
        assert bound.weight_quantizer is not None
        weight = bound.smooth_weight(weight)
        if not (self.quantizing and bound.is_ready):
            return weight
        if not self.rounds_int8_weights and bound.weight_quantizer.format is INT8:
            return weight
        batch = self._weight_batch
        if batch is None or not bound.point.has_exclusive_weight or torch.compiler.is_compiling():
            return bound.weight_quantizer.fake_quantize(weight)
        return batch.fake_quantize(bound.weight_quantizer, weight)

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        """Call the operator `function` with the operands at its `points` quantized."""
        operands = list(args)
        token_scales = None
        for bound in points:
            if bound.input_quantizer is not None and not bound.uses_boundary:
                x, token_scales = bound.input_quantizer.apply_transform(
                    operands[bound.operand], bound.trailing_axis_count, bound.call_scale
                )
                operands[bound.operand] = self.quantize_input(bound, x)
        if (layout := points[0].layout) is None:
            return call_operator(function, operands, args, kwargs)
        weight = args[layout.weight_index]
        operands[layout.weight_index] = self.quantize_weight(points[0], weight)
        bias = operands.pop(2) if layout.has_bias_argument and len(operands) > 2 else None
        if token_scales is not None and points[0].point.kind == "addmm":
            bias = operands.pop(0)
            function = torch.mm
        if (offset := self.compute_bias_offset(points[0], weight)) is not None:
            bias = (offset if bias is None else bias + offset).to(weight.dtype)
        if layout.has_bias_argument and token_scales is None:
            return function(*operands[:2], bias, *operands[2:], **kwargs)
        output = function(*operands, **kwargs)
        output = output if token_scales is None else output * token_scales.to(output.dtype)
        return output if bias is None else output + bias.to(output.dtype)

    def run_attention(self, points: Points, function: Function, args: Args, kwargs: Any) -> Tensor:
        """Call `function`, a scaled dot-product attention, with its `points` quantized."""

        def quantize_operand(operand: int, x: Tensor) -> Tensor:
            bound = [item for item in points if item.point.operand == operand]
            # torch.compile mispredicts the layout of a masked gradient unless all are contiguous.
            return self.run_operator(bound, _return_input, (x.contiguous(),), {}) if bound else x

        run_decomposed = partial(compute_attention, quantize=quantize_operand)
        if self.quantizing:
            return run_decomposed(*args, **kwargs)
        # A float step keeps torch's kernel, and consumes the same random numbers as if unpatched.
        if self.observing or self.observing_uncalibrated:
            options = dict(zip(_ATTENTION_OPTIONS, args[3:], strict=False)) | kwargs
            with torch.no_grad():
                run_decomposed(*args[:3], **options | {"dropout_p": 0.0})
        return function(*args, **kwargs)

    def compute_bias_offset(self, bound: BoundPoint, weight: Tensor) -> Tensor | None:
        return bound.compute_bias_offset(weight)

    def merge_operands(self, compute: Callable[[], Operands]) -> Operands:
        """Return the weight and the bias of a layer that is merged with its adapters."""
        return compute()

    def get_merger(self) -> AdapterMerger | None:
        """Return `merger`, except in code that a recomputation would run without it."""
        if self.merger is None or is_in_func_transform():
            return None
        return None if is_in_checkpoint(_ModuleHook.run_merge_scope.__code__) else self.merger

    @contextmanager
    def apply_plan(
        self, modules: Modules, target: str | None = None, training: bool = False
    ) -> Iterator[None]:
        """Apply the plan to the whole model, or only to the module at the path `target`.

        Boundaries apply only to the whole model, since a single module may run without them.
        With `training`, points that a function mode would miss in a training step are skipped.
        """
        plan = self.state.plan
        targets = plan.export_targets if target is None else (target,)
        scope = modules.get_subtrees(*targets)
        self._weight_batch = WeightBatch() if training and self.batches_weights else None
        hooks: dict[str, _ModuleHook] = defaultdict(lambda: _ModuleHook(self))
        for boundary in plan.boundaries if target is None else ():
            hook = hooks[boundary.module]
            quantizer = self.state.activation_quantizers[boundary.group]
            if boundary.argument is None:
                hook.output_quantizer = quantizer
            else:
                hook.argument_quantizers.append((boundary.argument, quantizer))
            if boundary.fuses_relu:
                hook.clamp_max = get_clamp_max(modules[boundary.module])
        merge_paths = {x for point in plan.points for x in point.merge_scopes if x in scope}
        merging_modules: dict[str, nn.Module] = {}
        for path in sorted(merge_paths):
            subtree = modules.get_subtrees(path)
            # FSDP frees the weights of a sharded child before its parent could merge them.
            if not any(internals.is_sharded(subtree[child]) for child in subtree.keys() - {path}):
                hooks[path].merged_attributes = list_tensor_attributes(subtree.values())
                merging_modules |= subtree
        counted_points = []
        for point in (point for point in plan.points if point.module in scope):
            uses_boundary = target is None and point.uses_boundary
            has_work = point.is_quantized and (point.has_weight or not uses_boundary)
            is_intercepted = has_work or (self.intercepts_float_layers and point.has_weight)
            if is_intercepted or (point.has_weight and point.module in merging_modules):
                bound = BoundPoint(point, self.state, uses_boundary)
                bound.is_intercepted = is_intercepted
                if targets[0] not in plan.export_targets:  # A submodule's call index is unknown.
                    bound.call_scales = ()
                if bound.call_scales:
                    counted_points.append(bound)
                hooks[point.module].add_point(scope[point.module], bound, skip_hidden=training)
        for path in merging_modules:
            hooks[path].may_merge = True
        for path in [path for path, x in hooks.items() if x.operator_points or x.may_merge]:
            for child in modules.get_subtrees(path).keys() - {path}:
                hooks[child].suspends_mode = True
        for path in (
            _find_generator_parts(modules, scope) if target is None and not training else ()
        ):
            hooks[path].is_target = True
        with ExitStack() as stack:
            for path in targets:
                hooks[path].is_target = True
                hooks[path].counted_points = counted_points
                stack.enter_context(disable_fast_path(modules[path]))
            if target is None:
                stack.enter_context(internals.patch_dynamo_config())
            patches = stack.enter_context(Patches())
            for path, hook in hooks.items():
                patches.add(scope[path], hook, innermost=True)
            yield


@dataclass(eq=False, repr=False)
class _ModuleHook:
    """Wraps one module's `forward` with its boundaries and points."""

    simulation: Simulation
    is_target: bool = False
    # Whether an ancestor has a `_PointMode`, which must count only that ancestor's operators.
    suspends_mode: bool = False
    # The points whose `call_index` each call of this export target resets.
    counted_points: list[BoundPoint] = field(default_factory=list)
    argument_quantizers: list[tuple[int, ActivationQuantizer]] = field(default_factory=list)
    output_quantizer: ActivationQuantizer | None = None
    clamp_max: float | None = None
    layer: tuple[Any, Function, tuple[BoundPoint]] | None = None
    operator_points: dict[tuple[str, int], list[BoundPoint]] = field(default_factory=dict)
    # If the module sums a layer and its adapters: the tensor attributes of its subtree.
    merged_attributes: list[tuple[nn.Module, str]] | None = None
    # Whether the module is in such a subtree.
    may_merge: bool = False

    def add_point(self, module: nn.Module, bound: BoundPoint, skip_hidden: bool) -> None:
        if _is_standard_layer(module):
            is_linear = isinstance(module, nn.Linear)
            function = F.linear if is_linear else internals.get_conv_forward(module)
            self.layer = module, function, (bound,)
        elif not (bound.point.is_hidden_in_training and skip_hidden):
            self.operator_points.setdefault((bound.point.kind, bound.point.index), []).append(bound)

    def __call__(self, forward: Function, args: Args, kwargs: dict[str, Any]) -> Any:
        if self.is_target and not self.simulation.is_inside_target:
            for bound in self.counted_points:
                bound.call_index = 0
            try:
                self.simulation.enter_target()
                return self(forward, args, kwargs)
            finally:
                self.simulation.exit_target()
        # A recomputation cannot tell whether its first run was inside a target, so both quantize.
        is_active = self.simulation.is_inside_target or is_in_backward() or is_in_checkpoint()
        if not is_active or is_in_func_transform():
            return forward(*args, **kwargs)
        if self.suspends_mode:
            return internals.call_without_mode(_PointMode, self._run_forward, forward, args, kwargs)
        return self._run_forward(forward, args, kwargs)

    def _run_forward(self, forward: Function, args: Args, kwargs: dict[str, Any]) -> Any:
        quantize = self.simulation.quantize_activation
        merger = self.simulation.get_merger()
        is_scope = self.merged_attributes is not None
        if merger and (is_scope or self.argument_quantizers or self.clamp_max is not None):
            args, kwargs = merger.resolve_tensors((args, kwargs))
        if self.clamp_max is not None and self.output_quantizer is not None and args:
            return quantize(self.output_quantizer, args[0], clamp_max=self.clamp_max)
        for index, quantizer in self.argument_quantizers:
            if index < len(args) and isinstance(args[index], Tensor):
                args = (*args[:index], quantize(quantizer, args[index]), *args[index + 1 :])
        if is_scope:
            output = self.run_merge_scope(forward, args, kwargs)
        else:
            output = self._run_operators(forward, args, kwargs, merger)
        if self.output_quantizer is not None and isinstance(output, Tensor):
            output = merger.resolve_tensors(output) if merger else output
            return quantize(self.output_quantizer, output)
        return output

    def run_merge_scope(self, forward: Function, args: Args, kwargs: dict[str, Any]) -> Any:
        simulation = self.simulation
        outer_merger = simulation.merger
        simulation.merger = merger = AdapterMerger(simulation.merge_operands)
        try:
            merger.add_constants([getattr(*x, None) for x in self.merged_attributes or ()])
            return merger.resolve_tensors(self._run_operators(forward, args, kwargs, merger))
        finally:
            simulation.merger = outer_merger

    def _run_operators(
        self, forward: Function, args: Args, kwargs: dict[str, Any], merger: AdapterMerger | None
    ) -> Any:
        if self.layer is not None:
            layer, function, points = self.layer
            operands = (args[0] if args else kwargs["input"], layer.weight, layer.bias)
            if merger is None:
                return self.run_points(points, function, operands, {})
            run_layer = partial(self.run_points, points, function)
            return merger.run_standard_layer(layer, operands, run_layer, points[0].has_adapters)
        if self.operator_points or (merger and self.may_merge):
            with _PointMode(self):
                return forward(*args, **kwargs)
        return forward(*args, **kwargs)

    def run_points(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        if not points[0].is_intercepted:
            return function(*args, **kwargs)
        for bound in points:
            bound.advance_call()
        if points[0].point.kind == ATTENTION:
            return self.simulation.run_attention(points, function, args, kwargs)
        return self.simulation.run_operator(points, function, args, kwargs)


class _PointMode(operators.OperatorMode):
    """Intercepts the functional operators in one call of one module."""

    def __init__(self, hook: _ModuleHook) -> None:
        super().__init__()
        self.hook = hook
        self.kind_counts: dict[str, int] = {}

    def handle_operator(self, function: Function, args: Args, kwargs: dict[str, Any]) -> Any:
        points = None
        if (kind := operators.classify_operator(function, args)) is not None:
            index = self.kind_counts.get(kind, 0)
            self.kind_counts[kind] = index + 1
            points = self.hook.operator_points.get((kind, index))
        if (merger := self.hook.simulation.get_merger()) is not None:
            run_planned = partial(self._run_planned, points, function) if points else None
            is_base = points is not None and points[0].has_adapters
            return merger.run_operator(function, args, kwargs, run_planned, is_base)
        if points is None:
            return function(*args, **kwargs)
        return self._run_planned(points, function, args, kwargs)

    def _run_planned(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        point = points[0].point
        if needs_linear_form(point.kind, point.operand, args):
            product = parse_product(function, args, kwargs)
            linear = None if product is None else product.to_linear_form(args, point.operand)
            if linear is not None and linear.shape == point.weight_shape:
                output = self.hook.run_points(points, matmul, linear.get_operands(), {})
                return linear.restore_result(output)
        elif _has_planned_weight(points[0], args):
            return self.hook.run_points(points, function, args, kwargs)
        return function(*args, **kwargs)


def _find_generator_parts(modules: Modules, scope: Mapping[str, nn.Module]) -> list[str]:
    """Return the modules in `scope` that a `generate` method may call directly, such as encoders.

    A test runs such a call on an engine, so it is quantized like the call of an export target.
    """
    generators = (path for path, module in scope.items() if hasattr(type(module), "generate"))
    parts = modules.get_subtrees(*generators).items()
    return [path for path, module in parts if next(module.children(), None) is not None]


def _return_input(x: Tensor) -> Tensor:
    return x


def call_operator(function: Function, operands: Sequence[Any], args: Args, kwargs: Any) -> Any:
    """Call `function` on `operands` instead of `args`. An in-place one still writes `args[0]`."""
    if function in operators.IN_PLACE_FUNCTIONS and operands[0] is not args[0]:
        # The clone preserves the operand, which the backward pass may need.
        return args[0].copy_(function(operands[0].clone(), *operands[1:], **kwargs))
    return function(*operands, **kwargs)


def _has_planned_weight(bound: BoundPoint, args: Args) -> bool:
    """Compare the weight's shape: on another branch, the same index may denote another layer."""
    if bound.layout is None or not bound.point.weight_shape:
        return True
    return tuple(args[bound.layout.weight_index].shape) == bound.point.weight_shape


def _is_standard_layer(module: nn.Module) -> bool:
    """Return whether `module` is known to make exactly one linear or convolution call."""
    return uses_forward_of(module, nn.Linear) or any(
        uses_forward_of(module, cls)
        and internals.get_conv_forward(type(module)) is internals.get_conv_forward(cls)
        and module.padding_mode == "zeros"
        for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    )
