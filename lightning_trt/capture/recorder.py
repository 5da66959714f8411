"""Find the export targets during real steps, and record their calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt.capture import state_trees
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.isolation import EAGER_STANCE
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Args, Function, Kwargs, Patches
from lightning_trt.capture.replica import open_replica
from lightning_trt.capture.sharding import gather_shards
from lightning_trt.capture.stateful_calls import record_stateful_call
from lightning_trt.capture.structure import flatten_value, map_tensors
from lightning_trt.capture.tracer import Tracer, trace_call
from lightning_trt.internals import is_in_backward, is_in_func_transform, tree_map_only


@dataclass
class _Record:
    path: str
    # A copy of `(args, kwargs)`.
    arguments: Any
    is_compiled: bool = False
    # The index or name of the argument that the call mutated, and its tree before the call.
    state: tuple[int | str, state_trees.StateTree] | None = None


class Recorder:
    """Records the outermost calls of `export_targets` between `start_step` and `finish_step`.

    While `export_targets` is None, it traces `candidate_paths`, or else all modules, and passes the
    outermost calls to `select_targets`. `on_new_target` receives the step's calls just before each
    newly selected target first runs, which is in time to patch that target.
    """

    def __init__(
        self,
        modules: Modules,
        export_targets: tuple[str, ...] | None,
        candidate_paths: Sequence[str] = (),
        select_targets: Callable[[Sequence[Dataflow]], tuple[str, ...] | None] = lambda flows: None,
        on_new_target: Callable[[list[Call]], None] | None = None,
    ) -> None:
        self.export_targets = export_targets
        # The dataflow of the targets' calls in the step that selected them.
        self.flows: list[Dataflow] = []
        self._modules = modules
        self._candidate_paths = candidate_paths
        self._select_targets = select_targets
        self._on_new_target = on_new_target
        self._records: list[_Record] = []
        # By module path: the argument that its last call mutated, and how many calls in a row did.
        self._states: dict[str, tuple[Any, int]] = {}
        # The submodules of a stateful target that a step has called directly, such as an encoder.
        self.direct_paths: set[str] = set()
        self._is_recording = False
        self._has_target_patches = False
        self._target_patches = Patches()
        self._step_stack = ExitStack()
        self._tracer: Tracer | None = None

    def start_step(self, direct_paths: Collection[str] = ()) -> None:
        """Start recording. `direct_paths` are those that the recorder of an earlier step found."""
        paths: Sequence[str] | None = self.export_targets
        patches = self._target_patches
        if paths is None:
            subtrees = self._modules.get_subtrees(*self._candidate_paths)
            subtrees = subtrees or self._modules.get_all_modules()
            paths = self._candidate_paths or list(subtrees)
            self._step_stack.enter_context(EAGER_STANCE)
            patches = self._step_stack.enter_context(Patches())
            self._tracer = None if self._on_new_target else Tracer(subtrees, patches)
        for path in () if self._has_target_patches else paths:
            patches.add(self._modules[path], partial(self._record_call, path))
        if direct_paths and self.export_targets is not None:
            patches = self._step_stack.enter_context(Patches())
            for path in direct_paths:
                patches.add(self._modules[path], partial(self._record_call, path))
        self._is_recording = True
        self._has_target_patches = self.export_targets is not None

    def finish_step(self) -> list[Call]:
        """Stop recording, and return the step's calls of the export targets."""
        self._is_recording = False
        self._step_stack.close()
        if (tracer := self._tracer) is not None:
            self._tracer = None
            self._update_targets(tracer.flows)
        calls = self._list_calls()
        self._records = []
        self._states = {}
        return calls

    def close(self) -> None:
        self._is_recording = False
        self._step_stack.close()
        self._target_patches.remove()

    def _record_call(self, path: str, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if not self._is_recording or is_in_backward() or is_in_func_transform():
            return forward(*args, **kwargs)
        # The arguments are copied first, since `forward` may modify them.
        record_state = None
        if torch.compiler.is_compiling():
            copies = tree_map_only(Tensor, _copy_tensor, (args, kwargs))
            self._records.append(_Record(path, copies, is_compiled=True))
        else:
            record_state = self._add_record(path, args, kwargs)
        self._is_recording = False
        try:
            if self._on_new_target and self._discover_target(path, args, kwargs):
                self._on_new_target(self._list_calls())
                forward = self._modules[path].forward
            result = forward(*args, **kwargs)
            if record_state is not None:
                record_state()
            return result
        finally:
            self._is_recording = True

    def _add_record(self, path: str, args: Args, kwargs: Kwargs) -> Callable[[], None] | None:
        """Copy the arguments, and return a function that finds the mutated one after the call.

        Of the calls that mutate one object, only those numbered 1, 2, 4, 8 and so on are recorded.
        """
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        state, call_count = self._states.get(path, (None, 0))
        is_continued = call_count and any(value is state for value in arguments.values())
        if is_continued:
            self._states[path] = state, call_count + 1
            if (call_count + 1).bit_count() > 1:
                return None
        record = _Record(path, map_tensors(_copy_tensor, (args, kwargs)))
        self._records.append(record)
        trees = state_trees.flatten_state_candidates(arguments)
        if not trees:
            return None
        originals = map(id, flatten_value((args, kwargs))[0])
        copies = dict(zip(originals, flatten_value(record.arguments)[0], strict=True))

        def record_state() -> None:
            for key, tree in trees.items():
                value = arguments[key]
                after = state_trees.flatten_state(value)
                is_known = is_continued and value is state
                has_tensors = after and state_trees.list_tensor_paths(after)
                if is_known or (has_tensors and not state_trees.is_same_state(tree, after)):
                    record.state = key, {k: copies.get(id(x), x) for k, x in tree.items()}
                    self._states[path] = value, call_count + 1 if is_known else 1

        return record_state

    def _discover_target(self, path: str, args: Args, kwargs: Kwargs) -> bool:
        """Trace a call on a replica, and return whether its module became an export target."""
        if self._has_target_patches:
            return False
        module = self._modules[path]
        if next(module.parameters(), None) is None or any(f.root.path == path for f in self.flows):
            return False
        with gather_shards(self._modules):
            flow = trace_call(self._modules, Call.from_arguments(path, module, args, kwargs))
        self._update_targets([*self.flows, flow])
        return flow in self.flows

    def _update_targets(self, flows: list[Dataflow]) -> None:
        self.export_targets = self._select_targets(flows)
        self.flows = [flow for flow in flows if flow.root.path in (self.export_targets or ())]

    def _list_calls(self) -> list[Call]:
        targets = self.export_targets or ()
        # A sanity check precedes the selection of targets, and must find the direct paths too.
        stateful_paths = [path for path in self._states if path in targets or not targets]
        submodules = self._modules.get_subtrees(*stateful_paths)
        calls = []
        for record in self._records:
            path = record.path
            if path not in targets:
                if path not in submodules or next(submodules[path].parameters(), None) is None:
                    continue
                if path not in stateful_paths:
                    self.direct_paths.add(path)
                if not targets:
                    continue
            # A copy made in compiled code may be in a CUDA graph's memory, which is reused.
            arguments = record.arguments
            arguments = map_tensors(_copy_tensor, arguments) if record.is_compiled else arguments
            call = Call.from_step(path, self._modules[path], *arguments)
            if record.state is not None:
                key, tree = record.state
                name = key if isinstance(key, str) else list(call.arguments)[key]
                call = record_stateful_call(call, name, tree)
            calls.append(call)
        return calls


def record_child_calls(modules: Modules, call: Call, child_path: str | None = None) -> list[Call]:
    """Replay `call`, and return its outermost calls of `child_path`, or of any submodule."""
    paths = [child_path] if child_path else modules.get_subtrees(call.path).keys() - {call.path}
    with open_replica(modules, call) as replica:
        recorder = Recorder(replica.modules, tuple(paths))
        recorder.start_step()
        replica.run_call(call)
        replica.reset_arguments(call)  # The children's calls refer to the same objects.
        return [replace(child_call, source=call.source) for child_call in recorder.finish_step()]


def _copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
