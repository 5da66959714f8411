"""Features of GPU training, tested on the CPU where possible, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import nn

from lightning_trt import QATCallback, TRTExportCallback
from tests.harness import (
    Run,
    Task,
    compute_relative_error,
    export_ranges,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import Lambda, SmallResNet, make_conv_block


@pytest.mark.parametrize("is_quantized", [True, False])
def test_sync_batch_norm_reverted_at_train_end_is_exported(is_quantized):
    revert_norms = LambdaCallback(on_train_end=lambda _, task: TorchSyncBatchNorm().revert(task))
    task = Task(nn.SyncBatchNorm.convert_sync_batchnorm(SmallResNet()))
    qat = QATCallback()
    export = TRTExportCallback("export", baseline=False)
    trainer = make_trainer(revert_norms, export, *([qat] if is_quantized else []))
    trainer.fit(task, make_loader(make_image_batches(4, 4, 4)))
    assert not isinstance(task.net.stem[1], nn.SyncBatchNorm)
    run = Run(task, trainer, qat, export)
    batches = make_image_batches(4)
    assert compute_relative_error(run.run_test(batches), run.run_test(batches, "float")) < 0.05
    assert len(run.list_layers()) == (4 if is_quantized else 0)


@pytest.mark.rtx_compile
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_with_fused_cuda_kernels_export_without_fallback(accelerator):
    def forward(self, x):
        return self.gru(self.lstm(self.norm(self.layer(x)))[0])

    cells = {"lstm": nn.LSTMCell(16, 16), "gru": nn.GRUCell(16, 16)}
    net = Lambda(forward, layer=nn.Linear(16, 16), norm=nn.RMSNorm(16), **cells)
    run = fit_model(net, make_image_batches(4, 4, shape=(16,)), accelerator=accelerator, devices=1)
    run.assert_matches_simulation(make_image_batches(4, 1, shape=(16,)))
    assert not run.manifest.fallback_modules


@pytest.mark.parametrize("backend_index", [0, 2], ids=["conv", "global"])
def test_fp32_precision_settings_are_preserved(request, backend_index):
    backends = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends
    for backend in backends:
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backends[backend_index].fp32_precision = "ieee"
    expected = [backend.fp32_precision for backend in backends]
    assert fit_model(make_conv_block(3, 4), make_image_batches(4, 4)).list_layers() == ["net.0"]
    assert [backend.fp32_precision for backend in backends] == expected


def test_allow_tf32_setting_is_preserved(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fit_model(make_conv_block(3, 4), make_image_batches(4, 4))
    assert torch.backends.cudnn.allow_tf32 is False


def test_samples_survive_reuse_of_cuda_graph_memory():
    last_outputs = []

    def compile_with_reused_outputs(graph, _):
        def run_graph(*inputs):
            for output in last_outputs:
                output.detach().fill_(torch.nan)
            last_outputs[:] = graph(*inputs)
            return tuple(last_outputs)

        return run_graph

    torch.compiler.reset()
    task = Task(torch.compile(SmallResNet(), backend=compile_with_reused_outputs))
    qat = QATCallback()
    make_trainer(qat).fit(task, make_loader(make_image_batches(*[4] * 6)))
    assert last_outputs
    assert all(call.tensors[0].isfinite().all() for call in qat.controller.samples.training_calls)


def make_memory_limited_task(max_batch_size):
    """`sensitive` has an outlier token. Gradients fit in memory for `max_batch_size` samples."""

    def forward(self, x):
        hidden = self.first(x) * self.token_scales
        if hidden.requires_grad and len(x) > max_batch_size:
            raise torch.OutOfMemoryError
        return self.last(self.sensitive(hidden) / self.token_scales)

    layers = {name: nn.Linear(32, 32, bias=False) for name in ("first", "sensitive", "last")}
    token_scales = torch.tensor([300.0] + [1.0] * 9).view(10, 1)
    return Task(Lambda(forward, token_scales=token_scales, **layers))


def test_calibration_out_of_memory_splits_batches_or_warns():
    qat = QATCallback()
    loader = make_loader(make_image_batches(16, 16, shape=(10, 32)))
    qat.calibrate(make_trainer(qat), make_memory_limited_task(max_batch_size=1), loader)
    assert export_ranges(qat)["net.sensitive"]["by_token"]
    with pytest.warns(UserWarning, match="no memory left to run `net`"):
        qat.calibrate(make_trainer(qat), make_memory_limited_task(max_batch_size=0), loader)


def test_calibration_preserves_deterministic_mode():
    qat = QATCallback()
    try:
        trainer = make_trainer(qat, deterministic=True)
        qat.calibrate(trainer, Task(SmallResNet()), make_loader(make_image_batches(4, 4)))
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
