"""Reads the path that a system call names, and tells quickly whether the program has changed anything on its way."""

import errno
import os
import re
from os.path import dirname

from memplan.guard.layout import is_within
from memplan.guard.linux.seccomp import Call, as_int
from memplan.guard.linux.system import AT_FDCWD
from memplan.guard.overlay import Overlay, ancestors, os_error

_OWN_PROCESS = re.compile(r"^/proc/(self|thread-self)(?=/|$)")
_OPEN_FILE = re.compile(r"/proc/\d+/fd/(\d+)|/dev/fd/(\d+)")


class Paths:
    def __init__(self, folder: str) -> None:
        self.overlay = Overlay(folder, self._note_change)
        self._beside_scratch = dirname(folder)
        self._changed: set[str] = set()
        self._holding_changes: set[str] = set()

    def resolved(self, call: Call, folder: int, address: int, follow: bool) -> str:
        """Return the path as the program means it, with its links followed."""
        return self.resolved_name(call, folder, call.text(address), follow)

    def resolved_name(self, call: Call, folder: int, name: str, follow: bool) -> str:
        if not name:
            raise os_error(errno.ENOENT)
        path = name if name.startswith("/") else f"{self.overlay.shown(place_of(call, folder))}/{name}"
        path = self.overlay.resolve(path.rstrip("/") or "/", follow or name.endswith("/"))
        return _OWN_PROCESS.sub(f"/proc/{call.pid}", path)

    def through_descriptor(self, call: Call, path: str) -> str:
        """The C library changes the mode of an open file through a name such as /proc/self/fd/3."""
        if match := _OPEN_FILE.fullmatch(path):
            return self.overlay.shown(call.opened_at(int(match[1] or match[2])))
        return path

    def redirected(self, call: Call, folder: int, address: int, follow: bool) -> str | None:
        """Return the file to look at in place of the one that is named, or None if the kernel would find the same.

        An import of torch makes thousands of such calls, so nearly all have to end before the path is resolved.
        """
        if not self._changed:
            return None
        name = call.text(address)
        path = name if name.startswith("/") else f"{place_of(call, folder)}/{name}"
        starts_in_a_copy = path != name and self.overlay.shown(path) != path
        if not name or not (starts_in_a_copy or self._may_have_changed(path, follow)):
            return None
        return self.overlay.seen(self.resolved_name(call, folder, name, follow))

    def holds_changes(self, path: str) -> bool:
        return path in self._holding_changes or self._is_below_a_change(path)

    def _may_have_changed(self, path: str, follow: bool) -> bool:
        if path.startswith("/proc/"):
            return False
        if self._is_below_a_change(path) or self._is_below_a_change(os.path.normpath(path)):
            return True
        return self._is_below_a_change(_real_path(path, follow))

    def _is_below_a_change(self, path: str) -> bool:
        while path:
            if path in self._changed:
                return True
            path = path.rpartition("/")[0]
        return False

    def _note_change(self, path: str) -> None:
        is_canary = is_within(path, [self._beside_scratch])
        if not is_canary and not self._is_below_a_change(path):
            self._changed.add(path)
            self._holding_changes.update(ancestors(dirname(path)), ["/"])


def place_of(call: Call, folder: int) -> str:
    """Return where the folder that a relative path starts from really is."""
    if as_int(folder) == AT_FDCWD:
        return os.readlink(f"/proc/{call.pid}/cwd")
    place = call.opened_at(folder)
    if not place.startswith("/"):
        raise os_error(errno.ENOTDIR)
    return place


def _real_path(path: str, follow: bool) -> str:
    """As `os.path.realpath`, but the kernel does it in one step for a file that exists."""
    try:
        descriptor = os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        parent, _, name = path.rpartition("/")
        if follow and os.path.islink(path):  # it leads nowhere, unless to a file that the program has made
            return os.path.realpath(path)
        return f"{_real_path(parent, True)}/{name}" if parent else path
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
