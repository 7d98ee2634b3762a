"""Charts as Vega-Lite specs with their records. The page draws the same specs that the exported files show."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from coldstart.report.drawing import to_svg

Spec = dict[str, Any]

# Okabe and Ito's colours, then Paul Tol's, both made to stay apart under colour blindness. Shapes differ too.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#332288", "#999999"]
_COLOURS += ["#882255", "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677", "#88CCEE"]
_SHAPES = [
    "circle",
    "square",
    "triangle-up",
    "diamond",
    "cross",
    "triangle-down",
    "triangle-left",
    "triangle-right",
]
# These keep their colour from run to run.
_FIXED = ["bkt", "pfa", "dkvmn", "boost", "best-lr", "elo", "dkt", "simplekt", "skill-mean"]
_CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None},
    "axis": {"gridColor": "#ececec", "labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal"},
    "legend": {"orient": "bottom", "columns": 3, "labelFontSize": 12, "symbolOpacity": 1, "title": None},
    "title": {"fontSize": 13, "anchor": "start", "limit": 420},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelLimit": 300},
}


@dataclass(frozen=True)
class Chart:
    """`altair.Chart.from_dict(chart.spec)` opens it for editing."""

    spec: Spec

    def __repr__(self) -> str:
        return f"Chart({self.spec.get('title', '')!r})"

    def svg(self) -> str:
        return to_svg(self.spec)

    def _repr_svg_(self) -> str:
        return self.svg()


class Palette:
    def __init__(self, all_models: Sequence[str]) -> None:
        fixed = {name: _FIXED.index(name) for name in all_models if name in _FIXED}
        free = [slot for slot in range(len(_COLOURS) + len(all_models)) if slot not in fixed.values()]
        self._slots = dict(zip((name for name in all_models if name not in fixed), free, strict=False)) | fixed

    def encodings(self, models: Sequence[str]) -> tuple[Spec, Spec]:
        """For colour, and for shape."""

        def by_model(choices: list[str]) -> Spec:
            chosen = [choices[self._slots[name] % len(choices)] for name in models]
            return {"field": "model", "type": "nominal", "scale": {"domain": list(models), "range": chosen}}

        return by_model(_COLOURS), by_model(_SHAPES)


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return list(json.loads(frame.to_json(orient="records", double_precision=5, date_format="iso")))


def curves(
    rows: pd.DataFrame,
    styles: tuple[Spec, Spec],
    title: str,
    x: Spec,
    y_title: str,
    guide: Spec | None = None,
) -> Spec:
    """A line and a 95% band for each model, from columns x, model, value, low and high. `guide` is drawn beneath."""
    colour, shape = styles
    y = {"type": "quantitative", "title": y_title, "scale": {"zero": False}}
    x = {"field": "x", **x}
    numbers = [{"field": name, "type": "quantitative", "format": ".3f"} for name in ("value", "low", "high")]
    tooltip = [{"field": "model"}, {key: x[key] for key in ("field", "type", "title")}, *numbers]
    line = {"x": x, "y": {"field": "value", **y}, "color": colour}
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.15},
            "encoding": line | {"y": {"field": "low", **y}, "y2": {"field": "high"}},
        },
        {"mark": {"type": "line", "strokeWidth": 2}, "encoding": line},
        {
            "mark": {"type": "point", "filled": True, "size": 50, "opacity": 1},
            "encoding": line | {"shape": shape, "tooltip": tooltip},
        },
    ]
    columns = [name for name in ("x", "model", "skill", "value", "low", "high") if name in rows]
    return {
        "title": title,
        "width": 420,
        "height": 260,
        "data": {"values": records(rows[columns])},
        "layer": [guide, *layers] if guide else layers,
        "config": _CONFIG,
    }


def by_opportunity(
    rows: pd.DataFrame, styles: tuple[Spec, Spec], title: str, y_title: str, level: float | None = None
) -> Spec:
    """With a dashed line at `level`."""
    x = {
        "type": "ordinal",
        "title": "Opportunity",
        "axis": {"labelAngle": 0},
        "scale": {"type": "point", "padding": 0.3},
    }
    rule = {"data": {"values": [{}]}, "mark": {"type": "rule", "strokeDash": [4, 4], "color": "#777"}}
    guide = None if level is None else rule | {"encoding": {"y": {"datum": level, "type": "quantitative"}}}
    return curves(rows.assign(x=rows["opportunities"].astype(int)), styles, title, x, y_title, guide)


def for_each_skill(spec: Spec) -> Spec:
    """Small multiples of a chart whose records name their skill."""
    inner = {"layer": spec["layer"], "width": 280, "height": 180}
    outer = {key: spec[key] for key in ("title", "data", "config")}
    return outer | {
        "facet": {"field": "skill", "type": "nominal", "title": None},
        "columns": 2,
        "spec": inner,
    }


def calibration(rows: pd.DataFrame, styles: tuple[Spec, Spec], title: str) -> Spec:
    x = {"type": "quantitative", "title": "Predicted P(correct)", "scale": {"domain": [0, 1]}}
    diagonal = {
        "data": {"values": [{"x": 0}, {"x": 1}]},
        "mark": {"type": "line", "strokeDash": [4, 4], "color": "#777", "strokeWidth": 1},
        "encoding": {
            "x": {"field": "x", **x},
            "y": {"field": "x", "type": "quantitative", "title": "Share correct"},
        },
    }
    return curves(rows.assign(x=rows["p"]), styles, title, x, "Share correct", diagonal)


def attrition(rows: pd.DataFrame) -> Spec:
    return {
        "title": "Responses at each opportunity, all skills",
        "width": 420,
        "height": 220,
        "data": {"values": records(rows)},
        "mark": {"type": "bar", "color": "#6b7785", "tooltip": True},
        "encoding": {
            "x": {
                "field": "opportunity",
                "type": "ordinal",
                "title": "Opportunity",
                "axis": {"labelAngle": 0},
            },
            "y": {"field": "students", "type": "quantitative", "title": "Responses"},
        },
        "config": _CONFIG,
    }
