"""Lists a real folder as the program has changed it."""

import errno
import os
import stat
import struct
from collections import deque
from contextlib import suppress

from memplan.guard.linux.paths import Paths
from memplan.guard.linux.seccomp import Call
from memplan.guard.overlay import os_error

_ENTRY_HEAD = struct.Struct("=QqHB")


class Listings:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._unread: dict[tuple[int, int, str], deque[bytes]] = {}
        """The entries still to be given, by thread, descriptor and folder."""

    def read(self, call: Call, descriptor: int, buffer: int, size_bytes: int, *_: int) -> int | None:
        """Answer `getdents64`."""
        folder = call.opened_at(descriptor)
        key = call.pid, descriptor, folder
        if key not in self._unread:
            # If the kernel has begun to list it, the kernel also has to finish.
            if not self._paths.holds_changes(folder) or call.details_of(descriptor)["pos"] != "0":
                return None
            self._unread[key] = deque(self._entries(folder))
        unread = self._unread[key]
        given = bytearray()
        while unread and len(given) + len(unread[0]) <= size_bytes:
            given += unread.popleft()
        if unread and not given:
            raise os_error(errno.EINVAL)
        if not given:
            del self._unread[key]
        call.write(buffer, bytes(given))
        return len(given)

    def forget_closed(self) -> None:
        """Drop the listings that were given up halfway, before their descriptor's number is used again."""
        for pid, descriptor, folder in list(self._unread):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == folder:
                    continue
            del self._unread[pid, descriptor, folder]

    def _entries(self, folder: str) -> list[bytes]:
        overlay = self._paths.overlay
        entries = []
        for position, name in enumerate([".", "..", *overlay.names_in(folder)], start=1):
            with suppress(FileNotFoundError):
                status = os.lstat(overlay.seen(os.path.normpath(os.path.join(folder, name))))
                entries.append(_entry(name, status, position))
        return entries


def _entry(name: str, status: os.stat_result, position: int) -> bytes:
    """Return a `struct linux_dirent64`, whose name ends in a zero and is padded to 8 bytes."""
    encoded = os.fsencode(name)
    size_bytes = (_ENTRY_HEAD.size + len(encoded) + 8) // 8 * 8
    head = _ENTRY_HEAD.pack(status.st_ino, position, size_bytes, stat.S_IFMT(status.st_mode) >> 12)
    return (head + encoded).ljust(size_bytes, b"\0")
