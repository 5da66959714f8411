"""`trainer.test` runs every call on the engine, and keeps the published export usable."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_trt import LightningTRTError, TRTExportCallback, load
from tests.harness import ForwardTask, Run, Task, compute_relative_error, fit_model, make_trainer
from tests.mlp import make_mlp, make_vector_batches
from tests.models import Lambda


def test_calls_in_every_test_hook_run_on_the_engine():
    (x,) = make_vector_batches(4)[0]

    class HookCallingTask(Task):
        def call_net(self):
            self.results.append(self.net(x))

        on_test_start = on_test_epoch_start = on_test_epoch_end = on_test_end = call_net

    results = fit_model(HookCallingTask(make_mlp()), make_vector_batches(4, 4)).run_test([(x,)])
    expected = load("export")(x)
    assert len(results) == 5
    assert all(torch.equal(result, expected) for result in results)


def test_values_that_forward_logs_and_stores_come_from_the_engine(capsys):
    class LoggingTask(ForwardTask):
        def forward(self, x):
            self.output = self.net(x)
            self.log("magnitude", self.output.abs().mean(), batch_size=1)
            return self.output

    run = fit_model(LoggingTask(make_mlp()), make_vector_batches(4, 4))
    batches = make_vector_batches(4, seed=1)
    run.run_test(batches)
    expected = load("export")(*batches[0])
    assert torch.equal(run.task.output, expected)
    assert run.metrics["magnitude"] == expected.abs().mean()
    assert "beside the engine" in capsys.readouterr().out


def test_varying_constant_in_a_test_does_not_split_the_published_export(capsys):
    (x,) = make_vector_batches(4)[0]
    # The comparison keeps `k` a constant.
    net = Lambda(lambda self, x, k: self.mlp(x) * (k if k > 0 else 1), mlp=make_mlp())
    run = fit_model(net, [(x, 1.0)] * 2)
    expected = load("export")(x, 1.0)
    run.assert_matches_simulation([(x, 1.0 + k) for k in range(8)])
    assert torch.equal(load("export")(x, 1.0), expected)
    assert not run.manifest.fallback_modules
    assert "is not partitioned" in capsys.readouterr().out
    report = run.export.report
    assert report["verdict"]["status"] == "stop"
    assert report["engine_share"] < 1
    assert list(report["coverage"]["rejected_calls"]) == ["net"]


def test_new_weights_replace_the_export_and_keep_its_shape_profile(capsys):
    shapes = {"input": [(1, 16), (4, 16), (64, 16)]}
    run = fit_model(make_mlp(), make_vector_batches(4, 4), export={"shapes": shapes})
    run.task.net[2].bias.data += 1
    export = TRTExportCallback("export", baseline=False)
    (x,) = make_vector_batches(4)[0]
    (result,) = Run(run.task, make_trainer(run.qat, export), run.qat, export).run_test([(x,)])
    assert "The test replaced the export" in capsys.readouterr().out
    assert compute_relative_error(load("export")(x.repeat(16, 1))[:4], result) < 1e-3


def test_batches_sorted_by_length_cause_few_rebuilds(capsys):
    run = fit_model(make_mlp(), [(torch.randn(2, length, 16),) for length in (4, 5)])
    run.run_test([(torch.randn(2, length, 16),) for length in range(6, 40)])
    assert 2 < capsys.readouterr().out.count("was rebuilt") < 7


def test_fast_dev_run_does_not_overwrite_an_export():
    expected = fit_model(make_mlp(), make_vector_batches(4, 4)).export.onnx_path.read_bytes()
    run = fit_model(make_mlp(), make_vector_batches(4, 4), fast_dev_run=True)
    run.run_test(make_vector_batches(4))
    assert run.export.onnx_path.read_bytes() == expected


class Classifier(nn.Module):
    def __init__(self, make_outputs):
        super().__init__()
        self.mlp = make_mlp()
        self.make_outputs = make_outputs

    def forward(self, x, labels=None):
        return self.make_outputs(self.mlp(x), labels)


def add_optional_loss(logits, labels):
    if labels is None:
        return {"logits": logits}
    return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


def scale_logits_in_each_branch(logits, labels):
    if labels is None:
        return {"logits": logits / 2}
    return {"loss": F.cross_entropy(logits / 2, labels)}


def require_labels(logits, labels):
    return {"loss": F.cross_entropy(logits, labels.clone()), "logits": logits}


def normalize_logits_without_labels(logits, labels):
    if labels is None:
        return {"logits": logits.log_softmax(1)}
    return {"loss": F.cross_entropy(logits, labels)}


@pytest.mark.parametrize(
    ("make_outputs", "tolerance"),
    [
        (add_optional_loss, 0),
        (scale_logits_in_each_branch, 0),
        (require_labels, 0),
        (normalize_logits_without_labels, 1e-3),
    ],
)
def test_labels_are_not_exported_and_the_loss_uses_engine_outputs(make_outputs, tolerance):
    x = torch.randn(8, 16)
    labels = torch.randint(16, (8,))
    run = fit_model(Classifier(make_outputs), [(x, labels)] * 2)
    (result,) = run.run_test([(x, labels)])
    logits = load("export")(x)["logits"]
    assert abs(result["loss"] - F.cross_entropy(logits, labels)) <= tolerance
    assert not run.export.report["coverage"]["dropped_outputs"]
    (partition,) = run.manifest.partitions
    assert [spec.name for spec in (*partition.inputs, *partition.outputs)] == ["x", "logits"]


def make_two_output_net():
    def forward(self, x):
        hidden = self.body(x)
        return {"hidden": hidden, "logits": self.head(hidden)}

    return Lambda(forward, body=make_mlp(), head=make_mlp())


def test_outputs_argument_selects_the_exported_outputs():
    run = fit_model(make_two_output_net(), make_vector_batches(4, 4), export={"outputs": "hidden"})
    batches = make_vector_batches(4)
    (test_result,) = run.run_test(batches)
    loaded_result = load("export")(*batches[0])
    assert len(run.list_layers()) == 2
    assert loaded_result["logits"] is None
    assert run.export.report["coverage"]["dropped_outputs"] == {"net": ["logits"]}
    assert run.export.report["verdict"]["title"] == "Can ship if your metric holds"
    assert torch.equal(test_result["hidden"], loaded_result["hidden"])
    assert test_result["logits"].shape == (4, 16)


@pytest.mark.dry_run
def test_unknown_output_name_is_rejected_after_the_first_step():
    task = Task(make_two_output_net())
    with pytest.raises(LightningTRTError, match=r"\['logit'\].*\['hidden', 'logits'\]"):
        fit_model(task, make_vector_batches(*[4] * 9), export={"outputs": "logit"})
    assert task.trainer.global_step == 1
