"""Errors that the user can put right. Each says what is wrong, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class ColdstartError(Exception):
    """Shown as a message with no traceback, and ends a command with this status."""

    status = 2


class EmptyWindowError(ColdstartError):
    """The log has no responses between --since and --until."""

    status = 4


class InputError(ColdstartError):
    """A log cannot be read as it is."""


class NoResponsesError(InputError):
    """All of a log's rows are dropped."""


class SettingsError(ColdstartError):
    """A setting is unknown, or its value is not allowed."""


class RunFolderError(ColdstartError):
    """The run folder is not in a state that allows the command."""


class DamagedFileError(RunFolderError):
    """A file that the manifest lists is missing, or is not as it was written."""


class SetupError(ColdstartError):
    """The machine or cluster lacks something that the run needs."""


class ClusterLostError(ColdstartError):
    """Nothing is wrong with the command, so it may well work if it is tried again."""

    status = 1


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest choice, or else all of them."""
    known = list(choices)
    nearest = get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known[:40])}."
