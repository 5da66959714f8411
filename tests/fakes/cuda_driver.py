"""A fake GPU, behind the interfaces of the CUDA driver and of `torch.cuda`."""

import copy
import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from tests.fakes.ptx_interpreter import Kernel

ALIGNMENT_BYTES = 256  # What cuMemAlloc guarantees.
PRIMARY_CONTEXT = 1
# From cuda.h.
_CU_STREAM_LEGACY = 1
_CU_STREAM_PER_THREAD = 2
_CU_MEMORYTYPE_DEVICE = 2
_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
_CU_STREAM_NON_BLOCKING = 1
_CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901


@dataclass
class FakeGpu:
    """The settings that a test can change, followed by the records that it can assert on."""

    name: str = "Fake GPU"
    capability: tuple[int, int] = (8, 9)
    # CUDA 12.4, as cuDriverGetVersion encodes it.
    driver_version: int = 12040
    free_bytes: int = 8 << 30
    # A message with which every build fails.
    build_failure: str | None = None
    # The name of a TensorRT method that fails.
    failing_method: str | None = None
    # The exception that `get_tensor_shape` raises.
    shape_error: Exception | None = None
    # Whether TensorRT can initialize CUDA.
    can_initialize: bool = True
    # Whether a data-dependent shape is still -1 after the run.
    omits_output_shapes: bool = False
    # Edits the ONNX model of each build in place, as a faulty compiler would.
    miscompile: Callable | None = None
    # The error code that a driver function returns instead of running, by function name.
    error_codes: dict[str, int] = field(default_factory=dict)
    # Whether an engine can run on a stream that is being captured.
    supports_capture: bool = True

    build_count: int = 0
    execution_count: int = 0
    capture_count: int = 0
    replay_count: int = 0
    allocation_count: int = 0
    synchronization_count: int = 0
    # The number of pushed CUDA contexts.
    context_depth: int = 0
    # The handles of the contexts that were pushed through the driver.
    context_stack: list[int] = field(default_factory=list)
    host_transfer_bytes: int = 0
    # One entry per build.
    initial_timing_caches: list[bytes] = field(default_factory=list)
    workspace_limits: list[int] = field(default_factory=list)
    optimization_levels: list[int] = field(default_factory=list)
    # "open <path>", "plugin <path>", "parse", "deserialize" and "host code", in order.
    load_events: list[str] = field(default_factory=list)
    # "wait" for each `wait_stream` call and "allocator" for each `set_output_allocator` call.
    execution_events: list[str] = field(default_factory=list)
    # The class names of destroyed resources, with " outside its context" if none was current.
    destroyed: list[str] = field(default_factory=list)
    tensor_addresses: dict[str, int] = field(default_factory=dict)
    streams: dict[int, "Stream"] = field(default_factory=dict)
    # The handle of a kernel is its index plus 1.
    kernels: list[Kernel] = field(default_factory=list)
    # By context, and for a per-thread stream by thread.
    default_streams: dict[tuple[int, int | None], "Stream"] = field(default_factory=dict)
    # The memory that is allocated, by this package or by a test, by address.
    allocations: weakref.WeakValueDictionary = field(default_factory=weakref.WeakValueDictionary)
    # The memory, graphs and streams that the driver has created and not yet freed, by handle.
    live_resources: dict[object, object] = field(default_factory=dict)


gpu = FakeGpu()


def assert_context_is_current():
    assert gpu.context_depth, "no CUDA context is current"


class Resource:
    """An object that must be created and destroyed while its CUDA context is current."""

    def __init__(self):
        assert_context_is_current()
        self._destroyed = gpu.destroyed

    def __del__(self):
        suffix = "" if gpu.context_depth else " outside its context"
        self._destroyed.append(type(self).__name__ + suffix)


class DeviceAllocation(Resource):
    context = PRIMARY_CONTEXT
    device = 0
    is_managed = False
    # Whether the kernels of the primary context can access it.
    is_accessible = True

    def __init__(self, size):
        super().__init__()
        assert size > 0, "cuMemAlloc rejects a size of 0"
        self.size = size
        self._data = np.full(size + ALIGNMENT_BYTES, 0xAB, np.uint8)
        self._offset = -self._data.ctypes.data % ALIGNMENT_BYTES
        self._address = self._data.ctypes.data + self._offset
        gpu.allocations[self._address] = self

    def __int__(self):
        return self._address

    def get_bytes(self):
        return self._data[self._offset :][: self.size]


class PinnedAllocation(DeviceAllocation):
    pass


class Stream:
    """Defers its tasks until it is waited for, so a missing wait gives wrong results."""

    def __init__(self, is_default=False):
        self._pending_tasks = []
        # None outside a capture, and False once the capture is invalidated.
        self._captured_tasks = None
        if not is_default:
            self.handle = len(gpu.streams) + _CU_STREAM_PER_THREAD + 1
            gpu.streams[self.handle] = self

    def synchronize(self):
        assert self._captured_tasks is None, "a stream cannot be synchronized during a capture"
        gpu.synchronization_count += 1
        self._run_pending_tasks()

    def _enqueue_task(self, task):
        tasks = self._pending_tasks if self._captured_tasks is None else self._captured_tasks
        tasks.append(task)

    def _run_pending_tasks(self):
        while self._pending_tasks:
            self._pending_tasks.pop(0)()


def get_stream(handle):
    """Return a stream. The handle of a default stream refers to that of the current context."""
    if handle not in (_CU_STREAM_LEGACY, _CU_STREAM_PER_THREAD):
        return gpu.streams[handle]
    key = gpu.context_stack[-1], threading.get_ident() if handle == _CU_STREAM_PER_THREAD else None
    return gpu.default_streams.setdefault(key, Stream(is_default=True))


class Driver:
    """libcuda, as ctypes exposes it."""

    def __getattribute__(self, name):
        if name in gpu.error_codes:
            return lambda *_: gpu.error_codes[name]
        return super().__getattribute__(name)

    def cuDriverGetVersion(self, version):
        version[0] = gpu.driver_version

    def cuDeviceGetCount(self, count):
        count[0] = 1

    def cuDeviceGet(self, handle, ordinal):
        handle[0] = ordinal

    def cuDeviceGetName(self, name, size, handle):
        name.value = gpu.name.encode()

    def cuDeviceGetAttribute(self, value, attribute, handle):
        value[0] = gpu.capability[attribute - _CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR]

    def cuDevicePrimaryCtxRetain(self, context, handle):
        context[0] = PRIMARY_CONTEXT

    def cuCtxPushCurrent_v2(self, context):
        gpu.context_depth += 1
        gpu.context_stack.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        gpu.context_depth -= 1
        gpu.context_stack.pop()

    def cuCtxGetCurrent(self, context):
        context[0] = [None, *gpu.context_stack][-1]

    def cuPointerGetAttributes(self, count, attributes, results, address):
        assert_context_is_current()
        if (allocation := _find_allocation(address.value, 1)) is None:
            return
        values = {  # By CUpointer_attribute.
            1: ctypes.c_void_p(allocation.context),
            2: ctypes.c_uint(_CU_MEMORYTYPE_DEVICE),
            3: ctypes.c_uint64(address.value if allocation.is_accessible else 0),
            8: ctypes.c_bool(allocation.is_managed),
            9: ctypes.c_int(allocation.device),
        }
        for index in range(count):
            value = values[attributes[index]]
            ctypes.memmove(results[index], ctypes.byref(value), ctypes.sizeof(value))

    def cuModuleLoadData(self, module, image):
        assert_context_is_current()
        gpu.kernels.append(Kernel(image.decode()))
        module[0] = len(gpu.kernels)

    def cuModuleGetFunction(self, function, module, name):
        assert gpu.kernels[module.value - 1].name == name.decode()
        function[0] = module.value

    def cuLaunchKernel(
        self, function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, parameters, extra
    ):
        assert grid_x > 0 and (grid_y, grid_z, y, z) == (1, 1, 1, 1)
        kernel = copy.copy(gpu.kernels[function.value - 1])  # Each launch has its own registers.
        arguments = [ctypes.c_int64.from_address(address).value for address in parameters]
        get_stream(stream.value)._enqueue_task(
            lambda: kernel.run_threads(grid_x, x, arguments, _assert_allocated)
        )

    def cuMemsetD8Async(self, address, value, size, stream):
        _assert_allocated(address.value, size.value)
        arguments = address.value, value.value, size.value
        get_stream(stream.value)._enqueue_task(lambda: ctypes.memset(*arguments))

    def cuMemGetInfo_v2(self, free, total):
        assert_context_is_current()
        free[0] = gpu.free_bytes
        total[0] = 16 << 30

    def cuMemAlloc_v2(self, address, size):
        gpu.allocation_count += 1
        address[0] = _register_resource(DeviceAllocation(size.value))

    def cuMemAllocHost_v2(self, address, size):
        address[0] = _register_resource(PinnedAllocation(size.value))

    def cuMemFree_v2(self, address):
        assert type(gpu.live_resources.pop(address.value)) is DeviceAllocation

    def cuMemFreeHost(self, address):
        assert type(gpu.live_resources.pop(address.value)) is PinnedAllocation

    def cuMemcpyHtoDAsync_v2(self, device, host, size, stream):
        _record_host_transfer(host, size, stream)
        _enqueue_copy(device, host, size, stream)

    def cuMemcpyDtoHAsync_v2(self, host, device, size, stream):
        _record_host_transfer(host, size, stream)
        _enqueue_copy(host, device, size, stream)

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        _enqueue_copy(target, source, size, stream)

    def cuStreamCreate(self, stream, flags):
        assert_context_is_current()
        assert flags == _CU_STREAM_NON_BLOCKING, "the default stream would invalidate a capture"
        handle = Stream().handle
        stream[0] = handle
        gpu.live_resources["stream", handle] = None

    def cuStreamSynchronize(self, stream):
        get_stream(stream.value).synchronize()

    def cuStreamDestroy_v2(self, stream):
        assert gpu.streams[stream.value]._captured_tasks is None, "the stream is being captured"
        del gpu.live_resources["stream", stream.value]
        gpu.streams[stream.value] = None

    def cuStreamBeginCapture_v2(self, stream, mode):
        assert not any(other and other._pending_tasks for other in gpu.streams.values())
        gpu.capture_count += 1
        gpu.streams[stream.value]._captured_tasks = []

    def cuStreamEndCapture(self, stream, graph):
        tasks = gpu.streams[stream.value]._captured_tasks
        gpu.streams[stream.value]._captured_tasks = None
        if tasks is False:
            return _CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        graph[0] = _register_resource(tasks)
        return 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable[0] = _register_resource(list(gpu.live_resources[graph.value]))

    def cuGraphLaunch(self, executable, stream):
        gpu.replay_count += 1
        for task in gpu.live_resources[executable.value]:
            gpu.streams[stream.value]._enqueue_task(task)

    def cuGraphDestroy(self, graph):
        del gpu.live_resources[graph.value]

    def cuGraphExecDestroy(self, executable):
        del gpu.live_resources[executable.value]


def _register_resource(resource):
    """Keep an allocation, or a graph (a list of tasks), alive and return its handle."""
    assert_context_is_current()
    handle = id(resource) if isinstance(resource, list) else int(resource)
    gpu.live_resources[handle] = resource
    return handle


def _find_allocation(address, size):
    allocations = filter(None, (reference() for reference in gpu.allocations.valuerefs()))
    return next((x for x in allocations if 0 <= address - int(x) <= x.size - size), None)


def _assert_allocated(address, size):
    assert _find_allocation(address, size) is not None, "the access is outside every allocation"


def _record_host_transfer(address, size, stream):
    gpu.host_transfer_bytes += size.value
    if stream.value == _CU_STREAM_PER_THREAD:  # `DeviceArray` blocks anyway, on pageable memory.
        return
    allocation = gpu.live_resources[address.value]
    assert type(allocation) is PinnedAllocation, "an asynchronous copy needs pinned memory"


def _enqueue_copy(target, source, size, stream):
    addresses = {target.value, source.value} & gpu.live_resources.keys()

    def copy_memory():
        for address in addresses:
            assert size.value <= gpu.live_resources[address].size, "the copy overruns a buffer"
        ctypes.memmove(target.value, source.value, size.value)

    get_stream(stream.value)._enqueue_task(copy_memory)


class TorchStream(Stream):
    """`torch.cuda.Stream`."""

    def __init__(self, device):
        super().__init__()
        self.cuda_stream = self.handle
        self._has_waited = False

    def wait_stream(self, stream):
        self._has_waited = True
        gpu.execution_events.append("wait")
        stream._run_pending_tasks()

    def synchronize(self):
        # A host synchronization in the middle of a call keeps that call's stream ordering.
        has_waited = self._has_waited
        super().synchronize()
        self._has_waited = has_waited

    def _enqueue_task(self, task):
        assert self._has_waited, "the engine's stream did not wait for the caller's"
        super()._enqueue_task(task)

    def _run_pending_tasks(self):
        super()._run_pending_tasks()
        self._has_waited = False


class TorchCuda:
    """`torch.cuda`."""

    Stream = TorchStream
    current_stream = TorchStream

    def is_available(self):
        return True

    @contextmanager
    def device(self, device):
        gpu.context_depth += 1
        try:
            yield
        finally:
            gpu.context_depth -= 1
