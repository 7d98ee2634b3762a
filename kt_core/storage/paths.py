"""Where each thing is kept, from the top of a run folder."""

import hashlib
import re

RESPONSES = "responses"
TRAINING = "training"
QUARANTINE = "quarantine"
PREDICTIONS = "predictions"
MODELS = "models"
# The folders whose rows name students. Pruning a run empties them.
STUDENT_ROWS = (RESPONSES, TRAINING, QUARANTINE, PREDICTIONS)

# Responses and right answers by system, skill, fold and opportunity.
CENSUS = "models/census.parquet"
# What each fold's training sample holds: see kt_core/training_sample.py.
SAMPLE_ANSWERS = "models/sample_answers.parquet"
SAMPLE_ITEMS = "models/sample_items.parquet"
SAMPLE_SKILLS = "models/sample_skills.parquet"
# Hashes of each student's id and fold, by which a later log is checked.
STUDENTS = "models/students.parquet"
# Under `split: column:NAME`, a hash of each school or class, and its fold.
CLUSTERS = "models/clusters.parquet"
# A folder of runs, one for each further repeat and training size.
TRIALS = "trials"

LOCK = ".lock"
REPORT = "report.html"
GATES = "gates.json"
PROMETHEUS = "gates.prom"
# These two stand in a folder of runs.
HISTORY_PAGE, HISTORY_TABLE = "history.html", "history.csv"


def table(name: str) -> str:
    return f"{name}.parquet"


def saved_model(model: str, part: str, ending: str) -> str:
    return f"{MODELS}/{file_name(model)}/{part}.{ending}"


def predictions(model: str, number: int, content_id: str) -> str:
    """The file that matches the run's file of responses with this number."""
    return f"{PREDICTIONS}/{file_name(model)}.{number:05}.{content_id}.parquet"


def file_name(name: str) -> str:
    """A name of the user's, made safe as part of a file name, and distinct even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    readable = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
