"""How people know each model: its proper name, what it is, and its colour and shape in every chart."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

# The order fixes their colours. The first seven stay apart under colour blindness.
_BUILT_IN = {
    "bkt": ("BKT", "Bayesian Knowledge Tracing, which follows each skill by itself"),
    "pfa": ("PFA", "Performance Factors Analysis, which counts right and wrong answers on the skill"),
    "dkvmn": ("DKVMN", "a neural network with a memory, which sees all of a student's skills"),
    "boost": ("Boost", "a set of decision trees on the student's whole history and the item"),
    "best-lr": ("Best-LR", "logistic regression on the student's history and the item"),
    "elo": ("Elo", "a system that rates students and items, as in chess"),
    "dkt": ("DKT", "Deep Knowledge Tracing, a recurrent neural network"),
    "simplekt": ("simpleKT", "a neural network with attention"),
    "skill-mean": ("Skill mean", "the skill's usual rate of right answers, whoever the student is"),
    "bkt-prior": ("BKT-prior", "BKT that starts each skill from the student's other skills"),
    "bkt-items": ("BKT-items", "BKT with a guess and a slip for each item"),
    "afm": ("AFM", "the Additive Factors Model, which counts practice on the skill"),
    "das3h": ("DAS3H", "logistic regression on practice in windows of time"),
}
# Okabe and Ito's colours, then Paul Tol's.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#332288", "#999999"]
_COLOURS += ["#882255", "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677", "#88CCEE", "#661100", "#6699CC"]
_COLOURS += ["#EE3377", "#555555", "#AA7744"]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down", "triangle-left", "triangle-right"]


class Palette:
    """A model of the user's own gets its colour from its name, so it keeps it from run to run."""

    def __init__(self, all_models: Sequence[str]) -> None:
        self._slots = {name: slot for slot, name in enumerate(_BUILT_IN) if name in all_models}
        spare = range(len(_BUILT_IN), len(_COLOURS))
        for name in sorted({*all_models} - {*_BUILT_IN}):
            first = zlib.crc32(name.encode()) % len(spare)
            in_turn = (*spare[first:], *spare[:first], *range(len(_COLOURS) + len(all_models)))
            self._slots[name] = next(slot for slot in in_turn if slot not in self._slots.values())
        proper = {name: title for name, (title, _) in _BUILT_IN.items() if title not in all_models}
        self.titles = {name: proper.get(name, name) for name in all_models}

    def encodings(self, models: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """For colour, and for shape. The records of a chart have each model under its title."""

        def by_model(choices: list[str]) -> dict[str, Any]:
            scale = {
                "domain": [self.titles[name] for name in models],
                "range": [choices[self._slots[name] % len(choices)] for name in models],
            }
            return {"field": "model", "type": "nominal", "scale": scale}

        return by_model(_COLOURS), by_model(_SHAPES)


def description_of(model: str) -> str | None:
    return _BUILT_IN[model][1] if model in _BUILT_IN else None
