"""Replay an engine's kernels as one CUDA graph while its input shapes repeat.

A graph fixes the shapes, the addresses and the state of its execution context. So there is one
graph at a time, and it runs on static buffers, to which each call's tensors are copied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from ctypes import c_size_t, c_uint64, c_void_p, pointer
from pathlib import Path

from lightning_trt.artifact import nodes
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import log
from lightning_trt.runtime.tensorrt.cuda import Buffers, call_driver, create_stream

# The consecutive calls with equal shapes that trigger a capture. The count doubles with each
# capture, since traffic whose shapes keep changing would never amortize their cost.
FIRST_CAPTURE_CALL_COUNT = 3
_MAX_CAPTURE_CALL_COUNT = 384
# Of the inputs and outputs. Above this, copying them costs more than the kernel launches.
_MAX_IO_BYTES = 16 << 20
_THREAD_LOCAL_MODE = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, which lets other threads allocate.
# Control flow and data-dependent shapes need the host, and a random seed would be replayed.
_UNCAPTURABLE_OPS = {
    *("If", "Loop", "Scan", "GRU", "LSTM", "RNN", "NonZero", "NonMaxSuppression"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}

# Binds any addresses by tensor name, enqueues the engine on a stream, and returns its success.
Enqueue = Callable[[Mapping[str, int], int], bool]


def is_capturable(onnx_path: Path) -> bool:
    """Return whether the file's engine runs entirely on the device. A plugin may not."""
    graph = nodes.load_model(onnx_path).graph
    return not any(node.domain or node.op_type in _UNCAPTURABLE_OPS for node in graph.all_nodes())


class CudaGraph:
    """The CUDA graph of one execution context. Its CUDA context must be current for every call."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._buffers = Buffers()
        self._input_bytes: Mapping[str, int] = {}
        self._output_bytes: Mapping[str, int] = {}
        self._should_capture = False
        self._executable: c_void_p | None = None
        self._call_count = 0
        self._capture_threshold = FIRST_CAPTURE_CALL_COUNT

    def set_sizes(self, input_bytes: Mapping[str, int], output_bytes: Mapping[str, int]) -> None:
        self._input_bytes = input_bytes
        self._output_bytes = output_bytes
        total_bytes = sum(input_bytes.values()) + sum(output_bytes.values())
        self._should_capture = self._is_enabled and total_bytes <= _MAX_IO_BYTES

    def enqueue_call(self, enqueue: Enqueue, addresses: Mapping[str, int], stream: int) -> bool:
        """Enqueue a call, through the graph if there is one. Return whether that succeeded."""
        self._call_count += 1
        is_warming_up = self._executable is None and self._call_count < self._capture_threshold
        if not self._should_capture or is_warming_up:
            return enqueue(addresses, stream)
        handle = c_void_p(stream)
        sizes = {**self._input_bytes, **self._output_bytes}
        static = {name: self._buffers.allocate_buffer(name, size) for name, size in sizes.items()}
        for name, size in self._input_bytes.items():
            _copy_on_device(static[name], addresses[name], size, handle)
        if self._executable is not None:
            call_driver("cuGraphLaunch", self._executable, handle)
        elif not self._run_and_capture(enqueue, static, handle):
            return False
        for name, size in self._output_bytes.items():
            _copy_on_device(addresses[name], static[name], size, handle)
        return True

    @property
    def is_in_use(self) -> bool:
        """Whether the stream may still have work that needs the buffers of `discard_graph`."""
        return bool(self._buffers)

    def discard_graph(self) -> None:
        """Destroy the graph, before the context's shapes change. Its work must have finished."""
        executable = self._executable
        self._executable = None
        self._should_capture = False
        self._call_count = 0
        if executable is not None:
            call_driver("cuGraphExecDestroy", executable)
        self._buffers.free_all()

    def disable_capture(self) -> None:
        """Discard the graph, whose work must have finished, and never capture another."""
        self._is_enabled = False
        self.discard_graph()

    def _run_and_capture(
        self, enqueue: Enqueue, addresses: Mapping[str, int], caller_stream: c_void_p
    ) -> bool:
        """Run once to flush TensorRT's deferred work, as NVIDIA prescribes, then capture a run."""
        call_driver("cuStreamSynchronize", caller_stream)
        stream = create_stream()  # Torch shares its streams, and their work would be captured.
        try:
            has_succeeded = enqueue(addresses, stream.value or 0)
            call_driver("cuStreamSynchronize", stream)
            if has_succeeded:
                self._capture_threshold = min(2 * self._capture_threshold, _MAX_CAPTURE_CALL_COUNT)
                try:
                    self._executable = _capture_graph(enqueue, stream)
                except LightningTRTError as error:  # The context remains usable.
                    log.debug("The engine runs without a CUDA graph: %s", error)
                    self._is_enabled = self._should_capture = False
        finally:
            call_driver("cuStreamDestroy_v2", stream)
        return has_succeeded


def _capture_graph(enqueue: Enqueue, stream: c_void_p) -> c_void_p:
    graph = c_void_p()
    executable = c_void_p()
    call_driver("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL_MODE)
    try:
        try:
            is_captured = enqueue({}, stream.value or 0)
        finally:
            call_driver("cuStreamEndCapture", stream, pointer(graph))
        if not is_captured:
            raise LightningTRTError("TensorRT cannot enqueue the engine during stream capture.")
        call_driver("cuGraphInstantiateWithFlags", pointer(executable), graph, c_uint64(0))
    finally:
        if graph:
            call_driver("cuGraphDestroy", graph)
    return executable


def _copy_on_device(target: int, source: int, size: int, stream: c_void_p) -> None:
    if size:
        arguments = c_uint64(target), c_uint64(source), c_size_t(size), stream
        call_driver("cuMemcpyDtoDAsync_v2", *arguments)
