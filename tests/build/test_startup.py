"""A TensorRT installation that cannot start is detected early, with a suggested fix."""

import sys
from unittest import mock

import pytest

from lightning_trt.build.backend import Build
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.tensorrt.failures import StartError
from tests.artifact import graphs
from tests.fakes import installation
from tests.fakes.tensorrt_api import make_tensorrt_rtx_module
from tests.harness import Task, fit_model, make_image_batches
from tests.models import SmallResNet

UNSUPPORTED_GPU = {"build_failure": "Target GPU SM is not supported by this TensorRT release."}


@pytest.fixture(autouse=True)
def only_standard_tensorrt(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)


@pytest.fixture
def break_import(monkeypatch, tmp_path):
    """Replaces a package with one that is installed but lacks its shared library."""

    def install_broken_package(name):
        (tmp_path / f"{name}.py").write_text("raise ImportError('libnvinfer.so: no such file')")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, name, None)  # So that the present entry is restored.
        del sys.modules[name]

    return install_broken_package


@pytest.mark.parametrize("name", ["tensorrt", "auto"])
@pytest.mark.parametrize(
    ("gpu_settings", "message"),
    [
        (
            {"can_initialize": False},
            r"error: 35\. The driver is for CUDA 12\.4.*pip install tensorrt-cu12",
        ),
        ({"can_initialize": False, "driver_version": 11080}, r"CUDA 11\.8\. Upgrade it"),
        (UNSUPPORTED_GPU | {"capability": (6, 1)}, r"\(SM 6\.1\)\. Use a newer GPU"),
        (UNSUPPORTED_GPU | {"capability": (7, 0)}, r'pip install "tensorrt-cu12>=10\.3,<10\.5"'),
        (
            UNSUPPORTED_GPU | {"capability": (12, 0), "driver_version": 13000},
            "newest build.*tensorrt-cu13",
        ),
        ({"build_failure": "Cuda Runtime (out of memory)"}, "Free some of the GPU's memory"),
    ],
)
def test_start_error_suggests_fix_for_each_cause(gpu, name, gpu_settings, message):
    vars(gpu).update(gpu_settings)
    with pytest.raises(
        StartError, match=rf"TensorRT 11\.4\.0 cannot start.*{message}"
    ) as error_info:
        select_backend(name, use_cuda=True)
    assert "Rewrite that operation" not in str(error_info.value)
    assert gpu.context_depth == 0


def test_rtx_on_hopper_suggests_standard_tensorrt(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", make_tensorrt_rtx_module())
    vars(gpu).update(UNSUPPORTED_GPU, capability=(9, 0))
    with pytest.raises(StartError, match=r"RTX 1\.7\.1 cannot.*SM 9\.0.*pip install tensorrt-cu12"):
        select_backend("auto", use_cuda=True)


@pytest.mark.parametrize("version", ["8.6.1.post1", "10.0.1", "10.2.0"])
def test_old_version_is_rejected(monkeypatch, version):
    installation.install_fake_gpu(monkeypatch, version)
    with pytest.raises(StartError, match=rf"TensorRT {version} cannot start.* 10\.3 or later"):
        select_backend("auto", use_cuda=True, will_build=False)


def test_auto_falls_back_to_other_tensorrt_package_but_never_to_cpu(
    gpu, break_import, monkeypatch, caplog
):
    break_import("tensorrt")
    with pytest.raises(StartError, match=r"does not import: libnvinfer.*tensorrt-cu12"):
        select_backend("auto", use_cuda=True)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", make_tensorrt_rtx_module())
    assert select_backend("auto", use_cuda=True).name == "tensorrt_rtx"
    assert "libnvinfer.so" in caplog.text


def test_suggested_fix_uninstalls_installed_distributions(gpu, break_import):
    break_import("tensorrt_rtx")
    commands = r"`pip uninstall tensorrt_rtx .*_libs`, then `pip install tensorrt-rtx-cu12`"
    with pytest.raises(StartError, match=commands):
        select_backend("tensorrt_rtx", use_cuda=True)


def test_startup_network_is_built_once_and_not_for_loading(gpu):
    select_backend("auto", use_cuda=True, will_build=False)
    assert gpu.build_count == 0
    for name in ("auto", "tensorrt"):
        select_backend(name, use_cuda=True)
    assert gpu.build_count == 1


def test_start_error_is_raised_before_first_step(gpu):
    vars(gpu).update(UNSUPPORTED_GPU)
    task = Task(SmallResNet())
    with pytest.raises(LightningTRTError, match="cannot start"):
        fit_model(task, make_image_batches(2, 2), export={"backend": "tensorrt"})
    assert task.trainer.global_step == 0


def test_start_error_after_training_is_not_retried_on_submodules(gpu):
    class DriverFailureTask(Task):
        def on_train_end(self):
            gpu.can_initialize = False

    backend_class = type(select_backend("tensorrt", use_cuda=True))
    with (
        mock.patch.object(
            backend_class, "build", autospec=True, side_effect=backend_class.build
        ) as build,
        pytest.raises(LightningTRTError, match=r"The export failed: TensorRT \S+ cannot start"),
    ):
        fit_model(
            DriverFailureTask(SmallResNet()),
            make_image_batches(2, 2),
            export={"backend": "tensorrt"},
        )
    assert build.call_count == 1


@pytest.mark.parametrize("gpu_settings", [{"can_initialize": False}, UNSUPPORTED_GPU])
def test_cpu_backend_skips_rtx_that_cannot_start(gpu, monkeypatch, tmp_path, gpu_settings):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", make_tensorrt_rtx_module())
    vars(gpu).update(gpu_settings, context_depth=1)  # The fake needs a context, unlike RTX.
    backend = select_backend("onnxruntime", use_cuda=False)
    assert backend.build(*graphs.save_model(tmp_path, graphs.make_block())) == Build()
