"""Every module that `trainer.test` runs is either exported or reported as a finding."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_trt import LightningTRTError, load
from lightning_trt.artifact import export_store
from lightning_trt.build.backend import Build
from lightning_trt.pipeline.deployer import _describe_builds
from lightning_trt.pipeline.partitioner import Partitioner
from tests.harness import Task, calibrate_model, compute_relative_error
from tests.mlp import make_mlp, make_vector_batches
from tests.models import Lambda


def get_finding_kinds(run):
    return [finding["kind"] for finding in run.export.report["findings"]]


class GenerationTask(Task):
    """Calls the encoder directly, as `generate` does, and a module outside the export target."""

    def __init__(self):
        def forward(self, x, memory=None):
            return self.decoder(self.encoder(x) if memory is None else memory)

        super().__init__(Lambda(forward, encoder=nn.Linear(16, 16), decoder=nn.Linear(16, 16)))
        self.scorer = nn.Linear(16, 32)

    def test_step(self, batch):
        self.results.append(self.net(*batch, self.net.encoder(*batch)))
        self.scorer(self.results[-1])


def test_called_submodule_is_exported_and_other_module_is_a_finding():
    run = calibrate_model(GenerationTask(), make_vector_batches(4, 4), sensitivity=False)
    (batch,) = make_vector_batches(4)
    (result,) = run.run_test([batch])
    assert {partition.module for partition in run.manifest.partitions} == {"net", "net.encoder"}
    with load("export").attach(run.task.eval()), torch.no_grad():
        run.task.test_step(batch)
    assert torch.equal(run.task.results[-1], result)
    assert load("export")(*batch, result).shape == (4, 16)
    report = run.export.report
    assert report["engine_share"] == 0.5
    assert report["coverage"]["unexported_modules"] == {"scorer": 0.5}
    assert report["verdict"]["title"] == "Can ship, with a drawback"


def test_submodule_that_fails_to_export_gives_the_stop_verdict():
    cover_calls = Partitioner.cover_calls

    def fail_for_encoder(self, calls):
        if calls and calls[0].path == "net.encoder":
            raise LightningTRTError("the builder failed")
        cover_calls(self, calls)

    run = calibrate_model(GenerationTask(), make_vector_batches(4, 4), sensitivity=False)
    with mock.patch.object(Partitioner, "cover_calls", fail_for_encoder):
        run.run_test(make_vector_batches(4, 4))
    report = run.export.report
    assert report["coverage"]["rejected_calls"] == {"net.encoder": "the builder failed"}
    assert (report["verdict"]["status"], report["engine_share"]) == ("stop", 0.25)


def test_export_that_rejects_batch_1_is_a_drawback():
    def forward(self, x):
        y = self.layer(x)
        return y if len(x) > 1 or y.sum() > 0 else -y

    net = Lambda(forward, layer=nn.Linear(16, 16))
    run = calibrate_model(net, make_vector_batches(4, 4), sensitivity=False)
    run.run_test(make_vector_batches(4))
    assert "rejected_batch_1" in get_finding_kinds(run)
    assert run.export.report["verdict"]["title"] == "Can ship, with a drawback"


@pytest.mark.rtx_compile
@pytest.mark.reference
def test_interrupted_publish_is_tested_with_its_committed_files():
    run = calibrate_model(make_mlp(), make_vector_batches(4, 4), sensitivity=False)
    run.export.export(run.trainer, run.task)
    old_graph = Path("export/model.onnx").read_bytes()
    run.task.net[2].bias.data += 1
    with (
        mock.patch.object(export_store, "_finish_commit", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run.export.export(run.trainer, run.task)
    assert Path("export/model.onnx").read_bytes() == old_graph
    (batch,) = make_vector_batches(4)
    (result,) = run.run_test([batch])
    assert compute_relative_error(result, load("export")(*batch)) == 0
    assert not get_finding_kinds(run)


def test_export_message_reports_a_build_only_for_compiled_files():
    compiled = Build(compiler="TensorRT")
    uncompiled = Build(uncompiled_reason="NonZero is unsupported")
    assert _describe_builds({"a.onnx": compiled}) == ", which builds with TensorRT"
    assert _describe_builds({"b.onnx": uncompiled}) == ""
    message = _describe_builds({"a.onnx": compiled, "b.onnx": uncompiled})
    assert message == ". TensorRT compiled a.onnx, but not b.onnx"
