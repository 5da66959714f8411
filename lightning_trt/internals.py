"""Wrappers for all private APIs of torch and its exporter, so that an upgrade changes one file.

`tests/test_internals.py` tests each of them, except those that need several ranks.
"""

from __future__ import annotations

import math
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any
from unittest import mock

import sympy
import torch
import torch.fx.experimental._config
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch._dynamo.exc import TorchDynamoException as CompileError
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Conv
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "BatchNorm",
    "CompileError",
    "Conv",
    "Dropout",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]

# The attributes in which a module stores its tensors.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
# A recurrent layer's cached list of its parameters, which the layer refreshes itself.
FLAT_WEIGHTS = ("_flat_weights", "_flat_weight_refs")
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_CONTENTS = (PARAMETERS, BUFFERS, "_modules", *FORWARD_HOOKS)
_HOOK_ATTRIBUTES = (*FORWARD_HOOKS, "_state_dict_pre_hooks", "_load_state_dict_pre_hooks")
# The prefixes of the attributes that `fully_shard` sets on modules.
FSDP_ATTRIBUTE_PREFIXES = (
    "__composable_api_state_key",
    "_is_fsdp_managed_module",
    "_fsdp_use_orig_params",
)

# The functions that a function mode receives for `pack_padded_sequence` and `pad_packed_sequence`.
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence
# Matches the symbol of a traced size that depends on tensor values.
UNBACKED_SYMBOL_PATTERN = re.compile(r"\bu\d+\b")
# Asserts a condition on sizes, so that a trace may assume it.
assume_true = torch._check
# Tells torch.compile that a tensor dimension is constant.
mark_static = torch._dynamo.mark_static
# These take lists of tensors, and need one kernel launch for all of them on a GPU.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_maximum_ = torch._foreach_maximum_
foreach_mul = torch._foreach_mul

# A function mode receives `F.multi_head_attention_forward` as one operator. This copy skips that
# dispatch, so the mode receives its projections separately, also under torch.compile.
run_decomposed_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def is_in_backward() -> bool:
    """Whether autograd is running, so that any module call is a checkpoint's recomputation."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_in_checkpoint(since: types.CodeType | None = None) -> bool:
    """Whether an activation checkpoint was entered, after the latest call of `since` if given."""
    frame: Any = None if torch.compiler.is_compiling() else sys._getframe()
    while frame is not None and frame.f_code is not since:
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            return True
        frame = frame.f_back
    return False


@contextmanager
def bypass_reentrant_checkpoints() -> Iterator[None]:
    """In this thread, call each reentrant checkpoint's function directly, under autograd."""
    checkpoint_class: Any = torch.utils.checkpoint.CheckpointFunction
    apply_original = checkpoint_class.apply
    thread_id = threading.get_ident()

    def apply_checkpoint(function: Callable[..., Any], preserves_rng: bool, *args: Any) -> Any:
        if threading.get_ident() == thread_id:
            return function(*args)
        return apply_original(function, preserves_rng, *args)

    with mock.patch.object(checkpoint_class, "apply", staticmethod(apply_checkpoint)):
        yield


def is_detecting_causal_mask() -> bool:
    """Whether a `TransformerEncoder` or `TransformerDecoder` is testing if its mask is causal."""
    code = torch.nn.modules.transformer._detect_is_causal_mask.__code__
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def is_in_func_transform() -> bool:
    """Whether this runs under `torch.func` or forward-mode differentiation, and so in float.

    Their tensors cannot be stored or observed, and neither quantizers nor engines accept them.
    """
    return not torch.compiler.is_dynamo_compiling() and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def call_without_mode(mode_class: type, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with the innermost function mode disabled, if it is a `mode_class`."""
    depth = torch._C._len_torch_function_stack()
    if not depth or not isinstance(torch._C._get_function_stack_at(depth - 1), mode_class):
        return function(*args)
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*args)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def patch_dynamo_config() -> AbstractContextManager[Any]:
    """Let torch.compile cache a graph per phase, and trace hooks in activation checkpoints."""
    config: Any = torch._dynamo.config
    return config.patch(
        recompile_limit=config.recompile_limit * 4,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


def compile_with_inductor(graph: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Compile a Dynamo `graph` as the default backend of `torch.compile` does."""
    return torch._TorchCompileInductorWrapper(None, options, True)(graph, inputs)


def is_dense_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` has its own storage, unlike batched, nested, sparse and wrapper tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and not tensor.is_nested and torch._C._has_storage(tensor)


def list_schema_arguments(overload: Any) -> list[tuple[str, str]]:
    """Return the name and type of each argument of an ATen operator's overload."""
    return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]


def get_view_base(view: Tensor) -> Tensor | None:
    return view._base


def get_tensor_version(tensor: Tensor) -> int:
    """Return a counter that increases with each write to `tensor` or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def disable_tracing() -> Iterator[None]:
    """Disable all function and dispatch modes, to compute with real tensors during an export."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def is_fake_tensor(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def get_size_hint(size: Any) -> float:
    """Return the example value of a traced `size` without adding a guard, or inf if unbacked."""
    hint = size if isinstance(size, int) else size.node.hint
    return math.inf if hint is None else int(hint)


def unwrap_compiled(module: nn.Module) -> nn.Module:
    return unwrap_compiled(module._orig_mod) if isinstance(module, OptimizedModule) else module


def strip_compile_wrappers(path: str) -> str:
    """Remove the components that `torch.compile` inserts into a module `path`."""
    return ".".join(name for name in path.split(".") if name != "_orig_mod")


def get_registered_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children by name. Unlike `named_children`, keep all names of a shared child."""
    return {name: child for name, child in module._modules.items() if child is not None}


def list_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to `module` itself, not to an ancestor or a child."""
    return hasattr(type(module), "_get_fsdp_state")


def get_parameter_shards(module: Any) -> dict[int, Any]:
    """Return the shard of each parameter in the module's FSDP group, by the parameter's `id`.

    While a group is gathered, its modules hold other parameters, possibly of a narrower dtype.
    """
    if not is_sharded(module):
        return {}
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return {
        id(p._module_info.module._parameters[p._module_info.param_name]): p.sharded_param
        for group in filter(None, groups)
        for p in group.fsdp_params
    }


@contextmanager
def remove_sharding_hooks(module: nn.Module) -> Iterator[None]:
    """Temporarily remove FSDP's class, hooks, methods and attributes from `module`."""
    attributes = vars(module)
    cls = type(module)
    removed = {}
    for name, value in list(attributes.items()):
        if name.startswith(FSDP_ATTRIBUTE_PREFIXES) or _is_fsdp_function(value):
            removed[name] = attributes.pop(name)
    with ExitStack() as stack:
        stack.callback(attributes.update, removed)
        for name in attributes.keys() & _HOOK_ATTRIBUTES:
            hooks = attributes[name]
            other_hooks = {key: hook for key, hook in hooks.items() if not _is_fsdp_function(hook)}
            if len(other_hooks) < len(hooks):
                stack.callback(attributes.__setitem__, name, hooks)
                attributes[name] = type(hooks)(other_hooks)
        if hasattr(cls.__bases__[0], "_get_fsdp_state") and len(cls.__bases__) == 2:
            stack.callback(setattr, module, "__class__", cls)
            module.__class__ = cls.__bases__[1]
        yield


def _is_fsdp_function(value: Any) -> bool:
    if not callable(value) or isinstance(value, nn.Module):
        return False
    names = getattr(value, "__module__", ""), getattr(value, "__globals__", {}).get("__name__")
    return any(str(name).startswith("torch.distributed.fsdp") for name in names)


def has_default_tensor_saving() -> bool:
    """Whether no saved-tensor hooks, as of activation checkpointing or offloading, are active."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is None


@contextmanager
def extend_collective_timeout(min_timeout: timedelta) -> Iterator[None]:
    """Raise the timeout of the default process group to `min_timeout` for the block."""
    group: Any = torch.distributed.group.WORLD
    with ExitStack() as stack:
        for backend in map(group._get_backend, group._device_types):
            set_timeout = getattr(backend, "_set_default_timeout", None)  # Only Gloo and NCCL.
            if set_timeout is not None and backend.options._timeout < min_timeout:
                stack.callback(set_timeout, backend.options._timeout)
                set_timeout(min_timeout)
        yield


def get_conv_forward(layer: Any) -> Any:
    """Return the method that a convolution layer, or its class, calls with its three operands."""
    return layer._conv_forward


@set_onnx_exporting_flag
def export_program(module: nn.Module, args: tuple[Any, ...], shapes: Any) -> Any:
    """Trace `module` as the ONNX exporter does, then disable each autocast region in the graph."""
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(
            module, args, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
        )
    graphs = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    for graph in graphs:
        for node in graph.graph.nodes:
            if node.target is torch.ops.higher_order.wrap_with_autocast:
                node.update_arg(2, False)
        graph.recompile()
    return program


def to_onnx(program: Any, opset: int, registry: Any) -> Any:
    """Run `torch.onnx.export(optimize=False)`, but reuse `registry` instead of building one."""
    return _core.export(
        program, registry=registry, verbose=False, optimize=False, opset_version=opset
    )


def create_registry(opset: int, translations: Mapping[str, Callable[..., Any]]) -> Any:
    """Return the exporter's registry plus `translations`, keyed by overload as in "abs.default".

    If a translation returns `NotImplemented`, the exporter's default is used.
    """
    registry = ONNXRegistry.from_torchlib(opset)
    for name, translation in translations.items():
        packet, overload = name.split(".")
        target = getattr(getattr(torch.ops.aten, packet), overload)
        defaults = [x.onnx_function for x in registry.get_decomps(target) if not x.is_complex]
        registry.register_op(target, _chain_translations(translation, *defaults))
    return registry


def _chain_translations(*translations: Callable[..., Any]) -> Callable[..., Any]:
    def translate_operator(*args: Any, **kwargs: Any) -> Any:
        results = (translation(*args, **kwargs) for translation in translations)
        return next(result for result in results if result is not NotImplemented)

    return translate_operator


def get_size_expression(size: Any) -> Any:
    """Return a traced size as a SymPy expression, or as an int if the trace has specialized it."""
    if isinstance(size, int):
        return size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return int(bounds.lower) if bounds.is_singleton() else size.node.expr


def list_size_guards(size: Any, conditions: list[Any] | None = None) -> list[Any]:
    """Return the guards, runtime asserts and symbol bounds of the trace that `size` belongs to.

    If `conditions` is given, return those instead, rewritten in the same SymPy symbols.
    """
    shape_env = size.node.shape_env
    ranges = shape_env.var_to_range.items()
    constants = {symbol: bounds.lower for symbol, bounds in ranges if bounds.is_singleton()}
    if conditions is not None:
        return [shape_env.replace(condition).xreplace(constants) for condition in conditions]
    runtime_asserts = chain(*shape_env.deferred_runtime_asserts.values())
    guards = list_size_guards(size, [x.expr for x in (*shape_env.guards, *runtime_asserts)])
    for symbol, bounds in ranges:
        if bounds.lower.is_Integer:
            guards.append(symbol >= bounds.lower)
        if bounds.upper.is_Integer:
            guards.append(symbol <= bounds.upper)
    return guards


@contextmanager
def record_size_branches() -> Iterator[list[Any]]:
    """Record the outcome of each branch on a traced size in code outside torch, as a condition."""
    conditions: list[Any] = []
    originals = {cls: cls.__bool__ for cls in (torch.SymBool, torch.SymInt)}

    def record_branch(size: Any) -> bool:
        outcome = originals[type(size)](size)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            expression = size.node.expr
            condition = expression if isinstance(size, torch.SymBool) else sympy.Ne(expression, 0)
            conditions.append(condition if outcome else sympy.Not(condition))
        return outcome

    with ExitStack() as stack:
        for cls, original in originals.items():
            stack.callback(setattr, cls, "__bool__", original)
            setattr(cls, "__bool__", record_branch)  # noqa: B010
        yield conditions


def is_always_true(condition: Any) -> bool:
    """Whether interval arithmetic proves a condition for every size that TensorRT allows."""
    ranges = dict.fromkeys(condition.free_symbols, ValueRanges(1, 2**31 - 1))
    try:
        return bound_sympy(condition, ranges).lower is sympy.true
    except Exception:  # `condition` has a function that `bound_sympy` does not support.
        return False


def format_as_python(expression: Any) -> str:
    return re.sub(r"\bmath\.|\btorch\.sym_", "", PythonPrinter().doprint(expression))
