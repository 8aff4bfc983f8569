"""Tells whether a trace followed from its workload alone, which it must if it is to be kept on disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from memplan.virtual.user_code import is_user_file

_CODE_SUFFIXES = (".py", ".pyc")
# Libraries look at these as they are imported.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/null", "/etc/")


class Influences:
    """They last as long as the worker: the user's code can patch torch, and a library can remember what it read."""

    def __init__(self) -> None:
        self._user_code: set[str | None] = set()
        self._is_watching = self._read_something = False

    @contextmanager
    def of(self, user_code: str | None) -> Iterator[None]:
        """`user_code` names the user's code that runs within. It is empty for none, and None if it has no name."""
        if user_code != "":
            self._user_code.add(user_code)
        if user_code:
            self._listen()
        self._is_watching = bool(user_code)
        try:
            yield
        finally:
            self._is_watching = False

    def are_only(self, user_code: str | None) -> bool:
        return user_code is not None and self._user_code <= {user_code} and not self._read_something

    @cache  # noqa: B019 (there is one for each process, and an audit hook cannot be removed anyway)
    def _listen(self) -> None:
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_watching and (event == "socket.connect" or (event == "open" and _is_reading_data(*arguments))):
            self._read_something = True


def _is_reading_data(file: Any, mode: str | None, flags: int) -> bool:
    if isinstance(file, int) or flags & (os.O_WRONLY | os.O_EXCL):
        return False
    path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100 (links stay as they are)
    is_source = path.endswith(_CODE_SUFFIXES) or "<" in path
    return not is_source and not path.startswith(_SYSTEM_FOLDERS) and is_user_file(path)
