"""The cost model against compiled plans and exported graphs, and coupled float fallback."""

import pytest
import torch
from torch import nn

from lightning_trt.artifact import nodes
from lightning_trt.build import traffic
from lightning_trt.calibration.calibrator import Calibrator
from lightning_trt.calibration.cost_model import CostModel, trace_flows
from lightning_trt.calibration.folding import is_foldable
from lightning_trt.calibration.kernels import partition_kernels
from lightning_trt.planning.coupling import group_float_points
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.formats import INT8
from lightning_trt.quant.observer import Observer
from tests.export.test_attention import Block, make_batches
from tests.harness import calibrate_model, export_ranges, fit_model, make_image_batches
from tests.models import Lambda, make_conv_block


@pytest.fixture(scope="module")
def block_run():
    """A calibrated transformer block."""
    torch.manual_seed(0)
    return calibrate_model(Block(), make_batches())


def trace_run(run):
    controller = run.qat.controller
    return trace_flows(controller.modules, controller.samples.training_calls)


def make_cost_model(run):
    return CostModel(run.qat.controller.run_state.state, trace_run(run))


def make_inverted_residual():
    body = nn.Sequential(
        nn.Conv2d(32, 96, 1),
        nn.ReLU6(),
        nn.Conv2d(96, 96, 3, padding=1, groups=96),
        nn.ReLU6(),
        nn.Conv2d(96, 32, 1),
    )
    block = Lambda(lambda self, x: x + self.body(x), body=body)
    return nn.Sequential(make_conv_block(3, 32), nn.ReLU(), block, nn.Conv2d(32, 16, 16))


@pytest.mark.parametrize("architecture", ["convolutional", "transformer"])
def test_estimated_traffic_is_near_that_of_compiled_plan(architecture):
    if architecture == "convolutional":
        run = fit_model(make_inverted_residual(), make_image_batches(32, 32))
    else:
        net = nn.Sequential(Block(), Block(head_size=32))
        run = fit_model(net, [(torch.randn(32, 32, 64),)] * 2)
    layers = traffic.compile_pinned_layers(run.export.onnx_path, run.manifest.partitions[0])
    estimated_bytes = make_cost_model(run).estimate_rtx_traffic()
    assert estimated_bytes == pytest.approx(traffic.sum_traffic_bytes(layers), rel=0.15)


def test_only_unfoldable_transforms_add_latency(block_run):
    estimate_slowdown = make_cost_model(block_run).estimate_slowdown
    smoothed = ActivationQuantizer(INT8, Observer("cpu"), torch.tensor(0.1), torch.ones(64))
    projections = "net.query", "net.key", "net.value"
    assert estimate_slowdown(dict.fromkeys(projections, smoothed)) == pytest.approx(0)
    assert estimate_slowdown({"net.mlp.2": smoothed}) > 0.01
    # One float projection splits the fused QKV product.
    assert estimate_slowdown({"net.value": None}) > estimate_slowdown(dict.fromkeys(projections))


@pytest.mark.parametrize(("activation_class", "should_fold"), [(nn.ReLU, True), (nn.SiLU, False)])
def test_predicted_folding_matches_exported_graph(activation_class, should_fold):
    net = nn.Sequential(nn.Conv2d(16, 16, 1), activation_class(), nn.Conv2d(16, 16, 1))
    with torch.no_grad():
        net[0].weight[0] *= 100
        net[2].weight[:, 0] /= 100
    run = calibrate_model(net, make_image_batches(16, 16, shape=(16, 32, 32)), sensitivity=False)
    run.assert_matches_simulation(make_image_batches(4, shape=(16, 32, 32)))
    assert "factors" in export_ranges(run.qat)["net.2"]
    state = run.qat.controller.run_state.state
    (value,) = partition_kernels(trace_run(run)[0][0])[1].outputs
    assert is_foldable(value, state.get_input_quantizer(state.plan.points[1])) == should_fold
    last_conv = [node for node in run.graph if node.op_type == "Conv"][-1]
    producer = nodes.get_producer(last_conv.inputs[0], through=(nodes.Q, nodes.DQ, "Relu"))
    assert (producer.op_type == "Conv") == should_fold


def test_points_of_one_kernel_fall_back_to_float_together(block_run):
    controller = block_run.qat.controller
    calls = controller.samples.training_calls[:1]
    state = Calibrator(controller.modules).create_state(("net",), calls, [])
    groups = group_float_points(state.plan.points, trace_run(block_run)[0][0].ops)
    attention_operands = [f"net:attention0.{index}" for index in range(4)]
    assert [[point.name for point in group] for group in groups] == [
        ["net.query", "net.key", "net.value"],
        attention_operands,
        ["net.out", *attention_operands],
        ["net.mlp.0"],
        ["net.mlp.2", "net.mlp.0"],
    ]


def test_excluding_second_mlp_layer_excludes_first():
    run = calibrate_model(Block(), make_batches(), exclude=["net.mlp.2"])
    assert "second is float" in export_ranges(run.qat)["net.mlp.0"]["float"]


@pytest.mark.parametrize(("stride", "is_float"), [(4, True), (2, False)])
def test_patch_embedding_is_float_and_overlapping_stem_is_not(stride, is_float):
    net = nn.Sequential(nn.Conv2d(3, 128, 4, stride), nn.ReLU(), make_conv_block(128, 128))
    run = calibrate_model(net, make_image_batches(4, 4), sensitivity=False)
    assert ("patch embedding" in str(export_ranges(run.qat)["net.0"])) == is_float
