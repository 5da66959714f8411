"""The OpenVINO backend, which runs the ONNX file on INT8 CPU kernels where those are exact."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lightning_trt.artifact import arrays
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.minimal_models import parse_model
from lightning_trt.build.cpu import CpuBackend
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import describe_exception, log
from lightning_trt.runtime import packages
from lightning_trt.runtime.openvino_workarounds import apply_workarounds, find_integer_limits
from lightning_trt.runtime.runner import Runner, ShapeError
from lightning_trt.verify import reference

# By default, OpenVINO computes the float layers in bfloat16 on CPUs that support it.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32"}
_SATURATION_GRAPH = """(float[1, 32, 2, 2] x) => (float[1, 32, 2, 2] y) {
    quantized = QuantizeLinear(x, one, zero)
    input = DequantizeLinear(quantized, one, zero)
    weight = DequantizeLinear(w, one, zero)
    y = Conv(input, weight)
}"""


@cache
def get_shared_core() -> Any:
    # Each core replaces the thread's signal stack. Freeing two out of order makes Ctrl-C a crash.
    return packages.import_package("openvino").Core()


@cache
def has_exact_int8_sums() -> bool:
    """Return whether this CPU's INT8 kernels are exact. Without VNNI, sums of products saturate."""
    weight = np.full((32, 32, 1, 1), 127, np.int8)
    proto = parse_model(_SATURATION_GRAPH, w=weight, one=np.float32(1), zero=np.int8(0))
    core = get_shared_core()
    model = core.compile_model(core.read_model(proto.SerializeToString()), "CPU", SETTINGS)
    return bool((model(np.full((1, 32, 2, 2), 127, np.float32))[0] == 32 * 127 * 127).all())


class OpenVinoBackend(CpuBackend):
    def open(
        self, onnx_path: Path, partition: Partition, *, plugins: Sequence[str] = (), device: int = 0
    ) -> Runner:
        """Return the fastest variant of the file that compiles and matches its reference."""
        if names := [spec.name for spec in partition.inputs if spec.fixed_point_unit]:
            raise LightningTRTError(
                f"OpenVINO has no 64-bit arithmetic, which {onnx_path.name} needs for the FP64 "
                f'inputs {names}. Use the backend "onnxruntime".'
            )
        has_integers = any(spec.dtype.endswith(("int32", "int64")) for spec in partition.inputs)
        limits = find_integer_limits(onnx_path) if has_integers else {}
        variants = [(False, self.runs_int8), (True, self.runs_int8), (True, False)]
        errors: list[Exception] = []
        for widen_half, use_int8 in dict.fromkeys(variants):
            try:
                runner = _Runner(partition, _compile_model(onnx_path, widen_half, use_int8), limits)
                _check_reference(onnx_path, runner)
            except Exception as error:  # Its front ends raise classes with no other common base.
                errors.append(error)
                continue
            if use_int8 != self.runs_int8:
                log.warning(
                    "OpenVINO simulates INT8 in float for %s, so its latency says nothing about "
                    "INT8. With INT8 kernels: %s",
                    onnx_path.name,
                    describe_exception(errors[-1]),
                )
            return runner
        raise self._create_load_error(onnx_path, errors[-1]) from errors[-1]


def _compile_model(onnx_path: Path, widen_half: bool, use_int8: bool) -> Any:
    core = get_shared_core()
    settings = SETTINGS | ({} if use_int8 else {"LP_TRANSFORMS_MODE": "NO"})
    with TemporaryDirectory() as directory:
        model = core.read_model(apply_workarounds(onnx_path, Path(directory), widen_half))
        return core.compile_model(model, "CPU", settings)


def _check_reference(onnx_path: Path, runner: Runner) -> None:
    """Raise if `runner` deviates from the reference stored beside `onnx_path`, if there is one."""
    path = onnx_path.with_name(runner.partition.reference_name)
    with suppress(ShapeError):  # The shape profile was narrowed after the reference was written.
        if path.exists() and not (result := reference.check_reference(path, runner)).has_passed:
            raise LightningTRTError(f"OpenVINO miscomputes the file: {result}.")


class _Runner(Runner):
    def __init__(self, partition: Partition, model: Any, integer_limits: Mapping[str, int]) -> None:
        super().__init__(partition)
        self._integer_limits = integer_limits
        self._openvino = packages.import_package("openvino")
        self._request = model.create_infer_request()
        self._lock = threading.Lock()
        indices = {name: i for i, output in enumerate(model.outputs) for name in output.names}
        self._outputs = [(spec.name, indices[spec.name], spec.dtype) for spec in partition.outputs]

    def _run_numpy(self, inputs: dict[str, Array]) -> dict[str, Array]:
        for name, limit in self._integer_limits.items():
            magnitude = max(-int(inputs[name].min(initial=0)), int(inputs[name].max(initial=0)))
            if magnitude > limit:
                raise self._create_error(
                    f"input {name!r} holds an integer of magnitude {magnitude}, and OpenVINO is "
                    f'exact only up to {limit}. Use the backend "onnxruntime"'
                )
        tensors = {name: self._to_tensor(array) for name, array in inputs.items()}
        with self._lock:
            try:
                results = self._request.infer(tensors).to_tuple()
            except RuntimeError as error:
                cause = f"OpenVINO failed with {error}. Check the inputs"
                raise self._create_error(cause) from error
        return {  # OpenVINO labels bfloat16 data as float16.
            name: results[index].view(dtype) if dtype == "bfloat16" else results[index]
            for name, index, dtype in self._outputs
        }

    def _to_tensor(self, array: Array) -> Any:
        if not arrays.is_bfloat16(array):
            return self._openvino.Tensor(array)
        tensor = self._openvino.Tensor(self._openvino.Type.bf16, self._openvino.Shape(array.shape))
        np.copyto(tensor.data.view(array.dtype), array)
        return tensor
