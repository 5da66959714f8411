"""A fake `tensorrt` module. Its public names and parameter names are those of the bindings."""

import ctypes
import enum
import json
import sys
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir

from lightning_trt.runtime import onnxruntime
from tests.fakes.cuda_driver import ALIGNMENT_BYTES, Resource, assert_context_is_current, gpu

DataType = enum.Enum("DataType", "FLOAT HALF BF16 INT8 UINT8 INT32 INT64 BOOL")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED")
LayerInformationFormat = enum.Enum("LayerInformationFormat", "JSON")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
BuilderFlag = enum.Enum("BuilderFlag", "VERSION_COMPATIBLE")
HardwareCompatibilityLevel = enum.Enum(
    "HardwareCompatibilityLevel", "NONE AMPERE_PLUS SAME_COMPUTE_CAPABILITY"
)

_ENGINE_TYPES = {"FLOAT16": "HALF", "BFLOAT16": "BF16", "DOUBLE": "FLOAT"}


def _get_installed_module():
    return sys.modules.get("tensorrt") or sys.modules["tensorrt_rtx"]


def _parse_version(version):
    return [int(number) for number in version.split(".")]


def _get_shape(value):
    return tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)


def _get_graph_dtype(value):
    return ir.DataType(value.type.tensor_type.elem_type).numpy()


def _get_engine_dtype(value):
    dtype = _get_graph_dtype(value)
    return np.dtype("float32") if dtype == "float64" else dtype


def _list_graph_inputs(model):
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializer_names]


def _initialize_cuda(logger):
    assert_context_is_current()
    if not gpu.can_initialize:
        logger.log(ILogger.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")


class ILogger:
    ERROR = 1
    WARNING = 2
    INFO = 3
    VERBOSE = 4


class IOutputAllocator:
    pass


class IProfiler:
    pass


class IProgressMonitor:
    pass


class IPluginRegistry:
    def load_library(self, plugin_path):
        gpu.load_events.append(f"plugin {plugin_path}")


class ITensor:
    __slots__ = ("is_shape_tensor", "name", "shape")

    def __init__(self, value, model):
        self.name = value.name
        self.shape = _get_shape(value)
        reshapes = [node for node in model.graph.node if node.op_type == "Reshape"]
        self.is_shape_tensor = any(node.input[1] == value.name for node in reshapes)


class INetworkDefinition:
    _model = None

    @property
    def num_inputs(self):
        return len(_list_graph_inputs(self._model))

    def get_input(self, index):
        return ITensor(_list_graph_inputs(self._model)[index], self._model)


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        gpu.load_events.append("parse")
        self._network._model = onnx.load(model)
        return True

    def get_used_vc_plugin_libraries(self):
        if gpu.failing_method == "get_used_vc_plugin_libraries":
            raise RuntimeError("Internal error")
        operators = {node.op_type for node in self._network._model.graph.node}
        return ["libnvinfer_vc_plugin.so"] if "RoiAlign" in operators else []


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        if not all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
            raise RuntimeError("Shape provided is inconsistent with other shapes.")
        self._shapes[input] = [min, max]


class ITimingCache:
    def __init__(self, data):
        self._data = data

    def serialize(self):
        return memoryview(self._data)


class IBuilderConfig:
    __slots__ = (
        "_cache",
        "_flags",
        "_shapes",
        "_workspace",
        "builder_optimization_level",
        "hardware_compatibility_level",
        "plugins_to_serialize",
        "profiling_verbosity",
        "progress_monitor",
    )

    def __init__(self):
        self._cache = ITimingCache(b"")
        self._shapes = {}
        self._workspace = None
        self._flags = set()
        self.progress_monitor = None
        self.builder_optimization_level = 3
        self.hardware_compatibility_level = HardwareCompatibilityLevel.NONE
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self.plugins_to_serialize = []

    def set_flag(self, flag):
        self._flags.add(flag)

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def add_optimization_profile(self, profile):
        self._shapes = profile._shapes
        return 0

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._data and not cache._data.startswith(gpu.name.encode()):
            return False
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class Builder:
    def __init__(self, logger):
        _initialize_cuda(logger)
        self.logger = logger

    def create_network(self, flags):
        assert flags == 1 << _get_installed_module().NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        model = network._model
        dynamic_inputs = {
            value.name for value in _list_graph_inputs(model) if -1 in _get_shape(value)
        }
        if gpu.build_failure or dynamic_inputs - config._shapes.keys():
            self.logger.log(ILogger.ERROR, gpu.build_failure or "No optimization profile.")
            return None
        hardware = config.hardware_compatibility_level.name
        if hardware == "AMPERE_PLUS" and gpu.capability < (8, 0):
            self.logger.log(ILogger.ERROR, "Hardware compatibility needs Ampere or later.")
            return None
        if gpu.miscompile:
            gpu.miscompile(model)
        gpu.build_count += 1
        gpu.workspace_limits.append(config._workspace)
        gpu.optimization_levels.append(config.builder_optimization_level)
        gpu.initial_timing_caches.append(config._cache._data)
        config._cache._data = f"{gpu.name} timings of build {gpu.build_count}".encode()
        weights_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
        self.logger.log(ILogger.INFO, f"Total Weights Memory: {weights_bytes}")
        header = {
            "gpu": gpu.name,
            "capability": gpu.capability,
            "hardware": hardware,
            "version": _get_installed_module().__version__,
            "host_code": BuilderFlag.VERSION_COMPATIBLE in config._flags,
            "plugins": config.plugins_to_serialize,
            "shapes": config._shapes,
            "detailed": config.profiling_verbosity == ProfilingVerbosity.DETAILED,
        }
        return memoryview(json.dumps(header).encode() + b"\n" + model.SerializeToString())


class Runtime:
    engine_host_code_allowed = False

    def __init__(self, logger):
        _initialize_cuda(logger)
        self.logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        assert_context_is_current()
        gpu.load_events.append("deserialize")
        header, _, model = bytes(serialized_engine).partition(b"\n")
        if not header.startswith(b"{") or not self._is_compatible(json.loads(header)):
            self.logger.log(ILogger.ERROR, "The engine plan file is not compatible.")
            return None
        if self.engine_host_code_allowed:
            gpu.load_events.append("host code")
        return ICudaEngine(json.loads(header), model, self.logger)

    def _is_compatible(self, header):
        build_version = _parse_version(header["version"])
        runtime_version = _parse_version(_get_installed_module().__version__)
        if header["host_code"]:
            version_matches = self.engine_host_code_allowed and build_version <= runtime_version
        else:
            version_matches = build_version == runtime_version
        hardware_matches = {
            "NONE": header["gpu"] == gpu.name,
            "SAME_COMPUTE_CAPABILITY": tuple(header["capability"]) == gpu.capability,
            "AMPERE_PLUS": gpu.capability >= (8, 0),
        }[header["hardware"]]
        return version_matches and hardware_matches


class ICudaEngine(Resource):
    def __init__(self, header, model, logger):
        super().__init__()
        self._header = header
        self._logger = logger
        self._model = onnx.load_from_string(model)
        self._inputs = {value.name: value for value in _list_graph_inputs(self._model)}
        self._outputs = {value.name: value for value in self._model.graph.output}
        self._tensors = self._inputs | self._outputs

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def get_tensor_dtype(self, name):
        dtype = onnx.TensorProto.DataType.Name(self._tensors[name].type.tensor_type.elem_type)
        return DataType[_ENGINE_TYPES.get(dtype, dtype)]

    def create_execution_context(self):
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector(self)


class EngineInspector:
    __slots__ = ("_engine", "execution_context")

    def __init__(self, engine):
        self._engine = engine
        self.execution_context = None

    def get_engine_information(self, format):
        """Report one layer per node, in INT8 if its first input is dequantized."""
        nodes = self._engine._model.graph.node
        dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        shapes = self.execution_context._shapes if self.execution_context else {}
        layers = []
        for node in nodes:
            if node.op_type.endswith("uantizeLinear") or not node.input:
                continue
            is_int8 = node.input[0] in dequantized
            if _get_installed_module().__version__.startswith("10."):
                tensor = {"Format/Datatype": f"Row major linear {'Int8' if is_int8 else 'FP16'}"}
                if self._engine._header["shapes"].keys() - shapes.keys():
                    tensor = {"Format/Datatype": "N/A due to dynamic shapes"}
            else:
                tensor = {"Datatype": "Int8" if is_int8 else "Half", "Format": "Row major linear"}
            entry = {"Name": node.name, "LayerType": node.op_type, "Inputs": [tensor]}
            entry["Metadata"] = f"[ONNX Layer: {node.name}]"
            layers.append(entry if self._engine._header["detailed"] else node.name)
        return json.dumps({"Layers": layers})


class IExecutionContext(Resource):
    profiler = None

    def __init__(self, engine):
        super().__init__()
        self._engine = engine
        self._session = onnxruntime.create_session(engine._model.SerializeToString())
        self._shapes = {}
        self._addresses = {}
        self._allocators = {}
        self._output_shapes = {}
        # Incremented whenever a shape or an address is set.
        self._revision = 0
        self._executed_revision = None
        self._data_dependent = set()
        for node in engine._model.graph.node:
            has_dependent_input = not self._data_dependent.isdisjoint(node.input)
            if has_dependent_input or node.op_type in ("NonZero", "NonMaxSuppression"):
                self._data_dependent.update(node.output)

    def set_input_shape(self, name, shape):
        static_shape = _get_shape(self._engine._inputs[name])
        min_shape, max_shape = self._engine._header["shapes"].get(name, [static_shape] * 2)
        is_valid = all(a <= b <= c for a, b, c in zip(min_shape, shape, max_shape, strict=True))
        self._shapes[name] = tuple(shape)
        self._revision += 1
        return self._report_status("set_input_shape", is_valid, "the shape is outside the profile")

    def get_tensor_shape(self, name):
        assert self._shapes.keys() == self._engine._inputs.keys(), "an input has no shape yet"
        if gpu.shape_error is not None:
            raise gpu.shape_error
        if name in self._data_dependent:
            return (-1,)
        key = tuple(self._shapes.items())
        if key not in self._output_shapes:
            zeros = {
                name: np.zeros(self._shapes[name], _get_graph_dtype(value))
                for name, value in self._engine._inputs.items()
            }
            outputs = onnxruntime.run_session(self._session, zeros)
            self._output_shapes[key] = {name: array.shape for name, array in outputs.items()}
        return self._output_shapes[key][name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = gpu.tensor_addresses[name] = memory
        self._revision += 1
        is_aligned = memory and memory % ALIGNMENT_BYTES == 0
        return self._report_status(
            "set_tensor_address", is_aligned, "the address is null or misaligned"
        )

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        gpu.execution_events.append("allocator")
        return self._report_status(
            "set_output_allocator", isinstance(output_allocator, IOutputAllocator)
        )

    def execute_async_v3(self, stream_handle):
        assert_context_is_current()
        is_bound = {*self._addresses, *self._allocators} == self._engine._tensors.keys()
        if not self._report_status("execute_async_v3", is_bound, "a tensor has no address"):
            return False
        stream = gpu.streams[stream_handle]
        if stream._captured_tasks is not None:
            return self._capture_execution(stream)
        self._executed_revision = self._revision
        gpu.execution_count += 1
        stream._enqueue_task(lambda: self._compute_outputs(stream_handle))
        if self._allocators:  # TensorRT synchronizes to read data-dependent shapes.
            stream._run_pending_tasks()
        if self.profiler is not None:
            assert isinstance(self.profiler, IProfiler)
            stream._run_pending_tasks()
            information = EngineInspector(self._engine).get_engine_information(None)
            for layer in json.loads(information)["Layers"]:
                milliseconds = 0.5 if layer["LayerType"] == "Conv" else 0.125
                self.profiler.report_layer_time(layer["Name"], milliseconds)
        return True

    def _capture_execution(self, stream):
        assert self._executed_revision == self._revision, (
            "a changed context must run before a capture"
        )
        assert self.profiler is None, "a CUDA graph would hide the kernels from the profiler"
        if not gpu.supports_capture or self._allocators:
            stream._captured_tasks = False
            return self._report_status("execute_async_v3", False, "not permitted when capturing")
        # A graph does not keep its context alive.
        context = weakref.proxy(self)
        revision = self._revision

        def replay_execution():
            assert context._revision == revision, "the context has changed since the capture"
            context._compute_outputs(stream.handle)

        stream._enqueue_task(replay_execution)
        return True

    def _compute_outputs(self, stream):
        inputs = {}
        for name, value in self._engine._inputs.items():
            array = np.empty(self._shapes[name], _get_engine_dtype(value))
            ctypes.memmove(array.ctypes.data, self._addresses[name], array.nbytes)
            inputs[name] = array.astype(_get_graph_dtype(value))
        for name, array in onnxruntime.run_session(self._session, inputs).items():
            array = array.astype(_get_engine_dtype(self._engine._outputs[name]))
            address = self._addresses.get(name)
            if allocator := self._allocators.get(name):
                # TensorRT requests an upper bound, and reports the actual shape afterwards.
                size = array.nbytes + 100
                address = allocator.reallocate_output_async(name, 0, size, ALIGNMENT_BYTES, stream)
                if not address:
                    return
                allocator.notify_shape(name, (-1,) if gpu.omits_output_shapes else array.shape)
            ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def _report_status(self, method, is_valid, cause="the argument is invalid"):
        """Return the status of a call to `method`, and log the cause of a failure."""
        if is_valid and gpu.failing_method != method:
            return True
        message = f"{method}: {'injected failure' if is_valid else cause}"
        self._engine._logger.log(ILogger.ERROR, message)
        return False


TENSORRT_CLASSES = (
    Builder,
    BuilderFlag,
    DataType,
    EngineInspector,
    HardwareCompatibilityLevel,
    IBuilderConfig,
    ICudaEngine,
    IExecutionContext,
    ILogger,
    INetworkDefinition,
    IOptimizationProfile,
    IOutputAllocator,
    IPluginRegistry,
    IProfiler,
    IProgressMonitor,
    ITensor,
    ITimingCache,
    LayerInformationFormat,
    MemoryPoolType,
    OnnxParser,
    ProfilingVerbosity,
    Runtime,
    TensorIOMode,
    TensorLocation,
)


def make_tensorrt_module(version):
    module = ModuleType("tensorrt")
    vars(module).update({cls.__name__: cls for cls in TENSORRT_CLASSES})
    module.__version__ = version
    flag_bit = 1 if version.startswith("10.") else 0
    module.NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=flag_bit)
    module.get_plugin_registry = IPluginRegistry
    module.init_libnvinfer_plugins = lambda logger, namespace: True
    return module


def make_tensorrt_rtx_module():
    class RtxBuilderConfig(IBuilderConfig):
        def set_compute_capability(self, compute_capability, index):
            return True

    class RtxBuilder(Builder):
        def create_builder_config(self):
            return RtxBuilderConfig()

    module = make_tensorrt_module("1.7.1")
    module.Builder = RtxBuilder
    module.ComputeCapability = SimpleNamespace(CURRENT=1, SM89=89)
    return module
