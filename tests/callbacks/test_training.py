"""The training schedule, checkpoints and resuming, with real Trainers."""

import copy
import gc
import io
import math
import pickle
import sys
import tracemalloc

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Callback, EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from tests.harness import (
    Task,
    compute_relative_error,
    describe_modules,
    export_ranges,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import Lambda, SmallResNet, make_conv_block

SCHEDULE = {"start": 3, "calibration_batches": 3, "freeze": 21}


class PhaseRecorder(Callback):
    """Records for each step whether a layer's input is quantized, and whether BatchNorm trains."""

    def __init__(self):
        self.is_training_quantized = []
        self.is_validation_quantized = []
        self.is_norm_training = []

    def on_fit_start(self, trainer, task):
        def record_step(_, args):
            # Hidden from the planner, which would take this for a consumer of the float tensor.
            with torch._C.DisableTorchFunction():
                is_quantized = len(args[0].unique()) <= 256
            if trainer.validating and task._current_fx_name == "validation_step":
                self.is_validation_quantized.append(is_quantized)
            elif task.net.training:
                self.is_training_quantized.append(is_quantized)
                self.is_norm_training.append(task.net.stem[1].training)

        self.hook_handle = task.net.block.a[0].register_forward_pre_hook(record_step)

    def on_train_end(self, trainer, task):
        self.hook_handle.remove()


def make_failing_callback(step, error_class):
    def raise_error(trainer, task, loss):
        if trainer.global_step == step:
            raise error_class("injected failure")

    return LambdaCallback(on_before_backward=raise_error)


def fit_task(*callbacks, task=None, batches=None, val_batches=None, ckpt_path=None, **options):
    """Fit `task`, by default a `SmallResNet` on four batches, from seed 0. Return the task."""
    torch.manual_seed(0)
    task = task or Task(SmallResNet(), lr=0.02)
    train_loader = make_loader(batches or make_image_batches(4, 4, 4, 4))
    val_loader = val_batches and make_loader(val_batches)
    make_trainer(*callbacks, **options).fit(task, train_loader, val_loader, ckpt_path=ckpt_path)
    return task


def assert_equal_state(actual_task, expected_task):
    torch.testing.assert_close(actual_task.state_dict(), expected_task.state_dict(), rtol=0, atol=0)


def assert_simulation_near_float(trainer, task):
    batches = make_image_batches(4)
    trainer.test(task, make_loader(batches), verbose=False)
    assert 0 < compute_relative_error(task.results, task.net.eval()(*batches[0])) < 0.05


def test_schedule_sets_quantized_steps_and_frozen_norms():
    recorder = PhaseRecorder()
    task = fit_task(QATCallback(**SCHEDULE), recorder, max_epochs=6)
    assert recorder.is_training_quantized == [False] * 6 + [True] * 18
    assert recorder.is_norm_training == [True] * 19 + [False] * 5
    assert task.net.stem[1].training and task.net.stem[1].num_batches_tracked == 19


@pytest.mark.dry_run
def test_float_steps_equal_run_without_callbacks():
    def make_dropout_task():
        torch.manual_seed(0)
        return Task(nn.Sequential(SmallResNet(), nn.Dropout()), lr=0.02)

    callbacks = QATCallback(calibration_batches=4), TRTExportCallback("export")
    assert_equal_state(
        fit_task(*callbacks, task=make_dropout_task()), fit_task(task=make_dropout_task())
    )


@pytest.mark.parametrize(
    "options",
    [SCHEDULE, {"calibration_batches": 6}, SCHEDULE | {"learn_scales": True}],
    ids=["schedule", "default", "learned scales"],
)
def test_run_resumed_in_any_phase_equals_uninterrupted_run(options):
    expected_qat = QATCallback(**options)
    expected_task = fit_task(expected_qat, max_epochs=6)
    fit_task(QATCallback(**options), ModelCheckpoint(".", "{step}", save_top_k=-1), max_epochs=6)
    for step in (4, 8, 16, 20, 24):
        qat = QATCallback(**options)
        assert_equal_state(
            fit_task(qat, max_epochs=6, ckpt_path=f"step={step}.ckpt"), expected_task
        )
        assert export_ranges(qat) == export_ranges(expected_qat)


def test_run_resumed_mid_epoch_equals_uninterrupted_run():
    batches = make_image_batches(4) * 24
    expected_qat = QATCallback(**SCHEDULE)
    checkpoints = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    expected_task = fit_task(expected_qat, checkpoints, batches=batches)
    for step in (1, 3, 5, 6, 13, 19, 20, 22):
        qat = QATCallback(**SCHEDULE)
        task = fit_task(qat, batches=batches, ckpt_path=f"step={step}.ckpt")
        assert_equal_state(task, expected_task)
        assert export_ranges(qat) == export_ranges(expected_qat)


def test_validation_data_changes_no_range():
    expected_qat = QATCallback()
    fit_task(expected_qat, max_epochs=4)
    qat = QATCallback()
    recorder = PhaseRecorder()
    large_batches = [(100 * x,) for (x,) in make_image_batches(4)]
    fit_task(qat, recorder, max_epochs=4, val_batches=large_batches)
    assert export_ranges(qat) == export_ranges(expected_qat)
    assert recorder.is_validation_quantized == [True] * 4


def test_schedule_starts_at_resumed_float_checkpoint():
    fit_task(ModelCheckpoint(".", "float"), max_epochs=2)
    recorder = PhaseRecorder()
    fit_task(QATCallback(start=0.25), recorder, max_epochs=4, ckpt_path="float.ckpt")
    assert recorder.is_training_quantized == [False] * 3 + [True] * 5


class ResNetTask(Task):
    def __init__(self):
        super().__init__(SmallResNet())


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoint_loads_without_callback_and_contains_ranges(weights_only):
    qat = QATCallback()
    checkpoints = ModelCheckpoint(".", "qat", save_weights_only=weights_only)
    task = fit_task(qat, checkpoints, task=ResNetTask())
    task.trainer.save_checkpoint("after_fit.ckpt", weights_only=weights_only)
    for path in ("qat.ckpt", "after_fit.ckpt"):
        loaded = ResNetTask.load_from_checkpoint(path, strict=True, weights_only=True)
        torch.testing.assert_close(loaded.state_dict(), task.state_dict())
        restored_qat = QATCallback()
        loader = make_loader(make_image_batches(2))
        make_trainer(restored_qat).test(ResNetTask(), loader, ckpt_path=path, verbose=False)
        assert export_ranges(restored_qat) == export_ranges(qat)


def test_network_in_hyperparameters_is_saved_unpatched():
    class HyperparameterTask(Task):
        def __init__(self, net):
            super().__init__(net)
            self.save_hyperparameters(logger=False)

    task = HyperparameterTask(SmallResNet())
    fit_task(QATCallback(), ModelCheckpoint(".", "qat"), task=task, max_epochs=2)
    net = torch.load("qat.ckpt", weights_only=False)["hyper_parameters"]["net"]
    assert describe_modules(net) == describe_modules(SmallResNet())
    assert b"lightning_trt" not in pickle.dumps(net)


def test_deepcopy_during_training_is_independent_float_model():
    copies = []
    copier = LambdaCallback(
        on_train_epoch_end=lambda _, task: copies.append(copy.deepcopy(task.net))
    )
    task = fit_task(QATCallback(), copier)
    (net_copy,) = copies
    ((x,),) = make_image_batches(2)
    assert torch.equal(net_copy(x), task.net(x))
    assert describe_modules(net_copy) == describe_modules(task.net)


def test_best_checkpoint_and_early_stopping_ignore_float_epochs():
    class ScriptedLossTask(Task):
        def validation_step(self, batch):
            self.log("val_loss", [0.1, 0.2, 0.3, 0.9, 0.7, 0.8, 0.8, 0.8, 0.8][self.current_epoch])

    checkpoints = ModelCheckpoint("saved", "{epoch}", monitor="val_loss")
    early_stopping = EarlyStopping("val_loss", patience=2, stopping_threshold=0.15)
    task = ScriptedLossTask(SmallResNet())
    callbacks = early_stopping, QATCallback(start=12), checkpoints
    fit_task(*callbacks, task=task, val_batches=make_image_batches(2), max_epochs=9)
    assert checkpoints.best_model_path.endswith("epoch=4.ckpt") and task.trainer.current_epoch == 7
    assert early_stopping.stopping_threshold == 0.15


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"max_steps": 2}, {"max_epochs": -1}])
@pytest.mark.parametrize("start", [0, 1000])
def test_run_shorter_than_schedule_has_valid_ranges(options, start):
    def stop_training(trainer, task):
        trainer.should_stop = True

    qat = QATCallback(start=start, calibration_batches=50, freeze=2000)
    task = fit_task(qat, LambdaCallback(on_train_epoch_end=stop_training), **options)
    assert_simulation_near_float(task.trainer, task)


def test_plateau_scheduler_ignores_float_warm_up():
    class PlateauTask(Task):
        def validation_step(self, batch):
            self.log("score", [3.0, 1.0, 2.5, 2.0, 2.2][self.current_epoch], batch_size=1)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1e-3)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    task = PlateauTask(SmallResNet())
    fit_task(QATCallback(start=8), task=task, val_batches=make_image_batches(4), max_epochs=5)
    assert task.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-4)


def test_unsized_loader_accepts_fractional_freeze_but_not_start():
    class ImageStream(IterableDataset):
        def __iter__(self):
            return (x[0] for (x,) in make_image_batches(*[1] * 12))

    loader = DataLoader(ImageStream(), 4, collate_fn=lambda samples: (torch.stack(samples),))
    qat = QATCallback(freeze=0.5)
    make_trainer(qat).fit(Task(SmallResNet()), loader)
    assert len(export_ranges(qat)) == 6
    with pytest.raises(ValueError, match="length is unknown"):
        make_trainer(QATCallback(start=0.5)).fit(Task(SmallResNet()), loader)


@pytest.mark.parametrize("error_class", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("step", [0, 2, 4, 10, 22])
def test_exception_in_any_phase_restores_module(step, error_class):
    task = Task(SmallResNet())
    original_modules = describe_modules(task)
    callbacks = QATCallback(**SCHEDULE), make_failing_callback(step, error_class)
    with pytest.raises((RuntimeError, SystemExit)):
        fit_task(*callbacks, task=task, max_epochs=6)
    assert describe_modules(task) == original_modules
    assert torch.backends.mha.get_fastpath_enabled() and not torch._C._len_torch_function_stack()


def test_eval_mode_set_by_user_is_preserved():
    task = Task(nn.Sequential(SmallResNet(), nn.Dropout()))
    stem = task.net[0].stem.eval().requires_grad_(False)
    original_modules = describe_modules(task)
    original_mean = stem[1].running_mean.clone()
    qat = QATCallback(**SCHEDULE)
    fit_task(qat, task=task, val_batches=make_image_batches(2), max_epochs=6)
    assert describe_modules(task) == original_modules
    assert torch.equal(stem[1].running_mean, original_mean)
    assert "net.0.stem.0" in export_ranges(qat)


def test_non_finite_batch_reaches_grad_scaler_but_not_ranges():
    batches = make_image_batches(*[4] * 6)
    batches[2][0][0, 0, 0, :2] = torch.tensor([math.nan, 1e30])
    batches[3][0][0, 0, 0, 0] = math.inf
    batches[5][0][0, 0, 0, 0] = math.nan
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    precision = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
    qat = QATCallback(calibration_batches=4, calibration="max")
    fit_task(qat, task=Task(net), batches=batches, plugins=precision)
    assert scaler.get_scale() == 8 and all(weight.isfinite().all() for weight in net.parameters())
    assert all(0.5 < amax < 6 for amax in export_ranges(qat).values())


def test_layer_first_called_after_freeze_is_calibrated():
    layers = {name: make_conv_block(3, 4) for name in ("usual", "rare", "unused")}
    net = Lambda(lambda self, x: self.usual(x) if len(x) == 4 else self.rare(x), **layers)
    qat = QATCallback(freeze=2, calibration="max")
    rare_batches = [(10 * x,) for (x,) in make_image_batches(2)]
    fit_task(qat, task=Task(net), batches=make_image_batches(4, 4, 4, 4) + rare_batches)
    ranges = export_ranges(qat)
    assert set(ranges) == {"net.usual.0", "net.rare.0"} and ranges["net.rare.0"] > 25


class OperatorRecorder(TorchDispatchMode):
    """Records the names of the ATen operators of each step."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.steps[-1].append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})

    def start_step(self, *_):
        self.steps.append([])
        self.__enter__()

    def finish_step(self, *_):
        self.__exit__(None, None, None)


def test_quantized_step_adds_few_operators():
    recorder = OperatorRecorder()
    fit_task(
        LambdaCallback(on_train_batch_start=recorder.start_step),
        QATCallback(**SCHEDULE | {"freeze": 28}),
        LambdaCallback(on_train_batch_end=recorder.finish_step),
        max_epochs=8,
    )
    assert sum("observe" in operators for operators in recorder.steps[6:25]) == 1
    float_step = recorder.steps[2]
    quantized_step = recorder.steps[10]
    # Five activations (the skip connection shares one) and four weights, each rounded once.
    assert quantized_step.count("round_") == 9
    assert quantized_step.count("hardtanh_backward") == 4
    assert len(quantized_step) - len(float_step) <= 80


def measure_live_bytes():
    # The type cache slowly fills with thousands of attribute names from torch's bindings.
    sys._clear_type_cache()
    gc.collect()
    tensor_bytes = sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor)
    return tensor_bytes + tracemalloc.get_traced_memory()[0]


def test_memory_is_constant_over_2000_steps_and_2000_engine_calls():
    live_bytes = []

    def record_memory(trainer, task, outputs, batch, batch_index):
        if batch_index == 200:
            tracemalloc.start()
        # At both indices, the sample of retained batches has the same size.
        if batch_index in (499, 1999):
            live_bytes.append(measure_live_bytes())
        if batch_index == 1999:
            tracemalloc.stop()

    class DiscardingTask(Task):
        def test_step(self, batch):
            self.net(*batch)

    recorder = LambdaCallback(on_train_batch_end=record_memory, on_test_batch_end=record_memory)
    batches = make_image_batches(2, shape=(16,)) * 2000
    task = DiscardingTask(nn.Linear(16, 16))
    fit_task(QATCallback(), TRTExportCallback("export"), recorder, task=task, batches=batches)
    task.trainer.test(task, make_loader(batches), verbose=False)
    train_start, train_end, test_start, test_end = live_bytes
    assert train_end - train_start < 50_000 and test_end - test_start < 50_000


def test_invalid_checkpoint_state_is_rejected():
    fit_task(QATCallback(), ModelCheckpoint(".", "qat"))

    def load_edited_checkpoint(net, edit_state=lambda state: None):
        checkpoint = torch.load("qat.ckpt")
        edit_state(checkpoint["lightning_trt"])
        checkpoint["state_dict"] = Task(net).state_dict()
        torch.save(checkpoint, "edited.ckpt")
        loader = make_loader(make_image_batches(2))
        make_trainer(QATCallback()).test(Task(net), loader, ckpt_path="edited.ckpt")

    with pytest.raises(LightningTRTError, match=r"another architecture.*no module `net.stem.0`"):
        load_edited_checkpoint(make_conv_block(3, 4))
    with pytest.raises(LightningTRTError, match=r"another architecture.*shape \(8, 3, 3, 3\)"):
        load_edited_checkpoint(SmallResNet(8))
    with pytest.raises(LightningTRTError, match=r"format 3.*Upgrade"):
        load_edited_checkpoint(SmallResNet(), lambda state: state.update(format=3))
    with pytest.raises(LightningTRTError, match="damaged"):
        load_edited_checkpoint(
            SmallResNet(), lambda state: state["ranges"]["activations"].popitem()
        )
    with pytest.raises(LightningTRTError, match="no ranges yet"):
        load_edited_checkpoint(SmallResNet(), lambda state: state.update(ranges=None))


def test_checkpoint_contains_no_user_data():
    class MetadataTask(Task):
        def compute_loss(self, batch):
            return self.net(batch[0], {"files": ["patient-17.png"]}).mean()

    task = MetadataTask(
        Lambda(lambda self, x, metadata: self.layer(x), layer=make_conv_block(3, 4))
    )
    batches = [(torch.full((2, 3, 8, 8), 0.123456),)] * 2
    fit_task(QATCallback(), ModelCheckpoint(".", "qat"), task=task, batches=batches)
    buffer = io.BytesIO()
    torch.save(torch.load("qat.ckpt")["lightning_trt"], buffer)
    assert b"patient" not in buffer.getvalue()
    assert torch.full((4,), 0.123456).numpy().tobytes() not in buffer.getvalue()


@pytest.mark.parametrize(
    ("callback_class", "options"),
    [
        (QATCallback, {"start": -1}),
        (QATCallback, {"start": 1.0}),
        (QATCallback, {"freeze": 1.5}),
        (QATCallback, {"freeze": 2, "start": 5}),
        (QATCallback, {"calibration_batches": 0}),
        (QATCallback, {"calibration": "kl"}),
        (QATCallback, {"module": nn.ReLU()}),
        (QATCallback, {"exclude": [3]}),
        (TRTExportCallback, {"backend": "trt"}),
        (TRTExportCallback, {"run_on": "gpu"}),
        (TRTExportCallback, {"float_dtype": "int8"}),
        (TRTExportCallback, {"stages": ["fit"]}),
        (TRTExportCallback, {"shapes": {"x": [(4,), (2,), (8,)]}}),
        (TRTExportCallback, {"dirpath": "s3://bucket/export"}),
    ],
)
def test_constructor_error_names_invalid_argument(callback_class, options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}"):
        callback_class(**options)


def test_run_stopped_by_keyboard_interrupt_can_be_tested():
    task = Task(SmallResNet())
    qat = QATCallback()
    with pytest.raises(SystemExit):
        fit_task(qat, make_failing_callback(6, KeyboardInterrupt), task=task, max_epochs=3)
    assert_simulation_near_float(make_trainer(qat), task)
