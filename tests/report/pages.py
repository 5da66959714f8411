"""Render and parse `report.html`."""

from html.parser import HTMLParser

from lightning_trt.report import add_metrics, gather_report, write_report

# HTML, Rich and Jinja syntax, all of which must be rendered literally.
MARKUP = '<script>alert(1)</script>"><img src=x>[red]:smile:{{ 7 * 7 }}'


class ReportPage(HTMLParser):
    """Writes the report of `measurements` to `directory`, and collects the page's content."""

    def __init__(self, directory, measurements, metrics=None):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text = ""
        write_report(directory, add_metrics(gather_report(measurements), metrics or {}))
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data
