"""The standards for learning events in JSON, and the columns that each is given besides its own keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

# What the last page of xAPI statements in a file says: that more follow, or that none do.
MORE_PAGES, LAST_PAGE = "more", "last"
ACCOUNT = "xapi.account"
ACCOUNT_KEYS = ("actor.account.homePage", "actor.account.name")


class Standard(NamedTuple):
    marks: tuple[str, ...]  # Keys that its events have, or the starts of such keys.
    # A standard lets writers put one thing in several ways, and a file may lack a kind of event altogether.
    # So each of these columns always exists, and holds the first of its keys that an event has.
    columns: Mapping[str, tuple[str, ...]]


def _id_of(key: str) -> tuple[str, str]:
    """A thing may be given by its id, or as an object that has one."""
    return key, f"{key}.id"


_XAPI = Standard(
    ("verb.id", "actor"),
    {
        "xapi.actor": (ACCOUNT, "actor.mbox", "actor.mbox_sha1sum", "actor.openid"),
        "xapi.outcome": ("result.success", "result.score.scaled"),
        **{f"xapi.{name}": (f"result.score.{name}",) for name in ("raw", "min", "max")},
        "xapi.time": ("timestamp", "stored"),
        "xapi.id": ("id",),
        "xapi.context_statement": ("context.statement.id",),
        "xapi.object_type": ("object.objectType",),
        **{kind: _id_of(f"context.contextActivities.{kind}") for kind in ("parent", "grouping", "category", "other")},
    },
)
_OPEN_EDX = Standard(
    ("event_type", "event_source", "username"),
    {
        "edx.user": ("context.user_id",),
        **{f"edx.{name}": (f"event.{name}",) for name in ("problem_id", "success", "attempts")},
        "course": ("context.course_id",),
        "problem": ("event.problem_id",),
    },
)
_CALIPER = Standard(
    ("actor", "action", "eventTime"),
    {
        "caliper.learner": _id_of("object.assignee"),
        "caliper.item": _id_of("object.assignable"),
        "caliper.item_type": ("object.assignable.type",),
        "caliper.within_attempt": _id_of("object.isPartOf"),
        "caliper.attempt": ("object.count",),
        "caliper.score": ("generated.scoreGiven",),
        "caliper.max_score": ("generated.maxScore", "object.assignable.maxScore"),
        # Grading may come long after the answer.
        "caliper.time": ("object.endedAtTime", "eventTime"),
        "objectives": ("object.assignable.learningObjectives",),
        "assessment": _id_of("object.assignable.isPartOf"),
        "course": _id_of("group"),
        "problem": _id_of("object.assignable"),
    },
)
STANDARDS = (_XAPI, _OPEN_EDX, _CALIPER)


def columns_of_standard(keys: Collection[str]) -> Mapping[str, tuple[str, ...]]:
    """For a file with these keys; none, if it follows no standard."""
    present = {*keys, *(key.partition(".")[0] for key in keys)}
    return next((standard.columns for standard in STANDARDS if present.issuperset(standard.marks)), {})
