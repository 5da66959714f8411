"""Exported files get the intended TensorRT-RTX kernels, and use only operators of TensorRT 10.3."""

import re

import onnx_ir as ir
import pytest
import torch
from torch import nn

from lightning_trt.artifact import nodes
from lightning_trt.lowering import apply_lowerings
from lightning_trt.report.explanation import explain_file
from lightning_trt.runtime.tensorrt import library
from tests.harness import compute_relative_error, fit_model, make_image_batches
from tests.models import Encoder, Lambda


def list_last_gemm_dtypes():
    """Return the input and output dtype of each GEMM kernel in the log of the last build."""
    pattern = r"LayerType: gemm, Inputs: (.*), Constants: .*, Outputs: (.*), TacticName"
    kernels = re.findall(pattern, library.load_library("tensorrt_rtx").layer_log)
    return [tuple(re.search(r"Datatype: (\w+)", text)[1] for text in kernel) for kernel in kernels]


@pytest.mark.rtx_compile
@pytest.mark.parametrize("shape", [(512,), (3, 512)], ids=["Gemm", "MatMul"])
def test_integer_sums_beyond_fp16_are_scaled_in_the_kernel(shape):
    net = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 16))
    net[0].weight.data.abs_()
    run = fit_model(net, [(x.abs(),) for (x,) in make_image_batches(4, 4, shape=shape)])
    assert list_last_gemm_dtypes() == [("Int8", "Half")] * 2
    assert not explain_file(run.export.onnx_path).patterns["half_sums"]
    assert [n.outputs[0].dtype.name for n in run.graph if n.op_type == "Relu"] == ["FLOAT16"]


def test_baseline_multiplies_in_fp16():
    run = fit_model(Encoder(1), [(torch.randint(50, (4, 8)),)] * 2)
    model = ir.load(run.export.onnx_path)
    apply_lowerings(model, ["float_all"])
    products = [node for node in model.graph if node.op_type in nodes.WEIGHTED_OPS]
    assert [node.outputs[0].dtype.name for node in products] == ["FLOAT16"] * 6
    assert sum(node.op_type == "Cast" for node in model.graph) <= 5


def assign_slice(self, y):
    y = y.clone()
    y[..., :2] = y[..., :2].sigmoid()
    return y


@pytest.mark.rtx_compile
@pytest.mark.parametrize(
    ("function", "op_type"),
    [
        (assign_slice, "ScatterND"),
        (lambda self, y: self.gru(y)[0], "GRU"),
        (lambda self, y: self.lstm(y)[0], "LSTM"),
        (lambda self, y: y ** torch.arange(1, 3).repeat(8), "Pow"),
        (lambda self, y: y + (y > 0).long() ** 3 + 2 ** (y > 1).long(), "Mod"),
        (lambda self, y: torch.einsum("...Ta,...Tb->...ab", y, y)[:, :5], "Einsum"),
        (lambda self, y: torch.einsum("...ij,jk", y, y[0].T @ y[0]), "Einsum"),
        (lambda self, y: torch.addmm(y[0, 0], y[:, 0], y[0].T @ y[0], alpha=0.5), "Gemm"),
    ],
)
def test_operator_is_exported_in_a_form_that_tensorrt_10_3_supports(function, op_type):
    layers = {
        "first": nn.Linear(16, 16),
        "gru": nn.GRU(16, 16, batch_first=True),
        "lstm": nn.LSTM(16, 16),
    }
    net = Lambda(lambda self, x: function(self, self.first(x)), **layers)
    batches = make_image_batches(4, 4, shape=(5, 16))
    run = fit_model(net, batches)
    assert run.op_counts[op_type]
    assert not run.manifest.fallback_modules
    assert not explain_file(run.export.onnx_path).errors
    assert compute_relative_error(run.run_test(batches), run.run_test(batches, "simulated")) < 0.01
