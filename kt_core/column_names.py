"""The names that a user's own columns may not take. They stand apart from `schemas`, since Arrow is slow to import."""

# The column of `responses` that holds, as bits, the folds whose training samples have the row.
TRAINS_FOLDS = "trains_folds"
# The prefix of a column of `responses` that holds predictions logged with the answers.
LOGGED = "logged_p_"
# The prefixes of the columns of `responses` that hold features.
BEFORE, AFTER = "before:", "after:"
# Under `split: column:NAME`, the column of `responses` that holds each student's school or class.
CLUSTER = "split:cluster"
RESERVED = frozenset(
    (
        *("system", "student", "response_id", "position", "timestamp", "item", "skill", "opportunity", "correct"),
        *("fold", "item_seen", "skill_seen", "scored", TRAINS_FOLDS, "model", "p", "p_mastered", "fallback", CLUSTER),
    )
)


def is_feature(column: str) -> bool:
    return column.startswith((BEFORE, AFTER))


def logged_state(model: str) -> str:
    """The column for the P(mastered) that came with a model's logged predictions. No model's name has a space."""
    return f"{LOGGED}{model} state"
