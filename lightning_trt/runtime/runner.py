"""The base class that runs one partition, with the input checks that all backends share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_trt.arguments import Shape
from lightning_trt.artifact import arrays
from lightning_trt.artifact.arrays import Array, Tensor
from lightning_trt.artifact.fixed_point import encode_input
from lightning_trt.artifact.manifest import Input, Partition
from lightning_trt.artifact.shapes import find_empty_batch_substitutes
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import describe_exception
from lightning_trt.runtime import validation
from lightning_trt.runtime.signatures import SignatureCache
from lightning_trt.runtime.tensorrt.device_array import DeviceArray
from lightning_trt.runtime.tensorrt.layers import Layer


class ShapeError(LightningTRTError):
    """A partition does not support the shapes of the inputs."""


@dataclass(frozen=True)
class _InputPlan:
    """How to run inputs whose classes, dtypes and shapes have been validated."""

    inputs_to_cast: list[Input]
    # The shape of each output if the batch is empty, and otherwise None.
    empty_shapes: dict[str, Shape] | None
    value_checks: tuple[validation.ValueCheck, ...] = ()


class Runner(ABC):
    """Runs one partition on torch tensors, NumPy arrays or device arrays, and returns that kind."""

    on_gpu = False
    # The kernels of the engine. Empty on a CPU backend.
    layers: tuple[Layer, ...] = ()

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self._encoded_inputs = {s.name: s for s in partition.inputs if s.fixed_point_unit}
        self._input_plans: SignatureCache[_InputPlan] = SignatureCache()

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            return self._check_and_run(inputs)
        except LightningTRTError:
            raise
        except Exception as error:  # The runtimes' exception classes share no other base.
            raise wrap_error(self.partition.name, error) from error

    def _check_and_run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        partition = self.partition
        tensors = {spec.name: inputs[spec.name] for spec in partition.inputs if spec.name in inputs}
        for name, value in tensors.items():
            if not arrays.is_tensor(value):
                cause = f"input {name!r} is a {type(value).__name__}"
                raise self._create_error(f"{cause}. Pass a torch tensor or an array")
        # A graph may use none of the arguments, which still determine the type of its outputs.
        has_device_arrays = any(map(arrays.is_device_array, (tensors or inputs).values()))
        if has_device_arrays:
            tensors = self.import_device_arrays(tensors)
            # Without torch, only the host can encode an input.
            tensors |= {n: np.asarray(tensors[n]) for n in tensors.keys() & self._encoded_inputs}
        signature = tuple([(type(t), t.dtype, t.shape) for t in tensors.values()])
        if (plan := self._input_plans.get(signature)) is None:
            plan = self._input_plans.add_entry(signature, self._validate_inputs(tensors))
        for spec in plan.inputs_to_cast:
            tensors[spec.name] = arrays.cast_tensor(tensors[spec.name], spec.dtype)
        device_checks = []
        for check in plan.value_checks:
            tensor = tensors[check.spec.name]
            if arrays.is_torch(tensor) and not tensor.is_cpu:
                device_checks.append(check)
            elif violation := _describe_violation(check, tensor):
                raise self._create_error(violation)
        like = next(filter(arrays.is_torch, (tensors or inputs).values()), None)
        if (shapes := plan.empty_shapes) is not None:
            outputs = {s.name: np.empty(shapes[s.name], s.dtype) for s in partition.outputs}
            if has_device_arrays:
                pool = next(x.pool for x in tensors.values() if isinstance(x, DeviceArray))
                allocate = DeviceArray.allocate_array
                return {name: allocate(pool, x.shape, x.dtype) for name, x in outputs.items()}
            return outputs if like is None else _to_torch(outputs, like)
        feed = tensors | {k: encode_input(s, tensors[k]) for k, s in self._encoded_inputs.items()}
        if has_device_arrays:
            outputs = self._run_device_arrays(feed)
        elif like is None:
            outputs = self._run_numpy({k: np.asarray(v, order="C") for k, v in feed.items()})
        else:
            outputs = self._run_torch(feed, like)
        outputs = {s.name: arrays.cast_tensor(outputs[s.name], s.dtype) for s in partition.outputs}
        if device_checks:
            validation.invalidate_outputs(partition, device_checks, tensors, outputs)
        return outputs

    def synchronize(self) -> None:  # noqa: B027
        """Wait until every call has finished. Only calls on a GPU are asynchronous."""

    def attach_profiler(self, callback: Callable[[str, float], None]) -> None:  # noqa: B027
        """Pass each kernel's name and milliseconds to `callback` in all later calls.

        This cannot be undone, and makes the calls slower. Only TensorRT reports kernels.
        """

    def import_device_arrays(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with a `DeviceArray` view of each device array, once it is written."""
        names = [name for name, value in values.items() if arrays.is_device_array(value)]
        raise self._create_error(
            f"inputs {names} are in CUDA memory, but this backend runs on the CPU. Load the export "
            'with backend="tensorrt" on a GPU, or copy them to NumPy arrays'
        )

    def _run_device_arrays(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run on the result of `import_device_arrays`, which may include NumPy arrays."""
        raise NotImplementedError

    @abstractmethod
    def _run_numpy(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Run on contiguous arrays of the partition's dtypes."""

    def _run_torch(self, inputs: dict[str, Tensor], like: Tensor) -> dict[str, Tensor]:
        """Run on torch tensors, and return the outputs on the device of `like`."""
        return _to_torch(self._run_numpy({k: arrays.to_numpy(v) for k, v in inputs.items()}), like)

    def _validate_inputs(self, tensors: Mapping[str, Tensor]) -> _InputPlan:
        inputs_to_cast = []
        for spec in (spec for spec in self.partition.inputs if spec.name in tensors):
            if (dtype := arrays.get_dtype_name(tensors[spec.name])) != spec.dtype:
                if not arrays.can_cast_safely(dtype, spec.dtype):
                    cause = f"input {spec.name!r} is {dtype}. Convert it to {spec.dtype}"
                    raise self._create_error(cause)
                inputs_to_cast.append(spec)
        array_names = [name for name, tensor in tensors.items() if not arrays.is_torch(tensor)]
        if 0 < len(array_names) < len(tensors):
            device_names = [name for name in array_names if arrays.is_device_array(tensors[name])]
            subject = f"{device_names} are device" if device_names else f"{array_names} are NumPy"
            cause = f"inputs {subject} arrays among torch tensors. Use one type"
            raise self._create_error(cause)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if (rejection := self.partition.explain_rejection(shapes)) is None:
            return _InputPlan(inputs_to_cast, None, validation.plan_checks(self.partition, shapes))
        if substitutes := find_empty_batch_substitutes(self.partition, shapes):
            return _InputPlan(inputs_to_cast, self._infer_empty_shapes(substitutes))
        fix = "Pass supported shapes, or widen the profile with `shapes=` or `build --shapes`"
        raise ShapeError(f"Cannot run {self.partition.name!r}: {rejection}. {fix}.")

    def _infer_empty_shapes(self, batches: Mapping[int, Mapping[str, Shape]]) -> dict[str, Shape]:
        """Return the output shapes for an empty batch, from input shapes at two batch sizes."""
        small_size, large_size = batches
        specs = self.partition.inputs
        small, large = (
            self._run_numpy(
                {s.name: encode_input(s, np.zeros(shapes[s.name], s.dtype)) for s in specs}
            )
            for shapes in batches.values()
        )
        empty_shapes = {}
        for name in (spec.name for spec in self.partition.outputs):
            pairs = list(zip(small[name].shape, large[name].shape, strict=True))
            changed = [(a, b) for a, b in pairs if a != b]
            if not changed or any(a * large_size != b * small_size for a, b in changed):
                raise self._create_error(
                    f"the batch is empty, and the size of output {name!r} is not proportional to "
                    "the batch size. Skip the call for an empty batch"
                )
            empty_shapes[name] = tuple(a if a == b else 0 for a, b in pairs)
        return empty_shapes

    def _create_error(self, cause: str) -> LightningTRTError:
        return LightningTRTError(f"Cannot run {self.partition.name!r}: {cause}.")


def wrap_error(partition_name: str, error: Exception) -> LightningTRTError:
    """Return the error to raise for another library's `error` in a call of a partition."""
    return LightningTRTError(
        f"Cannot run {partition_name!r}: {describe_exception(error).rstrip('.')}. "
        "Pass dense tensors that hold data, and check the free memory."
    )


def _describe_violation(check: validation.ValueCheck, tensor: Tensor) -> str | None:
    """Run `check` on a host tensor, or on a `DeviceArray`, which is downloaded only if invalid."""
    if not isinstance(tensor, DeviceArray):
        return check.describe_violation(tensor)
    is_invalid = tensor.has_invalid_values(check.spec.rejects, check.bounds)
    return check.describe_violation(np.asarray(tensor)) if is_invalid else None


def _to_torch(outputs: Mapping[str, Array], like: Tensor) -> dict[str, Tensor]:
    tensors = {name: arrays.to_torch(array) for name, array in outputs.items()}
    return tensors if like.is_cpu else {k: v.to(like.device) for k, v in tensors.items()}
