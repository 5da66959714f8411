"""The ONNX file matches the simulation layer by layer, and a corrupted layer is reported."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from lightning_trt import LightningTRTError
from lightning_trt.artifact import nodes
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.verify.divergence import compare_layers
from lightning_trt.verify.probes import evaluate_onnx
from tests import models
from tests.harness import ForwardTask, compute_relative_error, fit_model, make_image_batches


# Each FP16 operator before a quantizer changes about 1% of the quantized values, and an input with
# a shift has four such operators.
@pytest.mark.parametrize(
    ("float_dtype", "max_mismatch_fraction", "max_error"),
    [("float32", 1e-3, 3e-4), ("float16", 0.05, 0.01)],
)
@pytest.mark.parametrize("net_class", [models.SmallResNet, models.Yolo])
def test_quantized_values_match_the_simulation_in_each_layer(
    net_class, float_dtype, max_mismatch_fraction, max_error
):
    run = fit_model(net_class(), make_image_batches(*[8] * 30), export={"float_dtype": float_dtype})
    state = run.qat.controller.run_state.state
    call = Call.from_arguments("net", run.task.net, make_image_batches(8, seed=1)[0], {})
    model = ir.load(run.export.onnx_path)
    (partition,) = run.manifest.partitions
    errors = compare_layers(Modules(run.task), state, model, partition, call, evaluate_onnx)
    assert len(errors) >= 6
    assert max(error.max_difference for error in errors) <= 1
    assert max(error.mismatch_fraction for error in errors) <= max_mismatch_fraction
    assert errors[-1].relative_error < max_error


@pytest.mark.rtx_compile
def test_batch_norm_folding_preserves_quantized_weights_and_handles_dead_channels():
    net = nn.Sequential(models.make_conv_block(3, 8), nn.Conv2d(8, 4, 1))
    layer, norm = net[0][:2]
    with torch.no_grad():
        layer.weight[0] = 0
        norm.weight[1:5] = torch.tensor([0.0, -2.0, 1e-4, 1e-12])
    run = fit_model(net.requires_grad_(False).append(nn.PReLU()), make_image_batches(4, 4))
    run.assert_matches_simulation(make_image_batches(4))
    conv = next(node for node in run.graph if node.op_type == "Conv")
    actual, scales = map(nodes.get_constant, nodes.get_dequantizer(conv.inputs[1]).inputs[:2])
    expected = (layer.weight / layer.weight.abs().amax((1, 2, 3), True) * 127).round().numpy()
    assert np.array_equal(actual[5:], expected[5:])
    assert np.array_equal(actual[2], -expected[2])
    assert not actual[:2].any()
    assert scales.dtype == np.float16
    assert (scales > 0).all()


@pytest.mark.rtx_compile
@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_region_outside_the_fp16_range_stays_in_fp32(scale):
    def forward(self, x):
        return self.last(self.middle(self.extreme(self.first(x) * scale) / scale))

    names = ("first", "extreme", "middle", "last")
    layers = {name: nn.Conv2d(3, 3, 1, bias=False) for name in names}
    run = fit_model(models.Lambda(forward, **layers), make_image_batches(4, 4))
    run.assert_matches_simulation(make_image_batches(4))
    dtypes = {
        nodes.get_module_path(node.name): node.outputs[0].dtype.name
        for node in run.graph
        if node.op_type == "Conv"
    }
    assert (dtypes["net.extreme"], dtypes["net.last"]) == ("FLOAT", "FLOAT16")
    assert len(run.list_layers()) == 4


def test_large_offset_and_mask_constant_are_accurate_in_fp16():
    def forward(self, x, offset):
        scores = self.layer(x).masked_fill(x > 1, -1e9).softmax(-1)
        return self.out(scores) + offset

    net = models.Lambda(forward, layer=nn.Linear(16, 16), out=nn.Linear(16, 16))
    x = torch.randn(4, 16)
    x[0] = 2
    batches = [(x, torch.full((4, 1), 3000.0))]
    run = fit_model(net, batches * 2)
    (actual,) = run.run_test(batches)
    (simulated,) = run.run_test(batches, "simulated")
    assert compute_relative_error(actual - 3000, simulated - 3000) < 0.02
    assert [n.outputs[0].dtype.name for n in run.graph if n.op_type == "Softmax"] == ["FLOAT16"]


@pytest.mark.rtx_compile
def test_model_calibrated_on_zeros_compiles():
    batches = [(torch.zeros(2, 3, 8, 8),)] * 2
    run = fit_model(models.SmallResNet(), batches)
    assert run.run_test(batches)[0].isfinite().all()
    assert len(run.list_layers()) == 4


def corrupt_weight(onnx_path, layer_path, operand_index):
    """Negate a layer's quantized weight (`operand_index` 0), or multiply its scales (1) by 4."""
    model = ir.load(onnx_path)
    node = next(
        node
        for node in model.graph
        if node.op_type in nodes.WEIGHTED_OPS and node.name.startswith(layer_path)
    )
    value = nodes.get_dequantizer(node.inputs[1]).inputs[operand_index]
    value.const_value = ir.tensor(value.const_value.numpy() * np.int8([-1, 4][operand_index]))
    ir.save(model, onnx_path)


def test_engine_run_reports_the_corrupted_layer_and_a_new_export_repairs_it():
    run = fit_model(models.SmallResNet(), make_image_batches(*[4] * 20))
    for layer_path, operand_index in [("net.block.a.0", 0), ("net.block.b.0", 1), ("net.head", 1)]:
        corrupt_weight(run.export.onnx_path, layer_path, operand_index)
        with pytest.raises(LightningTRTError, match=f"first layer that diverges is `{layer_path}`"):
            run.run_test(make_image_batches(4))
        run.export.export(run.trainer, run.task)
        run.assert_matches_simulation(make_image_batches(4))


def test_corrupted_layer_is_reported_when_the_lightning_module_is_the_export_target():
    run = fit_model(ForwardTask(models.SmallResNet()), make_image_batches(*[4] * 20))
    corrupt_weight(run.export.onnx_path, "net.head", 0)
    with pytest.raises(LightningTRTError, match=r"first layer that diverges is `net\.head`"):
        run.run_test(make_image_batches(4))


@pytest.mark.rtx_compile
@pytest.mark.reference
def test_exported_files_contain_no_local_paths():
    run = fit_model(models.SmallResNet(), make_image_batches(2, 2))
    assert Path("export/model.reference.json").exists()
    for path in run.export.onnx_path.parent.iterdir():
        assert b"models.py" not in path.read_bytes()
        assert str(path.parent).encode() not in path.read_bytes()
