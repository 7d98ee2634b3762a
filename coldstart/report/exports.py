"""Tables as CSV, Markdown and LaTeX. In each, the user's text stays text."""

from __future__ import annotations

import csv
import io
import math
import unicodedata
from typing import Any

import pandas as pd

from coldstart.report.cells import Estimate, Share, Table, cell_text
from coldstart.report.tables import across_systems
from coldstart.report.view import SystemView

_MARKDOWN = {mark: "\\" + mark for mark in "\\`*_[]<>|&~$"}
_LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    # Signs that names of skills often have, and that pdfLaTeX lacks.
    **{
        unicodedata.lookup(sign): f"${command}$"
        for sign, command in {
            "LESS-THAN OR EQUAL TO": r"\leq",
            "GREATER-THAN OR EQUAL TO": r"\geq",
            "NOT EQUAL TO": r"\neq",
            "MINUS SIGN": "-",
            "SQUARE ROOT": r"\surd",
            "GREEK SMALL LETTER PI": r"\pi",
        }.items()
    },
}


def exported_tables(views: list[SystemView], tables: list[dict[str, Table]]) -> dict[str, str]:
    """One file of each kind per table, with a `system` column: the text of each, by its name."""
    parts: dict[str, dict[str, pd.DataFrame]] = {}
    for view, own in zip(views, tables, strict=True):
        for table in own.values():
            parts.setdefault(table.name, {})[view.system] = table.frame
    frames = {name: pd.concat(found, names=["system"]).reset_index("system") for name, found in parts.items()}
    frames["systems"] = across_systems(views).frame
    writers = {"csv": to_csv, "md": to_markdown, "tex": to_latex}
    return {f"{name}.{kind}": write(frame) for name, frame in frames.items() for kind, write in writers.items()}


def to_csv(frame: pd.DataFrame) -> str:
    """An estimate takes three columns of numbers: its own, and those of its interval."""
    columns: dict[str, list[Any]] = {}
    for name, cells in zip(frame.columns, frame.to_numpy(object).T.tolist(), strict=True):
        columns[name] = [cell.value if isinstance(cell, Estimate | Share) else cell for cell in cells]
        if any(isinstance(cell, Estimate) for cell in cells):
            columns |= {f"{name} {end}": [getattr(cell, end, None) for cell in cells] for end in ("low", "high")}
    text = io.StringIO()
    rows = (columns, *zip(*columns.values(), strict=True))
    csv.writer(text, lineterminator="\n").writerows(map(_for_a_spreadsheet, row) for row in rows)
    return text.getvalue()


def _for_a_spreadsheet(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(tuple("=+-@\t\r")) and value != "-" else value
    if isinstance(value, float):
        return "" if math.isnan(value) else round(value, 8)
    return "" if value is pd.NA else value


def _cells(frame: pd.DataFrame, escapes: dict[str, str]) -> list[list[str]]:
    table, rows = str.maketrans(escapes), (frame.columns, *frame.to_numpy(object))
    return [[cell_text(value).translate(table) for value in row] for row in rows]


def to_markdown(frame: pd.DataFrame) -> str:
    header, *rows = _cells(frame, _MARKDOWN)
    rule = ["---:" if kind.kind in "iuf" else "---" for kind in frame.dtypes]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def to_latex(frame: pd.DataFrame) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _cells(frame, _LATEX))
    columns = "".join("r" if kind.kind in "iuf" else "l" for kind in frame.dtypes)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
            "",
        ]
    )
