"""A pytest plugin that installs a fake CUDA device in its process, on which `gpu` tests then run.

    pytest -p tests.cuda.plugin tests/cuda/test_scenarios.py

The device cannot be uninstalled, so `test_launcher.py` runs those tests in a subprocess.
"""

import ctypes
import os
import subprocess
import sys
import tempfile

# Autograd queries the driver of an accelerator for streams. This override exempts CUDA.
_IS_ACCELERATOR_SOURCE = """
/* bool at::accelerator::isAccelerator(c10::DeviceType) */
_Bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(signed char device_type) {
    const signed char private_use = 20;
    return device_type == private_use;
}
"""


def _preload_library(source):
    """Compile and load the C code `source`, whose symbols override those of later libraries."""
    with tempfile.TemporaryDirectory() as directory:
        library = f"{directory}/preloaded.so"
        command = ["gcc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def pytest_load_initial_conftests():
    if "torch" in sys.modules:
        raise RuntimeError(
            "Another plugin has imported torch, so the fake CUDA device cannot be installed. "
            "Set PYTEST_DISABLE_PLUGIN_AUTOLOAD=1."
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    _preload_library(_IS_ACCELERATOR_SOURCE)

    from tests.cuda.fake_device import runtime

    runtime.install_fake_device()


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:The fake quantizers run unfused")
