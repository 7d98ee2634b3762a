"""The causal pass of `boost`: what a student's own earlier responses say before each row."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.histories import BREAK_SECONDS

Array = NDArray[Any]

MAX_RELATED = 200
_N_FEATURES = 35
# What is kept about the student on each skill.
_COUNT, _RIGHTS, _STREAK, _RECENT, _FAST, _SLOW, _SUM, _INDEX, _TIME, _FIRST, _EASE = range(11)


@kernel
def history_features(
    offsets: Array,
    responses: Array,
    skill: Array,
    item: Array,
    time: Array,
    correct: Array,
    residual: Array,
    ease: Array,
    skill_rank: Array,
    related: Array,
    n_items: int,
) -> Array:
    """All of a response's rows are described before any of them is learned from."""
    out = np.empty((skill.size, _N_FEATURES), np.float32)
    of_skill, of_item = np.zeros((skill_rank.size, 11)), np.zeros((n_items, 3))
    carried = np.zeros(related.shape[0])
    r = 0
    for s in range(offsets.size - 1):
        n = n_skills = rights = streak = recent = run = 0.0
        fast = medium = slow = total = at_first = recent_first = after_wrong = recent_ease = 0.0
        last_time = last_gap = pace = first_time = np.nan
        last_skill, sitting, last_run = -1, 0.0, 0.0
        while responses[r] < offsets[s + 1]:
            first, end = responses[r], responses[r + 1]
            gap = time[first] - last_time
            # A log's time is often that of the answer, so it holds how long the student thought, which gives the
            # answer away. This response's time is used only if it shows a break, too long to be thought.
            now = time[first] if gap >= BREAK_SECONDS else last_time
            for t in range(first, end):
                own, seen, rank = of_skill[skill[t]], of_item[item[t]], skill_rank[skill[t]]
                is_new = own[_COUNT] == 0
                of_student = (
                    n, n_skills, (rights + 1.3) / (n + 2), streak, recent,
                    fast, medium, slow, total / (n + 10), at_first / (n_skills + 3), recent_first, after_wrong,
                    run if skill[t] == last_skill else 0.0, last_run, ease[t] - recent_ease,
                    now - last_time, last_gap, pace, sitting, now - first_time,
                )  # fmt: skip
                of_question = (
                    own[_COUNT], (own[_RIGHTS] + 1.3) / (own[_COUNT] + 2), own[_STREAK], own[_RECENT],
                    own[_FAST], own[_SLOW], own[_SUM] / (own[_COUNT] + 2), own[_FIRST],
                    np.nan if is_new else n - own[_INDEX], np.nan if is_new else ease[t] - own[_EASE],
                    carried[rank] if rank < carried.size else np.nan,
                    seen[0], seen[1], n - seen[2] if seen[0] else np.nan,
                    np.nan if is_new else now - own[_TIME],
                )  # fmt: skip
                for i, value in enumerate(of_student + of_question):
                    out[t, i] = value

            y, mean_residual = correct[first], residual[first:end].mean()
            for t in range(first, end):
                own, rank = of_skill[skill[t]], skill_rank[skill[t]]
                if own[_COUNT] == 0:
                    own[_FIRST], own[_EASE] = residual[t], ease[t]
                    n_skills += 1
                    at_first += residual[t]
                    recent_first += 0.25 * (residual[t] - recent_first)
                if rank < carried.size:
                    change = (own[_SUM] + residual[t]) / (own[_COUNT] + 3) - own[_SUM] / (own[_COUNT] + 2)
                    for other in range(carried.size):
                        carried[other] += change * related[rank, other]
                own[_COUNT] += 1
                own[_RIGHTS] += y
                own[_SUM] += residual[t]
                own[_STREAK] = max(own[_STREAK], 0) + 1 if y else min(own[_STREAK], 0) - 1
                own[_RECENT] = own[_RECENT] / 2 + y - 0.5
                own[_FAST] += 0.4 * (residual[t] - own[_FAST])
                own[_SLOW] += 0.12 * (residual[t] - own[_SLOW])
                own[_EASE] += 0.3 * (ease[t] - own[_EASE])
                own[_INDEX], own[_TIME] = n, time[t]
            if item[first]:
                seen = of_item[item[first]]
                seen[0], seen[1], seen[2] = seen[0] + 1, seen[1] / 2 + y - 0.5, n
            if streak < 0:
                after_wrong += 0.1 * (mean_residual - after_wrong)
            if skill[first] != last_skill:
                last_skill, last_run, run = skill[first], run, 0.0
            n, rights, run, total = n + 1, rights + y, run + 1, total + mean_residual
            streak = max(streak, 0) + 1 if y else min(streak, 0) - 1
            recent = recent / 2 + y - 0.5
            fast += 0.4 * (mean_residual - fast)
            medium += 0.1 * (mean_residual - medium)
            slow += 0.02 * (mean_residual - slow)
            recent_ease += 0.3 * (ease[first] - recent_ease)
            sitting = sitting + 1 if gap < BREAK_SECONDS else 0.0
            if gap < BREAK_SECONDS:
                pace = np.log1p(abs(gap)) if np.isnan(pace) else pace + 0.2 * (np.log1p(abs(gap)) - pace)
            first_time = time[first] if n == 1 else first_time
            last_time, last_gap = time[first], gap
            r += 1
        for t in range(offsets[s], offsets[s + 1]):
            of_skill[skill[t]], of_item[item[t]] = 0, 0
        carried[:] = 0
    return out
