"""Rendering a template to one HTML file."""

from functools import cache
from pathlib import Path

import jinja2

from fedapp.reports.console import WAYS
from fedapp.reports.figures import COLOURS, svg
from fedapp.runs.progress import metric_name, metric_text
from fedapp.tables.spellings import number_text
from fedapp.version import __version__

MODELS = {"federated": "the shared model", "adapted": "the adapted model", "alone": "its own model"}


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
        "version": __version__, "svg": svg, "COLOURS": COLOURS, "WAYS": WAYS, "MODELS": MODELS,
        "figure": metric_text, "metric_name": metric_name, "number": number_text,
    }  # fmt: skip
    environment.filters["thousands"] = "{:,}".format
    return environment


def render(page: str, **values: object) -> str:
    # Templates end in .md because Flower's app bundle takes Markdown, but no HTML.
    return _environment().get_template(f"{page}.html.md").render(values)
