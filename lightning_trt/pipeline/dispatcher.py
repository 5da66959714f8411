"""Dispatch each module call of a test step to an engine, which is exported if there is none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt.artifact.manifest import Partition
from lightning_trt.capture.calls import Call, TensorSignature
from lightning_trt.capture.modules import format_module_path, has_hooks
from lightning_trt.capture.patching import Hook
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.side_effects import has_side_effects
from lightning_trt.internals import is_in_func_transform
from lightning_trt.pipeline.deployment import Deployment
from lightning_trt.runtime import mutation_guard, validation
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.side_by_side import SideBySideExecution
from lightning_trt.runtime.substitution import Substitution, get_float_dtype, prepare_engine_inputs
from lightning_trt.verify.coverage import RecordedCall

# The `forward` that a patch replaces.
_Forward = Callable[..., Any]

_SIDE_BY_SIDE_MESSAGE = (
    "Since {} also computes a loss, logs or stores something, its code runs beside the engine. "
    "Exported outputs come from the engine; all other values are simulated."
)
_LOSS_FALLBACK_REASON = "its loss needs values that it does not return"
# Hashing the weights costs more than a decoding step, so only one in this many steps does it.
_MODULE_CHECK_INTERVAL = 64


@dataclass(frozen=True)
class _OpenPartition:
    runner: Runner
    # By `Call.host_indices`.
    has_side_effects: dict[tuple[int, ...], bool] = field(default_factory=dict)
    side_by_side: dict[TensorSignature, SideBySideExecution] = field(default_factory=dict)


@dataclass
class _NoPartitionError(Exception):
    """No engine runs `call`. Without an `export_error`, those of its module's children may."""

    call: Call
    export_error: str | None = None


class Dispatcher:
    """Replaces `forward` by engine calls, and exports a partition for each unsupported call.

    That includes a direct call of an export target's submodule, as `generate` makes of an encoder.
    Calls of other modules run in PyTorch, and are only recorded.
    """

    def __init__(
        self,
        deployment: Deployment,
        examples: Sequence[Call],
        log_message: Callable[[str], None],
        observe_outputs: Callable[[Partition, Call, list[Tensor]], None],
    ) -> None:
        self.deployment = deployment
        self._examples = examples
        self._log_message = log_message
        self._observe_outputs = observe_outputs
        self._partitioner = partitioner = deployment.partitioner
        self._modules = modules = deployment.builder.modules
        self._state = deployment.builder.state
        self._open_partitions: dict[str, _OpenPartition] = {}
        self._is_dispatching = self._is_side_by_side = False
        self._is_in_target = self._is_in_other_module = False
        # Counts only the engine calls inside calls of export targets.
        self.engine_call_count = 0
        self.records: dict[tuple[TensorSignature, str | None, bool], RecordedCall] = {}
        # By submodule path, why the export of a direct call has failed.
        self.export_errors: dict[str, str] = {}
        # The argument that the last stateful call has updated.
        self._last_state: Any = None
        self._update_count = 0
        self._guards: dict[str, mutation_guard.MutationGuard] = {}
        # By module path and input name: whether a device tensor contained a rejected value.
        self._non_finite_flags: dict[tuple[str, str], Tensor] = {}
        # Calls whose loss needs intermediate values, so that they run on their children's engines.
        self._fallback_signatures: set[TensorSignature] = set()
        targets = partitioner.export_targets
        hooks: dict[str, Hook] = {}
        self._exportable_paths = self._find_exportable_modules()
        submodules = modules.get_subtrees(*targets)
        target_ids = {id(modules[target]) for target in targets}
        for path, module in modules.get_all_modules().items():
            if not (dtype := get_float_dtype(module)) and path not in targets:
                continue
            if path in submodules:
                hooks[path] = partial(self._handle_call, path, dtype or torch.float32)
            elif target_ids.isdisjoint(map(id, modules.get_subtrees(path).values())):
                hooks[path] = partial(self._call_in_pytorch, path)
        self._substitution = Substitution(modules, hooks, targets, innermost=True)
        for path in dict.fromkeys(p.module for p in partitioner.partitions.values()):
            self._guards[path] = mutation_guard.MutationGuard(modules, path)

    def get_runner(self, partition: Partition) -> Runner | None:
        entry = self._open_partitions.get(partition.name)
        return entry.runner if entry is not None and entry.runner.partition == partition else None

    def run_deferred_checks(self) -> None:
        """Raise for violations flagged on the device, which a call must not synchronize to read."""
        for guard in self._guards.values():
            guard.verify_tensors()
        for (path, name), is_non_finite in self._non_finite_flags.items():
            if is_non_finite:
                raise LightningTRTError(
                    f"The input {name!r} of {format_module_path(path)} held a NaN or an infinity, "
                    "which the engine turns into finite numbers. Replace those values, or drop "
                    "their samples."
                )

    def close(self) -> None:
        self._substitution.remove()

    @torch.compiler.disable
    def _handle_call(
        self, path: str, dtype: torch.dtype, forward: _Forward, args: Any, kwargs: Any
    ) -> Any:
        if self._is_side_by_side:
            return forward(*args, **kwargs)
        if self._is_dispatching:
            return self._dispatch_call(path, dtype, forward, args, kwargs, is_outermost=False)
        is_target = path in self._partitioner.export_targets
        if is_target and is_in_func_transform():
            mutation_guard.reject_gradient(path)
        if not is_target and not self._can_export_direct_call(path):
            return self._call_in_pytorch(path, forward, args, kwargs)
        self._is_dispatching = True
        self._is_in_target = is_target
        try:
            return self._dispatch_call(path, dtype, forward, args, kwargs, is_outermost=True)
        finally:
            self._is_dispatching = self._is_in_target = False

    def _dispatch_call(
        self,
        path: str,
        dtype: torch.dtype,
        forward: _Forward,
        args: Any,
        kwargs: Any,
        is_outermost: bool,
    ) -> Any:
        """Run a call on a partition, or else run `forward`, whose child calls are dispatched."""
        partitioner = self._partitioner
        has_partitions = path not in partitioner.fallback_modules or path in self._guards
        is_candidate = has_partitions and path not in partitioner.layerless_modules
        if is_in_func_transform() or not (is_candidate or is_outermost):
            return forward(*args, **kwargs)
        call = Call.from_step(path, self._modules[path], args, kwargs)
        update = partitioner.state_converter.find_update(call) if is_candidate else None
        should_check_module = update is None or self._count_update(update.state) == 0
        run = partial(self._run_on_partition, dtype, is_outermost, should_check_module)
        try:
            if is_candidate:
                return update.run_calls(run) if update else run(call)
        except _NoPartitionError as missing:
            call = missing.call
            if missing.export_error is not None:
                # The test continues in PyTorch, and the report shows the error.
                self.export_errors[path] = missing.export_error
                self._is_dispatching = False
                return self._call_in_pytorch(path, forward, args, kwargs)
        self._record_call(call, None, is_outermost)
        return forward(*args, **kwargs)

    def _count_update(self, state: Any) -> int:
        """Return how many calls in a row have updated `state`, modulo `_MODULE_CHECK_INTERVAL`."""
        self._update_count = self._update_count + 1 if state is self._last_state else 0
        self._last_state = state
        return self._update_count % _MODULE_CHECK_INTERVAL

    def _run_on_partition(
        self, dtype: torch.dtype, is_outermost: bool, should_check_module: bool, call: Call
    ) -> Any:
        """Return the engine's result of `call`, or raise `_NoPartitionError`."""
        partitioner = self._partitioner
        if should_check_module and call.path in self._guards:
            self._guards[call.path].observe_call(call)
        try:
            deployed = partitioner.exporter.to_deployed_call(call)
            if (partition := partitioner.find_partition(deployed)) is None:
                partition = self._cover_call(call)
                # The export may have turned a number input back into a constant.
                deployed = partitioner.exporter.to_deployed_call(call)
        except LightningTRTError as error:
            if self._is_in_target or not is_outermost:
                raise
            raise _NoPartitionError(call, str(error)) from None
        if partition is None or not self._prepare_partition(partition, call, deployed):
            raise _NoPartitionError(call)
        self._record_call(call, partition, is_outermost)
        return self._run_engine(partition, call, deployed, dtype)

    @torch.compiler.disable
    def _call_in_pytorch(self, path: str, forward: _Forward, args: Any, kwargs: Any) -> Any:
        if self._is_dispatching or self._is_in_other_module or is_in_func_transform():
            return forward(*args, **kwargs)
        self._record_call(Call.from_step(path, self._modules[path], args, kwargs), None, True)
        self._is_in_other_module = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_in_other_module = False

    def _record_call(self, call: Call, partition: Partition | None, is_outermost: bool) -> None:
        key = call.tensor_signature, partition.name if partition else None, is_outermost
        if key not in self.records:
            host_call = call.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True))
            self.records[key] = RecordedCall(host_call, is_outermost)
        self.records[key].sample_count += call.batch_size

    def _find_exportable_modules(self) -> set[str]:
        """Return the paths of the submodules that belong to a deployed network.

        A LightningModule that is itself the export target may also contain a teacher or a loss
        network, so there only the modules with a planned layer qualify.
        """
        paths = self._modules.get_subtrees(*self._partitioner.export_targets)
        if "" not in self._partitioner.export_targets:
            return set(paths)
        points = self._state.plan.points if self._state else ()
        layers = {point.module for point in points if not point.is_untraced}
        layers |= {partition.module for partition in self._partitioner.partitions.values()} - {""}
        return {path for path in paths if not layers.isdisjoint(self._modules.get_subtrees(path))}

    def _can_export_direct_call(self, path: str) -> bool:
        return (
            path in self._exportable_paths
            and path not in self.export_errors
            and not (self._is_in_other_module or is_in_func_transform())
            and (torch.is_inference_mode_enabled() or not torch.is_grad_enabled())
        )

    def _cover_call(self, call: Call) -> Partition | None:
        """Extend the export to support `call`, and return the partition of its deployed form."""
        partitioner = self._partitioner
        if call.path in partitioner.fallback_modules:
            return None
        self.run_deferred_checks()
        previous = dict(partitioner.partitions)
        peers = [e for e in self._examples if (e.path, e.graph_key) == (call.path, call.graph_key)]
        with torch.inference_mode(False), torch.no_grad():
            partitioner.cover_calls([call, *peers])
        if previous and partitioner.partitions != previous:
            name = format_module_path(call.path)
            shapes = [list(shape) for shape in call.shapes]
            self._log_message(f"The engine was rebuilt for a call of {name} with {shapes}.")
        partition = partitioner.find_partition(partitioner.exporter.to_deployed_call(call))
        if partition is not None and call.path not in self._guards:
            self._guards[call.path] = mutation_guard.MutationGuard(self._modules, call.path)
            self._guards[call.path].observe_call(call)
        return partition

    def _prepare_partition(self, partition: Partition, call: Call, deployed: Call) -> bool:
        """Prepare to run `call` on `partition`. Return False if its loss needs other values."""
        builder = self.deployment.builder
        modules = self._modules
        if self.get_runner(partition) is None:
            runner = builder.open_runner(builder.get_onnx_path(partition), partition)
            self._open_partitions[partition.name] = _OpenPartition(runner)
        entry = self._open_partitions[partition.name]
        if (key := deployed.host_indices) not in entry.has_side_effects:
            # A detector's deployed call omits the code that wraps it.
            probed_call = call if partition.resizing else deployed
            entry.has_side_effects[key] = has_side_effects(modules, probed_call)
        template = self._substitution.get_template(entry.runner, deployed)
        signature = call.tensor_signature
        if signature in entry.side_by_side or signature in self._fallback_signatures:
            return signature not in self._fallback_signatures
        children = (m for path, m in modules.get_subtrees(call.path).items() if path != call.path)
        drops_arguments = not deployed.has_tensors_of(call) and not partition.resizing
        has_loss = drops_arguments or not all(template.output_mask)
        if has_loss or entry.has_side_effects[key] or any(map(has_hooks, children)):
            execution = SideBySideExecution(modules, self._state, partition, call, deployed)
            if has_loss and not execution.has_engine_losses:
                self._fallback_signatures.add(signature)
                self._partitioner.add_fallback(call.path, _LOSS_FALLBACK_REASON)
                return False
            if not any(other.side_by_side for other in self._open_partitions.values()):
                self._log_message(_SIDE_BY_SIDE_MESSAGE.format(format_module_path(call.path)))
            entry.side_by_side[signature] = execution
        return True

    def _run_engine(
        self, partition: Partition, call: Call, deployed: Call, dtype: torch.dtype
    ) -> Any:
        entry = self._open_partitions[partition.name]
        inputs = prepare_engine_inputs(deployed)
        outputs = list(entry.runner(inputs).values())
        for spec in partition.inputs:
            if spec.rejects and not (tensor := inputs[spec.name]).is_cpu:
                key = partition.module, spec.name
                for mask in validation.ValueCheck(spec, None).mark_invalid_samples(tensor):
                    previous = self._non_finite_flags.get(key, False)
                    self._non_finite_flags[key] = mask.any() | previous
        self.engine_call_count += self._is_in_target
        self._observe_outputs(partition, deployed, outputs)
        execution = entry.side_by_side.get(call.tensor_signature)
        self._is_side_by_side = execution is not None
        try:
            return self._substitution.build_result(
                entry.runner, call, deployed, outputs, dtype, execution
            )
        finally:
            self._is_side_by_side = False
