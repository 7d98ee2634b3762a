"""The nightly run as an Airflow 3 DAG. A backfill scores each date's own window."""

import os
from datetime import UTC, datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

with DAG("coldstart_nightly", schedule="30 2 * * *", start_date=datetime(2024, 1, 1, tzinfo=UTC), max_active_runs=1):
    BashOperator(
        task_id="score",
        # A run that is triggered by hand or by an asset may have no logical date.
        bash_command="examples/nightly.sh {{ (dag_run.logical_date or dag_run.run_after) | ds }}",
        cwd=os.environ.get("COLDSTART_HOME", "/srv/coldstart"),
        retries=1,  # A retry resumes, and keeps its dates.
    )
