"""Measurements of miniature ONNX files, which cause no finding until a test changes them."""

from dataclasses import replace

import numpy as np

from lightning_trt.artifact.manifest import Manifest
from lightning_trt.build.backend import Build
from lightning_trt.build.tensorrt.backend import TensorRTBackend
from lightning_trt.report import (
    BuiltFile,
    Measurements,
    OutputErrorSummary,
    PartitionMeasurements,
    PointMeasurements,
)
from lightning_trt.runtime.tensorrt.layers import Layer
from lightning_trt.runtime.timing import Latency
from tests.artifact import graphs

MODULES = ("net.a", "net.b", "net.c", "net.d")
TENSORRT = TensorRTBackend("tensorrt", on_gpu=True)


def make_conv_chain(modules=MODULES, float_modules=(), dtype="float16", sources=None, points=None):
    """Return a model with one convolution and ReLU per module.

    `sources` maps a module to the 1-based index of the module whose output it reads, by default
    the previous one. `points` names the quantization point of each convolution.
    """
    type_code = {"float16": 10, "float32": 1}[dtype]
    lines = [f'["/Cast_0"] r0 = Cast<to = {type_code}>(x)']
    parameters = {}
    quantizer_parameters = graphs.make_quantizer_parameters(dtype)
    for i, module in enumerate(modules, 1):
        x = f"r{(sources or {}).get(module, i - 1)}"
        if module in float_modules:
            parameters[f"f{i}"] = (quantizer_parameters["w"] / 1000).astype(dtype)
        else:
            parameters |= quantizer_parameters | {f"w{i}": quantizer_parameters["w"]}
            lines += [
                f"q{i} = QuantizeLinear({x}, s, z)",
                f"d{i} = DequantizeLinear(q{i}, s, z)",
                f"f{i} = DequantizeLinear<axis = 0>(w{i}, ws, wz)",
            ]
            x = f"d{i}"
        node_index = modules[: i - 1].count(module)
        lines += [
            f'["{module}/Conv_{node_index}"] c{i} = Conv<pads = [1, 1, 1, 1]>({x}, f{i})',
            f'["{module}/Relu_{node_index}"] r{i} = Relu(c{i})',
        ]
    parameters.pop("w", None)
    lines.append(f'["/Cast_1"] y = Cast<to = 1>(r{len(modules)})')
    signature = "(float[batch, 32, 8, 8] x) => (float[batch, 32, 8, 8] y)"
    proto = graphs.make_model(signature + "{" + "\n".join(lines) + "}", **parameters)
    layers = (node for node in proto.graph.node if node.op_type == "Conv")
    for node, name in zip(layers, points or modules, strict=True):
        node.metadata_props.add(key="layer", value=name)
    return proto


def make_kernel(module, precision="int8", layer_type="CaskConvolution", node_index=0):
    return Layer(module, layer_type, precision, (f"{module}/Conv_{node_index}",))


def make_point(module, **overrides):
    statistics = {
        "amax": 4.0,
        "clipped_fraction": np.float32(5e-4),
        "local_error": 0.015,
        "output_error": 0.01,
    }
    fields = {"name": module, "module": module, "kind": "conv", "macs": 1000}
    return PointMeasurements(**fields | ({} if "reason" in overrides else statistics) | overrides)


def make_partition_measurements(
    directory, modules=MODULES, float_modules=(), name="model", module="net", **options
):
    path, partition = graphs.save_model(
        directory, make_conv_chain(modules, float_modules, **options), name, module=module
    )
    baseline_path, _ = graphs.save_model(
        directory / "baseline", make_conv_chain(modules, modules, **options), name
    )

    def make_built_file(path, float_modules, weights_bytes, latency_ms):
        layers = tuple(
            make_kernel(module, "float16" if module in float_modules else "int8")
            for module in modules
        )
        sizes = {"weights_bytes": weights_bytes, "engine_bytes": weights_bytes + 10_000}
        build = Build(layers=layers, compiler="TensorRT 10.3.0", **sizes)
        return BuiltFile(path, build, Latency(latency_ms, latency_ms * 1.5, 100))

    built_files = (
        make_built_file(path, float_modules, 40_000, 2),
        make_built_file(baseline_path, modules, 80_000, 4),
    )
    return PartitionMeasurements(partition, *built_files, is_tested=True)


def make_measurements(directory, modules=MODULES, float_modules=(), **options):
    measured = make_partition_measurements(directory, modules, float_modules, **options)
    points = (
        make_point(module, reason="named in `exclude`", is_excluded=True)
        if module in float_modules
        else make_point(module)
        for module in modules
    )
    return Measurements(
        Manifest("weights", (measured.partition,)),
        TENSORRT,
        (measured,),
        tuple(dict.fromkeys(points)),
        OutputErrorSummary(0.01, 0.99, 64),
        OutputErrorSummary(0.02, 0.97, 64),
    )


def replace_engine(measurements, **overrides):
    (measured,) = measurements.partitions
    return replace(
        measurements, partitions=(replace(measured, engine=replace(measured.engine, **overrides)),)
    )


def replace_build(measurements, **overrides):
    return replace_engine(
        measurements, build=replace(measurements.partitions[0].engine.build, **overrides)
    )


def replace_point(measurements, point_name, **overrides):
    points = (
        replace(point, **overrides) if point.name == point_name else point
        for point in measurements.points
    )
    return replace(measurements, points=tuple(points))


def remove_test_results(measurements):
    """Return the measurements that exist before `trainer.test`, on a machine without TensorRT."""
    partitions = (
        PartitionMeasurements(measured.partition, BuiltFile(measured.engine.onnx_path, Build()))
        for measured in measurements.partitions
    )
    points = (
        replace(point, clipped_fraction=None, local_error=None, output_error=None)
        for point in measurements.points
    )
    return Measurements(
        measurements.manifest, measurements.backend, tuple(partitions), tuple(points)
    )


def make_partial_measurements(directory, reason="it branches on its data"):
    """Return measurements of two partitions, with one layer in the fallback modules."""
    partitions = (
        make_partition_measurements(
            directory, ("net.body.a", "net.body.b"), name="net.body", module="net.body"
        ),
        make_partition_measurements(directory, ("net.head.a",), name="net.head", module="net.head"),
    )
    points = map(make_point, ("net.body.a", "net.body.b", "net.body2", "net.head.a"))
    manifest = Manifest(
        "weights", tuple(measured.partition for measured in partitions), 0.75, {"net": reason}
    )
    return Measurements(manifest, TENSORRT, partitions, tuple(points))
