"""Every setting, with its default. docs/settings.md says what each one does."""

from __future__ import annotations

import codecs
import re
import sys
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kt_core.column_names import AFTER, BEFORE, LOGGED, RESERVED
from kt_core.metrics import METRICS
from kt_core.ranges import parse_range, single_opportunities

DEFAULT_SYSTEM = "default"
MAX_FOLDS = 50


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_words(value: Any) -> Any:
    values = _split_commas(value)
    return [str(one) for one in values] if isinstance(values, list | tuple) else [str(value)]


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _known_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("not an encoding; the usual ones are utf-8, cp1252, latin-1 and utf-16") from None


def _known_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError("not a time zone; use a name such as UTC or America/New_York") from None


def _valid_range(label: str) -> str:
    parse_range(label)
    return label


def _known_metric(name: str) -> str:
    if name not in METRICS:
        raise ValueError(f"not a metric; choose from {', '.join(METRICS)}")
    return name


def _usable_group(name: str) -> str:
    if name.lower() in RESERVED or name.startswith((LOGGED, BEFORE, AFTER)):
        raise ValueError("the run folder has a column of this name already; rename the log's column")
    return name


def _valid_split(split: str) -> str:
    if not re.fullmatch(r"students|(column|time):.*\S.*", split):
        raise ValueError("write students, column:NAME or time:DATE")
    return split


def _two_or_none(models: list[str]) -> list[str]:
    if len(models) not in (0, 2):
        raise ValueError("name two models, as in mine,bkt")
    return models


def _as_rising(values: Any) -> Any:
    return sorted(set(values))


Names = Annotated[list[str], BeforeValidator(_split_commas), AfterValidator(_distinct)]
Words = Annotated[list[str], BeforeValidator(_as_words)]
Logs = Annotated[list[str], BeforeValidator(_listed)]
Range = Annotated[str, AfterValidator(_valid_range)]
Ranges = Annotated[list[Range], BeforeValidator(_split_commas), AfterValidator(_distinct)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[int, Field(ge=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)


class Columns(Section):
    """The log's own name for each role, where it is not the format's."""

    student: str | None = None
    skill: str | None = None
    correct: str | None = None
    order: str | None = None
    timestamp: str | None = None
    item: str | None = None
    response: str | None = None
    system: str | None = None
    fold: str | None = None


class Outcomes(Section):
    """The log's own values for `correct`."""

    right: Words = []
    wrong: Words = []
    blank: Words = []

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        words = [word for listed in (self.right, self.wrong, self.blank) for word in {one.casefold() for one in listed}]
        if len(set(words)) < len(words):
            raise ValueError("a value is in two of right, wrong and blank")
        return self


class Reading(Section):
    """How to read one system's logs. None leaves the choice to the format."""

    logs: Logs = []
    format: str | None = None
    columns: Columns = Columns()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    side_tables: dict[str, str] = {}
    sheets: Names = []
    ids: Literal["checked", "exact", "loose"] = "checked"
    missing_values: Names = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "None", "\\N"]
    outcomes: Outcomes = Outcomes()
    answer_verbs: Names = ["answered", "evaluated", "responded"]
    sort_by: Literal["auto", "order", "time"] = "auto"
    skill_model: str | None = None
    skill_separator: Annotated[str, Field(min_length=1)] | None = None
    placeholder_skills: Names | None = None
    multi_skill: Literal["each", "first", "joint"] | None = None
    retries: Literal["auto", "keep", "first", "first_ever"] | None = None
    partial_credit: Literal["error", "drop", "wrong"] | Annotated[float, Field(gt=0, le=1)] | None = None
    hints: Literal["wrong", "drop"] = "wrong"
    scaffolding: Literal["keep", "drop"] = "keep"
    blank_outcomes: Literal["drop", "wrong", "error"] = "drop"
    duplicates: Literal["auto", "merge", "error"] = "auto"
    copied_answers: Literal["error", "drop", "keep"] = "error"
    day_first: bool | None = None
    year_first: bool | None = None
    time_unit: Literal["s", "ms", "us", "ns", "days", "yyyymmdd"] | None = None
    time_zone: Annotated[str, AfterValidator(_known_zone)] = "UTC"
    on_bad_rows: Literal["error", "quarantine"] = "error"
    max_bad_share: Share = 0.01

    def identity(self) -> dict[str, Any]:
        """What the responses depend on, besides the files. `duplicates` decides only whether a run stops."""
        return self.model_dump(mode="json", exclude={"logs", "side_tables", "duplicates"})


class GivenPredictions(Section):
    """Predictions made elsewhere: a column of the log or, with `file`, of another table."""

    column: str = "p"
    file: str | None = None
    state: str | None = None  # A column beside it with P(mastered).


class Features(Section):
    """Other columns of the log, for the models to use."""

    before: Names = []
    after: Names = []
    categories: Names = []  # Those whose numbers are only names.
    trusted: Names = []  # Those of `before` that are not to be checked for giving the answer away.

    @model_validator(mode="after")
    def _each_is_before_or_after(self) -> Self:
        if both := {*self.before} & {*self.after}:
            raise ValueError(f"{min(both)!r} is in both before and after")
        if neither := {*self.categories, *self.trusted} - {*self.before, *self.after}:
            raise ValueError(f"{min(neither)!r} must be in before or after too")
        return self

    def columns(self, among: list[str] | None = None) -> dict[str, str]:
        """Name in `responses` -> column of the log."""
        named = {BEFORE + name: name for name in self.before} | {AFTER + name: name for name in self.after}
        return {column: name for column, name in named.items() if among is None or name in among}


class Evaluation(Section):
    opportunities: Annotated[Ranges, Field(max_length=60)] = [*"12345678", "1-2", "3-8", "1-8", "3+", "all"]
    top_skills: Positive = 4
    early: Range = "1-2"
    late: Range = "3+"
    equivalence_margin: Annotated[float, Field(gt=0, lt=0.5)] = 0.02
    new_student_responses: Positive = 10
    mastery_thresholds: Annotated[
        list[Annotated[float, Field(gt=0, lt=1)]],
        BeforeValidator(_split_commas),
        AfterValidator(_distinct),
        Field(min_length=1),
    ] = [0.7, 0.8, 0.9, 0.95]
    missing_predictions: Literal["error", "shared_rows"] = "error"

    def ranges(self) -> list[str]:
        """The ranges asked for, and those that the findings rest on."""
        return _distinct([*self.opportunities, self.early, self.late, "all"])

    @property
    def last_opportunity(self) -> int:
        """The last that is listed by itself. Failing that, the highest at which any range starts."""
        return max(parse_range(label)[0] for label in single_opportunities(self.opportunities) or self.ranges())


class Gate(Section):
    metric: Annotated[str, AfterValidator(_known_metric)] = "auc_within_fold"
    scope: Literal["overall", "top_skills", "all_skills", "skill"] = "overall"
    opportunities: Ranges = ["1-2", "3+"]
    system: str | None = None
    model: str | None = None
    skill: str | None = None
    floor: float | None = None
    ceiling: float | None = None
    max_drop: Annotated[float, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if [self.floor, self.ceiling, self.max_drop].count(None) != 2:
            raise ValueError("a gate takes exactly one of floor, ceiling and max_drop")
        if self.skill is not None and self.scope != "skill":
            raise ValueError("a gate that names a skill needs scope: skill")
        return self


class Checks(Section):
    """Limits on how far a window's data may be from the baseline's. None turns a check off."""

    min_volume: Annotated[float, Field(ge=0)] | None = 0.25
    max_volume: Annotated[float, Field(gt=0)] | None = 10
    max_dropped_rise: Share | None = 0.1
    max_fallback_rise: Share | None = 0.1
    max_base_rate_change: Share | None = 0.1
    max_calibration_change: Share | None = 0.1


class Ray(Section):
    address: str | None = None
    cpus: Positive | None = None
    gpus_per_fit: Share | None = None
    memory_gb_per_fit: Annotated[float, Field(gt=0)] | None = None
    retries: Annotated[int, Field(ge=0)] = 2
    wait_for_nodes_seconds: Annotated[float, Field(ge=0)] = 0
    lost_contact_seconds: Annotated[float, Field(gt=0)] = 600

    @property
    def uses_jobs_api(self) -> bool:
        return (self.address or "").startswith(("http://", "https://"))


class Spark(Section):
    """Applies to embedded Spark only: under spark-submit, use its own flags."""

    cores: Positive | None = None
    memory: Annotated[str, Field(pattern=r"^\d+[mg]$")] = "2g"
    config: dict[str, str] = {}


class Settings(Reading):
    out: str | None = None
    systems: dict[str, Reading] = {}
    groups: Annotated[
        list[Annotated[str, AfterValidator(_usable_group)]],
        BeforeValidator(_split_commas),
        AfterValidator(_distinct),
    ] = []
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] = 5
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    split: Annotated[str, AfterValidator(_valid_split)] = "students"
    hold_out: Literal["items", "skills"] | None = None
    repeats: Annotated[int, Field(ge=1, le=50)] = 1
    training_students: Annotated[
        list[Positive], BeforeValidator(_as_words), AfterValidator(_as_rising), Field(max_length=20)
    ] = []
    features: Features = Features()

    models: Names | None = None
    model_settings: dict[str, dict[str, Any]] = {}
    explain: bool = False
    predictions: dict[str, GivenPredictions] = {}
    max_training_responses: Positive | Literal["all"] = 2_000_000
    evaluation: Evaluation = Evaluation()
    compare: Annotated[Names, AfterValidator(_two_or_none)] = []
    figure_formats: Annotated[
        list[Literal["svg", "png", "pdf"]], BeforeValidator(_split_commas), AfterValidator(_distinct)
    ] = ["svg"]
    max_systems_drawn: Positive = 10

    since: str | None = None
    until: str | None = None
    as_of: str | None = None
    max_age: str | None = None
    models_from: str | None = None
    refit: Names = []
    baseline: str | None = None
    gates: list[Gate] = []
    checks: Checks = Checks()
    fail_on_inconclusive: bool = False
    prometheus_file: str | None = None

    ray: Ray = Ray()
    spark: Spark = Spark()

    @property
    def training_budget(self) -> int:
        return sys.maxsize if self.max_training_responses == "all" else self.max_training_responses

    @property
    def split_column(self) -> str | None:
        return self._split_by("column")

    @property
    def split_date(self) -> str | None:
        return self._split_by("time")

    def _split_by(self, wanted: str) -> str | None:
        kind, _, what = self.split.partition(":")
        return what.strip() if kind == wanted else None

    def readings(self) -> dict[str, Reading]:
        """Each system's own settings, laid over the shared ones."""
        shared = self.model_dump(include=set(Reading.model_fields), exclude_unset=True)
        readings = {DEFAULT_SYSTEM: Reading(**shared)} if self.logs else {}
        for name, own in self.systems.items():
            logs = own.logs or (self.logs if name == DEFAULT_SYSTEM else [])
            readings[name] = Reading.model_validate(
                overlay(shared, own.model_dump(exclude_unset=True)) | {"logs": logs}
            )
        return readings


def overlay(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`base` with `overrides` laid over it, section by section."""
    merged = dict(base)
    for key, value in overrides.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = overlay(base[key], value) if both_sections else value
    return merged
