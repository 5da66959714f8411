"""The results of verifying a test's engines. The report reads them without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class OutputErrorSummary:
    """The error of the engines' outputs against a reference, on some of the test batches."""

    relative_error: float
    # The fraction of equal top classes or detections, if an output has any.
    agreement: float | None
    sample_count: int
    # The partition and the output on which each of the two numbers was measured.
    error_output: tuple[str, str] | None = None
    agreement_output: tuple[str, str] | None = None
    # The kind of prediction that `agreement` counts, and the number of them.
    agreement_unit: str = "top classes"
    prediction_count: int | None = None
    # The largest relative error of any output in a single call. None if that is `relative_error`.
    worst_call_error: float | None = None


@dataclass(frozen=True)
class Coverage:
    """The calls that a test ran and the export cannot run. Each mapping is by module path."""

    # The engines' fraction of all multiply-accumulates that the test ran, if it is known.
    engine_mac_fraction: float | None = 1.0
    # Why the export rejects a call of a deployed module.
    rejected_calls: Mapping[str, str] = field(default_factory=dict)
    # The fraction of the multiply-accumulates in each module that is not deployed.
    unexported_modules: Mapping[str, float | None] = field(default_factory=dict)
    dropped_outputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    rejected_at_batch_1: Mapping[str, str] = field(default_factory=dict)
