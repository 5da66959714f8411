"""Run torch's ONNX exporter on one call of one module."""

from __future__ import annotations

import builtins
import gc
import inspect
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_trt import internals
from lightning_trt.artifact.trees import Structure
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.capture.replica import Precision, open_replica
from lightning_trt.capture.structure import flatten_value
from lightning_trt.export import caches, kernels
from lightning_trt.export.fallback import NotExportableError, reject_module
from lightning_trt.export.markers import Marker, MarkerSimulation
from lightning_trt.export.rewrites.mode import apply_rewrites, get_module_tensors
from lightning_trt.export.traced_numbers import NumberMode, NumberUseError, patch_number_functions
from lightning_trt.export.translations import translate_program
from lightning_trt.messages import describe_exception
from lightning_trt.simulation.state import QuantizationState

# The opset of a graph without quantizers. A quantized graph uses the highest that its formats need.
_DEFAULT_OPSET = 20


@dataclass(frozen=True)
class OnnxTrace:
    model: ir.Model
    markers: list[Marker]
    result_structure: Structure
    # Each input's traced sizes: ints, or symbols that carry the exporter's guards.
    input_sizes: dict[str, tuple[Any, ...]]
    # The same for each output of the graph as it was traced.
    output_sizes: dict[ir.Value, tuple[Any, ...]]
    # Module paths by the exporter's scope names.
    scope_paths: dict[str, str]
    # The conditions on size symbols that the model's code, rather than torch's, branched on.
    branch_conditions: list[Any]


class _LenCallerFinder(TorchFunctionMode):
    """Collects the globals of code that calls `len` on a tensor, which makes axis 0 static."""

    def __init__(self) -> None:
        super().__init__()
        self.namespaces: dict[int, dict[str, Any]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__len__:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            caller = next(frame for frame in frames if "len" in frame.f_code.co_names)
            self.namespaces[id(caller.f_globals)] = caller.f_globals
        return func(*args, **kwargs or {})


def _get_symbolic_len(value: Any, /) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtins.len(value)


class _FlatModule(nn.Module):
    """Wraps a call as a module that maps its distinct input tensors to a tuple of tensors."""

    def __init__(self, module: nn.Module, call: Call, simulation: MarkerSimulation | None) -> None:
        super().__init__()
        self.module = module
        # The original exceptions of `forward`, which the exporter wraps in its own.
        errors: list[Exception] = []
        self.errors = errors
        distinct_indices = list(dict.fromkeys(call.first_indices))
        real_tensors = get_module_tensors(module)

        # A closure, so that the exporter does not lift the example tensors as module constants.
        def run_call(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            if simulation is not None:
                simulation.start_emitting()
            # A graph cannot write to its inputs.
            copies = dict(zip(distinct_indices, (x.clone() for x in tensors), strict=True))
            try:
                with apply_rewrites(module, real_tensors):
                    traced_call = call.replace_tensors([copies[i] for i in call.first_indices])
                    result = NumberMode().run_call(traced_call, module)
                return _flatten_result(result, call.path)
            except Exception as error:
                errors.append(error)
                raise

        self.run_call = run_call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.run_call(tensors)


def _flatten_result(result: Any, path: str) -> tuple[Tensor, ...]:
    outputs, structure = flatten_value(result)
    if any(isinstance(x, torch.SymInt | torch.SymFloat) for x in structure.iterate_constants()):
        reject_module(path, "returns a Python number that depends on its input")
    if any(output.is_complex() for output in outputs):
        reject_module(path, "returns a complex tensor, which TensorRT does not support")
    return tuple(outputs)


def trace_to_onnx(
    modules: Modules,
    state: QuantizationState | None,
    call: Call,
    dynamic_axes: dict[str, set[int]],
    resized_call: Call,
    precision: Precision = "export",
) -> OnnxTrace:
    """Export `call`, keeping each input's `dynamic_axes` dynamic where the code allows.

    `resized_call` is the same call at other sizes, and is used to detect shape-keyed caches.
    """
    simulation = None if state is None else MarkerSimulation(state)
    markers = simulation.markers if simulation else []
    names = list(dict.fromkeys(call.tensor_names))
    with ExitStack() as stack:
        replica = stack.enter_context(open_replica(modules, call, precision=precision))
        modules = replica.modules
        clear_caches = stack.enter_context(caches.disable_shape_caches(replica, call, resized_call))
        try:
            stack.enter_context(patch_number_functions(replica, call))
        except NumberUseError:
            reject_module(call.path, "needs the value of a Python number that varies between calls")
        clear_caches()
        if simulation is not None:
            stack.enter_context(simulation.apply_plan(modules, call.path))
        example = replica.prepare_call(call).restore_numbers()
        graph_key = example.graph_key
        with _LenCallerFinder() as finder:
            result_structure = flatten_value(example.run_module(replica.module))[1]
        for namespace in finder.namespaces.values():
            if "len" not in namespace:
                namespace["len"] = _get_symbolic_len
                stack.callback(namespace.pop, "len")
        if Call(call.path, example.arguments, call.positional_count).graph_key != graph_key:
            reject_module(call.path, "mutates its arguments, which an engine cannot do")
        example = replica.prepare_call(call)
        tensors = tuple(example.tensors[index] for index in dict.fromkeys(call.first_indices))
        clear_caches()
        wrapper = _FlatModule(replica.module, example, simulation)
        wrapper.training = False
        shapes = tuple(dict.fromkeys(dynamic_axes[name], torch.export.Dim.AUTO) for name in names)
        opset = max((x.format.opset for x in markers if x.format), default=_DEFAULT_OPSET)
        errors = wrapper.errors
        stack.enter_context(_suppress_exporter_output())
        if gc.isenabled():  # A trace allocates millions of small objects, and most stay alive.
            stack.callback(gc.enable)
            gc.disable()
        stack.enter_context(kernels.disable_kernel_libraries())
        try:
            with internals.record_size_branches() as branches:
                exported = internals.export_program(wrapper, tensors, (shapes,))
            program = translate_program(exported, opset)
        except Exception as error:
            reason = _explain_failure(modules, call.path, errors[0] if errors else error)
            raise NotExportableError(reason) from error
    exported = program.exported_program
    fakes = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    inputs = exported.graph_signature.user_inputs
    sizes = {name: tuple(fakes[node].shape) for name, node in zip(names, inputs, strict=True)}
    outputs = zip(program.model.graph.outputs, exported.graph_signature.user_outputs, strict=True)
    output_sizes = {value: tuple(fakes[node].shape) for value, node in outputs}
    paths = {id(child): path for path, child in modules.get_subtrees(call.path).items()}
    children = wrapper.named_modules(remove_duplicate=False)
    scopes = {scope: paths[id(child)] for scope, child in children if id(child) in paths}
    # If a module is registered under two names, the exporter omits the first path component.
    scopes = {scope.removeprefix("module."): path for scope, path in scopes.items()} | scopes
    return OnnxTrace(
        program.model, markers, result_structure, sizes, output_sizes, scopes, branches
    )


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Silence the exporter's diagnostics, which go to warnings, loggers and stderr."""
    with ExitStack() as stack, warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        for name in ("torch", "torch.fx", "torch.onnx", "onnx_ir", "onnxscript"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _explain_failure(modules: Modules, target_path: str, error: BaseException) -> str:
    """Describe `error` with the innermost module and source line in its traceback."""
    if isinstance(error, NotExportableError):
        return str(error)
    paths = {id(module): path for path, module in modules.get_subtrees("").items()}
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if id(module := frame.f_locals.get("self")) in paths and frame.f_code.co_name[0] != "_":
            source = traceback.StackSummary.extract([(frame, line_number)])[0].line
            location = format_module_path(paths[id(module)]) + (f" at `{source}`" if source else "")
    while not location and error.__cause__ is not None:
        error = error.__cause__
    if missing := re.search(r"No ONNX function found for .*?op='(.*?)'", str(error)):
        cause = f"needs the operator `{missing[1]}`, which has no ONNX translation"
    elif "DataDependent" in type(error).__name__:
        cause = "depends on the values in a tensor"
    else:
        cause = f"fails to export ({describe_exception(error)})"
    return f"{location or format_module_path(target_path)} {cause}"
