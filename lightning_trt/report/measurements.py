"""The measurements that a report is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.build.backend import Backend, Build
from lightning_trt.report.schema import TrainingMetric
from lightning_trt.runtime.tensorrt.layers import Layer
from lightning_trt.runtime.timing import Latency
from lightning_trt.verify.results import Coverage, OutputErrorSummary


@dataclass(frozen=True)
class BuiltFile:
    """One built ONNX file. It has a latency once a backend has timed it."""

    onnx_path: Path
    build: Build
    latency: Latency | None = None
    # Milliseconds by kernel name, from TensorRT's profiler.
    kernel_times: Mapping[str, float] = field(default_factory=dict)
    # The plan for the optimal shapes alone, where `build.layers` has dynamic dimensions.
    pinned_layers: tuple[Layer, ...] = ()

    @property
    def optimal_layers(self) -> tuple[Layer, ...]:
        return self.pinned_layers or self.build.layers


@dataclass(frozen=True)
class PartitionMeasurements:
    partition: Partition
    engine: BuiltFile
    baseline: BuiltFile | None = None  # The same graph with no quantizers.
    is_tested: bool = False


@dataclass(frozen=True)
class PointMeasurements:
    """One quantization point, or one layer that stays in float. Errors are relative L2 norms."""

    # The module's path for its first layer; otherwise like `path:linear1` or `path:add0.1`.
    name: str
    module: str
    kind: str
    macs: int
    reason: str = ""  # Why it is not in the requested format.
    amax: float | None = None
    is_smoothed: bool = False
    # Measured on test batches: the fraction of values above amax, the error at the layer's output,
    # and the error that this point alone causes at the output of its partition.
    clipped_fraction: float | None = None
    local_error: float | None = None
    output_error: float | None = None
    is_excluded: bool = False  # By the user's `exclude`.
    is_float_for_tolerance: bool = False
    format: str | None = None  # As `formats=` would name it. None for float.


@dataclass(frozen=True)
class Origin:
    """The source of an export."""

    model: str | None = None  # The name of its class.
    checkpoint: str | None = None  # The name of the file that this run loaded, with no directory.
    lightning: bool = True


@dataclass(frozen=True)
class Measurements:
    """All inputs of a report. Before a test, only the builds and the points are known."""

    manifest: Manifest
    backend: Backend
    partitions: tuple[PartitionMeasurements, ...]
    points: tuple[PointMeasurements, ...] = ()  # Empty if nothing is quantized.
    simulation_error: OutputErrorSummary | None = None
    float_error: OutputErrorSummary | None = None
    origin: Origin = field(default_factory=Origin)
    # The user's arguments, without paths or samples.
    settings: Mapping[str, Any] = field(default_factory=dict)
    coverage: Coverage | None = None
    training_metrics: Mapping[str, TrainingMetric] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """An issue that one of `findings.RULES` has found in an export, or in any Q/DQ file."""

    message: str  # One self-contained sentence, since the terminal omits `detail`.
    detail: str
    suggested_fix: str
    layers: Sequence[str] = ()  # The affected layers or nodes.
