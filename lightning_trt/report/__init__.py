"""Gather the measurements of an export, and render them as JSON, terminal text and HTML."""

from lightning_trt.report.files import read_report, write_report
from lightning_trt.report.gathering import add_metrics, gather_report, get_logger_metrics
from lightning_trt.report.measurements import (
    BuiltFile,
    Measurements,
    Origin,
    OutputErrorSummary,
    PartitionMeasurements,
    PointMeasurements,
)
from lightning_trt.report.schema import Report
from lightning_trt.report.terminal import format_report

__all__ = [
    "BuiltFile",
    "Measurements",
    "Origin",
    "OutputErrorSummary",
    "PartitionMeasurements",
    "PointMeasurements",
    "Report",
    "add_metrics",
    "format_report",
    "gather_report",
    "get_logger_metrics",
    "read_report",
    "write_report",
]
