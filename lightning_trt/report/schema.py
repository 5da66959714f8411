"""Every key of report.json. `docs/report.md` describes the values.

A number that is unknown or not finite is None. To add a key, also give it a default in `files.py`,
so that older reports open whole. To rename or remove one, raise `FORMAT` and add a migration.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict  # Before Python 3.12, pydantic rejects that of `typing`.

FORMAT = 2

Status = Literal["stop", "untested", "check", "ship"]
FileKey = Literal["onnx_bytes", "engine_bytes"]
# Each size is a number, the name of an input's dynamic dimension, or None for any other.
OutputShape = list[int | str | None]


class Verdict(TypedDict):
    status: Status
    title: str
    reason: str
    first: str  # The first action to take.


class Origin(TypedDict):
    model: str | None
    checkpoint: str | None
    lightning: bool
    date: str | None
    version: str | None


class Backend(TypedDict):
    name: str
    reason: str
    compiler: str | None
    runs_engine: bool
    can_run: bool
    times_int8: bool
    caveat: str | None


class Coverage(TypedDict):
    rejected_calls: Mapping[str, str]
    unexported_modules: Mapping[str, float | None]
    dropped_outputs: Mapping[str, Sequence[str]]
    rejected_at_batch_1: Mapping[str, str]


class MetricInfo(TypedDict):
    direction: int
    varies: bool | None
    stale: bool


class OutputError(TypedDict):
    relative_error: float | None
    worst_call_error: float | None
    agreement: float | None
    samples: int
    # The names of a partition and of its output.
    error_of: Sequence[str] | None
    agreement_of: Sequence[str] | None
    counted: str
    choices: int | None


class OutputErrors(TypedDict):
    simulated: OutputError | None
    float: OutputError | None


class FileSize(TypedDict):
    total: int | None
    weights: int | None
    rest: int | None


class Costs(TypedDict):
    latency_ms: float | None
    latency_p99_ms: float | None
    throughput: float | None
    memory_traffic_bytes: int | None
    kernels: int | None
    reformats: int | None
    stored_bytes: dict[str, int]
    onnx_bytes: FileSize
    engine_bytes: FileSize


class Kernel(TypedDict):
    name: str
    modules: Sequence[str]
    type: str
    precision: str | None
    time_ms: float | None
    memory_traffic_bytes: int | None


class Trial(TypedDict):
    lowerings: Sequence[str]
    median_ms: float | None
    failure: str | None


class Autotuning(TypedDict):
    trials: list[Trial]
    selected_index: int
    baseline: Trial | None
    baseline_precision: str


class Input(TypedDict):
    name: str
    dtype: str
    dims: Sequence[str | None]
    min: Sequence[int]
    opt: Sequence[int]
    max: Sequence[int]


class Output(TypedDict):
    name: str
    dtype: str
    shape: OutputShape | None


class Partition(TypedDict):
    name: str
    module: str
    macs: int
    uncompiled: str | None
    lowerings: Sequence[str]
    autotuning: Autotuning | None
    inputs: Mapping[str, Sequence[int]]
    outputs: list[str]
    takes: list[Input]
    conditions: Sequence[str]
    constants: list[str]
    gives: list[Output]
    batch_size: int
    engine: Costs
    baseline: Costs | None
    kernel_costs: list[Kernel]
    reformatted: list[str]
    float_skips: int
    unequal_concats: int


class LayerRow(TypedDict):
    name: str
    module: str
    kind: str
    macs: int
    reason: str
    range: float | None  # The amax of its input.
    migrated: bool  # Whether its input is smoothed.
    clipped: float | None
    error: float | None
    output_error: float | None
    excluded: bool
    held: bool  # Whether it is in float for `tolerance`.
    part: str | None
    weighted: bool
    planned: str
    precision: str | None
    lowered: bool
    island: bool
    fp32: bool


class Finding(TypedDict):
    kind: str
    message: str
    detail: str
    remedy: str  # The suggested fix.
    layers: list[str]


class TrainingMetric(TypedDict):
    """A validation metric before `fit`, and in its last validation, which is quantized."""

    before: float
    after: float
    direction: int


class Report(TypedDict):
    format: int
    verdict: Verdict
    origin: Origin
    settings: Mapping[str, Any]
    tested: bool
    backend: Backend
    precision: str
    baseline_precision: str | None
    partial: bool
    engine_share: float | None
    coverage: Coverage | None
    glue: dict[str, str]  # Why each fallback module stays in PyTorch.
    metrics: Mapping[str, float | None]
    float_metrics: Mapping[str, float | None]
    metric_info: dict[str, MetricInfo]
    training_metrics: dict[str, TrainingMetric]
    tolerance: float | Mapping[str, float] | None
    closeness: OutputErrors
    engine: Costs
    baseline: Costs | None
    speedup: float | None
    parts: list[Partition]
    layers: list[LayerRow]
    findings: list[Finding]
