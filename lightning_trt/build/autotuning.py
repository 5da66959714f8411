"""Select the lowerings of an engine by timing the candidates on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import inf
from pathlib import Path

from lightning_trt import progress
from lightning_trt.artifact import nodes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.build.baseline import BASELINE_LOWERINGS, get_baseline_precision
from lightning_trt.build.tensorrt.builder import CompiledPlan
from lightning_trt.errors import LightningTRTError
from lightning_trt.lowering import apply_lowerings
from lightning_trt.messages import log
from lightning_trt.runtime import timing
from lightning_trt.runtime.runner import Runner
from lightning_trt.verify import reference

# Each costs one build. Dequantizing comes first, since it changes which scales remain to split.
_SEARCH_ORDER = ("float_depthwise", "float_stem", "float_attention", "split_scales")
_NO_REFERENCE = "there is no reference"


@dataclass(frozen=True)
class Trial:
    """One candidate engine. It has either a latency or a `failure` that disqualified it."""

    lowerings: tuple[str, ...]
    median_ms: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Autotuning:
    # The first has the backend's default lowerings.
    trials: tuple[Trial, ...]
    selected_index: int
    # The graph without quantizers, which is never selected. None if nothing is quantized.
    baseline: Trial | None
    baseline_precision: str


@dataclass(frozen=True)
class Autotuner:
    """A greedy search, which toggles each lowering once and keeps the change if it is faster."""

    onnx_path: Path
    partition: Partition
    compile_plan: Callable[[tuple[str, ...]], CompiledPlan]
    open_plan: Callable[[CompiledPlan], Runner]

    @progress.show_phase("Autotuning")
    def select_plan(self, default: CompiledPlan) -> tuple[CompiledPlan, Autotuning | None]:
        """Return the fastest plan that passes the reference check, or `default` if none does."""
        if (first := self._run_trial(default.lowerings, default)[0]).failure == _NO_REFERENCE:
            log.warning(
                "%s is not autotuned, because it has no reference to check the candidates against. "
                "Its engine has the default lowerings.",
                self.partition.onnx_name,
            )
            return default, None
        trials = [first]
        selected_index = 0
        selected = default
        for name in _SEARCH_ORDER:
            lowerings = self._filter_applicable({*selected.lowerings} ^ {name})
            if any(trial.lowerings == lowerings for trial in trials):
                continue
            trial, compiled = self._run_trial(lowerings)
            if compiled and _get_latency(trial) < _get_latency(trials[selected_index]):
                selected_index = len(trials)
                selected = compiled
            trials.append(trial)
            del compiled  # A plan contains a copy of the weights.
        baseline = None
        if self._filter_applicable(BASELINE_LOWERINGS):
            baseline, _ = self._run_trial(BASELINE_LOWERINGS, should_check=False)
        precision = get_baseline_precision(self.onnx_path)
        return selected, Autotuning(tuple(trials), selected_index, baseline, precision)

    def _filter_applicable(self, names: Collection[str]) -> tuple[str, ...]:
        """Return those of `names` that change the graph."""
        return apply_lowerings(nodes.load_model(self.onnx_path), names)

    def _run_trial(
        self,
        names: tuple[str, ...],
        compiled: CompiledPlan | None = None,
        should_check: bool = True,
    ) -> tuple[Trial, CompiledPlan | None]:
        """Build a candidate with the lowerings `names` unless it is `compiled`, and time it."""
        try:
            compiled = compiled or self.compile_plan(names)
            runner = self.open_plan(compiled)
            if should_check and (failure := self._find_failure(runner)):
                return Trial(names, failure=failure), None
            latency = timing.measure_latency(runner, timing.generate_example_inputs(self.partition))
        except LightningTRTError as error:
            return Trial(names, failure=getattr(error, "cause", "") or str(error)), None
        return Trial(names, latency.median_ms), compiled

    def _find_failure(self, runner: Runner) -> str | None:
        if (result := reference.check_engine(self.onnx_path, runner)) is None:
            return _NO_REFERENCE
        return None if result.has_passed else str(result)


def _get_latency(trial: Trial) -> float:
    return inf if trial.median_ms is None else trial.median_ms
