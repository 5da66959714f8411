"""Determine the direction of each metric that a loop logs, and whether it varies."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_trt.callbacks import trainers
from lightning_trt.callbacks.internals import LightningModule, Trainer
from lightning_trt.capture.patching import Patches
from lightning_trt.pipeline.validation_history import Validation
from lightning_trt.report.metrics import MetricInfo

_SUFFIX_PATTERN = re.compile(r"(_epoch)?(/dataloader_idx_\d+)?$")
_STAGE_PATTERN = re.compile(r"(?<![a-z])(train|val|valid|validation|eval|test)(?![a-z])")
_DIRECTION_BY_MODE = {"max": 1, "min": -1}


@dataclass
class _MetricSeries:
    """The values that were logged under one name."""

    first_value: Any
    # The torchmetrics objects that can have computed every one of them.
    sources: list[Metric]
    # Stays a tensor until the loop ends, to avoid a GPU synchronization in each step.
    varies: Tensor | bool | None = None
    # Whether a value was computed from the accumulated state, and not from one batch.
    is_accumulated: bool = False


class MetricObserver:
    """Observes the calls of `model.log` from `install_patches` until `close`."""

    def __init__(self, trainer: Trainer, model: LightningModule) -> None:
        self._model = model
        self._patches = Patches()
        self._monitor_directions = _get_monitor_directions(trainer)
        self._series: dict[str, _MetricSeries] = {}
        self._is_started = False
        # By the `id` of a torchmetrics object: the object, its last result, and whether that is
        # of its accumulated state.
        self._results: dict[int, tuple[Metric, Any, bool]] = {}
        self._stale_ids: set[int] = set()

    def install_patches(self) -> None:
        """Start observing. Call this before each step, after the start hooks of the loop."""
        if self._is_started:
            return
        self._is_started = True
        self._patches.add(self._model, self._record_log, "log")
        for metric in (module for module in self._model.modules() if isinstance(module, Metric)):
            if metric.update_count:
                self._stale_ids.add(id(metric))
            self._patches.add(metric, partial(self._record_result, metric, True), "compute")
            self._patches.add(metric, partial(self._record_result, metric, False), "forward")

    def close(self) -> None:
        self._patches.remove()

    def describe_metrics(self, names: list[str]) -> dict[str, MetricInfo]:
        """Describe the metrics that have these `names` in the results of the loop."""
        return {name: self._describe_metric(name) for name in names}

    def _describe_metric(self, name: str) -> MetricInfo:
        monitor_direction = self._monitor_directions.get(_remove_stage(name), 0)
        series = self._series.get(name) or self._series.get(_SUFFIX_PATTERN.sub("", name))
        if series is None:
            return MetricInfo(monitor_direction)
        if not series.sources:
            varies = None if series.varies is None else bool(series.varies)
            return MetricInfo(monitor_direction, varies)
        declarations = {metric.higher_is_better for metric in series.sources}
        direction = monitor_direction
        if declarations in ({True}, {False}):
            direction = 1 if True in declarations else -1
        is_stale = series.is_accumulated and self._stale_ids.issuperset(map(id, series.sources))
        return MetricInfo(direction, varies=True, stale=is_stale)

    @torch.compiler.disable
    def _record_result(
        self, metric: Metric, is_accumulated: bool, original: Any, args: Any, kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        self._results[id(metric)] = metric, result, is_accumulated
        return result

    @torch.compiler.disable
    def _record_log(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        arguments = dict(zip(("name", "value"), args, strict=False)) | kwargs
        name = arguments["name"]
        value = arguments["value"]
        matches = [
            (metric, is_accumulated)
            for metric, computed, is_accumulated in self._results.values()
            if _is_result(value, computed)
        ]
        if isinstance(value, Metric):
            matches = [(value, True)]
        elif isinstance(value, Tensor):
            value = value.detach().clone()
        sources = [metric for metric, _ in matches]
        if (series := self._series.get(name)) is None:
            series = self._series[name] = _MetricSeries(value, sources)
        elif not isinstance(value, Metric):
            # `Metric.__eq__` builds a new metric, so the sources are compared by identity.
            series.sources = [x for x in series.sources if id(x) in map(id, sources)]
            differs = value != series.first_value
            series.varies = differs if series.varies is None else differs | series.varies
        series.is_accumulated |= any(is_accumulated for _, is_accumulated in matches)
        return result


def describe_validation(trainer: Trainer) -> Validation | None:
    """Return the metrics of the validation loop that has ended. None for a partial sanity check."""
    batch_counts = list(trainer.num_val_batches)
    if trainer.sanity_checking and trainer.num_sanity_val_batches != batch_counts:
        return None
    logged = trainers.get_logged_metrics(trainer).items()
    # Other callbacks may have put any value into `callback_metrics`.
    scalars = {name: float(x) for name, x in logged if isinstance(x, Tensor) and x.numel() == 1}
    metrics = {name: value for name, value in scalars.items() if math.isfinite(value)}
    directions = _get_monitor_directions(trainer)
    return Validation(
        metrics, {name: directions.get(_remove_stage(name), 0) for name in metrics}, batch_counts
    )


def _is_result(value: Any, computed: Any) -> bool:
    """Whether a logged `value` is `computed`, an entry of it, or its `item()`."""
    if isinstance(computed, dict):
        return any(_is_result(value, entry) for entry in computed.values())
    if isinstance(value, float) and isinstance(computed, Tensor) and computed.numel() == 1:
        return value == computed.item()
    return value is computed


def _get_monitor_directions(trainer: Trainer) -> dict[str, int]:
    """Return the direction of each monitored metric on which its monitors agree."""
    monitors = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    modes = [(getattr(x, "monitor", None), getattr(x, "mode", None)) for x in monitors]
    modes += [(x.monitor, getattr(x.scheduler, "mode", None)) for x in trainer.lr_scheduler_configs]
    directions = defaultdict(set)
    for name, mode in modes:
        if name and mode in _DIRECTION_BY_MODE:
            directions[_remove_stage(name)].add(_DIRECTION_BY_MODE[mode])
    return {name: values.pop() for name, values in directions.items() if len(values) == 1}


def _remove_stage(name: str) -> str:
    """Return one key for `val_f1`, `test/f1` and `test_f1_epoch`."""
    name = _STAGE_PATTERN.sub("", _SUFFIX_PATTERN.sub("", name).lower())
    return re.sub(r"[\W_]+", "_", name).strip("_")
