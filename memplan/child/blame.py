"""Puts an exception from a model into one message, with the line of the model that raised it."""

import re
import traceback
from pathlib import Path

_OWN_PACKAGE = Path(__file__).parents[1]
_LONGEST_MESSAGE = 500


def describe_exception(error: BaseException) -> str:
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())[:_LONGEST_MESSAGE]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_plumbing(frame.filename)]
    place = f" (at {_short_path(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' if text else ''}{text}{place}"


def _is_plumbing(filename: str) -> bool:
    path = Path(filename)
    in_library = _short_path(filename).startswith("torch/") or path.name in ("contextlib.py", "functools.py")
    return in_library or filename.startswith("<frozen") or path.is_relative_to(_OWN_PACKAGE)


def _short_path(filename: str) -> str:
    return Path(filename).as_posix().rpartition("-packages/")[2]
