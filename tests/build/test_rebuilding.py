"""`lightning-trt build` on the target machine: new shape profiles and builder options."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_trt.artifact import export_store
from lightning_trt.artifact.build_options import BuildOptions
from lightning_trt.artifact.manifest import Manifest
from lightning_trt.build.selection import select_backend
from lightning_trt.cli import main
from lightning_trt.errors import LightningTRTError
from lightning_trt.pipeline.loading import load
from lightning_trt.verify import reference
from tests.artifact import graphs
from tests.fakes import installation, tensorrt_api
from tests.harness import fit_model, make_image_batches
from tests.models import make_conv_block

# Adds a positional embedding, whose table has 16 rows.
EMBEDDING_GRAPH = """(float[n, t, 3] x, int64[n, t] mask) => (float[n, t, 3] y) {
    counts = CumSum<exclusive = 1>(mask, one)  rows = Gather(table, counts)  y = Add(x, rows)
}"""
CPU_BACKEND_FLAG = "--backend=onnxruntime"


def save_model(name="model", **fields):
    proto = graphs.make_model(EMBEDDING_GRAPH, one=np.int64(1), table=np.ones((16, 3), "float32"))
    return graphs.save_model(Path("work"), proto, name, **fields)


def make_inputs(batch_size, length):
    return np.ones((batch_size, length, 3), "float32"), np.ones((batch_size, length), "int64")


def run_build(*arguments):
    try:
        return main(["build", "out", *arguments])
    except SystemExit as system_exit:
        return system_exit.code


def read_export_files():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.fixture
def published_export(gpu):
    path, partition = save_model(conditions=("t != 13",))
    files = {
        partition.onnx_name: path,
        partition.reference_name: reference.write_reference(path, partition),
    }
    export_store.publish_export("out", Manifest("weights", (partition,)), files)
    select_backend("tensorrt", use_cuda=True)
    installation.reset_counters()


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "openvino"])
def test_load_accepts_only_new_shape_profile(published_export, backend, capsys):
    assert run_build("--backend", backend, "--shapes", "mask=2x1,4x8,9x16") == 0
    assert "It takes x [2..9, 1..16, 3], mask [2..9, 1..16]." in capsys.readouterr().out
    loaded = load("out", backend)
    assert (loaded(*make_inputs(9, 16)) == 2).all()
    for shape, message in ((1, 4), "outside"), ((2, 13), r"x.shape\[1\] != 13"):
        with pytest.raises(LightningTRTError, match=message):
            loaded(*make_inputs(*shape))


@pytest.mark.parametrize("backend", ["tensorrt", "openvino"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (["mask=1x1,2x8,4x17"], "fails at the shapes {'x': (1, 17, 3), 'mask': (1, 17)}"),
        (["mask=1x1,2x8,4x13"], "shape[1] != 13"),
        (["x=1x1x3,2x2x3,4x4x5"], "[4, 4, 5], outside [1..4, 1..4, 3]"),
        (["x=1x1x3,2x2x3,4x4x3", "mask=1x1,2x2,8x4"], "'n' is 4 in input 'x' but 8 in"),
        (["ids=1x1,2x2,4x4"], "names 'ids', but the inputs are ['mask', 'x']"),
        (["x=1,2,4"], "gives 'x' 1 dimensions"),
        (["mask=1x1,2x2,99999999999x4"], "Reduce the maximum shape"),
        (["mask=0x1,1x1,1x1"], "a dimension of size 0"),
        (["mask=1x1,2x2,4x4"] * 2, "twice"),
        *(([text], "smallest, optimal") for text in ("mask=4x4", "mask=-1x1,1x1,1x1", "1,2,3", "")),
    ],
)
def test_invalid_shape_profile_is_rejected_and_changes_nothing(
    gpu, published_export, backend, shapes, message, capsys
):
    original_files = read_export_files()
    assert run_build("--backend", backend, *(f"--shapes={text}" for text in shapes)) != 0
    assert message in capsys.readouterr().err
    assert (read_export_files(), gpu.build_count) == (original_files, 0)


def test_profile_bound_is_verified_when_condition_excludes_it(capsys):
    graphs.publish_export("out", save_model(conditions=("n > 1 or t < 8",)))
    assert run_build(CPU_BACKEND_FLAG, "--shapes=mask=1x1,2x2,4x20") == 1
    assert "'mask': (2, 20)" in capsys.readouterr().err


def test_engine_is_verified_when_profile_excludes_reference_shapes(gpu, published_export, capsys):
    stored_reference = read_export_files()["model.reference.json"]
    gpu.miscompile = lambda model: setattr(model.graph.node[-1], "op_type", "Sub")
    assert run_build("--shapes=mask=1x1,1x4,1x8") == 1
    gpu.miscompile = None
    assert run_build("--shapes=mask=1x1,1x4,1x8") == 0
    assert "It matches the reference" in capsys.readouterr().out
    assert read_export_files()["model.reference.json"] == stored_reference


def test_cpu_backend_keeps_engine_only_while_profile_matches(published_export, caplog):
    assert run_build() == run_build(CPU_BACKEND_FLAG, "--optimization-level=1") == 0
    assert load("out", "tensorrt")(*make_inputs(4, 4)).shape == (4, 4, 3)
    assert run_build(CPU_BACKEND_FLAG, "--shapes=mask=1x1,2x2,8x8") == 0
    assert "model.engine has the old shape profile" in caplog.text
    assert set(export_store.read_manifest("out").files) == {
        "model.onnx",
        "model.reference.json",
        "model.timing",
    }


def test_shapes_select_partitions_by_module_and_skip_constrained_ones():
    partitions = (
        save_model("a", module="a"),
        save_model("a-2", module="a", conditions=("n < 5",)),
        save_model("b"),
    )
    graphs.publish_export("out", *partitions)
    assert run_build(CPU_BACKEND_FLAG, "--shapes=mask=1x1,2x2,8x4") == 1
    assert run_build(CPU_BACKEND_FLAG, "--shapes=a:mask=1x1,2x2,8x4") == 0
    assert [
        partition.inputs[0].max[0] for partition in export_store.read_manifest("out").partitions
    ] == [8, 4, 4]


def test_foreign_engine_file_is_detected_before_build(gpu, published_export, capsys):
    Path("out/model.engine").write_text("foreign")
    assert run_build() == 1
    assert "would overwrite ['model.engine']" in capsys.readouterr().err
    assert (read_export_files()["model.engine"], gpu.build_count) == (b"foreign", 0)


def test_export_published_during_build_is_kept(gpu, published_export, capsys):
    gpu.miscompile = lambda model: graphs.publish_export("out", save_model(high=7))
    assert run_build() == 1
    assert "A newer export" in capsys.readouterr().err
    assert export_store.read_manifest("out").partitions[0].inputs[1].max == (7, 7)


def test_stored_options_apply_until_overridden(gpu, capsys):
    stored_options = BuildOptions(workspace=1 << 21, optimization_level=5)
    graphs.publish_export("out", save_model(), build=stored_options)
    assert run_build() == 0
    assert (gpu.workspace_limits[-1], gpu.optimization_levels[-1]) == (1 << 21, 5)
    assert run_build("--workspace=auto") == 0
    assert (gpu.workspace_limits[-1], gpu.optimization_levels[-1]) == (6 << 30, 5)
    assert export_store.read_manifest("out").build == replace(stored_options, workspace=None)
    assert "up to date" not in capsys.readouterr().out
    assert run_build() == 0
    assert "up to date" in capsys.readouterr().out
    assert run_build("--workspace=512") == run_build("--optimization-level=6") == 2


@pytest.mark.parametrize(
    ("flag", "expected_machines"),
    [
        ("--hardware-compatibility=none", []),
        ("--hardware-compatibility=same_compute_capability", ["same capability"]),
        ("--hardware-compatibility=ampere_plus", ["same capability", "Ampere"]),
        ("--version-compatible", ["newer TensorRT"]),
    ],
)
def test_engine_loads_only_where_compatibility_options_allow(
    gpu, published_export, flag, expected_machines
):
    assert run_build(flag) == 0
    machines = {
        "same capability": ("Another GPU", (8, 9), "11.4.0"),
        "Ampere": ("Ampere GPU", (8, 0), "11.4.0"),
        "Turing": ("Turing GPU", (7, 5), "11.4.0"),
        "older TensorRT": (gpu.name, gpu.capability, "11.3.0"),
        "newer TensorRT": (gpu.name, gpu.capability, "11.10.0"),
    }
    compatible_machines = []
    for label, machine in machines.items():
        gpu.name, gpu.capability, version = machine
        sys.modules["tensorrt"] = tensorrt_api.make_tensorrt_module(version)
        try:
            assert (load("out", allow_host_code=True)(*make_inputs(1, 1)) == 2).all()
            compatible_machines.append(label)
        except LightningTRTError as error:
            assert "was built by TensorRT 11.4.0" in str(error)
    assert compatible_machines == expected_machines


def test_host_code_runs_only_with_allow_host_code(gpu, published_export):
    assert run_build("--version-compatible") == 0
    installation.reset_counters()
    with pytest.raises(LightningTRTError, match="allow_host_code=True"):
        load("out")
    assert main(["bench", "out"]) == 1
    assert "host code" not in gpu.load_events
    assert main(["bench", "out", "--allow-host-code", "--seconds=0.01"]) == 0

    installation.reset_counters()
    assert run_build() == 0
    assert gpu.build_count == 1 and gpu.load_events.index("parse") < gpu.load_events.index(
        "host code"
    )
    assert run_build("--no-version-compatible") == 0
    installation.reset_counters()
    load("out", allow_host_code=True)
    assert gpu.load_events == ["deserialize"]


def test_unsupported_options_are_named(gpu, published_export, capsys):
    gpu.capability = (7, 5)
    assert run_build("--hardware-compatibility=ampere_plus") == 1
    assert "needs Ampere or later. Change `build=`" in capsys.readouterr().err
    sys.modules["tensorrt"].HardwareCompatibilityLevel = tensorrt_api.MemoryPoolType
    assert run_build("--hardware-compatibility=same_compute_capability") == 1
    assert "it has no hardware compatibility" in capsys.readouterr().err


def test_rtx_ignores_compatibility_options_with_warning(caplog):
    graphs.publish_export("out", graphs.save_model(Path("work"), graphs.make_block()))
    assert (
        run_build("--backend=tensorrt_rtx", "--version-compatible", "--optimization-level=1") == 0
    )
    assert "TensorRT-RTX has no version or hardware compatibility" in caplog.text
    assert export_store.read_manifest("out").build == BuildOptions(None, 1, version_compatible=True)


def test_callback_build_options_are_validated_early_and_stored(gpu):
    options = {"workspace": "64MiB", "hardware_compatibility": "ampere_plus"}
    export = {"backend": "tensorrt", "build": options}
    gpu.capability = (7, 5)
    with pytest.raises(LightningTRTError, match="cannot build with BuildOptions"):
        fit_model(make_conv_block(3, 4), make_image_batches(4, 4), export=export)
    gpu.capability = (8, 9)
    run = fit_model(make_conv_block(3, 4), make_image_batches(4, 4), export=export)
    assert run.manifest.build == BuildOptions(64 << 20, hardware_compatibility="ampere_plus")
    assert gpu.workspace_limits[-1] == 64 << 20
