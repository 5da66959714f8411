"""The memory traffic of a compiled plan, which estimates latency where no GPU can measure it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import ShapeProfile
from lightning_trt.build.tensorrt import builder
from lightning_trt.runtime.tensorrt.layers import Layer
from lightning_trt.runtime.tensorrt.library import load_library


def pin_optimal_shapes(partition: Partition) -> Partition:
    """Return `partition` with the minimum and maximum of each input set to its optimal shape.

    A build log has -1 for any product of dynamic dimensions, so only the pinned partition yields
    `traffic_bytes` for every layer.
    """
    return partition.replace_profile(ShapeProfile.from_shapes(partition.profile.opt))


def compile_pinned_layers(
    onnx_path: Path, partition: Partition, lowerings: Sequence[str] | None = None
) -> tuple[Layer, ...]:
    """Return the layers of TensorRT-RTX's plan for the optimal shapes. Needs no GPU."""
    return builder.compile_partition(
        load_library("tensorrt_rtx"),
        onnx_path,
        pin_optimal_shapes(partition),
        capability=builder.DEFAULT_CAPABILITY,
        lowerings=lowerings,
    ).layers


def sum_traffic_bytes(layers: Sequence[Layer]) -> int | None:
    """Return the total of `traffic_bytes`, or None if `layers` is empty or any term is unknown."""
    sizes = [layer.traffic_bytes for layer in layers if layer.traffic_bytes is not None]
    return sum(sizes) if layers and len(sizes) == len(layers) else None
