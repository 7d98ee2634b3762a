"""The metrics that every run reports. kt_spark/evaluate/metrics.py has their formulas."""

from typing import NamedTuple


class Metric(NamedTuple):
    title: str
    lowest: float
    highest: float
    better: int  # 1 if higher is better, -1 if lower is, 0 if neither.
    is_share: bool = False  # Then its interval is made on the logit scale, and needs both kinds of answer.


METRICS = {
    "auc": Metric("AUC (folds pooled)", 0, 1, 1, is_share=True),
    "auc_within_fold": Metric("AUC within fold", 0, 1, 1, is_share=True),
    "rmse": Metric("RMSE", 0, 1, -1),
    "brier": Metric("Brier score", 0, 1, -1),
    "log_loss": Metric("Log loss", 0, float("inf"), -1),
    "accuracy": Metric("Accuracy", 0, 1, 1, is_share=True),
    "base_rate": Metric("Base rate", 0, 1, 0, is_share=True),
    "calibration": Metric("Calibration (mean p minus base rate)", -1, 1, 0),
}
