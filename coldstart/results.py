"""What `coldstart.run` and `coldstart.load` return: a run's tables, with the findings and charts of its report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coldstart.report.charts import Chart
from coldstart.report.findings import findings
from coldstart.report.study_findings import across_systems
from coldstart.report.system_charts import charts_of
from coldstart.report.view import views_of
from coldstart.run_tables import RunTables

if TYPE_CHECKING:
    from coldstart.serving.fitted_model import FittedModel


class Results(RunTables):
    """A finished run. Tables are pandas frames, and each is read when it is first asked for.

    >>> results = coldstart.load("runs/mine")
    >>> results.findings["default"]
    >>> results.metrics.query("scope == 'overall' and metric == 'auc_within_fold'")
    >>> results.charts["auc"]
    >>> results.table_names
    """

    @property
    def findings(self) -> dict[str, list[str]]:
        """For each system, the sentences that open the report."""
        return {view.system: list(map(str, findings(view))) for view in views_of(self)}

    @property
    def finding_across_systems(self) -> str:
        """Where the paper's finding holds, and its pooled estimate. It is empty for one system."""
        return across_systems(views_of(self))

    @property
    def charts(self) -> dict[str, Chart]:
        """The charts, by the names of their files. Each shows itself in a notebook."""
        return charts_of(views_of(self))

    def model(self, name: str, system: str | None = None) -> FittedModel:
        """One of the run's models, to `predict` with, to ask for the `next` answer, or to `save`."""
        from coldstart.serving.from_run import model_of

        return model_of(self.folder, self.ledger, name, system)
