"""Maintain the quantization state that evaluation and export use while a model trains."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from lightning_trt.calibration.training import QuantizedTraining
from lightning_trt.capture.samples import Samples
from lightning_trt.capture.structural_copies import make_path_mapper
from lightning_trt.messages import describe_exception, log
from lightning_trt.pipeline.storage import RunState

Weights = Mapping[str, Tensor] | None


def update_evaluation_state(
    training: QuantizedTraining,
    run: RunState,
    samples: Samples,
    weights: Weights = None,
    final: bool = False,
) -> None:
    """Update `run.state` from `training`, for the current or the averaged `weights`."""
    if training.is_warming_up and not final:
        return
    calibrator = training.calibrator
    training_state = training.progress.state
    rename = make_path_mapper(calibrator.modules, run.trained_targets, run.evaluated_targets)
    is_stale = run.state_batch_count != training.progress.batch_count
    if run.evaluated_targets and (rename is None or training_state is None):
        # The evaluated modules are no copy of the trained ones, so they are calibrated separately.
        calls = samples.evaluation_calls
        if any(calibrator.ranks.gather_objects(bool(calls))) and (final or is_stale):
            state = calibrator.create_state(run.evaluated_targets if calls else None, calls[:1], [])
            assert state is not None
            run.state = calibrator.recalibrate_state(state, calls, None)
            run.state_batch_count = training.progress.batch_count
    elif training_state is not None:
        # Averaged weights may have changed since the last batch.
        is_averaged = training.uses_averaged_weights
        may_be_stale = is_averaged or rename or (final and not training_state.active_points)
        if is_stale or (may_be_stale and samples.has_batches(training=True)):
            tensors = calibrator.modules.model.state_dict(keep_vars=True) if is_averaged else {}
            by_id = {id(tensors[name]): x for name, x in (weights or {}).items() if name in tensors}
            calls = samples.training_calls
            run.state = training.create_evaluation_state(calls, by_id, final, rename)
            run.state_batch_count = training.progress.batch_count


def try_update_evaluation_state(
    training: QuantizedTraining, run: RunState, samples: Samples, weights: Weights = None
) -> None:
    """Update `run.state`. On failure, copy the training state, so that no progress is lost."""
    try:
        update_evaluation_state(training, run, samples, weights)
    except Exception as error:
        log.warning("Adjusting the ranges to eval mode failed (%s).", describe_exception(error))
        copy_training_state(training, run)


def copy_training_state(training: QuantizedTraining, run: RunState) -> None:
    """Set `run.state` to a copy of the training state, without calling the model."""
    modules = training.calibrator.modules
    rename = make_path_mapper(modules, run.trained_targets, run.evaluated_targets)
    if (state := training.progress.state) is not None and (rename or not run.evaluated_targets):
        run.state = state.to(state.device, rename or str)
        run.state_batch_count = None
