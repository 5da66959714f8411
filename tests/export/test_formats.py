"""FP8 and weight-only formats, from training to the compiled engine."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.artifact import checker, minimal_models, nodes, targets
from lightning_trt.build.tensorrt.backend import TensorRTBackend
from lightning_trt.build.tensorrt.record import EngineTarget
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.cli import main
from lightning_trt.quant.arithmetic import quantize_weight
from lightning_trt.quant.formats import FORMATS, FP8, INT4, SCHEMES
from lightning_trt.verify.divergence import compare_layers
from lightning_trt.verify.probes import evaluate_onnx
from tests.harness import (
    Task,
    calibrate_model,
    export_ranges,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
    measure_quantization_error,
)
from tests.models import Lambda, SEBlock, SmallResNet, make_conv_block
from tests.stages import enable_stages

NON_DEFAULT_FORMATS = ("fp8", "int8-weights", "int4-weights")


def make_mlp():
    def forward(self, x):
        hidden = self.up(self.norm(x)).relu()
        return x + (hidden @ self.down).clamp(0, 6) @ self.last.weight.T

    down = nn.Parameter(torch.randn(192, 128) / 8)
    layers = {"norm": nn.LayerNorm(128), "up": nn.Linear(128, 192), "last": nn.Linear(128, 128)}
    return Lambda(forward, down=down, **layers)


def make_token_batches(*batch_sizes, seed=0):
    return make_image_batches(*batch_sizes, shape=(12, 128), seed=seed)


def get_report_column(run, key):
    """Return the report's `key` of each weighted layer, by layer name."""
    return {row["name"]: row[key] for row in run.export.report["layers"] if row["weighted"]}


def evaluate_with_onnx_reference(path, samples):
    evaluator = ReferenceEvaluator(str(path))
    for sample in samples:
        yield dict(zip(evaluator.output_names, evaluator.run(None, dict(sample)), strict=True))


def set_compute_capability(monkeypatch, capability):
    target = EngineTarget("TensorRT-RTX 1.7", f"GPU (SM {capability})")
    monkeypatch.setattr(TensorRTBackend, "_get_target", lambda self, device: target)


def test_fp8_rounding_matches_torch_float8():
    x = torch.cat([torch.randn(4000) * torch.logspace(-4, 3, 4000), torch.arange(0, 512.0, 0.5)])
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(FP8.quantize_values(x, torch.tensor(1.0)), expected)


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_rounding_deltas_reconstruct_any_quantized_weight(format):
    base, expected = (quantize_weight(torch.randn(8, 64), 0, format)[0] for _ in range(2))
    assert torch.equal(format.apply_deltas(base, format.compute_deltas(base, expected)), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_int4_has_one_scale_per_block(axis):
    weight = torch.randn(4, 128) * torch.tensor([1.0, 100.0]).repeat_interleave(64)
    quantized, scale = (
        x.T if axis else x for x in quantize_weight(weight.T if axis else weight, axis, INT4)
    )
    assert (quantized.min(), quantized.max()) == (-8, 7)
    assert (scale[:, 0] * 20 < scale[:, 64]).all()
    assert ((quantized * scale - weight).abs() <= scale / 2 * 1.001).all()


@pytest.mark.parametrize("formats", NON_DEFAULT_FORMATS)
def test_format_is_preserved_by_compilation_and_checkpoint(formats, capsys):
    batches = make_token_batches(*[4] * 20)
    test_batches = make_token_batches(3, seed=1)
    with enable_stages("rtx_compile"):
        run = fit_model(make_mlp(), batches, qat={"formats": formats}, export={"baseline": True})
        (expected,) = run.assert_matches_simulation(test_batches)
    assert list(get_report_column(run, "precision").values()) == [formats] * 3
    assert list(get_report_column(run, "planned").values()) == [formats] * 3
    assert run.export.report["precision"] == formats

    run.trainer.save_checkpoint("qat.ckpt", weights_only=True)
    task = Task(make_mlp())
    trainer = make_trainer(QATCallback(), TRTExportCallback("export", baseline=False))
    trainer.test(task, make_loader(test_batches), ckpt_path="qat.ckpt", verbose=False)
    assert torch.equal(task.results[0], expected)

    capsys.readouterr()
    assert main(["inspect", "export"]) == 0
    dtype_name = formats.removesuffix("-weights").upper()
    assert f"3 of 3 weighted operators in {dtype_name}" in capsys.readouterr().out


@pytest.mark.parametrize("formats", ["int8", *NON_DEFAULT_FORMATS])
def test_two_onnx_evaluators_match_the_simulation_in_each_layer(formats):
    export_options = {"float_dtype": "float32"}
    run = calibrate_model(make_mlp(), make_token_batches(16, 16), export_options, formats=formats)
    run.run_test(make_token_batches(4))
    state = run.qat.controller.run_state.state
    call = Call.from_arguments("net", run.task.net, make_token_batches(4)[0], {})
    (partition,) = run.manifest.partitions
    for evaluator in (evaluate_onnx, evaluate_with_onnx_reference):
        model = ir.load(run.export.onnx_path)
        errors = compare_layers(Modules(run.task), state, model, partition, call, evaluator)
        assert len(errors) == (1 if "weights" in formats else 4)
        assert max(error.mismatch_fraction for error in errors) < 2e-3, evaluator.__name__
        assert errors[-1].relative_error < 1e-4


@pytest.mark.parametrize("formats", NON_DEFAULT_FORMATS)
def test_ranges_file_stores_formats_and_rounding(formats):
    run = calibrate_model(make_mlp(), make_token_batches(16, 16), formats=formats)
    batches = make_token_batches(4)
    (expected,) = run.run_test(batches, "simulated")
    run.qat.save_ranges("saved.json")
    assert len(json.loads(Path("saved.json").read_text())["rounding"]) == 3
    trainer = make_trainer(QATCallback(ranges="saved.json"))
    trainer.test(run.task, make_loader(batches), verbose=False)
    assert torch.equal(run.task.results[-1], expected)


def test_gptq_has_lower_error_than_nearest_rounding_on_correlated_inputs():
    mixing_matrix = torch.randn(8, 128)
    batches = [(x @ mixing_matrix,) for (x,) in make_image_batches(32, 32, 32, shape=(12, 8))]
    run = calibrate_model(nn.Sequential(nn.Linear(128, 64)), batches[:2], formats="int4-weights")
    gptq_error = measure_quantization_error(run, batches[2:])
    run.qat.controller.run_state.state.weight_quantizers["net.0"].rounding_deltas = None
    assert gptq_error < 0.6 * measure_quantization_error(run, batches[2:])


@pytest.mark.rtx_compile
def test_wildcards_mix_formats_and_layer_without_a_kernel_uses_the_fallback():
    net = nn.Sequential(
        make_conv_block(3, 32, 7),
        make_conv_block(32, 32),
        make_conv_block(32, 32, groups=32),
        make_conv_block(32, 16, 1),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(256, 48),
        nn.Linear(48, 16),
    )
    formats = {"*": "fp8", "3": "int8", "net.[67]": "int4-weights"}
    run = calibrate_model(net, make_image_batches(16, 16), formats=formats, sensitivity=False)
    run.assert_matches_simulation(make_image_batches(4), deep=True)
    expected = ["float", "fp8", "float", "int8", "int4-weights", "int8-weights"]
    assert list(get_report_column(run, "planned").values()) == expected
    reasons = get_report_column(run, "reason")
    assert "no fast kernel" in reasons["net.0.0"]
    assert "blocks of 64" in reasons["net.7"]
    requirements = run.manifest.partitions[0].requirements
    assert [requirement.format for requirement in requirements] == ["int8+fp8", "fp8", "int4"]


@pytest.mark.rtx_compile
@pytest.mark.parametrize("formats", ["fp8", "int4-weights"])
def test_quantize_applies_the_format_to_a_convolutional_network(formats):
    batches = make_image_batches(16, 16)
    report = lightning_trt.quantize(SmallResNet(32), batches, "export", formats=formats)
    assert report["precision"] == formats.replace("int4", "int8")
    assert 0 < report["closeness"]["float"]["relative_error"] < 0.1


@pytest.mark.rtx_compile
def test_pointwise_convolution_compiles_with_int4_weights():
    net = nn.Sequential(
        nn.Conv2d(128, 192, 1, stride=(2, 1), padding=(1, 2), bias=False),
        nn.BatchNorm2d(192),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Conv1d(192, 24, 1),
    )
    batches = make_image_batches(16, 16, 4, shape=(128, 5, 4))
    run = calibrate_model(net, batches[:2], formats="int4-weights", sensitivity=False)
    run.assert_matches_simulation(batches[2:])
    assert get_report_column(run, "precision") == dict.fromkeys(["net.0", "net.4"], "int4-weights")


@pytest.mark.rtx_compile
def test_sensitive_int4_layer_falls_back_to_int8_weights():
    def forward(self, x):
        return (
            self.small(x.mT).mT + F.linear(x.flip(1), self.a) + F.linear(x, self.b)[..., :16] / 50
        )

    def make_net():
        torch.manual_seed(0)
        return Lambda(forward, small=nn.Conv1d(128, 16, 1), a=make_weight(16), b=make_weight(1024))

    def make_weight(row_count):
        return nn.Parameter(torch.randn(row_count, 128) / 16)

    run = calibrate_model(make_net(), make_token_batches(16, 16), formats="int4-weights")
    batches = make_token_batches(4, seed=1)
    run.assert_matches_simulation(batches)
    precisions = list(get_report_column(run, "precision").values())
    assert precisions == ["int8-weights", "int8-weights", "int4-weights"]
    assert get_report_column(run, "reason")["net.small"].startswith("sensitive: in INT4")

    run.qat.save_ranges("saved.json")
    task = Task(make_net())
    make_trainer(QATCallback(ranges="saved.json")).test(task, make_loader(batches), verbose=False)
    assert torch.equal(task.results[0], run.run_test(batches, "simulated")[0])


def test_learned_scales_with_mixed_formats_match_the_simulation():
    options = {"formats": {"up": "fp8", "*": "int4-weights"}, "learn_scales": True}
    run = fit_model(make_mlp(), make_token_batches(*[4] * 12), qat=options)
    assert run.assert_matches_simulation(make_token_batches(4))


def test_invalid_formats_argument_is_rejected():
    batches = make_token_batches(4)
    with pytest.raises(ValueError, match=r"`formats` is 'fp4'.*int4-weights"):
        QATCallback(formats={"*": "fp4"})
    with pytest.raises(LightningTRTError, match=r"`formats` has 'upp'.*Did you mean"):
        calibrate_model(make_mlp(), batches, formats={"upp": "fp8"})
    with pytest.raises(ValueError, match="`calibration_cache` is for INT8 alone"):
        fit_model(make_mlp(), batches, qat={"formats": "fp8"}, export={"calibration_cache": True})


def test_checkpoint_of_another_format_is_rejected():
    loader = make_loader(make_token_batches(4, 4))
    trainer = make_trainer(QATCallback())
    trainer.fit(Task(make_mlp()), loader)
    trainer.save_checkpoint("int8.ckpt")
    fp8_trainer = make_trainer(QATCallback(formats="fp8"))
    with pytest.raises(LightningTRTError, match=r"asks for FP8 .* made for INT8"):
        fp8_trainer.test(Task(make_mlp()), loader, ckpt_path="int8.ckpt")


def test_gpu_without_fp8_is_rejected_before_training_and_by_build(monkeypatch, capsys):
    batches = make_token_batches(4, 4)
    run = fit_model(make_mlp(), batches, qat={"formats": "fp8"})
    set_compute_capability(monkeypatch, "8.6")
    message = "FP8 needs a GPU of compute capability 8.9 or later, and this is 8.6"
    assert main(["build", "export", "--backend", "tensorrt_rtx"]) == 1
    assert message in " ".join(capsys.readouterr().err.split())
    task = Task(make_mlp())
    with pytest.raises(LightningTRTError, match=message):
        fit_model(task, batches, qat={"formats": "fp8"}, export={"backend": "tensorrt_rtx"})
    assert task.global_step == 0
    (requirement,) = run.manifest.partitions[0].requirements
    reason = requirement.explain_rejection((9, 0), (10, 3))
    assert "TensorRT 10.6 or later, and this is 10.3" in reason
    assert replace(requirement, tensorrt=(10, 3)).explain_rejection((9, 0), (10, 3)) is None


@pytest.mark.parametrize(
    ("kind", "weight_shape", "groups", "expected_reason"),
    [
        ("conv", (32, 17, 5, 5), 1, ""),
        ("conv", (32, 32, 1, 7), 1, ""),
        ("conv", (32, 32, 32), 1, ""),
        ("conv", (32, 32, 3, 3, 3), 1, ""),
        ("linear", (16, 16), 1, ""),
        ("conv", (32, 32, 33), 1, "volume exceeds 32"),
        ("conv", (32, 32, 5, 5, 5), 1, "volume exceeds 32"),
        ("conv", (64, 3, 3, 3), 1, "16 or fewer"),
        ("conv", (16, 64, 1, 1), 1, "16 or fewer"),
        ("conv", (64, 32, 3, 3), 2, "grouped"),
        ("conv_transpose", (32, 32, 2, 2), 1, "transposed"),
    ],
)
def test_layer_without_a_fast_fp8_kernel_stays_in_float(
    kind, weight_shape, groups, expected_reason
):
    scheme, reason = SCHEMES["fp8"].select_for_layer(kind, weight_shape, groups)
    assert scheme is (None if expected_reason else SCHEMES["fp8"])
    assert expected_reason in reason


def make_residual_network():
    """Return a network whose residual add, SE multiply and pool are quantized in INT8.

    Two of its layers have no FP8 kernel.
    """
    return nn.Sequential(
        make_conv_block(3, 32),
        SEBlock(32),
        make_conv_block(32, 32, groups=32),
        nn.AvgPool2d(2),
        make_conv_block(32, 32, 1),
    )


def get_quantized_dtypes(run):
    return {nodes.get_dtype(node.inputs[0]).name for node in run.graph if node.op_type == nodes.DQ}


@pytest.mark.parametrize(
    ("formats", "int8_reason_count"),
    [("fp8", 0), ({"4": "fp8"}, 6), ({"*": "int4-weights", "4": "fp8"}, 6)],
    ids=["fp8", "unnamed-layers", "int4-fallback"],
)
def test_int8_is_not_added_to_fp8(formats, int8_reason_count, monkeypatch):
    set_compute_capability(monkeypatch, "8.9")
    options = {"formats": formats, "sensitivity": False}
    with enable_stages("rtx_compile"):
        run = fit_model(make_residual_network(), make_image_batches(4, 4), qat=options)
    assert get_quantized_dtypes(run) == {"FLOAT8E4M3FN"}
    assert run.manifest.partitions[0].requirements == (targets.FP8,)
    reasons = [reason or "" for reason in get_report_column(run, "reason").values()]
    assert sum("`formats` does not name" in reason for reason in reasons) == int8_reason_count

    expected_ranges = export_ranges(run.qat, "saved.json")
    run.trainer.save_checkpoint("qat.ckpt")
    for options, checkpoint in ({"ranges": "saved.json"}, None), ({"formats": formats}, "qat.ckpt"):
        qat = QATCallback(**options)
        export = TRTExportCallback("export", example_input=make_image_batches(4)[0], baseline=False)
        export.export(make_trainer(qat, export), run.task, checkpoint)
        assert get_quantized_dtypes(run) == {"FLOAT8E4M3FN"}
        assert expected_ranges.items() <= export_ranges(qat).items()


@pytest.mark.rtx_compile
@pytest.mark.parametrize("int8_format", ["int8", "int8-weights"])
def test_explicit_int8_with_fp8_requires_sm_10(int8_format, monkeypatch, capsys):
    options = {"formats": {"*": int8_format, "up": "fp8"}, "sensitivity": False}
    batches = make_token_batches(4, 4)
    set_compute_capability(monkeypatch, "10.0")
    run = fit_model(make_mlp(), batches, qat=options)
    assert get_quantized_dtypes(run) == {"FLOAT8E4M3FN", "INT8"}
    assert "INT8+FP8 needs compute capability 10.0" in capsys.readouterr().out
    set_compute_capability(monkeypatch, "9.0")
    message = "FP8 needs a GPU of compute capability 10.0 or later, and this is 9.0"
    assert main(["build", "export", "--backend", "tensorrt_rtx"]) == 1
    assert message in " ".join(capsys.readouterr().err.split())
    task = Task(make_mlp())
    with pytest.raises(LightningTRTError, match=f"{message}.*but not both"):
        fit_model(task, batches, qat=options, export={"backend": "tensorrt_rtx"})
    assert task.global_step == 0


def test_checker_rejects_mixed_operand_dtypes_and_blocks_on_the_output_axis():
    text = """(float[2, 64] x) => (float[2, 64] y) {
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis=1, block_size=64>(weight, scales)
        y = MatMul(a, w)
    }"""
    initializers = {
        "scale": np.float32(1),
        "zero": np.int8(0),
        "weight": np.ones((64, 64), "float32").astype(INT4.onnx_type.numpy()),
        "scales": np.ones((64, 1), "float32"),
    }
    model = minimal_models.parse_model(text, 21, **initializers)
    dtype_error, axis_error = checker.find_qdq_errors(ir.from_proto(model))
    assert "cannot multiply INT8 by INT4" in dtype_error
    assert "blocks lie along the output" in axis_error
