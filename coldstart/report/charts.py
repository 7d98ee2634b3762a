"""Charts as Vega-Lite specs with their records. The page draws the same specs that the exported files show."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from coldstart.report.drawing import to_svg
from coldstart.report.model_names import Palette

Spec = dict[str, Any]

_OPPORTUNITY = "Opportunity (attempt at a skill)"
FEW_STUDENTS = 10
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


class Styles(NamedTuple):
    """Which models a chart has, and how they look."""

    palette: Palette
    models: Sequence[str]

    def titled(self, rows: pd.DataFrame, columns: Sequence[str]) -> Spec:
        """As a chart's data."""
        shown = rows[[name for name in columns if name in rows]]
        return {"values": records(shown.assign(model=shown["model"].map(self.palette.titles)))}


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return list(json.loads(frame.to_json(orient="records", double_precision=5, date_format="iso")))


def _estimate_tooltips() -> list[Spec]:
    return [{"field": name, "type": "quantitative", "format": ".3f"} for name in ("value", "low", "high")]


def curves(
    rows: pd.DataFrame,
    styles: Styles,
    title: str,
    x: Spec,
    y_title: str,
    guide: Spec | None = None,
) -> Spec:
    """A line and a 95% band for each model, from columns x, model, value, low and high. `guide` is drawn beneath."""
    colour, shape = styles.palette.encodings(styles.models)
    y = {"type": "quantitative", "title": y_title, "scale": {"zero": False}}
    x = {"field": "x", **x}
    tooltip = [{"field": "model"}, {key: x[key] for key in ("field", "type", "title")}, *_estimate_tooltips()]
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
    return {
        "title": title,
        "width": 420,
        "height": 260,
        "data": styles.titled(rows, ("x", "model", "skill", "value", "low", "high")),
        "layer": [guide, *layers] if guide else layers,
        "config": _CONFIG,
    }


def by_opportunity(rows: pd.DataFrame, styles: Styles, title: str, y_title: str, level: float | None = None) -> Spec:
    """With a dashed line at `level`."""
    x = {
        "type": "ordinal",
        "title": _OPPORTUNITY,
        "axis": {"labelAngle": 0},
        "scale": {"type": "point", "padding": 0.3},
    }
    rule = {"data": {"values": [{}]}, "mark": {"type": "rule", "strokeDash": [4, 4], "color": "#777"}}
    guide = None if level is None else rule | {"encoding": {"y": {"datum": level, "type": "quantitative"}}}
    return curves(rows.assign(x=rows["opportunities"].astype(int)), styles, title, x, y_title, guide)


def dots(rows: pd.DataFrame, styles: Styles, title: str, x_title: str) -> Spec:
    """A point and its 95% interval for each model, under each `label`."""
    colour, shape = styles.palette.encodings(styles.models)
    x = {"type": "quantitative", "title": x_title, "scale": {"zero": False}}
    y = {
        "field": "label",
        "type": "nominal",
        "title": None,
        "sort": None,
        "axis": {"labelLimit": 150, "grid": True, "tickBand": "extent"},
    }
    place = {"y": y, "yOffset": {"field": "model", "sort": colour["scale"]["domain"]}, "color": colour}
    point = {
        "x": {"field": "value", **x},
        "shape": shape,
        "tooltip": [{"field": "label"}, {"field": "model"}, *_estimate_tooltips()],
    }
    return {
        "title": title,
        "width": 420,
        "height": rows["label"].nunique() * (12 + 9 * len(styles.models)),
        "data": styles.titled(rows, ("label", "model", "value", "low", "high")),
        "layer": [
            {
                "mark": {"type": "rule", "strokeWidth": 2},
                "encoding": place | {"x": {"field": "low", **x}, "x2": {"field": "high"}},
            },
            {"mark": {"type": "point", "filled": True, "size": 50, "opacity": 1}, "encoding": place | point},
        ],
        "config": _CONFIG,
    }


def learning_curve(styles: Styles) -> Spec:
    """With no data. Records with a `model` have its prediction as `value`, and the others have what was observed."""
    x = {"field": "x", "type": "ordinal", "title": _OPPORTUNITY, "axis": {"labelAngle": 0, "labelOverlap": True}}
    y = {
        "type": "quantitative",
        "title": "Share of answers right",
        "scale": {"domain": [0, 1]},
        "axis": {"format": "%"},
    }
    is_few, observed = f"datum.students < {FEW_STUDENTS}", [{"filter": "!isValid(datum.model)"}]
    point = {
        "y": {"field": "value", **y},
        "fill": {"condition": {"test": is_few, "value": "white"}, "value": "#222"},
        "size": {"condition": {"test": is_few, "value": 20}, "value": 60},
        "tooltip": [{"field": "students"}, {"field": "value", "title": "right", "format": ".0%"}],
    }
    bar = {
        "y": {"field": "low", **y},
        "y2": {"field": "high"},
        "opacity": {"condition": {"test": is_few, "value": 0.2}, "value": 1},
    }
    line = {"y": {"field": "value", **y}, "color": styles.palette.encodings(styles.models)[0]}
    layers = [
        {
            "transform": [{"filter": "isValid(datum.model)"}],
            "mark": {"type": "line", "strokeWidth": 2},
            "encoding": line,
        },
        {"transform": observed, "mark": {"type": "rule", "color": "#222"}, "encoding": bar},
        {
            "transform": observed,
            "mark": {"type": "point", "stroke": "#222", "strokeWidth": 1, "opacity": 1},
            "encoding": point,
        },
    ]
    title = "Observed (points) and predicted (lines)"
    return {"title": title, "width": 420, "height": 260, "encoding": {"x": x}, "layer": layers, "config": _CONFIG}


def trouble_marks(rows: pd.DataFrame, x: Spec) -> Spec:
    """A layer with a line at each `x`, which names its `trouble`."""
    shared = {"x": {"field": "x", **x}, "tooltip": [{"field": "run"}, {"field": "trouble"}]}
    label = {"type": "text", "angle": 270, "align": "right", "baseline": "bottom", "dy": -2, "color": "#b3261e"}
    layers = [
        {"mark": {"type": "rule", "color": "#b3261e", "strokeWidth": 2, "strokeDash": [5, 3]}, "encoding": shared},
        {"mark": label, "encoding": shared | {"y": {"value": 0}, "text": {"field": "trouble"}}},
    ]
    return {"data": {"values": records(rows)}, "layer": layers}


def for_each_skill(spec: Spec) -> Spec:
    """Small multiples of a chart whose records name their skill."""
    inner = {"layer": spec["layer"], "width": 280, "height": 180}
    outer = {key: spec[key] for key in ("title", "data", "config")}
    return outer | {
        "facet": {"field": "skill", "type": "nominal", "title": None},
        "columns": 2,
        "spec": inner,
    }


def calibration(rows: pd.DataFrame, styles: Styles, title: str) -> Spec:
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
                "title": _OPPORTUNITY,
                "axis": {"labelAngle": 0},
            },
            "y": {"field": "students", "type": "quantitative", "title": "Responses"},
        },
        "config": _CONFIG,
    }
