"""Record the dataflow of module calls while they run eagerly."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_trt import internals
from lightning_trt.capture import affine_steps, operators
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow, Frame, Op, Value
from lightning_trt.capture.members import is_instance
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.object_graph import search_objects
from lightning_trt.capture.patching import Args, Function, Kwargs, Patches
from lightning_trt.capture.replica import open_replica
from lightning_trt.capture.stateful_calls import StatefulCall
from lightning_trt.capture.structure import flatten_value
from lightning_trt.capture.weighted_operations import classify_work, mark_untraced_work

# These read only the dtype or shape of the tensors after their first argument.
_SINGLE_INPUT_METHODS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def is_random(op: Op) -> bool:
    return operators.RANDOM_OPERATORS.fullmatch(op.name) is not None


def trace_call(modules: Modules, call: Call) -> Dataflow:
    """Replay `call` on a replica in eval mode, and return its dataflow."""
    return run_traced_call(modules, call)[0]


def run_traced_call(modules: Modules, call: Call) -> tuple[Dataflow, Any]:
    """Like `trace_call`, but also return the result."""
    with open_replica(modules, call) as replica:
        submodules = replica.modules.get_subtrees(call.path)
        if isinstance(call, StatefulCall):
            tracer = Tracer(submodules, Patches(), unpatched_module=replica.module)
            result = tracer.trace_stateful_call(
                replica.prepare_call(call).restore_numbers(), replica.module
            )
        else:
            tracer = Tracer(submodules, Patches())
            result = replica.run_call(call)
    return tracer.flows[0], result


class Tracer(operators.OperatorMode):
    """Appends to `flows` for each outermost call among `modules`, until `patches` are removed."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        patches: Patches,
        unpatched_module: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.flows: list[Dataflow] = []
        self._modules = modules
        self._frames: list[Frame] = []
        self._values = WeakIdKeyDictionary()
        self._is_paused = False
        for path, module in modules.items():
            if module is not unpatched_module:
                patches.add(module, partial(self._trace_module, path))

    def trace_stateful_call(self, call: Call, module: nn.Module) -> Any:
        """Run the unpatched `module`. The flow has the inputs and the outputs of `call` itself."""
        call = call.restore_numbers()
        args = tuple(call.arguments.values())[: call.positional_count]
        kwargs = dict(list(call.arguments.items())[call.positional_count :])
        return self._trace_module(call.path, lambda *_, **__: call.run_module(module), args, kwargs)

    def _trace_module(self, path: str, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        is_outermost = not self._frames
        if (is_outermost and internals.is_in_backward()) or internals.is_in_func_transform():
            return forward(*args, **kwargs)
        if is_outermost:
            frame = Frame(path, 0)
            self.flows.append(Dataflow(frame))
            self._values = WeakIdKeyDictionary()
            for tensor in _list_state_tensors(self._modules[path]):
                self._create_value(tensor, is_static=True)
        else:
            frame = Frame(path, len(self.flows[-1].ops))
            self._frames[-1].children.append(frame)
        frame.inputs = [self._get_value(tensor) for tensor in flatten_value((args, kwargs))[0]]
        frame.args = [self._get_value(x) if isinstance(x, Tensor) else None for x in args]
        self._frames.append(frame)
        try:
            with self if is_outermost else nullcontext():
                result = forward(*args, **kwargs)
        finally:
            self._frames.pop()
        frame.end = len(self.flows[-1].ops)
        frame.outputs = [self._get_value(tensor) for tensor in flatten_value(result)[0]]
        frame.result = frame.outputs[0] if isinstance(result, Tensor) else None
        if is_outermost:
            mark_untraced_work(self.flows[-1], self._modules, self._values)
        return result

    def handle_operator(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        result = function(*args, **kwargs)
        if self._is_paused:
            return result
        name = getattr(function, "__name__", "")
        tensors = flatten_value((args[:1] if name in _SINGLE_INPUT_METHODS else (args, kwargs),))[0]
        written = operators.list_written_arguments(name, args, kwargs)
        written = [x for x in written if isinstance(x, Tensor)]
        outputs = written or flatten_value(result)[0]
        frame = self._frames[-1]
        if (kind := operators.classify_operator(function, args)) is not None:
            frame.kind_counts[kind] = frame.kind_counts.get(kind, 0) + 1
        # Reading a shape, or returning an input as dropout does in eval mode, moves no data.
        if not written and all(any(output is t for t in tensors) for output in outputs):
            return result
        if name == "interpolate":
            name += "_" + kwargs.get("mode", "nearest")
        inputs = [self._get_value(tensor) for tensor in tensors]
        operands = [self._get_value(x) if isinstance(x, Tensor) else None for x in args]
        op = Op(name.strip("_"), frame, len(self.flows[-1].ops), inputs, operands, kind=kind)
        if kind is not None:
            op.kind_index = frame.kind_counts[kind] - 1
            op.is_recomputed = internals.is_in_checkpoint(since=Tracer._trace_module.__code__)
        step = affine_steps.parse_step(function, args, kwargs, self._is_static)
        if step and affine_steps.has_valid_result(step, args[step.data_index], result):
            op.affine_step = step.drop_tensors()
        for value in dict.fromkeys(inputs):
            value.consumers.append(op)
        is_static = all(value.is_static for value in inputs) and not is_random(op)
        for tensor in written:
            self._get_value(tensor).is_overwritten = True
            if (base_tensor := internals.get_view_base(tensor)) is not None:
                base = self._get_value(base_tensor)
                base.is_overwritten = True
                base.is_static &= is_static
        op.outputs = [self._create_value(tensor, is_static, op) for tensor in outputs]
        op.constant_arguments = _list_constant_arguments(args, kwargs)
        classify_work(op, function, args, kwargs)
        self.flows[-1].ops.append(op)
        return result

    def _is_static(self, tensor: Tensor) -> bool:
        return self._get_value(tensor).is_static

    def _get_value(self, tensor: Tensor) -> Value:
        is_parameter = isinstance(tensor, nn.Parameter)
        return self._values.get(tensor) or self._create_value(tensor, is_static=is_parameter)

    def _create_value(self, tensor: Tensor, is_static: bool, producer: Op | None = None) -> Value:
        self._is_paused = True  # Reading `tensor.shape` goes through `handle_operator`.
        shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
        value = Value(shape, tensor.dtype.is_floating_point, is_static, producer)
        sources = producer.inputs if producer else ()
        value.is_learned = isinstance(tensor, nn.Parameter) or any(x.is_learned for x in sources)
        self._values[tensor] = value
        self._is_paused = False
        return value


def _list_constant_arguments(args: Args, kwargs: Kwargs) -> list[Any]:
    leaves = internals.tree_leaves((args, kwargs))
    groups = ((x.start, x.stop, x.step) if isinstance(x, slice) else (x,) for x in leaves)
    return [x for group in groups for x in group if not isinstance(x, Tensor)]


def _list_state_tensors(module: nn.Module) -> list[Tensor]:
    """Return the tensors in the instance state of `module`, other than parameters."""
    graph = search_objects(module)
    values = (node.value for key, node in graph.nodes.items() if key not in graph.external_ids)
    return [x for x in values if is_instance(x, Tensor) and not isinstance(x, nn.Parameter)]
