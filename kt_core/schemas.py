"""The columns and types of every table in a run folder. Whatever writes one casts it to its schema here."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from kt_core.column_names import TRAINS_FOLDS

_TEXT, _NUMBER, _COUNT, _SMALL, _FLAG = pa.string(), pa.float64(), pa.int64(), pa.int32(), pa.bool_()

# Fallback rates are kept for each opportunity up to this one, which stands for all later ones too.
LAST_FALLBACK_OPPORTUNITY = 8
# The columns that say which estimate a row of `metrics` is.
ESTIMATE_KEY = ["system", "model", "scope", "skill", "opportunities", "metric"]

_RESPONSE = {
    "system": _TEXT,
    "student": _TEXT,
    "response_id": _TEXT,
    "position": _SMALL,
    "timestamp": pa.timestamp("us", "UTC"),
    "item": _TEXT,
    "skill": _TEXT,
    "opportunity": _SMALL,
    "correct": _SMALL,
    "fold": _SMALL,
    "item_seen": _FLAG,
    "skill_seen": _FLAG,
    "scored": _FLAG,
}
# These two may also have group columns, and `responses` may have features and logged predictions.
RESPONSES = pa.schema(_RESPONSE | {TRAINS_FOLDS: _COUNT})
PREDICTIONS = pa.schema(_RESPONSE | {"model": _TEXT, "p": _NUMBER, "p_mastered": _NUMBER, "fallback": _FLAG})

# The rows that some fold trains on. `lot` is a number from 0 to 1 that is drawn from the student's id.
TRAINING = pa.schema(
    {name: _RESPONSE[name] for name in ("system", "student", "position", "timestamp", "item", "skill", "correct")}
    | {TRAINS_FOLDS: _COUNT, "lot": _NUMBER}
)

QUARANTINE = pa.schema(
    {"system": _TEXT, "file": _TEXT, "row": _COUNT, "student": _TEXT, "item": _TEXT, "problem": _TEXT}
)


def _text(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, _TEXT)


# Kept with the models.
PARAMETERS = pa.schema(
    _text("system", "model", "skill")
    | {"fold": _SMALL, "parameter": _TEXT, "value": _NUMBER, "on_bound": _FLAG, "item": _TEXT}
)
CENSUS = pa.schema(
    _text("system", "skill")
    | {"fold": _SMALL, "opportunity": _SMALL, "responses": _COUNT, "rights": _COUNT, "scored": _COUNT}
    | {"trainable": _COUNT}
)
# `key` stands for a value of the column, and `cluster` for all the values that share students with it.
CLUSTERS = pa.schema({"system": _TEXT, "key": pa.uint64(), "cluster": pa.uint64(), "students": _COUNT, "fold": _SMALL})
STUDENTS = pa.schema(dict.fromkeys(("key", "loose_key", "fold"), pa.uint64()))
SAMPLE_KEYS = pa.schema({"system": _TEXT, "key": pa.uint64(), "folds": _COUNT})
SAMPLE_ANSWERS = pa.schema(
    {"system": _TEXT, "fold": _COUNT, "opportunity": _SMALL, "responses": _COUNT, "rights": _COUNT}
)

_INTERVAL = {"value": _NUMBER, "low": _NUMBER, "high": _NUMBER, "se": _NUMBER}
DEGREES = "degrees_of_freedom"
_ESTIMATE = {"metric": _TEXT, **_INTERVAL, "responses": _COUNT, "students": _COUNT, "note": _TEXT, DEGREES: _NUMBER}
_TESTED = _ESTIMATE | {"p_value": _NUMBER, "p_adjusted": _NUMBER}
_SCOPED = _text("scope", "skill", "opportunities")
_MODEL, _PAIR = _text("system", "model"), _text("system", "model", "baseline")

# The results, by the names of their files.
RESULT_TABLES = {
    "metrics": pa.schema(_MODEL | _SCOPED | _ESTIMATE),
    "differences": pa.schema(_PAIR | _SCOPED | _TESTED),
    "lead_changes": pa.schema(_PAIR | _text("scope", "early", "late") | _ESTIMATE),
    "stayers": pa.schema(_MODEL | _SCOPED | _ESTIMATE),
    "stayer_differences": pa.schema(_PAIR | _SCOPED | _ESTIMATE),
    "stayer_lead_changes": pa.schema(_PAIR | _text("scope", "early", "late") | _ESTIMATE),
    "training_sizes": pa.schema(_MODEL | _SCOPED | _ESTIMATE | {"training_students": _COUNT}),
    "training_size_differences": pa.schema(_PAIR | _SCOPED | _ESTIMATE | {"training_students": _COUNT}),
    "repeats": pa.schema(_MODEL | _SCOPED | _ESTIMATE | {"repeat": _COUNT}),
    "learning_curves": pa.schema(
        _MODEL
        | {"skill": _TEXT, "opportunity": _COUNT}
        | dict.fromkeys(("observed", "low", "high", "predicted"), _NUMBER)
        | {"students": _COUNT}
    ),
    "across_systems": pa.schema(
        _text("model", "baseline", "scope", "metric")
        | _INTERVAL
        | {"spread": _NUMBER, "next_low": _NUMBER, "next_high": _NUMBER, "systems": _COUNT}
    ),
    "cold_starts": pa.schema(_MODEL | _text("cold_start", "opportunities") | _ESTIMATE),
    "cold_start_differences": pa.schema(_PAIR | _text("cold_start", "opportunities") | _ESTIMATE),
    "groups": pa.schema(_MODEL | _text("column", "group", "opportunities") | _ESTIMATE),
    "group_gaps": pa.schema(_MODEL | _text("column", "group", "versus", "opportunities") | _TESTED),
    "attrition": pa.schema(_text("system", "skill") | {"opportunity": _COUNT, "students": _COUNT, "fallback": _COUNT}),
    "calibration": pa.schema(
        _MODEL
        | {"opportunities": _TEXT, "bin": _COUNT, "p": _NUMBER, **_INTERVAL, "responses": _COUNT, "students": _COUNT}
        | {DEGREES: _NUMBER}
    ),
    "gap_shares": pa.schema(
        _PAIR
        | {
            "opportunities": _TEXT,
            **_INTERVAL,
            "share_of_responses": _NUMBER,
            "brier_gap": _NUMBER,
            "responses": _COUNT,
            DEGREES: _NUMBER,
        }
    ),
    "mastery": pa.schema(
        _MODEL
        | _text("basis", "baseline")
        | {"threshold": _NUMBER, "metric": _TEXT, **_INTERVAL, "cases": _COUNT, "students": _COUNT, DEGREES: _NUMBER}
    ),
    "equivalence": pa.schema(
        _PAIR | {"scope": _TEXT, "margin": _NUMBER, "verdict": _TEXT, "from_opportunity": _COUNT, "through": _COUNT}
    ),
}
CHANGES = pa.schema(
    _MODEL
    | _SCOPED
    | _ESTIMATE
    | {"before": _NUMBER, "after": _NUMBER, "se_before": _NUMBER, "responses_before": _COUNT, "students_before": _COUNT}
)


def is_repeating_text(field: pa.Field) -> bool:
    """For a column of student rows: whether it is best held as a dictionary."""
    return bool(getattr(field.type, "value_type", field.type) == _TEXT) and field.name != "response_id"


def with_extra_columns(schema: pa.Schema, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    """A table with the schema's columns, and after them any others that `columns` has. Dictionaries stay so."""
    typed = {}
    for field in schema:
        column = columns[field.name]
        typed[field.name] = (
            column if getattr(column.type, "value_type", None) == field.type else column.cast(field.type)
        )
    return pa.table(typed | {name: column for name, column in columns.items() if name not in typed})
