"""Notices when the program looks for files that the turns which were left out would have written."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from memplan.findings import Doubt
from memplan.following.progress import Progress
from memplan.following.territory import Territory, is_watched, territory_of
from memplan.patching import wrap
from memplan.virtual.gpu import process
from memplan.virtual.state import found
from memplan.virtual.user_code import here

_LISTINGS = ("os.listdir", "os.scandir")
_SEARCHES = ("/glob.py", "/pathlib.py", "/pathlib/__init__.py", "/pathlib/_local.py", "<frozen os>", "/os.py")


class SkippedFiles:
    """A listing alone does no harm, as when old checkpoints are pruned. It does if they are loaded or counted."""

    def __init__(self, progress: Progress, on_listing: Callable[[str], None]) -> None:
        self._progress = progress
        self._on_listing = on_listing
        self._written = 0
        self._listed_at = ""

    @property
    def are_missing(self) -> bool:
        return self._progress.tally[self] > self._written

    def install(self) -> None:
        sys.addaudithook(self._audit)
        wrap(torch, "save", self._save)
        wrap(torch, "load", self._load)

    def _note_writing(self) -> None:
        self._written += 1
        self._progress.tally[self] += 1

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._note_writing()
        save(*args, **kwargs)

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_reading()
        return load(*args, **kwargs)

    def _note_reading(self) -> None:
        if self._listed_at:
            found(Doubt.FILES_UNWRITTEN(self._listed_at))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not process.gpu.is_reading_data:
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note_writing()
            elif self._listed_at and Path(str(arguments[0])).suffix not in (".py", ".pyc"):
                self._note_reading()
        elif event in _LISTINGS and self.are_missing and is_watched(file := _file_that_asks()):
            self._listed_at = here()
            self._on_listing(file)


def _file_that_asks() -> str:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.endswith(_SEARCHES) or territory_of(frame.f_code) is Territory.OWN
    ):
        frame = frame.f_back
    return frame.f_code.co_filename
