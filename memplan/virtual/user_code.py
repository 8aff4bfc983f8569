"""Tells the user's own code from libraries and from memplan."""

import functools
import linecache
import os
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType

from memplan.records.trace import CodeLine

_PACKAGES = Path(__file__).parents[2]
_NOT_THE_USERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
        _PACKAGES / "memplan",
        _PACKAGES / "gpu_catalog",
    )
)

Place = tuple[str, int, int]
"""A file, a line and an instruction."""


@cache
def is_user_file(file: str) -> bool:
    if file.startswith(("<timed ", "<magic-")):  # what a notebook gives to %time
        return True
    return not file.startswith(("<", *_NOT_THE_USERS)) and f"-packages{os.sep}" not in file


def user_lines() -> tuple[CodeLine, ...]:
    """The user's frames among those that are running, outermost first."""
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            places.append((frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return _lines(tuple(places))


def calling_place() -> Place:
    """Return the innermost that is neither in torch nor in memplan."""
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti


@cache
def _is_plumbing(file: str) -> bool:
    folders = Path(sys.modules["torch"].__file__ or "").parent, _PACKAGES / "memplan"
    return any(map(Path(file).is_relative_to, folders)) or file == functools.__file__


def here() -> str:
    """The innermost line of the user's code, for a message."""
    lines = user_lines()
    return str(lines[-1]) if lines else "a library"


def forget_sources() -> None:
    _lines.cache_clear()
    linecache.clearcache()


@cache
def _lines(places: tuple[tuple[str, int], ...]) -> tuple[CodeLine, ...]:
    return tuple(CodeLine(_short(file), line, linecache.getline(file, line).strip()) for file, line in places[::-1])


def _short(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def short_line(file: str, line: int) -> str:
    return f"{_short(file)}:{line}"
