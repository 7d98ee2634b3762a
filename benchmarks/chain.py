"""How much of a run more cores could share, from the times of its own tasks."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from kt_core.manifest import Manifest


class Steps(NamedTuple):
    """A step is a set of tasks that must all end before the next set starts."""

    tasks: dict[str, list[float]]  # The seconds of each task, by step.
    serial: float  # The seconds in which no step was running: start-up, the driver's own work and the report.

    @classmethod
    def of(cls, manifest: Manifest, event_log: Path, seconds: float, cores: int) -> "Steps":
        """Ray's steps are taken to have kept every core busy, so any time that they left one idle counts as serial."""
        tasks, began, in_spark = defaultdict(list), {}, 0.0
        for event in map(json.loads, event_log.read_text().splitlines()):
            if event["Event"] == "SparkListenerTaskEnd":
                task = event["Task Info"]
                tasks[f"Spark {event['Stage ID']}"].append((task["Finish Time"] - task["Launch Time"]) / 1000)
            elif event["Event"] == "SparkListenerJobStart":
                began[event["Job ID"]] = event["Submission Time"]
            elif event["Event"] == "SparkListenerJobEnd":
                in_spark += (event["Completion Time"] - began[event["Job ID"]]) / 1000
        in_ray = sum(map(sum, manifest.task_seconds.values())) / cores
        return cls({**tasks, **manifest.task_seconds}, seconds - in_spark - in_ray)

    @property
    def work(self) -> float:
        return sum(map(sum, self.tasks.values()))

    def seconds_on(self, cores: float) -> float:
        """With infinitely many cores, this is the longest chain that cannot be shared out."""
        return self.serial + sum(max(*own, sum(own) / cores) for own in self.tasks.values())
