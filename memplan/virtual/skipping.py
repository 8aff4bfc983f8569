"""Skips the calls that would save or publish a model, whose weights are invented or barely trained."""

from functools import partial
from typing import Any

from memplan.findings import Note
from memplan.virtual.patching import patch
from memplan.virtual.state import found


def skip_saves(owner: str, names: str) -> None:
    for name in names.split():
        patch(owner, name, partial(_skip, f"{owner.rpartition(':')[2]}.{name}"))


def _skip(call: str, *args: Any, **kwargs: Any) -> None:
    found(Note.SAVE_SKIPPED(call=call))
