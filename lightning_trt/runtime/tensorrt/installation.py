"""Suggest the TensorRT package that matches this machine's driver and GPU."""

from __future__ import annotations

import re
from importlib import metadata

from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.tensorrt import cuda
from lightning_trt.runtime.tensorrt.failures import is_out_of_memory

# The CUDA versions for which TensorRT has wheels.
_MIN_CUDA_MAJOR = 12
_MAX_CUDA_MAJOR = 13
_VOLTA_CAPABILITY = (7, 0)
_RTX_CAPABILITIES = {(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)}


def get_distribution_name(package: str) -> str:
    """Return pip's name for the build of `package` for this driver, such as "tensorrt-cu12"."""
    name = package.replace("_", "-")
    if not cuda.is_available():
        return name
    return f"{name}-cu{min(max(cuda.get_driver_version()[0], _MIN_CUDA_MAJOR), _MAX_CUDA_MAJOR)}"


def suggest_fix(package: str, cause: str, device: int | None = None) -> str:
    """Return the fix for a TensorRT `package` that failed with `cause`, on `device` if known."""
    try:
        major, minor = cuda.get_driver_version()
        capability = None if device is None else cuda.get_capability(device)
    except LightningTRTError:
        return f"Install it again, with {_format_reinstall_commands(package)}."
    if is_out_of_memory(cause):
        return "Free some of the GPU's memory; `nvidia-smi` shows which processes use it."
    if device is not None and capability is not None:
        gpu = cuda.describe_device(device)
        if capability < _VOLTA_CAPABILITY:
            return f"No TensorRT 10 or later supports {gpu}. Use a newer GPU."
        if package == "tensorrt_rtx" and capability not in _RTX_CAPABILITIES:
            command = f"pip install {get_distribution_name('tensorrt')}"
            return f"TensorRT-RTX does not support {gpu}. Use TensorRT, from `{command}`."
        if capability == _VOLTA_CAPABILITY:
            commands = _format_reinstall_commands(package, '"tensorrt-cu12>=10.3,<10.5"')
            return f"TensorRT 10.4 is the last for {gpu}: run {commands}."
    if major < _MIN_CUDA_MAJOR:
        return f"The driver is for CUDA {major}.{minor}. Upgrade it to CUDA 12 or later."
    return (
        f"The driver is for CUDA {major}.{minor}, so install the newest build for that: "
        f"{_format_reinstall_commands(package)}. On a Jetson, install JetPack 6.1 or later instead."
    )


def _format_reinstall_commands(package: str, requirement: str | None = None) -> str:
    """Return the pip commands that replace `package`, whose builds overwrite each other's files."""
    pattern = rf"{package}(_cu\d+)?(_libs|_bindings)?"
    installed = {(entry.name or "").replace("-", "_") for entry in metadata.distributions()}
    conflicting = " ".join(sorted(name for name in installed if re.fullmatch(pattern, name)))
    install = f"`pip install {requirement or get_distribution_name(package)}`"
    return f"`pip uninstall {conflicting}`, then {install}" if conflicting else install
