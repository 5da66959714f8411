"""Correct engines match the reference stored at export, and `build` publishes no others."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from lightning_trt.artifact import export_store
from lightning_trt.build.selection import select_backend
from lightning_trt.cli import main
from lightning_trt.errors import LightningTRTError
from lightning_trt.verify import reference
from tests.artifact import graphs
from tests.fakes import miscompilation
from tests.harness import fit_model, make_image_batches
from tests.models import Encoder, SmallResNet, Yolo


class TransformedRunner:
    """A runner that applies `transform` to each output."""

    def __init__(self, saved_model, transform, backend="onnxruntime"):
        self.runner = select_backend(backend, False).open(*saved_model)
        self.partition = saved_model[1]
        self.transform = transform

    def __call__(self, inputs):
        return {name: self.transform(array) for name, array in self.runner(inputs).items()}


def save_graph(text, **initializers):
    return graphs.save_model(Path("work"), graphs.make_model(text, **initializers), high=64)


def is_accepted(saved_model, transform=lambda y: y, backend="onnxruntime", ranges=None):
    reference_path = reference.write_reference(*saved_model, ranges)
    return reference.check_reference(
        reference_path, TransformedRunner(saved_model, transform, backend)
    ).has_passed


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.fixture
def export_directory(tmp_path):
    path, partition = graphs.save_model(tmp_path / "work", graphs.make_block())
    files = {
        partition.onnx_name: path,
        partition.reference_name: reference.write_reference(path, partition),
    }
    manifest = export_store.read_manifest(
        graphs.publish_export(tmp_path / "out", (path, partition))
    )
    export_store.publish_export(tmp_path / "out", manifest, files)
    return tmp_path / "out"


def make_batches(model_class):
    if model_class is not Encoder:
        return make_image_batches(*[4] * 20)
    return [(torch.randint(50, (4, 12)), torch.arange(12).expand(4, 12) > 8) for _ in range(2)]


@pytest.mark.parametrize("model_class", [SmallResNet, Yolo, Encoder])
@pytest.mark.reference
def test_reference_accepts_other_runtimes_and_rejects_corrupted_layer(gpu, model_class, capsys):
    batches = make_batches(model_class)
    run = fit_model(model_class(), batches, export={"backend": "onnxruntime"})
    (partition,) = run.manifest.partitions
    runner = select_backend("openvino", False).open(run.export.onnx_path, partition)
    reference_path = export_store.get_verified_path("export", partition.reference_name)
    assert reference.check_reference(reference_path, runner).has_passed

    original_files = read_files("export")
    gpu.miscompile = miscompilation.reverse_channels
    assert main(["build", "export"]) == 1
    assert "% of its variation, where rounding explains up to" in capsys.readouterr().err
    assert read_files("export") == original_files
    gpu.miscompile = None
    assert main(["build", "export"]) == 0
    assert "It matches the reference" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("model_class", [SmallResNet, Yolo, Encoder])
@pytest.mark.reference
def test_reference_accepts_real_engine(model_class, capsys):
    pytest.importorskip("tensorrt")
    batches = make_batches(model_class)
    fit_model(model_class(), batches, export={"backend": "onnxruntime"})
    assert main(["build", "export"]) == 0
    assert "It matches the reference" in capsys.readouterr().out


def test_reference_check_needs_no_torch_and_frees_memory(gpu, export_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["build", str(export_directory)]) == 0
    assert gpu.execution_count and (gpu.live_resources, gpu.context_depth) == ({}, 0)
    assert not [name for name in gpu.destroyed if "outside" in name]


def test_wrong_engine_is_kept_only_with_no_check_and_fails_later(gpu, export_directory, capsys):
    gpu.miscompile = miscompilation.reverse_channels
    assert main(["build", str(export_directory), "--no-check"]) == 0
    assert "not checked, because --no-check" in capsys.readouterr().out
    assert main(["build", str(export_directory)]) == 1
    assert "Do not use that engine" in capsys.readouterr().err


def test_export_without_reference_builds_unchecked(gpu, pytestconfig, capsys):
    shutil.copytree(pytestconfig.rootpath / "tests/stored/format-1/export", "export")
    assert main(["build", "export"]) == 0
    assert "not checked, because the export has no reference" in capsys.readouterr().out
    assert Path("export/model.engine").exists()


@pytest.mark.reference
def test_build_keeps_other_files_and_rejects_damaged_one(gpu, capsys):
    fit_model(
        SmallResNet(),
        make_image_batches(4, 4),
        export={"backend": "onnxruntime", "calibration_cache": True},
    )
    original_files = export_store.read_manifest("export").files
    assert main(["build", "export"]) == 0
    assert (
        len(original_files) == 4
        and original_files.items() < export_store.read_manifest("export").files.items()
    )
    Path("export/model.cache").write_text("changed")
    assert main(["build", "export"]) == 1
    assert "model.cache has 7 bytes" in capsys.readouterr().err
    Path("export/model.cache").unlink()
    assert main(["build", "export"]) == 0


def test_error_is_relative_to_variation_not_magnitude():
    text = "(float[n, 8] x) => (float[n, 8] y) { small = Mul(x, factor)  y = Add(small, offset) }"
    saved_model = save_graph(text, factor=np.float32(0.1), offset=np.float32(293.1))
    assert is_accepted(saved_model, backend="openvino")
    assert not is_accepted(saved_model, lambda y: y.astype("float16").astype("float32"))


def test_large_output_is_subsampled_but_single_infinity_is_detected():
    saved_model = save_graph("(float[1, 500, 500] x) => (float[1, 500, 500] y) { y = Tanh(x) }")
    assert reference.write_reference(*saved_model).stat().st_size < 200_000
    assert not is_accepted(saved_model, lambda y: np.where(y == y.max(), np.inf, y))
    assert not is_accepted(saved_model, lambda y: y[:, 1:])


def test_integer_outputs_are_compared_by_mismatch_fraction():
    saved_model = save_graph(
        "(float[40, 9] x) => (int64[40] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"
    )
    assert is_accepted(saved_model, lambda y: y + (np.arange(40) == 0))
    assert not is_accepted(saved_model, lambda y: y[::-1])


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("int64[2, ?]", "positive = Relu(x)  other = NonZero(positive)"),
        ("float[?, 8]", "other = Slice(x, start, start)"),
        ("float[n, 8]", "other = Log(x)"),
        ("float[n, 8]", "zero = Sub(x, x)  other = Div(x, zero)"),
        ("float[n, 8]", "zero = Sub(x, x)  other = Div(zero, zero)"),
        ("float[n, 8]", "size = Shape(x)  other = ConstantOfShape(size)"),
        ("bool[n, 8]", "top = ReduceMax(y)  other = Equal(y, top)"),
    ],
    ids=["data-dependent", "empty", "some-nan", "infinite", "nan", "constant", "boolean"],
)
def test_degenerate_output_causes_no_false_positive_or_negative(output, body):
    text = f"(float[n, 8] x) => (float[n, 8] y, {output} other) {{ y = Tanh(x)  {body} }}"
    saved_model = save_graph(text, **{"start": np.zeros(1, "int64")} if "start" in body else {})
    assert is_accepted(saved_model, backend="openvino")
    assert not is_accepted(saved_model, lambda y: -y if y.dtype == "float32" else y)


def test_generated_inputs_avoid_nan_hidden_by_quantizer():
    text = """(float[n, 64] x) => (float[n, 64] y) {
        root = Sqrt(x)  q = QuantizeLinear(root, s, z)  y = DequantizeLinear(q, s, z)
    }"""
    reference_path = reference.write_reference(*save_graph(text, s=np.float32(0.01), z=np.int8(0)))
    assert json.loads(reference_path.read_text())["inputs"]["x"]["low"] > 0


def test_graph_with_random_operator_passes():
    text = """(float[1, 64] x) => (float[1, 64] y) {
        noise = RandomNormal<shape = [1, 64], seed = 1.0>()  y = Add(x, noise)
    }"""
    assert is_accepted(save_graph(text), backend="openvino")


def test_out_of_bounds_indices_are_replaced():
    text = "(float[n, 4] x, int64[9] i) => (float[n, 9] y) { y = Gather<axis = 1>(x, i) }"
    assert is_accepted(save_graph(text), ranges={"i": (0, 100)})


def test_rounding_noise_applies_inside_branches():
    text = """(float16[n, 8] x) => (float16[n, 8] y) {
        total = ReduceSum<keepdims = 0>(x)  is_positive = Greater(total, zero)
        y = If(is_positive) <
            then_branch = positive () => (float16[n, 8] a) { a = Add(x, offset) },
            else_branch = negative () => (float16[n, 8] b) { b = Sub(offset, x) }
        >
    }"""
    saved_model = save_graph(text, zero=np.float16(0), offset=np.float16(200))
    assert is_accepted(saved_model, lambda y: np.nextafter(y, np.float16(np.inf)))
    assert not is_accepted(saved_model, lambda y: y + np.float16(4))


def test_external_data_is_supported_without_temporary_files(tmp_path):
    path, partition = graphs.save_model(tmp_path, graphs.make_block())
    onnx.save(graphs.make_block(), path, save_as_external_data=True, location="model.onnx.data")
    assert is_accepted((path, partition))
    assert read_files(tmp_path).keys() == {
        "model.onnx",
        "model.onnx.data",
        partition.reference_name,
    }


def test_plugin_operator_writes_no_reference_and_removes_stale_one():
    stale_path = reference.write_reference(
        *save_graph("(float[2] x) => (float[2] y) { y = Neg(x) }")
    )
    plugin_model = save_graph("(float[2] x) => (float[2] y) { y = custom.Op(x) }")
    assert reference.write_reference(*plugin_model) is None
    assert not stale_path.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "Upgrade"), ('{"format": 1}', "damaged"), ("[", "damaged")],
)
def test_unreadable_reference_is_named(tmp_path, text, message):
    (path := tmp_path / "model.reference.json").write_text(text)
    with pytest.raises(LightningTRTError, match=rf"model\.reference\.json .*{message}"):
        reference.check_reference(path, None)
