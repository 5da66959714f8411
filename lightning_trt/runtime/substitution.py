"""Put engines into a model: the one mechanism behind `trainer.test` and `attach`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_trt.artifact import images
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.trees import Structure
from lightning_trt.capture.attention import disable_fast_path
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Hook, Patches
from lightning_trt.capture.structure import flatten_value
from lightning_trt.export import constants
from lightning_trt.runtime import mutation_guard
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.side_by_side import SideBySideExecution
from lightning_trt.simulation import replay


@dataclass(frozen=True)
class ResultTemplate:
    """A module's return value without its tensor data."""

    structure: Structure
    # Each tensor's device, and its dtype unless that is floating point.
    placements: tuple[tuple[torch.device, torch.dtype | None], ...]
    # Whether each tensor is an output of the engine.
    output_mask: tuple[bool, ...]

    @classmethod
    def from_call(cls, modules: Modules, partition: Partition, call: Call) -> ResultTemplate:
        """Derive the template from one PyTorch run of `call`, which `partition` supports."""
        ignored_paths = partition.argument_structure.ignored_paths
        result = replay.run_call(modules, None, call.replace_with_sentinels(ignored_paths))
        tensors, structure = flatten_value(result)
        placements = tuple((t.device, None if t.is_floating_point() else t.dtype) for t in tensors)
        return cls(
            structure, placements, tuple(structure.iterate_tensor_mask(partition.result_structure))
        )

    def build_result(
        self, call: Call, outputs: Sequence[Tensor], float_dtype: torch.dtype, simulated: Any = None
    ) -> Any:
        """Arrange the engine's `outputs` as the module's return value.

        A tensor that the engine omits comes from `simulated`, the module's result, or else is None.
        """
        defaults: Sequence[Tensor | None] = [None] * len(self.output_mask)
        if simulated is None:
            structure = constants.restore_constants(self.structure, call)
        else:
            defaults, structure = flatten_value(simulated)
        remaining_outputs = iter(outputs)
        tensors = []
        slots = zip(self.output_mask, defaults, self.placements, strict=True)
        for is_output, default, (device, dtype) in slots:
            tensor = next(remaining_outputs) if is_output else default
            tensors.append(None if tensor is None else tensor.to(device, dtype or float_dtype))
        return structure.rebuild_value(tensors)


class Substitution:
    """Replaces `forward` by `hooks`, by module path, until `remove` or the end of a `with` block.

    A hook selects and runs an engine, and returns `build_result` of its outputs. The modules at
    `parent_paths` lose torch's attention fast path, which would bypass the hooks of their children.
    """

    def __init__(
        self,
        modules: Modules,
        hooks: Mapping[str, Hook],
        parent_paths: Iterable[str],
        innermost: bool = False,
    ) -> None:
        self._modules = modules
        # By runner and `Call.host_indices`, since an output may be on the device of its input.
        self._templates: WeakKeyDictionary[Runner, dict[tuple[int, ...], ResultTemplate]]
        self._templates = WeakKeyDictionary()
        with ExitStack() as stack:
            for path in parent_paths:
                stack.enter_context(disable_fast_path(modules[path]))
            patches = stack.enter_context(Patches())
            for path, hook in hooks.items():
                patches.add(modules[path], hook, innermost=innermost)
            self._stack = stack.pop_all()

    def remove(self) -> None:
        """Restore the model. A second call does nothing."""
        self._stack.close()

    def __enter__(self) -> Substitution:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def get_template(self, runner: Runner, deployed: Call) -> ResultTemplate:
        templates = self._templates.setdefault(runner, {})
        if (key := deployed.host_indices) not in templates:
            templates[key] = ResultTemplate.from_call(self._modules, runner.partition, deployed)
        return templates[key]

    def build_result(
        self,
        runner: Runner,
        call: Call,
        deployed: Call,
        outputs: list[Tensor],
        dtype: torch.dtype,
        side_by_side: SideBySideExecution | None = None,
    ) -> Any:
        """Return the result of `call`, given the `outputs` of `runner` for its `deployed` form."""
        outputs = mutation_guard.attach_gradient_guard(outputs, call, self._modules[call.path])
        simulated = side_by_side.run_call(call, outputs) if side_by_side else None
        build_result = self.get_template(runner, deployed).build_result
        if runner.partition.resizing:
            return images.trim_detections(build_result(deployed, outputs, dtype))
        if call is deployed or deployed.has_tensors_of(call):
            return build_result(call, outputs, dtype, simulated)
        return simulated


def get_float_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of the weights of `module`, which is also that of its outputs."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), None)


def prepare_engine_inputs(call: Call) -> dict[str, Tensor]:
    """Return the tensors of `call` by name, with floats of less than 32 bits in FP32."""
    tensors = (
        t.detach().float() if t.is_floating_point() and t.dtype != torch.float64 else t.detach()
        for t in call.tensors
    )
    return dict(zip(call.tensor_names, tensors, strict=True))
