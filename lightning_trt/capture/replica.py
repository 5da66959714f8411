"""A private copy of a model, on which this package makes its own calls."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_trt.capture import members
from lightning_trt.capture.attention import disable_fast_path
from lightning_trt.capture.calls import Call
from lightning_trt.capture.copying import GraphCopier, create_tensor_like
from lightning_trt.capture.isolation import EAGER_STANCE, REPLICA_LOCK, IsolationMode
from lightning_trt.capture.modules import (
    LIGHTNING_DTYPE,
    WEIGHT_HOOKS,
    Modules,
    get_module_device,
    is_lightning_module,
)
from lightning_trt.capture.object_graph import CALL_METHODS, MODE_METHODS, ObjectGraph
from lightning_trt.capture.snapshot import Snapshot
from lightning_trt.internals import BUFFERS, BatchNorm, disable_tracing, list_forward_hooks

# "export": all floats are FP32, as in an ONNX file.
# "simulation": the same, but FP64 inputs and buffers are kept unless a weight is FP64.
# "reference": FP64 is always kept.
# "original": nothing is converted.
Precision = Literal["export", "simulation", "reference", "original"]


class Replica:
    """A copy of the model in eval mode, without this package's patches, for calls of one module.

    It shares the storage of parameters and large tensors until it writes to them. It has its own
    flags, buffers, hooks and mutable attributes, so nothing has to be restored afterwards. Global
    variables and class attributes stay shared: `Snapshot` detects writes to those.

    Args:
        modules: The user's model.
        path: The module that will be called. Only the tensors that it can reach are converted.
        calls: The calls that will be made, whose arguments are copied too.
        precision: The types of floating-point tensors.
        batch_statistics: Whether each BatchNorm that is training normalizes as in a training step.
        weights: Replacements for parameters and buffers, by their `id`.
    """

    def __init__(
        self,
        modules: Modules,
        path: str,
        calls: Sequence[Call] = (),
        precision: Precision = "simulation",
        batch_statistics: bool = False,
        weights: Mapping[int, Tensor] | None = None,
    ) -> None:
        original = modules[path]
        self.device = get_module_device(original)
        self.mode = IsolationMode(self.device)
        self._weights = weights or {}
        # The global variables that an overridden `train` sets, with their values in eval mode.
        self._eval_variables: dict[members.Reference, Any] = {}
        self._should_convert = precision != "original"
        has_float64_weights = any(p.dtype == torch.float64 for p in original.parameters())
        self._keeps_float64 = precision == "reference" or (
            precision == "simulation" and not has_float64_weights
        )
        self._default_dtype = self._convert_dtype(torch.get_default_dtype())
        with REPLICA_LOCK, torch.inference_mode(False), disable_tracing():
            self._copier = self._copy_model(modules, original, calls)
        self.modules = Modules(self.get_copy(modules.model))
        self.module: nn.Module = self.get_copy(original)
        for module in self.module.modules():
            if is_lightning_module(module):
                vars(module)[LIGHTNING_DTYPE] = self._convert_dtype(vars(module)[LIGHTNING_DTYPE])
        norms = [m for m in self.module.modules() if isinstance(m, BatchNorm) and m.training]
        with self.isolate_calls():
            self._set_eval_mode()
        for norm in norms if batch_statistics else ():
            # The norm then uses batch statistics, and SyncBatchNorm runs no collective operation.
            vars(norm)[BUFFERS].update(running_mean=None, running_var=None)

    def get_copy(self, value: Any) -> Any:
        """Return the replica's counterpart of `value`, an object of the user's model."""
        with disable_tracing():
            return self._copier.get_copy(value)

    @contextmanager
    def isolate_calls(self, uses_fast_path: bool = False) -> Iterator[None]:
        """Enter the context for calling the replica: eager, without gradients or autocast.

        With `uses_fast_path` there is no function mode, since any disables torch's fused attention.
        Writes to shared storage are then not intercepted, so only repeat a call that was made.
        """
        with ExitStack() as stack:
            stack.enter_context(REPLICA_LOCK)
            stack.enter_context(EAGER_STANCE)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if (previous_dtype := torch.get_default_dtype()) != self._default_dtype:
                stack.callback(torch.set_default_dtype, previous_dtype)
                torch.set_default_dtype(self._default_dtype)
            for variable, value in self._eval_variables.items():
                stack.callback(variable.set_value, variable.get_value())
                variable.set_value(value)
            if not uses_fast_path:
                stack.enter_context(disable_fast_path(self.module))
            if not uses_fast_path or self.mode.has_disabled_autocast:
                stack.enter_context(self.mode)
            yield

    def prepare_call(self, call: Call) -> Call:
        """Return a private copy of `call`, on the replica's device and in its precision."""
        # A CPU tensor among GPU tensors stays on the host, also in a user's example.
        host_indices = call.cpu_tensor_indices if call.spans_devices else call.host_indices
        host_ids = {id(call.tensors[index]) for index in host_indices}

        def copy_input(tensor: Tensor) -> Tensor:
            device = "cpu" if id(tensor) in host_ids else self.device
            return tensor.detach().to(device, self._convert_dtype(tensor.dtype), copy=True)

        # An earlier call may have put tensors into a copied object, as into an empty KV cache.
        constants = {
            path: replace(leaf, value=value)
            for path, leaf in call.structure.iterate_leaves()
            if (value := self.get_copy(leaf.value)) is not leaf.value and not callable(value)
        }
        call = call.map_tensors(copy_input)
        if not constants:
            return call
        structure = call.structure.replace_subtrees(constants)
        return replace(call, arguments=structure.rebuild_value(call.tensors))

    def run_call(self, call: Call, run_hooks: bool = False) -> Any:
        """Return the result of `call`. With `run_hooks`, the module's forward hooks run too."""
        return self.prepare_call(call).run_module(self.module, run_hooks)

    def reset_arguments(self, call: Call) -> None:
        """Give the replica's copies of the objects in `call` the attributes of the originals."""
        for value in call.structure.iterate_constants():
            if (copied := self.get_copy(value)) is not value and members.has_instance_dict(value):
                vars(copied).clear()
                vars(copied).update(vars(value))

    def _copy_model(
        self, modules: Modules, module: nn.Module, calls: Sequence[Call]
    ) -> GraphCopier:
        graph = ObjectGraph([*modules.model.modules(), *modules.get_all_modules().values()])
        constants = [x for call in calls for x in call.structure.iterate_constants()]
        graph.add_root((module, constants), (*CALL_METHODS, *MODE_METHODS))
        self._reachable_ids = set(graph.nodes)
        # The references through which code reaches the user's modules instead of their copies.
        self.escaping_references = graph.escaping_references[:]
        # The rest of the model only takes part in `eval()`.
        graph.clear_names()
        graph.add_root(modules.model, MODE_METHODS, follows_unmentioned=False)
        copier = GraphCopier(graph, self._copy_tensor)
        tensors = [n.value for n in graph.nodes.values() if members.is_instance(n.value, Tensor)]
        self.mode.protect_tensors(tensors, is_owned=False)
        owned = (copier.get_copy(x) for x in tensors if id(x) not in graph.external_ids)
        self.mode.protect_tensors(owned, is_owned=True)
        return copier

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return copy.deepcopy(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        result = self._weights.get(id(tensor), tensor).detach()
        if id(tensor) in self._reachable_ids:
            # Observers and custom kernels write to small buffers without passing through a mode.
            is_small = members.count_bytes(tensor) <= members.SMALL_BYTE_COUNT
            is_copied = tensor.is_inference() or (is_small and not is_parameter)
            result = result.to(tensor.device, self._convert_dtype(tensor.dtype), copy=is_copied)
        return create_tensor_like(tensor, result, tensor.requires_grad and not self._should_convert)

    def _convert_dtype(self, dtype: torch.dtype) -> torch.dtype:
        is_kept = not self._should_convert or (dtype == torch.float64 and self._keeps_float64)
        return torch.float32 if dtype.is_floating_point and not is_kept else dtype

    def _set_eval_mode(self) -> None:
        """Call `eval()`, unless the user already has and so may have changed flags afterwards."""
        model = self.modules.model
        # A module in a helper object is not a descendant of the model.
        is_descendant = any(module is self.module for module in model.modules())
        for root in (model,) if is_descendant else (model, self.module):
            if self._weights or any(module.training for module in root.modules()):
                self._call_eval(root)
        # The module's `forward` is called directly, without the hooks that compute its weight.
        for hook in list_forward_hooks(self.module):
            if isinstance(hook, WEIGHT_HOOKS):
                hook(self.module, ())

    def _call_eval(self, root: nn.Module) -> None:
        """Call `root.eval()`. A global that it assigns keeps that value only in `isolate_calls`."""
        is_overridden = any(
            getattr(type(module), name, None) is not getattr(nn.Module, name)
            for module in root.modules()
            for name in MODE_METHODS
        )
        snapshot = Snapshot(root, entry_names=MODE_METHODS) if is_overridden else None
        root.eval()
        for change in snapshot.list_changes() if snapshot else ():
            if change.is_external and change.is_assignment:
                self._eval_variables[change.reference] = change.reference.get_value()
                change.reference.set_value(change.previous_value)


@contextmanager
def open_replica(modules: Modules, call: Call, **options: Any) -> Iterator[Replica]:
    """Yield a replica that is ready for calls like `call`. `options` are those of `Replica`."""
    replica = Replica(modules, call.path, [call], **options)
    with replica.isolate_calls():
        yield replica
