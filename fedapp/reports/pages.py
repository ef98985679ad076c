"""Rendering a template to one HTML file."""

from functools import cache
from pathlib import Path

import jinja2

from fedapp.reports import charts
from fedapp.reports.console import METRICS, WAYS, figure
from fedapp.version import __version__


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "version": __version__, "frame": charts, "figure": figure, "METRICS": METRICS, "WAYS": WAYS,
    }  # fmt: skip
    environment.filters["thousands"] = "{:,}".format
    return environment


def render(page: str, **values: object) -> str:
    # Templates end in .md because Flower's app bundle takes Markdown, but no HTML.
    return _environment().get_template(f"{page}.html.md").render(values)
