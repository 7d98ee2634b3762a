"""The columns of the tables that Spark and Ray exchange, and the metrics that are reported."""

from typing import NamedTuple

# The column of `responses` that holds, as bits, the folds whose training samples have the row.
TRAINS_FOLDS = "trains_folds"
# The columns of `predictions`, which a group column may not be named after. `responses` lacks the last four.
PREDICTIONS = (
    *("system", "student", "response_id", "position", "timestamp", "item", "skill", "opportunity", "correct"),
    *("fold", "item_seen", "skill_seen", "scored", "model", "p", "p_mastered", "fallback"),
)

# The prefix of a column of `responses` that holds predictions logged with the answers.
LOGGED = "logged_p_"
# Fallback rates are kept for each opportunity up to this one, which stands for all later ones too.
LAST_FALLBACK_OPPORTUNITY = 8
# The columns that say which figure a row of `metrics` is.
FIGURE = ["system", "model", "scope", "skill", "opportunities", "metric"]


class Metric(NamedTuple):
    title: str
    lowest: float
    highest: float
    better: int  # 1 if higher is better, -1 if lower is, 0 if neither.


METRICS = {
    "auc": Metric("AUC (folds pooled)", 0, 1, 1),
    "auc_within_fold": Metric("AUC within fold", 0, 1, 1),
    "rmse": Metric("RMSE", 0, 1, -1),
    "brier": Metric("Brier score", 0, 1, -1),
    "log_loss": Metric("Log loss", 0, float("inf"), -1),
    "accuracy": Metric("Accuracy", 0, 1, 1),
    "base_rate": Metric("Base rate", 0, 1, 0),
    "calibration": Metric("Calibration (mean p minus base rate)", -1, 1, 0),
}
