"""Run a module's code beside its engine, for losses, `self.log` calls, stored features and hooks.

The code runs as the simulation. As soon as it computes a value that the engine also returns, the
engine's value replaces it.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_trt.artifact.manifest import Partition
from lightning_trt.capture import operators
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.replica import open_replica
from lightning_trt.capture.structure import flatten_value, is_allclose
from lightning_trt.export import probing
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState

# An operator's call site and name, its call count there, and the index of one of its outputs.
_OutputKey = tuple[Any, ...]
# Takes an operator, its args and kwargs, and its outputs. Returns the tensors to use as outputs.
_OutputHook = Callable[[Any, Any, Any, dict[_OutputKey, Tensor]], list[Tensor]]

_LIBRARY_PACKAGES = ("torch", __name__.partition(".")[0])


class SideBySideExecution:
    """Runs calls with the signature of `call`, whose `deployed_call` runs on `partition`."""

    def __init__(
        self,
        modules: Modules,
        state: QuantizationState | None,
        partition: Partition,
        call: Call,
        deployed_call: Call,
    ) -> None:
        self._modules = modules
        self._state = state
        result = replay.run_call(modules, Simulation(state) if state else None, deployed_call)
        finder = _OutputFinder(probing.select_exported_outputs(partition, result))
        with open_replica(modules, call) as replica:
            replica_call = replica.prepare_call(call)
            result = self._run_module(replica.modules, replica_call, finder.match_outputs)
            tensors, _ = flatten_value(result)
        self._output_indices = finder.output_indices
        losses = [t for t in tensors if not t.ndim] if self._output_indices else tensors
        # Whether the losses depend on the engine's outputs alone, with no other weighted layer.
        self.has_engine_losses = not any(loss in finder.layer_dependents for loss in losses)

    def run_call(self, call: Call, engine_outputs: Sequence[Tensor]) -> Any:
        values = {key: engine_outputs[index] for key, index in self._output_indices.items()}

        def substitute_outputs(_function: Any, _args: Any, _kwargs: Any, outputs: Any) -> Any:
            return [
                values[key].to(tensor, copy=True).reshape(tensor.shape) if key in values else tensor
                for key, tensor in outputs.items()
            ]

        return self._run_module(self._modules, call, substitute_outputs)

    def _run_module(self, modules: Modules, call: Call, hook: _OutputHook) -> Any:
        state = self._state
        simulation = Simulation(state).apply_plan(modules, call.path) if state else nullcontext()
        with simulation, _OutputHookMode(hook):
            return call.run_module(modules[call.path])


class _OutputHookMode(operators.OperatorMode):
    """Passes each operator's outputs through a hook, under keys that are stable across calls."""

    def __init__(self, hook: _OutputHook) -> None:
        super().__init__()
        self._hook = hook
        self._call_counts: Counter[Any] = Counter()

    def handle_operator(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor | tuple):
            return result
        name = getattr(function, "__name__", "")
        location = _find_user_call_site(), name
        self._call_counts[location] += 1
        tensors, structure = flatten_value(result)
        outputs = {(location, self._call_counts[location], i): t for i, t in enumerate(tensors)}
        replacements = self._hook(function, args, kwargs, outputs)
        if all(new is old for new, old in zip(replacements, tensors, strict=True)):
            return result
        if operators.list_written_arguments(name, args, kwargs):
            return result.copy_(replacements[0])  # type: ignore[union-attr]
        return structure.rebuild_value(replacements)


class _OutputFinder:
    """Finds the operator that first computes each of the `expected` tensors."""

    def __init__(self, expected: Sequence[Tensor]) -> None:
        self.output_indices: dict[_OutputKey, int] = {}
        # Tensors that depend on a weighted layer other than through an expected tensor.
        self.layer_dependents = WeakIdKeyDictionary()
        self._unmatched = {i: t for i, t in enumerate(expected) if t.numel() and t.bool().any()}

    def match_outputs(self, function: Any, args: Any, kwargs: Any, outputs: Any) -> list[Tensor]:
        is_layer = operators.classify_operator(function, args) in operators.WEIGHTED_LAYOUTS
        if is_layer or any(t in self.layer_dependents for t in flatten_value((args, kwargs))[0]):
            for key, tensor in outputs.items():
                self.layer_dependents[tensor] = True
                for index, expected in list(self._unmatched.items()):
                    if expected.dtype == tensor.dtype and is_allclose(expected, tensor):
                        self.output_indices[key] = index
                        self.layer_dependents.pop(tensor, None)
                        del self._unmatched[index]
        return list(outputs.values())


def _find_user_call_site() -> tuple[Any, int] | None:
    """Return the code object and bytecode offset of the innermost frame of user code."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Call.run_module.__code__:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES:
            return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None
