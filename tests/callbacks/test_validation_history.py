"""The report compares the validation before `fit` with the last one during it."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_trt import QATCallback, TRTExportCallback, report
from tests.harness import Task, make_image_batches, make_loader, make_trainer

BATCHES = make_image_batches(8, 8, 8, 8, shape=(16,))


class MistrainedTask(Task):
    """Its training loss opposes its validation loss."""

    def training_step(self, batch):
        return -self.compute_loss(batch)


def make_task(task_class):
    torch.manual_seed(0)
    return task_class(nn.Linear(16, 16), lr=0.2)


@pytest.mark.parametrize("task_class", [Task, MistrainedTask])
def test_report_shows_validation_before_and_after_training(task_class):
    task = make_task(task_class)
    export = TRTExportCallback("export", baseline=False)
    trainer = make_trainer(QATCallback(), export)
    (before,) = trainer.validate(task, make_loader(BATCHES), verbose=False)

    trainer.fit(task, make_loader(BATCHES), make_loader(BATCHES))

    content = export.report
    after = float(trainer.callback_metrics["val_loss"])
    expected = {"before": before["val_loss"], "after": after, "direction": 0}
    assert content["training_metrics"] == {"val_loss": expected}
    assert "together took `val_loss` from" in report.format_report(content)
    kinds = [finding["kind"] for finding in content["findings"]]
    assert ("worse_after_training" in kinds) == (task_class is MistrainedTask)


@pytest.mark.parametrize(("sanity_step_count", "is_complete"), [(2, False), (-1, True)])
def test_only_a_complete_sanity_check_counts_and_checkpoints_keep_it(
    sanity_step_count, is_complete
):
    checkpoint = ModelCheckpoint(".")
    trainer = make_trainer(QATCallback(), checkpoint, num_sanity_val_steps=sanity_step_count)
    trainer.fit(make_task(Task), make_loader(BATCHES), make_loader(BATCHES))

    qat = QATCallback()
    path = checkpoint.best_model_path
    make_trainer(qat).test(make_task(Task), make_loader(BATCHES), path, verbose=False)
    assert ("val_loss" in qat.controller.run_state.validations.pair_metrics()) == is_complete


def test_validation_on_other_data_is_not_compared():
    task = make_task(MistrainedTask)
    qat = QATCallback()
    trainer = make_trainer(qat)
    trainer.validate(task, make_loader(BATCHES[:3]), verbose=False)
    trainer.fit(task, make_loader(BATCHES), make_loader(BATCHES))
    assert qat.controller.run_state.validations.pair_metrics() == {}


def test_calibration_discards_the_validations_of_an_earlier_fit():
    task = make_task(MistrainedTask)
    qat = QATCallback()
    trainer = make_trainer(qat, num_sanity_val_steps=-1)
    trainer.fit(task, make_loader(BATCHES), make_loader(BATCHES))
    assert qat.controller.run_state.validations.pair_metrics()

    task.load_state_dict(make_task(MistrainedTask).state_dict())
    qat.calibrate(trainer, task, make_loader(BATCHES))

    assert qat.controller.run_state.validations.pair_metrics() == {}
