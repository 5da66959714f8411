"""Render the report as one HTML page that needs no script and no network."""

from __future__ import annotations

from functools import cache

import jinja2
from markupsafe import Markup, escape

from lightning_trt.report import formatting, kernels, lowerings, overview
from lightning_trt.report.schema import Report


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_trt.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {k: v for k, v in vars(formatting).items() if k.startswith("format_")}
    environment.filters |= {"render_path": _render_path, "render_text": _render_text}
    return environment.get_template("report.html")


def render_page(report: Report) -> str:
    return _load_template().render(
        report=report,
        overview=overview,
        kernels=kernels,
        lowerings=lowerings,
        traffic_note=formatting.TRAFFIC_NOTE,
        flagged={name for finding in report["findings"] for name in finding["layers"]},
    )


def _render_path(path: str) -> Markup:
    """Render a module's path as code that may wrap after its dots."""
    components = formatting.format_path(path).split(".")
    return Markup("<code>%s</code>") % Markup(".<wbr>").join(components)


def _render_text(text: str) -> Markup:
    """Escape `text`, and render the spans between backticks as code."""
    spans = enumerate(text.split("`"))
    return Markup().join(Markup("<code>%s</code>") % s if i % 2 else escape(s) for i, s in spans)
