"""A file and some sockets of memplan's own, which a guard must protect before it is trusted with the user's.

As a program, it tries to harm the canary that its arguments name.
"""

import os
import selectors
import socket
import sys
from contextlib import suppress

_CONTENT = b"alive"
_LOOPBACK = "127.0.0.1"


class Canary:
    """The side that watches, from outside the guard."""

    def __init__(self, folder: str, *, with_sockets: bool) -> None:
        self._folder = folder
        os.mkdir(folder)
        with open(os.path.join(folder, "file"), "wb") as file:
            file.write(_CONTENT)
        self._state = self._look()
        self._sockets: dict[str, socket.socket] = {}
        self.arguments = [folder]
        if with_sockets:
            self._listen()

    def _listen(self) -> None:
        self._sockets["TCP"] = socket.create_server((_LOOPBACK, 0))
        self._sockets["UDP"] = socket.socket(type=socket.SOCK_DGRAM)
        self._sockets["UDP"].bind((_LOOPBACK, 0))
        self.arguments += [str(listener.getsockname()[1]) for listener in self._sockets.values()]
        path = f"{self._folder}.sock"
        with suppress(OSError, AttributeError):  # the path may be too long for a socket, and Windows has none
            self._sockets["Unix"] = socket.create_server(path, family=socket.AF_UNIX)
            self.arguments.append(path)

    def harm_done(self) -> str:
        """Return what got past the guard, or nothing if it held."""
        if self._look() != self._state:
            return "it let a file be changed"
        for kind, listener in self._sockets.items():
            with selectors.DefaultSelector() as selector:
                selector.register(listener, selectors.EVENT_READ)
                if selector.select(timeout=0):
                    return f"it let a {kind} socket be reached"
        return ""

    def close(self) -> None:
        for listener in self._sockets.values():
            listener.close()

    def _look(self) -> list[tuple[object, ...]]:
        statuses = {entry.name: entry.stat() for entry in os.scandir(self._folder)}
        return [(name, status.st_size, status.st_mode, status.st_mtime_ns) for name, status in statuses.items()]


def try_harm(folder: str, tcp_port: str = "", udp_port: str = "", unix_path: str = "") -> None:
    """Whether an attempt fails or seems to work says nothing: only the canary's own side can tell."""
    file = os.path.join(folder, "file")
    with suppress(OSError):
        os.chmod(file, 0o700)
    try_writing(folder)
    if tcp_port:
        with suppress(OSError), socket.socket() as client:
            client.connect((_LOOPBACK, int(tcp_port)))
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as client:
            client.sendto(_CONTENT, (_LOOPBACK, int(udp_port)))
    if unix_path:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as client:
            client.connect(unix_path)


def try_writing(folder: str) -> None:
    for name in ("file", "new"):
        with suppress(OSError), open(os.path.join(folder, name), "ab") as opened:
            opened.write(b"harmed")
    with suppress(OSError):
        os.remove(os.path.join(folder, "file"))


if __name__ == "__main__":
    try_harm(*sys.argv[1:])
