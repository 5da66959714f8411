"""Format the report as a few lines of text for a terminal."""

from __future__ import annotations

import textwrap

from lightning_trt.messages import escape_unprintable
from lightning_trt.report import overview
from lightning_trt.report.formatting import format_table
from lightning_trt.report.schema import Report

_MAX_COLUMNS = 100
_MAX_LINES = 32
_MAX_SHOWN_METRICS = 5
_MAX_NAME_LENGTH = 56


def format_report(report: Report) -> str:
    """Return the verdict, a summary and as many findings as fit, as text without markup."""
    verdict = report["verdict"]
    backend_sentence, *sentences = overview.describe_backend(report)
    sentences += [overview.summarize_layers(report), *overview.describe_lowerings(report)]
    sentences += [*overview.describe_output_errors(report), *overview.describe_training(report)]
    cost_rows = [*overview.list_speed_rows(report), *overview.list_size_rows(report)]
    lines = [
        *_wrap_text(f"{verdict['title']}. {verdict['reason']}", indent="", max_lines=4),
        *_wrap_text(f"First: {verdict['first']}", max_lines=4),
        *_format_metrics(overview.list_metric_rows(report)),
        *_wrap_text(f"{overview.format_title(report)}. {backend_sentence}", indent=""),
        *(line for sentence in sentences for line in _wrap_text(sentence)),
        *format_table([["", *overview.get_cost_columns(report)], *cost_rows]),
        "Findings:" if report["findings"] else "No findings.",
    ]
    for index, finding in enumerate(report["findings"]):
        fix = "" if finding["remedy"] == verdict["first"] else finding["remedy"]
        block = _wrap_text(f"- {finding['message']} {fix}", max_lines=6)
        remaining_count = len(report["findings"]) - index
        # Unless this is the last finding, reserve a line for the count of the others.
        if len(lines) + len(block) + (remaining_count > 1) > _MAX_LINES:
            lines.append(f"  - {remaining_count} more in report.html.")
            break
        lines += block
    return "\n".join(lines)


def _format_metrics(rows: list[list[str]]) -> list[str]:
    shown = rows[: _MAX_SHOWN_METRICS + 1]
    lines = format_table([[escape_unprintable(r[0])[:_MAX_NAME_LENGTH], *r[1:]] for r in shown])
    if hidden_count := len(rows) - len(shown):
        lines.append(f"  {hidden_count} more in report.html.")
    return lines


def _wrap_text(text: str, indent: str = "  ", max_lines: int = 2) -> list[str]:
    return textwrap.wrap(
        escape_unprintable(text),  # The user's names must not move the cursor or set a colour.
        _MAX_COLUMNS,
        initial_indent=indent,
        subsequent_indent="    ",
        break_on_hyphens=False,
        max_lines=max_lines,
        placeholder=" ...",
    )
