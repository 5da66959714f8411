"""Compile an ONNX file: one strongly typed build for TensorRT 10, 11 and RTX."""

from __future__ import annotations

import mmap
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_trt.artifact import export_store, nodes
from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.manifest import Partition
from lightning_trt.build.tensorrt import progress
from lightning_trt.lowering import RTX_LOWERINGS, lower_file
from lightning_trt.runtime.tensorrt import cuda, layers
from lightning_trt.runtime.tensorrt.failures import BuildError, TensorRTError, create_build_error
from lightning_trt.runtime.tensorrt.library import Library

# The GPU for which TensorRT-RTX compiles a plan that is only inspected.
DEFAULT_CAPABILITY = "SM89"
# Of the free memory. The rest is for the weights and activations of timed layers.
_WORKSPACE_FRACTION = 0.75
# A Jetson counts the page cache as used memory, and so may report almost none as free.
_MIN_WORKSPACE_BYTES = 1 << 30


@dataclass(frozen=True)
class CompiledPlan:
    plan: memoryview
    layers: tuple[layers.Layer, ...]
    weights_bytes: int | None
    timing_cache: bytes
    # The lowerings that changed the graph, and the weighted nodes that they dequantized.
    lowerings: tuple[str, ...] = ()
    dequantized_nodes: tuple[str, ...] = ()


def get_default_lowerings(library: Library) -> tuple[str, ...]:
    return RTX_LOWERINGS if library.is_rtx else ()


def compile_partition(
    library: Library,
    onnx_path: Path,
    partition: Partition,
    *,
    plugins: Sequence[str] = (),
    timing_cache: bytes = b"",
    device: int | None = None,
    capability: str | None = None,
    options: BuildOptions = DEFAULT_OPTIONS,
    lowerings: Sequence[str] | None = None,
) -> CompiledPlan:
    """Build a plan for `device` after applying `lowerings`, which default to those of `library`.

    TensorRT-RTX needs no device: it then builds for `capability`, such as "SM89", or for many GPUs.
    """
    if device is not None:
        capability = "CURRENT"
        default_bytes = _compute_workspace_bytes(device)
        options = replace(options, workspace=options.workspace or default_bytes)
    names = get_default_lowerings(library) if lowerings is None else lowerings
    with lower_file(onnx_path, names) as (path, applied):
        with nullcontext() if device is None else cuda.enter_device_context(device):
            compiled = _compile_file(
                library, path, partition, plugins, timing_cache, capability, options
            )
        if not applied:
            return compiled
        dequantized = _find_quantized_nodes(onnx_path) - _find_quantized_nodes(path)
    return replace(compiled, lowerings=tuple(applied), dequantized_nodes=tuple(sorted(dequantized)))


def _find_quantized_nodes(onnx_path: Path) -> set[str]:
    """Return the names of the convolutions and matrix products with two quantized operands."""
    return {
        nodes.format_node(node)
        for node in nodes.load_model(onnx_path).graph
        if node.op_type in nodes.WEIGHTED_OPS and all(map(nodes.get_dequantizer, node.inputs[:2]))
    }


def _compute_workspace_bytes(device: int) -> int:
    """Return the scratch memory limit of a kernel. TensorRT's default is all of the GPU's."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    return max(int(cuda.get_free_bytes(device) * _WORKSPACE_FRACTION), _MIN_WORKSPACE_BYTES)


def _compile_file(
    library: Library,
    onnx_path: Path,
    partition: Partition,
    plugins: Sequence[str],
    timing_cache: bytes,
    capability: str | None,
    options: BuildOptions,
) -> CompiledPlan:
    trt = library.trt
    library.load_plugins(plugins)
    library.clear_log()

    def check_result(result: Any) -> Any:
        if result is None or result is False:
            raise create_build_error(library.title, onnx_path, library.pop_errors())
        return result

    builder = library.create_object(trt.Builder)
    # The flag's value differs between versions.
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = check_result(builder.create_network(strongly_typed))
    parser = trt.OnnxParser(network, library.logger)  # It owns the weights until the build ends.
    with progress.defer_interrupt():
        is_parsed = parser.parse_from_file(str(onnx_path))
    if not is_parsed:
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        messages = [" ".join(f"{e.node_name()}: {e.desc()}".split()).lstrip(": ") for e in errors]
        raise create_build_error(library.title, onnx_path, messages or library.pop_errors())

    config = check_result(builder.create_builder_config())
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    _apply_options(trt, config, options)
    if options.version_compatible:  # The engine's own runtime has none of this process's plugins.
        config.plugins_to_serialize = _list_plugin_libraries(library, parser, plugins)
    profile = check_result(builder.create_optimization_profile())
    if _set_profile_shapes(profile, network, partition):
        check_result(config.add_optimization_profile(profile) >= 0)
    cache = None
    if not library.is_rtx:  # RTX times nothing as it builds.
        cache = _attach_timing_cache(config, timing_cache) or _attach_timing_cache(config, b"")
        check_result(cache)
        library.clear_log()
    elif capability is not None:
        config.num_compute_capabilities = 1
        check_result(config.set_compute_capability(getattr(trt.ComputeCapability, capability), 0))

    with progress.show_build_progress(trt, config, f"Building {partition.name}"):
        can_stream = hasattr(builder, "build_serialized_network_to_stream")
        if can_stream and export_store.is_large(onnx_path):
            plan = _build_on_disk(trt, builder, network, config)
        else:
            plan = builder.build_serialized_network(network, config)
    return CompiledPlan(
        memoryview(check_result(plan)),
        layers.parse_build_log(library.layer_log),
        library.weights_bytes,
        b"" if cache is None else bytes(check_result(config.get_timing_cache().serialize())),
    )


def _build_on_disk(trt: Any, builder: Any, network: Any, config: Any) -> mmap.mmap | None:
    """Return the plan as a mapped file. In memory it would be one more copy of the weights."""
    failures: list[OSError] = []

    def write_chunk(_: Any, data: bytes) -> int:
        try:
            return file.write(data)
        except OSError as error:  # It must not propagate through TensorRT.
            failures.append(error)
            return -1

    with tempfile.TemporaryFile() as file:
        writer = type("Writer", (trt.IStreamWriter,), {"write": write_chunk})()
        is_built = builder.build_serialized_network_to_stream(network, config, writer)
        if failures:
            raise failures[0]
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_built else None


def _apply_options(trt: Any, config: Any, options: BuildOptions) -> None:
    config.builder_optimization_level = options.optimization_level
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if (level := options.hardware_compatibility.upper()) != "NONE":
        if level not in trt.HardwareCompatibilityLevel.__members__:
            cause = f"it has no hardware compatibility {options.hardware_compatibility!r}"
            raise TensorRTError(f"Upgrade TensorRT {trt.__version__}: {cause}.", cause)
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.__members__[level]


def _list_plugin_libraries(library: Library, parser: Any, plugins: Sequence[str]) -> list[str]:
    """Return the libraries of the standard plugins that `parser` used, followed by `plugins`."""
    try:
        standard = parser.get_used_vc_plugin_libraries()
    except RuntimeError as error:
        cause = f"{error} ({library.explain_failure()})"
        raise TensorRTError(
            f"{library.title} cannot find the plugin libraries that a version-compatible engine "
            f"must embed: {cause}. Put libnvinfer_vc_plugin on the loader's path, or set "
            "`version_compatible` to False.",
            cause,
        ) from None
    return list(dict.fromkeys([*standard, *map(str, plugins)]))


def _set_profile_shapes(profile: Any, network: Any, partition: Partition) -> bool:
    """Set the shapes of each dynamic input in `profile`, and return whether there is one."""
    specs = {spec.name: spec for spec in partition.inputs}
    has_dynamic_input = False
    for tensor in map(network.get_input, range(network.num_inputs)):
        subject = f"Input {tensor.name!r} of {partition.onnx_name}"
        if tensor.name not in specs:
            raise BuildError(f"{subject} is not in the manifest. Export the model again.")
        if tensor.is_shape_tensor:
            raise BuildError(
                f"{subject} sets the shape of another tensor, and the range of its values is "
                "unknown. Pass it as a Python number, or derive it from an input's shape.",
                [partition.module],
            )
        if -1 in tuple(tensor.shape):
            has_dynamic_input = True
            spec = specs[tensor.name]
            if not spec.contains_shape(spec.opt):
                raise BuildError(
                    f"{subject} has minimum {spec.min}, optimum {spec.opt} and maximum {spec.max}. "
                    "Pass `shapes=` that never decrease in that order."
                )
            profile.set_shape(spec.name, spec.min, spec.opt, spec.max)
    return has_dynamic_input


def _attach_timing_cache(config: Any, data: bytes) -> Any:
    """Return the attached cache, or None if `data` is from another GPU or version."""
    cache = config.create_timing_cache(data)
    return cache if cache is not None and config.set_timing_cache(cache, False) else None
