"""Copying the job scripts, example configs and scheduling examples out of an installed package."""

import shutil
from importlib.metadata import files
from pathlib import Path

from kt_core.errors import SettingsError

_FOLDERS = ("conf", "examples", "jobs")


def copy_examples(folder: Path) -> list[Path]:
    """The files written. None is, if any is there already."""
    installed = [Path(str(file.locate())) for file in files("kt-coldstart") or [] if file.parent.name in _FOLDERS]
    checkout = Path(__file__).parents[2]  # An editable install leaves them there.
    sources = installed or [file for name in _FOLDERS for file in (checkout / name).glob("[!_]*")]
    targets = [folder / file.parent.name / file.name for file in sources]
    if taken := [target for target in targets if target.exists()]:
        raise SettingsError(f"{taken[0]} exists, and is left alone. Name another folder.")
    try:
        for source, target in zip(sources, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
            target.chmod(target.stat().st_mode | 0o200)  # The install may be read-only, and these are to edit.
    except OSError as error:
        raise SettingsError(f"Cannot copy the examples to {folder}: {error}. Name another folder.") from None
    return targets
