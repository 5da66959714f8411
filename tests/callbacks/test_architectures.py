"""Complete architectures, from `fit` to a tested engine. TensorRT-RTX compiles each export."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from transformers import DistilBertConfig, DistilBertForSequenceClassification

import lightning_trt
from lightning_trt.artifact import nodes
from lightning_trt.build.tensorrt import builder
from lightning_trt.runtime.tensorrt import library
from tests import models
from tests.harness import (
    Task,
    count_quantized_add_inputs,
    export_ranges,
    fit_model,
    get_scale,
    make_image_batches,
)

pytestmark = pytest.mark.rtx_compile

TEST_BATCH_SIZES = (4, 3, 1)


def list_conv_precisions(run):
    """Return the precision that TensorRT-RTX gives each Conv node, without float lowerings."""
    plan = builder.compile_partition(
        library.load_library("tensorrt_rtx"),
        run.export.onnx_path,
        run.manifest.partitions[0],
        capability=builder.DEFAULT_CAPABILITY,
        lowerings=["split_scales"],
    )
    kernels = [layer for layer in plan.layers if layer.type in ("correlation", "gemm")]
    precisions = {name: kernel.precision for kernel in kernels for name in kernel.nodes}
    return [precisions[node.name] for node in run.graph if node.op_type == "Conv"]


def test_resnet18_compiles_to_int8_at_quarter_size():
    net = torchvision.models.resnet18()
    shape = (3, 64, 64)
    run = fit_model(net, make_image_batches(4, 4, 4, shape=shape), export={"baseline": True})
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES, shape=shape), deep=True)
    assert list_conv_precisions(run) == ["int8"] * 20
    assert count_quantized_add_inputs(run.graph) == [1] * 8
    assert run.op_counts["BatchNormalization"] == 0 and run.op_counts["Cast"] == 2
    float_weight_bytes = sum(weight.nbytes for weight in net.parameters() if weight.ndim > 1)
    assert run.export.onnx_path.stat().st_size <= 0.27 * float_weight_bytes
    (partition,) = run.export.report["parts"]
    baseline_bytes = partition["baseline"]["engine_bytes"]["weights"]
    assert partition["engine"]["engine_bytes"]["weights"] <= 0.55 * baseline_bytes


def test_mobilenet_v2_compiles_to_int8():
    # The first three stages have every kind of block: (expansion, channels, blocks, stride).
    stages = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    net = torchvision.models.mobilenet_v2(num_classes=16, inverted_residual_setting=stages)
    shape = (3, 32, 32)
    batches = make_image_batches(4, 4, 4, shape=shape)
    # With the initial BatchNorm statistics, the output would hardly depend on the input.
    torch.optim.swa_utils.update_bn(batches, net)
    run = fit_model(net, batches)
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES, shape=shape), deep=True)
    assert list_conv_precisions(run) == ["int8"] * 16
    assert count_quantized_add_inputs(run.graph) == [1] * 2


def test_unet_keeps_excluded_first_and_last_layers_in_float():
    exclude = ["net.first", "last"]
    run = fit_model(models.UNet(), make_image_batches(4, 4, 4), qat={"exclude": exclude})
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES))
    assert run.list_layers(int8=False) == ["net.first", "net.last"]
    assert len(run.list_layers()) == 5
    nodes_by_type = {node.op_type: node for node in run.graph}
    weight_dequantizer = nodes.get_dequantizer(nodes_by_type["ConvTranspose"].inputs[1])
    assert nodes.get_constant(weight_dequantizer.inputs[1]).shape == ()
    assert nodes.get_dequantizer(nodes_by_type["Resize"].inputs[0]) is not None
    concat_amax = {get_scale(value) * 127 for value in nodes_by_type["Concat"].inputs}
    assert concat_amax == {export_ranges(run.qat)["net.middle.0"]}


def test_efficientnet_folds_same_padding_and_compiles_to_int8():
    net = timm.create_model("test_efficientnet", num_classes=16, pad_type="same")
    assert type(net.conv_stem).__name__ == "Conv2dSame"
    shape = (3, 64, 64)
    batches = make_image_batches(16, 16, 16, shape=shape)
    torch.optim.swa_utils.update_bn(batches, net)
    run = fit_model(net, batches, qat={"sensitivity": False})
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES, shape=shape), deep=True)
    assert run.list_layers(int8=False) == []
    assert set(list_conv_precisions(run)) == {"int8"}
    assert run.op_counts["Pad"] == 0


@pytest.mark.parametrize("exclude", [None, "net.head.1"])
def test_se_resnet_folds_batch_norms_after_layers(exclude):
    run = fit_model(models.SEResNet(), make_image_batches(8, 8, 8), qat={"exclude": exclude})
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES))
    assert run.list_layers(int8=False) == (["net.embed"] if exclude else [])
    assert run.op_counts["BatchNormalization"] == 2  # Those that precede a convolution.
    for node in run.graph:
        if node.op_type == "PRelu":
            assert node.inputs[0].producer().op_type == "Conv"


def test_yolo_keeps_silu_fusable_and_shares_concat_scales():
    shape = (3, 32, 32)
    run = fit_model(models.Yolo(), make_image_batches(4, 4, 4, shape=shape))
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES, shape=shape))
    assert set(list_conv_precisions(run)) == {"int8"}
    for node in run.graph:
        if node.op_type == "Sigmoid":
            assert node.inputs[0].producer().op_type == "Conv"
            assert [consumer.op_type for consumer in node.successors()] == ["Mul"]
        if node.op_type == "Concat":
            output_scales = {
                float(nodes.get_constant(consumer.inputs[1]))
                for consumer in node.successors()
                if consumer.op_type == nodes.Q
            }
            assert len(output_scales) == 1 and set(map(get_scale, node.inputs)) == output_scales


def test_transformer_encoder_accepts_integer_and_boolean_inputs():
    def make_batch(batch_size, length):
        padding = torch.arange(length).expand(batch_size, -1) > length - 3
        return torch.randint(50, (batch_size, length)), padding

    run = fit_model(models.Encoder(), [make_batch(4, 8), make_batch(4, 12), make_batch(4, 10)])
    run.assert_matches_simulation([make_batch(4, 9), make_batch(1, 12), make_batch(3, 20)])
    assert len(run.list_layers()) == 8 and run.list_layers(int8=False) == []
    attention_matmuls = [
        node
        for node in run.graph
        if node.op_type == "MatMul" and nodes.get_stored_tensor(node.inputs[1]) is None
    ]
    assert len(attention_matmuls) == 4
    for node in attention_matmuls:
        assert all(x.dtype.name == "FLOAT16" and nodes.get_dequantizer(x) for x in node.inputs)
    assert not any(count_quantized_add_inputs(run.graph))
    inputs = [(spec.dtype, spec.max) for spec in run.manifest.partitions[0].inputs]
    assert inputs == [("int64", (4, 20)), ("bool", (4, 20))]


class TextClassificationTask(Task):
    def forward(self, **inputs):
        return self.net(**inputs)

    def compute_loss(self, batch):
        return self(**batch).loss

    def test_step(self, batch):
        self.results.append(self(**batch))


def test_hugging_face_classifier_computes_loss_from_engine_logits():
    def make_batch(batch_size, length):
        return {
            "input_ids": torch.randint(50, (batch_size, length)),
            "attention_mask": (torch.arange(length) < length - 2).long().expand(batch_size, -1),
            "labels": torch.randint(2, (batch_size,)),
        }

    config = DistilBertConfig(vocab_size=50, dim=32, n_layers=1, n_heads=2, hidden_dim=64)
    task = TextClassificationTask(DistilBertForSequenceClassification(config))
    run = fit_model(task, [make_batch(4, 8), make_batch(4, 11)] * 2)
    output, _ = run.assert_matches_simulation([make_batch(4, 9), make_batch(1, 11)])
    assert output.loss.ndim == 0 and output["logits"].shape == (4, 2)
    (partition,) = run.manifest.partitions
    assert partition.inputs[0].dims == partition.inputs[1].dims and len(partition.outputs) == 1

    batch = make_batch(3, 7)
    (output,) = run.run_test([batch])
    labels = batch.pop("labels")
    logits = lightning_trt.load("export")(**batch)["logits"]
    assert output.loss == nn.functional.cross_entropy(logits, labels)


def test_data_dependent_branch_is_correct_on_both_sides():
    batches = [(x + shift,) for shift in (1, -1) for (x,) in make_image_batches(4, 4)]
    run = fit_model(models.BranchingNet(), batches * 4)
    outputs = run.assert_matches_simulation(batches)
    assert outputs[0].min() >= 0 and outputs[-1].max() <= 0
    reason = run.manifest.fallback_modules["net"]
    assert "depends on the values" in reason and "x.mean() > 0" in reason
    branch_layers = ["net.bright.a.0", "net.bright.b.0", "net.dark.a.0", "net.dark.b.0"]
    assert sorted(run.list_layers()) == [*branch_layers, "net.stem.0"]


def test_max_pool_and_concat_inputs_are_quantized():
    run = fit_model(models.Inception(), make_image_batches(4, 4, 4))
    run.assert_matches_simulation(make_image_batches(*TEST_BATCH_SIZES))
    commuting_nodes = [node for node in run.graph if node.op_type in ("MaxPool", "Concat")]
    assert len(commuting_nodes) == 3
    assert all(nodes.get_dequantizer(value) for node in commuting_nodes for value in node.inputs)
