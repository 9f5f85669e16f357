"""The report as one page that needs no script, font or other file. `page.html` is its template."""

import functools
import json
import textwrap
from typing import Any

import jinja2
from markupsafe import Markup

from stoker._doctor.findings.finding import counted, duration
from stoker._doctor.report.advice import advice, paths_line, wait_line
from stoker._doctor.report.charts import Charts
from stoker._doctor.report.source import lines_around, location, plain
from stoker._doctor.report.text import loader_line
from stoker._doctor.run import Run
from stoker._util.sizes import format_bytes


def render(report: dict[str, Any], run: Run, *, whole_document: bool) -> str:
    """Return a file's text, or else an element for a notebook to show."""
    charts = Charts(run)
    return _template().render(
        report, advice=advice(report), run=run, charts=charts, whole_document=whole_document
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else plain(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = counted, duration, excerpt, format_bytes, json.dumps, loader_line, location
    helpers += paths_line, wait_line  # type: ignore[assignment]
    return environment.get_template("page.html", globals={one.__name__: one for one in helpers})


def excerpt(file: str | None, line: int | None, context: int) -> list[tuple[int, str]]:
    """The numbered lines around one, without the indent that they share."""
    lines = lines_around(file, line, context)
    texts = textwrap.dedent("\n".join(text for _, text in lines)).split("\n")
    return [(number, text) for (number, _), text in zip(lines, texts, strict=False)]
