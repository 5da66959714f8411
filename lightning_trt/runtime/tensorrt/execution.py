"""Run a TensorRT engine, with one binding logic for NumPy, torch and device arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from math import prod
from typing import Any, Protocol, TypeVar, cast
from weakref import finalize

import numpy as np

from lightning_trt.arguments import Shape
from lightning_trt.artifact.arrays import Array, Tensor, cast_tensor
from lightning_trt.artifact.manifest import Partition
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.tensorrt import array_interface, cuda
from lightning_trt.runtime.tensorrt.array_memory import ArrayMemory
from lightning_trt.runtime.tensorrt.cuda_graph import CudaGraph
from lightning_trt.runtime.tensorrt.device_engine import DeviceEngine
from lightning_trt.runtime.tensorrt.driver_memory import DriverMemory
from lightning_trt.runtime.tensorrt.layers import Layer

# `trt.nptype` does not support BF16.
_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


class Memory(Protocol):
    """Device memory and a stream. Addresses are 256-byte aligned and never null."""

    def enter_call(self) -> AbstractContextManager[None]:
        """Scope one call. Its addresses stay valid until the end, when its downloads complete."""

    def upload_input(self, name: str, tensor: Tensor) -> int:
        """Return the device address of `tensor`."""

    def allocate_buffer(self, name: str, size: int) -> int:
        """Return the device address of `size` bytes for an output."""

    def enter_stream(self) -> AbstractContextManager[int]:
        """Yield the handle of a stream that runs after the uploads and before the downloads."""

    def download_outputs(self, layouts: Mapping[str, tuple[Shape, str]]) -> dict[str, Tensor]:
        """Return outputs of these shapes and dtypes, in memory that no later call uses."""

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Synchronize the stream, and free the buffers."""


MemoryT = TypeVar("MemoryT", bound=Memory)


class TensorRTRunner(Runner):
    on_gpu = True

    def __init__(
        self,
        partition: Partition,
        engine: DeviceEngine,
        cuda_graph: bool = False,
        layers: tuple[Layer, ...] = (),
    ) -> None:
        super().__init__(partition)
        self.layers = layers
        self._engine = engine
        self._memories: dict[object, Memory] = {}
        self._last_memory: Memory | None = None
        self._lock = threading.Lock()  # A context stores the shapes and addresses of one call.
        self._graph = CudaGraph(cuda_graph)
        finalize(self, _release_resources, engine, self._memories, self._graph, self._lock)
        trt = engine.library.trt
        native = engine.native
        # The engine's dtypes, which are narrower than the partition's where the graph has float64.
        self._input_dtypes: dict[str, str] = {}
        self._output_dtypes: dict[str, str] = {}
        for name in map(native.get_tensor_name, range(native.num_io_tensors)):
            if native.get_tensor_location(name) != trt.TensorLocation.DEVICE:
                raise self._create_error(f"{name!r} is a shape tensor. Compute it in the caller")
            is_input = native.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            dtypes = self._input_dtypes if is_input else self._output_dtypes
            dtype = native.get_tensor_dtype(name).name
            dtypes[name] = _DTYPE_NAMES.get(dtype, dtype.lower())
        engine.create_context()
        self._allocator = _create_allocator(trt)
        self._data_dependent_outputs: set[str] = set()
        # The context's current input shapes, and the output shapes and sizes that they determine.
        self._input_shapes: list[Shape] | None = None
        self._output_shapes: dict[str, Shape] = {}
        self._output_bytes: dict[str, int] = {}

    def synchronize(self) -> None:
        if self._last_memory is not None:
            self._last_memory.synchronize()

    def attach_profiler(self, callback: Callable[[str, float], None]) -> None:
        class Profiler(self._engine.library.trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                callback(layer_name, ms)

        with self._lock:
            self.synchronize()
            with cuda.enter_device_context(self._engine.device):
                self._graph.disable_capture()  # A replayed CUDA graph does not call the profiler.
            self._engine.context.profiler = Profiler()  # The bindings keep it alive.

    def import_device_arrays(self, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return array_interface.import_arrays(values, self._get_memory(ArrayMemory).pool)
        except array_interface.InterfaceError as error:
            raise self._create_error(str(error)) from None

    def _run_device_arrays(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._execute_engine(self._get_memory(ArrayMemory), inputs)

    def _run_numpy(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._execute_engine(self._get_memory(DriverMemory), inputs)

    def _run_torch(self, inputs: dict[str, Tensor], like: Tensor) -> dict[str, Tensor]:
        from lightning_trt.runtime.tensorrt import torch_memory

        if not torch_memory.has_cuda():
            return super()._run_torch(inputs, like)
        outputs = self._execute_engine(self._get_memory(torch_memory.TorchMemory), inputs)
        return {name: tensor.to(like.device) for name, tensor in outputs.items()}

    def _get_memory(self, memory_type: Callable[[int], MemoryT]) -> MemoryT:
        with self._lock:
            if memory_type not in self._memories:
                self._memories[memory_type] = memory_type(self._engine.device)
            return cast(MemoryT, self._memories[memory_type])

    def _execute_engine(self, memory: Memory, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        allocator = self._allocator
        inputs = {k: cast_tensor(inputs[k], dtype) for k, dtype in self._input_dtypes.items()}
        with self._lock, memory.enter_call():
            if memory is not self._last_memory:
                self.synchronize()  # A context must not run on two streams at once.
                self._last_memory = memory
            if (shapes := [tuple(t.shape) for t in inputs.values()]) != self._input_shapes:
                self._input_shapes = None
                self._set_shapes(inputs)
                self._input_shapes = shapes
            addresses = {name: memory.upload_input(name, tensor) for name, tensor in inputs.items()}
            addresses |= {k: memory.allocate_buffer(k, n) for k, n in self._output_bytes.items()}
            allocator.memory = memory
            allocator.shapes = dict(self._output_shapes)
            with memory.enter_stream() as stream:
                has_succeeded = self._graph.enqueue_call(self._enqueue_engine, addresses, stream)
            if (error := allocator.error) is not None:
                # Its traceback references this runner, which the allocator must not keep alive.
                allocator.error = None
                raise error
            if not has_succeeded:
                raise self._create_engine_error("run")
            for name in self._data_dependent_outputs:
                # TensorRT 10.16 can still report -1 here, which a reshape would silently infer.
                if -1 in allocator.shapes.get(name, (-1,)):
                    raise self._create_engine_error(f"infer the shape of {name!r}")
            layouts = {k: (allocator.shapes[k], dtype) for k, dtype in self._output_dtypes.items()}
            return memory.download_outputs(layouts)

    def _set_shapes(self, inputs: Mapping[str, Tensor]) -> None:
        """Set the context's input shapes, and infer the output shapes."""
        # No local references the context, which a traceback would keep past `DeviceEngine.close`.
        engine = self._engine
        if self._graph.is_in_use:
            self.synchronize()
        self._graph.discard_graph()
        for name, tensor in inputs.items():
            if not engine.context.set_input_shape(name, tuple(tensor.shape)):
                raise self._create_engine_error(f"set the shape of {name!r}")
        self._output_shapes = {}
        self._output_bytes = {}
        for name, dtype in self._output_dtypes.items():
            if name in self._data_dependent_outputs:
                continue
            try:
                shape = tuple(engine.context.get_tensor_shape(name))
            # Contradictory input shapes raise ValueError, or RuntimeError from TensorRT 11.2 on.
            except (ValueError, RuntimeError):
                raise self._create_engine_error(f"infer the shape of {name!r}") from None
            if -1 in shape:  # It is known only after execution, as for non-maximum suppression.
                # Set the allocator only once: the bindings add a reference to it each time.
                if not engine.context.set_output_allocator(name, self._allocator):
                    raise self._create_engine_error(f"allocate {name!r}")
                self._data_dependent_outputs.add(name)
            else:
                self._output_shapes[name] = shape
                self._output_bytes[name] = prod(shape) * np.dtype(dtype).itemsize
        if not self._data_dependent_outputs:
            self._graph.set_sizes({k: t.nbytes for k, t in inputs.items()}, self._output_bytes)

    def _enqueue_engine(self, addresses: Mapping[str, int], stream: int) -> bool:
        for name, address in addresses.items():
            if not self._engine.context.set_tensor_address(name, address):
                raise self._create_engine_error(f"set the address of {name!r}")
        return self._engine.context.execute_async_v3(stream)

    def _create_engine_error(self, action: str) -> LightningTRTError:
        library = self._engine.library
        cause = f"{library.title} could not {action} ({library.explain_failure()})"
        return self._create_error(f"{cause}. Check the inputs and the GPU's free memory")


def _release_resources(
    engine: DeviceEngine, memories: Mapping[object, Memory], graph: CudaGraph, lock: threading.Lock
) -> None:
    with lock:  # At exit, a daemon thread may be in a call.
        for memory in memories.values():  # First, because the engine may still be running.
            memory.close()
        with cuda.enter_device_context(engine.device):
            graph.discard_graph()
        engine.close()


def _create_allocator(trt: Any) -> Any:
    class Allocator(trt.IOutputAllocator):
        """Allocates the outputs whose shape depends on the data."""

        memory: Memory
        shapes: dict[str, Shape]
        error: Exception | None = None

        def reallocate_output(self, name: str, address: int, size: int, alignment: int) -> int:
            try:
                return self.memory.allocate_buffer(name, size)
            except Exception as error:  # The bindings would print it and continue.
                self.error = error
                return 0

        def reallocate_output_async(
            self, name: str, address: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, address, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
