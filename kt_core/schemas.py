"""The columns of the tables that Spark and Ray exchange, and the metrics that are reported."""

from typing import NamedTuple

# Name -> Spark SQL type. A run's group columns and logged predictions follow these.
RESPONSES = {
    "system": "string",
    "student": "string",
    "response_id": "string",
    "position": "int",
    "timestamp": "timestamp",
    "item": "string",
    "skill": "string",
    "opportunity": "int",
    "correct": "int",
    "fold": "int",
    "skills_on_response": "int",
    "rights_before": "int",
    "item_seen": "boolean",
    "scored": "boolean",
}
PREDICTED = {"model": "string", "p": "double", "p_mastered": "double", "fallback": "boolean"}
PREDICTIONS = {**RESPONSES, **PREDICTED}

# The prefix of a column of `responses` that holds predictions logged with the answers.
LOGGED = "logged_p_"
# Fallback rates are kept for each opportunity up to this one, which stands for all later ones too.
LAST_FALLBACK_OPPORTUNITY = 8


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
