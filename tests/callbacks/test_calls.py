"""Call signatures, result structures, and code that an exporter could silently mistranslate."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError
from lightning_trt.artifact import nodes
from tests.harness import (
    Task,
    compute_relative_error,
    export_ranges,
    fit_model,
    make_image_batches,
    train_model,
)
from tests.models import Lambda, SmallResNet, make_conv_block

Pair = namedtuple("Pair", "first second")


@dataclass
class NestedResult:
    logits: torch.Tensor
    extras: dict
    label: str = "constant"


class NestedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair_layer = nn.Linear(16, 16)
        self.feature_layer = nn.Linear(16, 16)

    def forward(self, pair, features, unused=None, *, scale=1.0):
        logits = self.pair_layer(pair.first) * scale
        logits = logits + self.feature_layer(features["x"][0] - pair.second)
        distribution = SimpleNamespace(mean=logits, std=logits.abs())
        return NestedResult(
            logits, {"pair": Pair(logits.relu(), None), "distribution": distribution}
        )


class KeywordTask(Task):
    def call_net(self, batch):
        first, second, x, scale = batch
        features = {"x": [x], "labels": first.sum(1)}
        return self.net(Pair(first, second), features=features, unused=None, scale=scale)

    def compute_loss(self, batch):
        return self.call_net(batch).logits.square().mean()

    def test_step(self, batch):
        self.results.append(self.call_net(batch))


def make_pooled_net():
    return Lambda(lambda self, x: self.stem(x).mean((2, 3)), stem=make_conv_block(3, 16))


def test_nested_arguments_and_results_keep_their_structure():
    def make_batch(batch_size, scale=2.0):
        return *torch.randn(3, batch_size, 16), scale

    run = fit_model(KeywordTask(NestedNet()), [make_batch(4)] * 3)
    first, second, x, _ = batch = make_batch(3)
    (result,) = run.assert_matches_simulation([batch])
    assert type(result) is NestedResult and type(result.extras["pair"]) is Pair
    assert result.extras["distribution"].mean.shape == (3, 16)
    input_names = [spec.name for spec in run.manifest.partitions[0].inputs]
    assert input_names == ["pair_first", "pair_second", "features_x_0"]
    features = {"x": [x], "labels": first.sum(1)}
    loaded_result = lightning_trt.load("export")((first, second), features, scale=2.0)
    assert torch.equal(loaded_result["logits"], result.logits)

    # Each value of a constant argument gets its own partition.
    run.assert_matches_simulation([make_batch(3, scale=-3.0), make_batch(3)])
    assert [partition.name for partition in run.manifest.partitions] == ["model", "model-2"]


@pytest.mark.parametrize(
    "call_style", ["self(x)", "self.forward(x)", "self.net(x)", "self.net.forward(x)"]
)
def test_called_module_is_export_target(call_style, capsys):
    calls_child = "net" in call_style

    class CallStyleTask(Task):
        def forward(self, x):
            return self.net(x)

        def call_target(self, x):
            target = self.net if calls_child else self
            return target.forward(x) if "forward" in call_style else target(x)

        def compute_loss(self, batch):
            return self.call_target(*batch).square().mean()

        def test_step(self, batch):
            self.results.append(self.call_target(*batch))

    run = fit_model(CallStyleTask(make_conv_block(3, 8)), make_image_batches(2, 2))
    run.assert_matches_simulation(make_image_batches(2))
    assert run.manifest.partitions[0].module == ("net" if calls_child else "")
    assert ("own `forward` is not part" in capsys.readouterr().out) == calls_child


@pytest.mark.rtx_compile
def test_image_size_becomes_dynamic_when_it_varies(capsys):
    run = fit_model(SmallResNet(), make_image_batches(4, 4))
    assert run.manifest.partitions[0].inputs[0].profile_text == "[1..4, 3, 16, 16]"
    larger_batches = make_image_batches(6, shape=(3, 24, 20))
    smaller_batches = make_image_batches(1, shape=(3, 8, 8))
    run.assert_matches_simulation(make_image_batches(4) + larger_batches + smaller_batches)
    (partition,) = run.manifest.partitions
    assert partition.inputs[0].profile_text == "[1..6, 3, 1..24, 1..20]"
    assert "rebuilt" in capsys.readouterr().out


def test_shapes_argument_sets_profile_and_rejects_unknown_input():
    profile = [(1, 3, 8, 8), (2, 3, 16, 16), (64, 3, 32, 32)]
    batches = make_image_batches(4, 4)
    run = fit_model(SmallResNet(), batches, export={"shapes": {"x": profile}})
    (spec,) = run.manifest.partitions[0].inputs
    assert [spec.min, spec.opt, spec.max] == profile
    assert lightning_trt.load("export")(torch.randn(64, 3, 32, 9)).shape == (64, 16)
    with pytest.raises(LightningTRTError, match=r"names \['image'\], but the inputs are \['x'\]"):
        fit_model(SmallResNet(), batches, export={"shapes": {"image": profile}})


@pytest.mark.parametrize(
    "condition",
    [lambda x: x.shape[-1] % 2 == 0, lambda x: x.shape[-1] > 10, lambda x: x.shape[0] == 1],
    ids=["even width", "large width", "batch of one"],
)
def test_shape_dependent_branch_is_correct_on_both_sides(condition):
    def forward(self, x):
        return self.layer(x) if condition(x) else -self.layer(x)

    batches = [
        *make_image_batches(3, shape=(3, 8, 12)),
        *make_image_batches(3, shape=(3, 8, 9)),
        *make_image_batches(1, shape=(3, 8, 12)),
    ]
    run = fit_model(Lambda(forward, layer=make_conv_block(3, 8)), batches)
    outputs = run.assert_matches_simulation(batches)
    loaded = lightning_trt.load("export")
    for batch, output in zip(batches, outputs, strict=True):
        assert torch.equal(loaded(*batch), output)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_len_keeps_batch_dimension_dynamic(batch_size):
    def forward(self, x):  # As in pytorch-forecasting's N-HiTS.
        return self.layer(F.max_pool2d(x, 2).transpose(1, 2).reshape(len(x), -1))

    batches = make_image_batches(batch_size, batch_size, shape=(3, 8, 8))
    run = fit_model(Lambda(forward, layer=nn.Linear(48, 16)), batches)
    run.assert_matches_simulation(make_image_batches(1, 5, shape=(3, 8, 8)))
    (partition,) = run.manifest.partitions
    assert partition.module == "net" and not partition.conditions


def test_shared_head_has_one_amax():
    def forward(self, x):
        return [self.head(x), self.head(10 * F.avg_pool2d(x, 2))]

    net = Lambda(forward, head=make_conv_block(3, 8))
    run = fit_model(net, make_image_batches(4, 4, 4), qat={"calibration": "max"})
    run.assert_matches_simulation(make_image_batches(2))
    ranges = export_ranges(run.qat)
    assert list(ranges) == ["net.head.0"] and ranges["net.head.0"] > 12
    assert run.list_layers() == ["net.head.0"] * 2


def test_module_called_twice_per_step_is_one_partition():
    class SiameseTask(Task):
        def compute_loss(self, batch):
            return (self.net(batch[0]) - self.net(batch[0].flip(3)[:2]).mean(0)).square().mean()

    run = fit_model(SiameseTask(make_pooled_net()), make_image_batches(4, 4))
    run.assert_matches_simulation(make_image_batches(4, 2))
    assert len(run.manifest.partitions) == 1


@pytest.mark.rtx_compile
def test_convolution_variants_and_tied_or_parametrized_weights_are_quantized(capsys):
    def forward(self, x):
        x = self.conv3d(x[:, None]).flatten(1, 2)
        x = self.conv1d(self.grouped(self.reflected(x)).flatten(2)).transpose(1, 2)
        return F.linear(self.tied(self.normed(x).relu()) @ self.matrix, weight=self.tied.weight)

    net = Lambda(
        forward,
        conv3d=nn.Conv3d(1, 4, 3, padding=1),
        reflected=nn.Conv2d(12, 8, 3, padding=1, padding_mode="reflect"),
        grouped=nn.ConvTranspose2d(8, 12, 2, groups=2),
        conv1d=nn.utils.parametrizations.spectral_norm(nn.Conv1d(12, 16, 3, padding="same")),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        tied=nn.Linear(16, 16),
        matrix=nn.Parameter(torch.randn(16, 16) / 4),
    )
    run = fit_model(net, make_image_batches(4, 4, 4, shape=(3, 6, 6)))
    run.assert_matches_simulation(make_image_batches(4, 1, shape=(3, 6, 6)))
    assert run.list_layers(int8=False) == ["net.grouped"] and len(run.list_layers()) == 7
    assert "net.grouped (TensorRT has no INT8 kernel for a grouped" in capsys.readouterr().out
    weights = [nodes.get_stored_tensor(x.inputs[1]) for x in run.graph if x.op_type == "MatMul"]
    assert len(weights) == 4 and len(set(map(id, weights))) == 3


@pytest.mark.rtx_compile
def test_cross_attention_projections_are_quantized():
    attention = nn.MultiheadAttention(32, 2, batch_first=True)
    net = Lambda(lambda self, x, memory: self.attention(x, memory, memory), attention=attention)
    batches = [(torch.randn(size, 5, 32), torch.randn(size, 7, 32)) for size in (4, 4, 1)]
    run = fit_model(net, batches)
    run.assert_matches_simulation(batches)
    assert run.list_layers() == ["net.attention"] * 3


def forward_with_running_mean(self, x):
    self.mean = (getattr(self, "mean", 0) + x.mean().detach()) / 2
    return self.layer(x - 1e-6 * self.mean)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: (self.layer(x), x.shape[0]), "returns a Python number"),
        (forward_with_running_mean, "keeps state in `mean`"),
        (lambda self, x: self.layer(x) + 1e-6 * torch.randn(1), "random numbers"),
        (lambda self, x: self.layer(x).add(1).lgamma(), "lgamma"),
    ],
    ids=["number", "state", "random", "operator"],
)
def test_unexportable_forward_falls_back_to_pytorch(forward, reason):
    run = fit_model(Lambda(forward, layer=make_conv_block(3, 4)), make_image_batches(4, 4))
    run.assert_matches_simulation(make_image_batches(3))
    assert [partition.module for partition in run.manifest.partitions] == ["net.layer"]
    assert reason in run.manifest.fallback_modules["net"]


def test_rtx_backend_partitions_at_operator_of_standard_tensorrt():
    net = Lambda(lambda self, x: self.layer(x)[x[:, 0, 0, 0] > -9], layer=make_conv_block(3, 4))
    run = fit_model(net, make_image_batches(4, 4), export={"backend": "tensorrt_rtx"})
    assert [partition.module for partition in run.manifest.partitions] == ["net.layer"]
    assert "NonZero at 'net', which standard TensorRT has" in run.manifest.fallback_modules["net"]


@pytest.mark.dry_run
def test_in_place_change_of_input_is_applied_once():
    def forward(self, x):
        x *= 3
        return self.layer(x)

    net = Lambda(forward, layer=make_conv_block(3, 4))
    run = fit_model(net, make_image_batches(4, 4), qat={"calibration": "max"})
    assert 9 < export_ranges(run.qat)["net.layer.0"] < 15
    engine_outputs = run.run_test(make_image_batches(3))
    simulated_outputs = run.run_test(make_image_batches(3), "simulated")
    assert compute_relative_error(engine_outputs, simulated_outputs) < 0.01


@pytest.mark.dry_run
def test_unexportable_model_stops_training_early():
    def forward(self, x):
        y = F.conv2d(x, self.weight)
        return y if y.sum() > 0 else -y

    task = Task(Lambda(forward, weight=nn.Parameter(torch.randn(8, 3, 1, 1))))
    with pytest.raises(LightningTRTError, match=r"`net` at `return y if y.sum\(\) > 0"):
        fit_model(task, make_image_batches(*[2] * 50))
    assert task.trainer.global_step <= 2


def test_step_that_bypasses_engine_raises():
    class BypassingTask(Task):
        def test_step(self, batch):
            self.net.stem(*batch)

    run = fit_model(BypassingTask(make_pooled_net()), make_image_batches(2, 2))
    with pytest.raises(LightningTRTError, match="never called `net`"):
        run.run_test(make_image_batches(2))


def test_several_networks_require_module_argument():
    class DistillationTask(Task):
        def __init__(self):
            super().__init__(make_conv_block(3, 8))
            self.teacher = make_conv_block(3, 8).requires_grad_(False)

        def compute_loss(self, batch):
            return F.mse_loss(self.net(*batch), self.teacher(*batch))

    batches = make_image_batches(2, 2)
    with pytest.raises(LightningTRTError, match=r"\['net', 'teacher'\].*module='net'"):
        fit_model(DistillationTask(), batches)
    run = train_model(DistillationTask(), batches, module="net")
    assert list(export_ranges(run.qat)) == ["net.0"]
    run = fit_model(DistillationTask(), batches, qat={"module": ["net", "teacher"]})
    assert sorted(run.list_layers()) == ["net.0", "teacher.0"]


@pytest.mark.parametrize(
    ("make_net", "options", "message"),
    [
        (SmallResNet, {"exclude": "net.stme"}, r"'net.stme'.*Did you mean one of \['net.stem'"),
        (SmallResNet, {"module": "block"}, r"Did you mean one of \['net.block'\]"),
        (SmallResNet, {"exclude": "*"}, "Nothing in `net` can be quantized"),
        (lambda: nn.BatchNorm2d(3), {}, "nothing to deploy"),
    ],
)
def test_invalid_layer_selection_raises(make_net, options, message):
    with pytest.raises(LightningTRTError, match=message):
        fit_model(make_net(), make_image_batches(2, 2), qat=options)


def test_batch_of_one_loads_despite_separate_code_path():
    def forward(self, x):
        features = self.stem(x).mean((2, 3), keepdim=True).squeeze()
        return self.head(features) if len(features.shape) == 2 else self.head(features)[None]

    net = Lambda(forward, stem=make_conv_block(3, 16), head=nn.Linear(16, 16))
    fit_model(net, make_image_batches(4, 4))
    loaded = lightning_trt.load("export")
    ((x,),) = make_image_batches(4)
    assert compute_relative_error(loaded(x[:1]), loaded(x)[:1]) < 0.01


@pytest.mark.rtx_compile
def test_empty_feature_dimension_and_empty_batch_need_no_fallback():
    """pytorch-forecasting passes the first for absent covariates, and detectors the second."""

    def forward(self, x, covariates):
        return self.layer(torch.cat([x, covariates], 1))

    net = Lambda(forward, layer=nn.Linear(16, 16))
    batches = [(torch.randn(size, 16), torch.zeros(size, 0)) for size in (4, 4, 0)]
    run = fit_model(net, batches[:2])
    assert [len(output) for output in run.assert_matches_simulation(batches)] == [4, 4, 0]
    assert not run.manifest.fallback_modules


@pytest.mark.parametrize("batch_size", [4, 32])
def test_torch_kernel_selection_adds_no_shape_condition(batch_size):
    blocks = make_conv_block(3, 8, 1), make_conv_block(8, 8, groups=8)
    net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    (partition,) = fit_model(net, make_image_batches(batch_size, batch_size)).manifest.partitions
    assert not partition.conditions
