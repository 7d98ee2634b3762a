"""What the report and the history page share: the templates, Vega, and tables and data in the form that they take."""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any, NamedTuple

import vl_convert
from jinja2 import Environment, FunctionLoader, StrictUndefined

from coldstart.report.cells import Estimate, Share, Table, cell_text
from coldstart.report.exports import to_csv, to_latex
from kt_core.machine import cache_folder
from kt_core.storage.location import Location

_MOST_ROWS = 1000
_COLUMNS_OF_MODELS = ("model", "baseline")


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


@cache
def _environment() -> Environment:
    def load(name: str) -> str:
        return (files("coldstart.report") / "templates" / name).read_text(encoding="utf-8")

    environment = Environment(loader=FunctionLoader(load), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals["vega"] = _vega
    return environment


def _vega() -> str:
    """Bundling Vega takes over two seconds, so the bundle is kept."""
    folder, snippet = cache_folder(), "window.vegaEmbed = vegaEmbed;"
    if folder is None:
        return vl_convert.javascript_bundle(snippet)
    kept = Location.of(str(folder / f"vega-{version('vl-convert-python')}.js"))
    if not kept.exists():
        kept.write_text(vl_convert.javascript_bundle(snippet))
    return kept.read_bytes().decode()


def packed(data: Any) -> str:
    """Compressed JSON, which the page unpacks when it is first needed."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


class Line(NamedTuple):
    labels: list[str]  # They share one cell, which stays in view while the rest scrolls.
    cells: list[tuple[str, str]]  # Each with any interval apart.


class Shown(NamedTuple):
    """A table as a page has it."""

    name: str
    title: str
    labels: list[str]
    headings: list[str]
    lines: list[Line]
    n_left_out: int
    copies: dict[str, str]  # By kind of text.

    @classmethod
    def of(cls, table: Table, titles: Mapping[str, str], n_labels: int | None = None, most: int = _MOST_ROWS) -> Shown:
        """By default the labels are the columns before the first estimate; or, if there is none, the first column."""
        frame = table.frame.head(most)
        names, rows = list(frame.columns), frame.to_numpy(object).tolist()
        if n_labels is None:
            first_row = rows[0] if rows else []
            n_labels = next((k for k, cell in enumerate(first_row) if isinstance(cell, Estimate | Share)), 1)
        lines = []
        for row in rows:
            cells = [
                titles.get(cell, cell) if name in _COLUMNS_OF_MODELS else cell
                for name, cell in zip(names, row, strict=True)
            ]
            parts = [cell.parts() if isinstance(cell, Estimate) else (cell_text(cell), "") for cell in cells[n_labels:]]
            lines.append(Line([cell_text(cell) for cell in cells[:n_labels]], parts))
        headings = [
            start + colon + titles.get(end, end) for start, colon, end in (name.rpartition(": ") for name in names)
        ]
        copies = {"csv": to_csv(frame), "latex": to_latex(frame)}
        return cls(
            table.name,
            table.title,
            headings[:n_labels],
            headings[n_labels:],
            lines,
            len(table.frame) - len(frame),
            copies,
        )


def copies_of(tables: Mapping[str, Shown]) -> dict[str, dict[str, str]]:
    return {name: table.copies for name, table in tables.items()}
