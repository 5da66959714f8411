"""Record which modules the steps of a run call, and with which arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from lightning_trt.capture.batch_axes import BatchAxisFinder
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.discovery import ExportTargets, TargetDiscovery
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Args, Function, Kwargs, Patches
from lightning_trt.capture.recorder import Recorder
from lightning_trt.capture.stateful_calls import StatefulCall
from lightning_trt.pipeline.storage import RunState

StepKind = Literal["training", "validation", "calibration", "evaluation"]
Listener = Callable[[], None]


class StepRecorder:
    """Runs a `Recorder` for each step, and stores the targets and calls in a `RunState`."""

    def __init__(self, modules: Modules, named_targets: ExportTargets) -> None:
        self._modules = modules
        self._named_targets = named_targets
        self.discovery = TargetDiscovery(modules, named_targets)
        self._batch_axis_finder = BatchAxisFinder(modules)
        self.step: StepKind | None = None
        # Records the trained targets. Evaluation has its own recorder if it calls other modules.
        self.recorder: Recorder | None = None
        self._evaluation_recorder: Recorder | None = None
        self._active_recorder: Recorder | None = None
        self._is_discovery_complete = False
        self._direct_paths: set[str] = set()
        self.discovery_listeners: list[Listener] = []
        self._forward_listener: Listener | None = None
        self._listener_patches = Patches()

    def start_step(self, step: StepKind, run_state: RunState) -> None:
        self.step = step
        self._notify_forward_listener()
        self._active_recorder = self._select_recorder(step, run_state)
        if self._active_recorder is not None:
            self._active_recorder.start_step(() if step == "training" else self._direct_paths)

    def finish_step(self, run_state: RunState) -> list[Call]:
        """Update `run_state`, and return the step's calls of the export targets."""
        step = self.step
        recorder = self._active_recorder
        self.step = None
        if step == "evaluation" and self.recorder is not None and self.recorder.export_targets:
            self.close()
        if step is None or recorder is None:
            return []
        calls = list(map(self._batch_axis_finder.annotate_call, recorder.finish_step()))
        self._direct_paths |= recorder.direct_paths
        if step != "validation":
            run_state.trained_targets = recorder.export_targets
        is_searching = run_state.evaluated_targets is None and not self._is_discovery_complete
        if step != "calibration" and is_searching:
            trained = run_state.trained_targets
            run_state.evaluated_targets = self.discovery.select_evaluated_targets(trained)
            self._is_discovery_complete = bool(trained) and self.discovery.has_validated
        # A checkpoint cannot rebuild the object that a stateful call mutates.
        for call in (x for x in calls if not isinstance(x, StatefulCall)):
            run_state.call_log.add_call(call, training=step != "validation")
        return calls

    def call_on_discovery(
        self, set_targets: Callable[[ExportTargets | None, list[Call]], None], listener: Listener
    ) -> None:
        """Call `set_targets`, and then `listener`, just before a new export target first runs."""

        def on_new_target(calls: list[Call]) -> None:
            set_targets(recorder.export_targets, calls)
            for discovery_listener in self.discovery_listeners:
                discovery_listener()

        if not self.discovery_listeners:
            select = self.discovery.select_called_targets
            recorder = Recorder(self._modules, None, self._named_targets, select, on_new_target)
            self.recorder = recorder
            recorder.start_step()
        self.discovery_listeners.append(listener)

    def call_before_forward(self, targets: ExportTargets, listener: Listener) -> None:
        """Call `listener` just before one of `targets` next runs, or else before the next step."""

        def notify_and_run(path: str, forward: Function, args: Args, kwargs: Kwargs) -> Any:
            self._notify_forward_listener()
            return self._modules[path].forward(*args, **kwargs)

        self._forward_listener = listener
        for path in targets:
            self._listener_patches.add(self._modules[path], partial(notify_and_run, path))

    def close(self) -> None:
        """Remove all patches from the model. The next step adds them again."""
        for recorder in (self.recorder, self._evaluation_recorder, self._active_recorder):
            if recorder is not None:
                recorder.close()
        self.recorder = self._evaluation_recorder = self._active_recorder = None
        self.step = self._forward_listener = None
        self.discovery_listeners = []
        self._listener_patches.remove()

    def _notify_forward_listener(self) -> None:
        self._listener_patches.remove()
        if (listener := self._forward_listener) is not None:
            self._forward_listener = None
            listener()

    def _select_recorder(self, step: StepKind, run_state: RunState) -> Recorder | None:
        discovery = self.discovery
        trained = run_state.trained_targets

        def select_validated_targets(flows: Sequence[Dataflow]) -> ExportTargets | None:
            discovery.record_validation(flows)
            targets = run_state.trained_targets
            return discovery.select_evaluated_targets(targets) or targets

        if step == "evaluation":
            return None
        if step == "validation" and not discovery.has_validated:
            return Recorder(self._modules, None, self._named_targets, select_validated_targets)
        if step == "validation" and run_state.evaluated_targets:
            if self._evaluation_recorder is None:
                self._evaluation_recorder = Recorder(self._modules, run_state.evaluated_targets)
            return self._evaluation_recorder
        if step == "training" and self.recorder is None:
            select = discovery.select_trained_targets
            self.recorder = Recorder(self._modules, trained, discovery.candidate_paths, select)
        elif self.recorder is None and (trained or step == "calibration"):
            select = discovery.select_called_targets
            self.recorder = Recorder(self._modules, trained, self._named_targets, select)
        return self.recorder if trained or step != "validation" else None
