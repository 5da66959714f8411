"""Lowerings in builds, and the candidate that autotuning selects for scripted latencies."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from lightning_trt import report
from lightning_trt.artifact import export_store
from lightning_trt.artifact.build_options import BuildOptions
from lightning_trt.artifact.manifest import Manifest
from lightning_trt.build.selection import select_backend
from lightning_trt.build.tensorrt import builder
from lightning_trt.build.tensorrt.backend import read_record
from lightning_trt.cli import main
from lightning_trt.runtime import timing
from lightning_trt.runtime.tensorrt import cuda
from lightning_trt.verify import reference
from tests.artifact import graphs
from tests.fakes import installation, miscompilation
from tests.harness import fit_model, make_image_batches

DEPTHWISE = "float_depthwise"
STEM = "float_stem"
SPLIT = "split_scales"
FP16 = "float_all"


def save_model():
    """Write a stem, a depthwise and a pointwise convolution in INT8, and no attention."""
    generator = np.random.default_rng(0)
    lines = ["r0 = Cast<to = 10>(x)"]
    parameters = {"s": np.float16(1 / 32), "z": np.int8(0)}
    shapes = {"stem": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "pointwise": (32, 32, 1, 1)}
    for index, (module, shape) in enumerate(shapes.items(), 1):
        parameters[f"w{index}"] = generator.integers(-127, 128, shape, dtype=np.int8)
        parameters[f"ws{index}"] = generator.uniform(2e-3, 4e-3, 32).astype("float16")
        parameters[f"wz{index}"] = np.zeros(32, np.int8)
        group = 32 if module == "depthwise" else 1
        lines += [
            f"q{index} = QuantizeLinear(r{index - 1}, s, z)",
            f"d{index} = DequantizeLinear(q{index}, s, z)",
            f"f{index} = DequantizeLinear<axis = 0>(w{index}, ws{index}, wz{index})",
            f'["{module}/Conv_0"] r{index} = Conv<group = {group}>(d{index}, f{index})',
        ]
    signature = "(float[batch, 3, 8, 8] x) => (float[batch, 32, 4, 4] y)"
    text = f"{signature} {{ {' '.join(lines)} y = Cast<to = 1>(r3) }}"
    return graphs.save_model(Path("work"), graphs.make_model(text, **parameters))


@pytest.fixture
def published_export():
    path, partition = save_model()
    files = {
        partition.onnx_name: path,
        partition.reference_name: reference.write_reference(path, partition),
    }
    export_store.publish_export("out", Manifest("weights", (partition,)), files)


@pytest.fixture
def script(gpu, monkeypatch):
    """Scripts the latency and the faults of each candidate, keyed by its set of lowerings."""
    select_backend("tensorrt", use_cuda=True)
    installation.reset_counters()
    script = SimpleNamespace(latencies={}, unbuildable=[], miscompiled=[], built=[])
    compile_partition = builder.compile_partition

    def compile_scripted(*arguments, lowerings=None, **options):
        script.built.append(lowering_set := {*(lowerings or ())})
        gpu.build_failure = "No kernel" if lowering_set in script.unbuildable else None
        gpu.miscompile = (
            miscompilation.reverse_channels if lowering_set in script.miscompiled else None
        )
        return compile_partition(*arguments, lowerings=lowerings, **options)

    def measure_scripted(runner, inputs):
        latencies = script.latencies.items()
        median_ms = next(
            (ms for lowering_set, ms in latencies if {*lowering_set} == script.built[-1]), 10.0
        )
        return timing.Latency(median_ms, median_ms, 3)

    monkeypatch.setattr(builder, "compile_partition", compile_scripted)
    monkeypatch.setattr(timing, "measure_latency", measure_scripted)
    return script


def read_engine_record():
    return read_record(Path("out"), export_store.read_manifest("out").partitions[0])


def test_rtx_lowers_a_copy_and_rebuilds_when_lowerings_change(
    published_export, monkeypatch, capsys
):
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    original_onnx = Path("out/model.onnx").read_bytes()
    command = ["build", "out", "--backend=tensorrt_rtx"]
    assert main(command) == main(["inspect", "out"]) == 0
    record = read_engine_record()
    assert DEPTHWISE in record.lowerings and "depthwise/Conv_0" in record.dequantized_nodes
    assert "pointwise/Conv_0" not in record.dequantized_nodes
    assert capsys.readouterr().out.count(f"Lowerings applied: {', '.join(record.lowerings)}.") == 2
    assert Path("out/model.onnx").read_bytes() == original_onnx
    assert select_backend("auto", False).build(*save_model()).lowerings == record.lowerings

    monkeypatch.setattr(builder, "RTX_LOWERINGS", ())
    assert main(command) == 0
    assert "was built by" in capsys.readouterr().out and read_engine_record().lowerings == ()


def test_standard_tensorrt_applies_no_lowering_by_default(gpu, published_export):
    assert main(["build", "out"]) == 0
    assert (read_engine_record().lowerings, read_engine_record().autotuning) == ((), None)


def test_autotune_publishes_and_reuses_fastest_candidate(gpu, published_export, script, capsys):
    script.latencies = {(DEPTHWISE,): 8.0, (DEPTHWISE, STEM): 9.0, (DEPTHWISE, SPLIT): 7.0}
    assert main(["build", "out", "--autotune"]) == 0
    assert script.built == [set(), {DEPTHWISE}, {DEPTHWISE, STEM}, {DEPTHWISE, SPLIT}, {FP16}]
    assert gpu.initial_timing_caches == [
        b"",
        *(b"Fake GPU timings of build %d" % n for n in range(1, 5)),
    ]
    record = read_engine_record()
    assert {*record.lowerings} == {DEPTHWISE, SPLIT}
    assert [trial.median_ms for trial in record.autotuning.trials] == [10, 8, 9, 7]
    precisions = {layer.name: layer.precision for layer in record.layers}
    assert (precisions["depthwise/Conv_0"], precisions["stem/Conv_0"]) == ("float16", "int8")
    assert "7 ms. FP16 takes 10 ms." in capsys.readouterr().out

    assert main(["build", "out"]) == 0
    assert gpu.build_count == 5 and "7 ms. FP16 takes 10 ms." in capsys.readouterr().out
    assert main(["inspect", "out", "--json"]) == 0
    (inspected,) = json.loads(capsys.readouterr().out).values()
    assert inspected["engine"]["autotuning"]["selected_index"] == 3
    assert main(["build", "out", "--no-autotune"]) == 0
    assert (read_engine_record().lowerings, read_engine_record().autotuning) == ((), None)


def test_autotune_never_selects_faulty_candidate_or_fp16(published_export, script, capsys):
    script.latencies = {(DEPTHWISE,): 1.0, (STEM,): 1.0, (FP16,): 5.0}
    script.unbuildable = [{DEPTHWISE}]
    script.miscompiled = [{STEM}]
    assert main(["build", "out", "--autotune"]) == 0
    assert read_engine_record().lowerings == ()
    text = capsys.readouterr().out
    assert "failed: No kernel" in text and "failed: output 'y' differs" in text
    assert "no lowerings: 10 ms. FP16 is faster, at 5 ms." in text


def test_autotune_replaces_miscompiled_default(published_export, script):
    script.miscompiled = [set()]
    script.unbuildable = [{FP16}]
    assert main(["build", "out", "--autotune"]) == 0
    assert read_engine_record().lowerings == (DEPTHWISE,)
    assert read_engine_record().autotuning.baseline.failure == "No kernel"


def test_autotune_publishes_nothing_without_correct_candidate(published_export, script, capsys):
    script.miscompiled = [set(), {DEPTHWISE}, {STEM}, {SPLIT}]
    assert main(["build", "out", "--autotune"]) == 1
    assert "differs from the reference" in capsys.readouterr().err and read_engine_record() is None


def test_autotune_without_reference_builds_default_engine(gpu, script, caplog):
    graphs.publish_export("out", save_model())
    assert main(["build", "out", "--autotune"]) == 0
    assert gpu.build_count == 1 and "model.onnx is not autotuned" in caplog.text


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt_rtx"])
def test_autotune_without_gpu_stores_option(published_export, backend, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    assert main(["build", "out", "--autotune", "--backend", backend]) == 0
    assert export_store.read_manifest("out").build == BuildOptions(autotune=True)
    assert "applies when `lightning-trt build` runs on a GPU" in caplog.text
    assert "no version or hardware compatibility" not in caplog.text


@pytest.mark.reference
def test_callback_autotunes_and_reports_selection(script, caplog):
    script.latencies = {(DEPTHWISE,): 8.0, (FP16,): 4.0}
    net = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1))
    options = {"backend": "tensorrt", "baseline": True, "build": {"autotune": True}}
    run = fit_model(net, make_image_batches(4, 4), export=options)
    assert "FP16 is faster, at 4 ms" in caplog.text
    stored_report = report.read_report("export")
    assert stored_report["parts"][0]["lowerings"] == [DEPTHWISE]
    (row,) = (row for row in stored_report["layers"] if row["lowered"])
    assert (row["name"], row["planned"], row["precision"]) == ("net.1", "int8", "float16")
    assert f"`{DEPTHWISE}`" in row["reason"]
    assert [finding["kind"] for finding in stored_report["findings"]] == ["slower"]
    assert "Autotuning selected float_depthwise" in Path("export/report.html").read_text("utf-8")

    build_count = len(script.built)
    run.run_test(make_image_batches(4))
    # The engine is reused, and the baseline is not autotuned.
    assert script.built[build_count:] == [set()]
