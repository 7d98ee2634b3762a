"""Reading the receipts that Ray's tasks leave, by which a command resumes and the driver learns what they wrote."""

from __future__ import annotations

from kt_core.storage.location import Location
from kt_core.storage.workspace import Workspace, not_shared
from kt_ray.tasks.fit import FitReceipt
from kt_ray.tasks.predict import PredictReceipt


def left_earlier[Receipt: (FitReceipt, PredictReceipt)](
    kind: type[Receipt], workspace: Workspace, location: Location
) -> Receipt | None:
    """By a command that was cut short. None unless it is there, and its files are whole."""
    if not location.exists():
        return None
    try:
        receipt = kind.model_validate_json(location.read_bytes())
    except ValueError:
        return None
    return receipt if workspace.run.is_whole(receipt.files) else None


def just_written[Receipt: (FitReceipt, PredictReceipt)](
    kind: type[Receipt], workspace: Workspace, location: Location
) -> Receipt:
    """By a task that Ray has reported as done."""
    if not location.exists():
        raise not_shared(workspace.run, location.name, "Ray's workers")
    receipt = kind.model_validate_json(location.read_bytes())
    workspace.confirm(receipt.files, "Ray's workers")
    return receipt
