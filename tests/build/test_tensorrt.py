"""Building, reusing, loading and running engines, on the fake TensorRT."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lightning_trt import cli
from lightning_trt.artifact import export_store
from lightning_trt.artifact.build_options import BuildOptions
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.pipeline.loading import load
from lightning_trt.runtime import timing
from lightning_trt.runtime.tensorrt.failures import BuildError
from tests.artifact import graphs
from tests.fakes import installation, tensorrt_api

X = np.ones((2, 32, 8, 8), "float32")
NONZERO = "(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }"


@pytest.fixture
def backend(gpu):
    backend = select_backend("tensorrt", use_cuda=False)
    installation.reset_counters()
    return backend


@pytest.fixture
def saved_model(tmp_path):
    return graphs.save_model(tmp_path / "work", graphs.make_block())


@pytest.fixture
def runner(backend, saved_model):
    backend.build(*saved_model)
    return backend.open(*saved_model)


@pytest.fixture
def export_directory(tmp_path, backend, saved_model):
    return graphs.publish_export(tmp_path / "my export", saved_model, backend=backend)


@pytest.mark.parametrize("version", ["10.3.0", "11.4.0"])
def test_build_supports_tensorrt_10_and_11(monkeypatch, saved_model, version):
    gpu = installation.install_fake_gpu(monkeypatch, version)
    backend = select_backend("auto", use_cuda=True)
    installation.reset_counters()
    build = backend.build(*saved_model)
    assert build.compiler == f"TensorRT {version}"
    assert set(build.files) == {"model.engine", "model.engine.json", "model.timing"}
    assert 9216 < build.weights_bytes < build.engine_bytes == build.engine.stat().st_size
    precisions = {layer.modules: layer.precision for layer in build.layers}
    assert (precisions["net.conv",], precisions["net.act",]) == ("int8", "float16")
    assert (gpu.context_depth, gpu.destroyed) == (0, ["IExecutionContext", "ICudaEngine"])


def test_unchanged_engine_is_reused(gpu, backend, export_directory, tmp_path):
    build = backend.build(
        *graphs.save_model(tmp_path / "second", graphs.make_block()), previous=export_directory
    )
    assert (build.is_reused, gpu.build_count) == (True, 1)
    assert build.layers
    assert {name: path.read_bytes() for name, path in build.files.items()} == {
        name: (export_directory / name).read_bytes()
        for name in ("model.engine", "model.engine.json", "model.timing")
    }


@pytest.mark.parametrize("change", ["weights", "profile", "plugin", "version", "gpu", "damage"])
def test_any_change_rebuilds_with_timing_cache(gpu, backend, export_directory, tmp_path, change):
    proto = graphs.make_block(s=np.float16(0.5)) if change == "weights" else graphs.make_block()
    saved_model = graphs.save_model(
        tmp_path / "second", proto, high=8 if change == "profile" else 4
    )
    if change == "version":
        sys.modules["tensorrt"] = tensorrt_api.make_tensorrt_module("11.5.0")
    if change == "gpu":
        gpu.name = "Another GPU"
    if change == "damage":
        (export_directory / "model.engine").write_bytes(b"cut")
    plugins = [__file__] if change == "plugin" else []
    assert not backend.build(*saved_model, plugins=plugins, previous=export_directory).is_reused
    assert gpu.initial_timing_caches == [
        b"",
        b"" if change == "gpu" else b"Fake GPU timings of build 1",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("gpu", r"built by TensorRT 11.4.0 on Fake GPU \(SM 8.9\).* on Jetson"),
        ("version", "but this is TensorRT 10.3.0"),
        ("missing", "is missing or damaged"),
        ("truncated", "is missing or damaged"),
    ],
)
def test_unusable_engine_error_gives_working_rebuild_command(
    gpu, export_directory, change, message
):
    export_store.write_file(export_directory, "report.json", b"{}")
    if change == "gpu":
        gpu.name = "Jetson"
    if change == "version":
        sys.modules["tensorrt"] = tensorrt_api.make_tensorrt_module("10.3.0")
    if change == "missing":
        (export_directory / "model.engine").unlink()
    if change == "truncated":
        (export_directory / "model.engine").write_bytes(b"cut")
    with pytest.raises(LightningTRTError, match=message) as error_info:
        load(export_directory)

    command = shlex.split(re.search("lightning-trt (build .*)", str(error_info.value))[1])
    assert cli.main(command) == 0
    np.testing.assert_allclose(load(export_directory)(X), graphs.compute_block_output(X), atol=0.02)
    assert (export_directory / "report.json").exists()


def test_missing_kernel_error_names_module_to_exclude(gpu, backend, saved_model):
    gpu.build_failure = (
        "Error Code 10: Internal Error (Could not find any implementation for node "
        "w + net.conv/DequantizeLinear_0 + net.conv/Conv_0 + net/Add_0 + net.act/Relu_0.)"
    )
    with pytest.raises(BuildError, match=re.escape("exclude=['net.conv']")) as error_info:
        backend.build(*saved_model)
    assert error_info.value.modules == ("net.conv", "net", "net.act")
    assert not saved_model[0].with_suffix(".engine").exists()


def test_plugins_load_first_and_only_when_passed(monkeypatch, tmp_path, saved_model):
    plugin = tmp_path / "libdecode.so"
    plugin.touch()
    gpu = installation.install_fake_gpu(monkeypatch)
    backend = select_backend("tensorrt", use_cuda=True)
    installation.reset_counters()
    export_directory = graphs.publish_export(
        tmp_path / "out", saved_model, backend=backend, plugins=(str(plugin),)
    )
    assert gpu.load_events[:3] == [f"open {plugin}", f"plugin {plugin}", "parse"]

    gpu = installation.install_fake_gpu(monkeypatch)  # As in a new process.
    with pytest.raises(LightningTRTError, match=r"libdecode\.so.*`plugins=`"):
        load(export_directory)
    assert cli.main(["build", str(export_directory)]) == 1
    assert not [event for event in gpu.load_events if str(plugin) in event]
    installation.reset_counters()
    load(export_directory, plugins=[plugin])
    assert gpu.load_events == [f"open {plugin}", f"plugin {plugin}", "deserialize"]


def test_aligned_torch_input_needs_no_copy_or_synchronization(gpu, runner):
    buffer = torch.ones(X.size + 64)
    x = buffer[-buffer.data_ptr() % 256 // 4 :][: X.size].view(X.shape)
    y = runner({"x": x})["y"]
    assert gpu.tensor_addresses == {"x": x.data_ptr(), "y": y.data_ptr()}
    assert gpu.synchronization_count == 0
    timing.measure_latency(runner, {"x": x}, seconds=0)
    assert gpu.synchronization_count == gpu.execution_count - 1


def test_numpy_calls_reuse_buffers_and_synchronize_once(gpu, runner):
    for batch_size in (2, 1, 2):
        runner({"x": X[:batch_size]})
    assert (gpu.allocation_count, gpu.synchronization_count, gpu.context_depth) == (2, 3, 0)


@pytest.mark.parametrize("method", ["set_input_shape", "set_tensor_address", "execute_async_v3"])
@pytest.mark.parametrize("x", [X, torch.from_numpy(X)], ids=["numpy", "torch"])
def test_failed_context_call_raises_and_runner_recovers(gpu, runner, method, x):
    gpu.failing_method = method
    with pytest.raises(LightningTRTError, match=f"{method}: injected failure"):
        runner({"x": x})
    assert gpu.context_depth == 0
    gpu.failing_method = None
    np.testing.assert_allclose(runner({"x": x})["y"], graphs.compute_block_output(X), atol=0.02)


@pytest.mark.parametrize("error_type", [ValueError, RuntimeError])
def test_shape_inference_failure_names_output(gpu, runner, error_type):
    gpu.shape_error = error_type("Could not get the shape")
    with pytest.raises(LightningTRTError, match="could not infer the shape of 'y'"):
        runner({"x": X})


def test_version_compatible_engine_embeds_plugin_libraries(gpu, backend, tmp_path):
    text = """(float[1, 1, 4, 4] x, float[1, 4] boxes, int64[1] index) => (float[1, 1, 1, 1] y) {
        y = RoiAlign(x, boxes, index)
    }"""
    saved_model = graphs.save_model(tmp_path, graphs.make_model(text))

    def list_embedded_libraries(**options):
        build = backend.build(*saved_model, plugins=[__file__], options=BuildOptions(**options))
        return json.loads(build.engine.read_bytes().partition(b"\n")[0])["plugins"]

    assert list_embedded_libraries() == []
    assert list_embedded_libraries(version_compatible=True) == ["libnvinfer_vc_plugin.so", __file__]
    gpu.failing_method = "get_used_vc_plugin_libraries"
    with pytest.raises(LightningTRTError, match="Put libnvinfer_vc_plugin on the loader's path"):
        list_embedded_libraries(version_compatible=True)


def test_profiling_bypasses_captured_cuda_graph(gpu, export_directory):
    (runner,) = load(export_directory)[""].runners
    timing.measure_latency(runner, {"x": X}, seconds=0)
    replay_count = gpu.replay_count
    kernel_times = timing.profile_kernels(runner, {"x": X[:1]})
    assert gpu.replay_count == replay_count > 0
    assert list(kernel_times) == [layer.name for layer in runner.layers]
    assert (kernel_times["net.conv/Conv_0"], kernel_times["net.act/Relu_0"]) == (0.5, 0.125)


def test_deleted_runner_synchronizes_and_is_destroyed_in_its_context(gpu, backend, saved_model):
    backend.build(*saved_model)
    runner = backend.open(*saved_model)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runner, {"x": X}).result()
    runner({"x": torch.from_numpy(X)})
    gpu.destroyed.clear()
    gpu.synchronization_count = 0
    del runner
    assert gpu.destroyed == [
        *["DeviceAllocation"] * 2,
        *["PinnedAllocation"] * 2,
        "IExecutionContext",
        "ICudaEngine",
    ]
    assert (gpu.synchronization_count, gpu.context_depth) == (1, 0)


@pytest.fixture
def nonzero_runner(backend, tmp_path):
    saved_model = graphs.save_model(tmp_path, graphs.make_model(NONZERO))
    backend.build(*saved_model)
    return backend.open(*saved_model)


def test_output_allocator_is_set_once_and_orders_streams(gpu, nonzero_runner):
    for _ in range(2):
        nonzero_runner({"x": torch.ones(2)})
    # Before the launch, in the allocator, and after the launch.
    assert gpu.execution_events == ["allocator", *["wait"] * 6]


@pytest.mark.parametrize("x", [np.ones(2, "float32"), torch.ones(2)], ids=["numpy", "torch"])
def test_unknown_output_shape_raises(gpu, nonzero_runner, x):
    gpu.omits_output_shapes = True
    with pytest.raises(LightningTRTError, match="could not infer the shape of 'y'"):
        nonzero_runner({"x": x})


def test_allocation_failure_raises_and_runner_recovers(gpu, nonzero_runner):
    x = np.ones(2, "float32")
    nonzero_runner({"x": x * 0})  # Allocates the input buffer, but none for a longer output.
    gpu.error_codes["cuMemAlloc_v2"] = 2
    with pytest.raises(LightningTRTError, match="for lack of memory"):
        nonzero_runner({"x": x})
    gpu.error_codes.clear()
    assert nonzero_runner({"x": x})["y"].tolist() == [[0, 1]]


def test_old_driver_is_named_on_build_and_load(gpu, backend, saved_model, export_directory):
    gpu.can_initialize = False
    for action in (lambda: backend.build(*saved_model), lambda: load(export_directory, "tensorrt")):
        with pytest.raises(LightningTRTError, match=r"error: 35\..*pip install tensorrt-cu12"):
            action()


def test_workspace_is_fraction_of_free_memory_after_empty_cache(
    gpu, backend, saved_model, monkeypatch
):
    gpu.free_bytes = 1 << 20
    backend.build(*saved_model)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(gpu, "free_bytes", 4 << 30))
    backend.build(*saved_model)
    assert gpu.workspace_limits == [1 << 30, 3 << 30]


def test_out_of_memory_is_not_attributed_to_layer(gpu, backend, saved_model):
    gpu.build_failure = (
        "Could not find any implementation for node net.conv/Conv_0 due to insufficient workspace."
    )
    with pytest.raises(LightningTRTError, match="too little GPU memory") as error_info:
        backend.build(*saved_model)
    assert not isinstance(error_info.value, BuildError)


def test_missing_device_is_named(backend, saved_model):
    with pytest.raises(LightningTRTError, match="no CUDA device 3"):
        backend.build(*saved_model, device=3)


def test_moved_export_runs_on_numpy_and_device_arrays_without_torch(
    export_directory, tmp_path, pytestconfig
):
    moved_directory = shutil.move(export_directory, tmp_path / "moved")
    script = """
import sys, numpy, pytest, lightning_trt, lightning_trt.cli.parsing
from tests.fakes.device_arrays import to_fake_device
from tests.fakes.installation import install_fake_gpu

gpu = install_fake_gpu(pytest.MonkeyPatch(), patch_torch=False)
for backend in ("tensorrt", "onnxruntime", "openvino"):
    assert lightning_trt.load(sys.argv[1], backend)(numpy.ones((1, 32, 8, 8))).any()
assert gpu.execution_count == 1
device_input = to_fake_device(numpy.ones((1, 32, 8, 8), "float16"))
assert numpy.asarray(lightning_trt.load(sys.argv[1], "tensorrt")(device_input)).any()
forbidden = {"torch", "lightning", "pytorch_lightning", "onnxscript", "openvino_telemetry"}
assert not forbidden & sys.modules.keys(), forbidden & sys.modules.keys()
"""
    subprocess.run(
        [sys.executable, "-c", script, moved_directory], check=True, cwd=pytestconfig.rootpath
    )
