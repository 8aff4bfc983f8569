"""Stands in for `open` and the functions of `os`, so that Python sees and changes the `Overlay` alone."""

from __future__ import annotations

import builtins
import errno
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from os.path import isfile, join, lexists
from typing import Any

from memplan.guard import layout
from memplan.guard.overlay import Overlay, os_error
from memplan.guard.python.listings import Entries, Entry
from memplan.guard.python.stand_ins import StandIn, on_real_files
from memplan.patching import patch, when_imported

_GET_PATH = 50  # of fcntl, on macOS
_in_force: list[_Files] = []


def install(folder: str, *, notes_reads: bool) -> None:
    files = _Files(folder, notes_reads)
    _in_force.append(files)
    StandIn(builtins, "open", files.open)
    StandIn(io, "open", files.open)
    for names, wrapper in files.for_os().items():
        for name in names.split():
            if hasattr(os, name):
                StandIn(os, name, partial(on_real_files, wrapper))
    when_imported("_sqlite3", lambda module: StandIn(module, "connect", _connect_to_database))
    patch(
        "pyarrow", "memory_map", lambda memory_map, path, *args, **kwargs: memory_map(path_for(path), *args, **kwargs)
    )


def path_for(file: Any, flags: int = os.O_RDONLY) -> Any:
    """Return what to give a library that opens this file in native code, with these flags."""
    if not _in_force or not isinstance(file, (str, bytes, os.PathLike)):
        return file
    return on_real_files(_in_force[0].to_open, file, flags)


def _connect_to_database(connect: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
    from urllib.parse import quote, unquote

    file = os.fsdecode(database)
    query = ""
    is_uri = file.startswith("file:")
    if is_uri:
        quoted, _, query = file[len("file:") :].replace("//localhost/", "/", 1).partition("?")
        file = unquote(quoted)
    if file in ("", ":memory:") or "mode=memory" in query:
        return connect(database, *args, **kwargs)
    flags = os.O_RDONLY if "mode=ro" in query or "immutable=1" in query else os.O_RDWR | os.O_CREAT
    if os.path.exists(file + "-wal"):  # it holds the latest rows
        path_for(file + "-wal", flags)
    file = path_for(file, flags)
    return connect(f"file:{quote(file)}?{query}" if is_uri else file, *args, **kwargs)


class _Files:
    def __init__(self, folder: str, notes_reads: bool) -> None:
        self._folder = folder
        self._overlay = Overlay(folder)
        self._notes_reads = notes_reads
        self._noted: set[str] = set()

    def for_os(self) -> dict[str, Callable[..., Any]]:
        return {
            "open": self._open_descriptor,
            "stat access getxattr listxattr chdir statvfs": partial(self._look, True),
            "lstat readlink": partial(self._look, False),
            "getcwd": lambda getcwd: self._overlay.shown(getcwd()),
            "chmod chown lchown utime truncate setxattr removexattr chflags": self._alter,
            "remove unlink rmdir": self._delete,
            "rename replace link": self._transfer,
            "symlink": self._symlink,
            "mkdir": self._make_folder,
            "listdir scandir": self._list,
        }

    def open(self, original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
        has_opener = len(args) >= 7 or kwargs.get("opener")  # which calls os.open
        if not isinstance(file, int) and not has_opener:
            kwargs["opener"] = partial(on_real_files, self._open_descriptor, os.open, mode=0o666)
        return original(file, *args, **kwargs)

    def to_open(self, file: Any, flags: int, dir_fd: int | None = None) -> str:
        follow = not flags & (os.O_EXCL | getattr(os, "O_NOFOLLOW", 0))
        path = self._resolve(file, dir_fd, follow)
        if not flags & os.O_TRUNC:
            self._note_read(path)
        return self._overlay.to_open(path, flags)

    def _resolve(self, file: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        if isinstance(file, int):
            return self._overlay.shown(_place_of(file))
        path = os.fsdecode(file)
        if not path:
            raise os_error(errno.ENOENT, file)
        if not os.path.isabs(path):
            path = join(self._overlay.shown(os.getcwd()) if dir_fd is None else self._resolve(dir_fd), path)
        return self._overlay.resolve(path, follow)

    def _note_read(self, path: str) -> None:
        if not self._notes_reads or "-packages" in path or self._overlay.is_exempt(path):
            return
        if path not in self._noted and isfile(path):
            self._noted.add(path)
            status = os.lstat(path)
            layout.log(self._folder, layout.READ, [path, status.st_size, status.st_mtime_ns])

    def _open_descriptor(self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> Any:
        try:
            return original(self.to_open(path, flags, dir_fd), flags, mode)
        except OSError as error:
            error.filename = path
            raise

    def _look(self, follow: bool, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError, ValueError):  # the original has its own way with a bad path
            if not isinstance(path, int):
                resolved = self._resolve(path, kwargs.get("dir_fd"), follow and kwargs.get("follow_symlinks", True))
                seen = self._overlay.seen(resolved)
                path = os.fsencode(seen) if isinstance(path, bytes) else seen
        return original(path, *args, **kwargs)

    def _alter(self, original: Any, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        follow = kwargs.get("follow_symlinks", original.__name__ != "lchown")
        file = self._overlay.to_alter(self._resolve(path, dir_fd, follow))
        if file:
            original(file, *args, **kwargs)

    def _delete(self, original: Any, path: Any, *, dir_fd: Any = None) -> None:
        self._overlay.delete(self._resolve(path, dir_fd, follow=False), as_folder=original.__name__ == "rmdir")

    def _transfer(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        old = self._resolve(src, kwargs.get("src_dir_fd"), follow=False)
        new = self._resolve(dst, kwargs.get("dst_dir_fd"), follow=False)
        for file in (old, *layout.files_in(old)):
            self._note_read(file)
        if original.__name__ == "link":
            self._overlay.link(old, new)
        else:
            self._overlay.rename(old, new)

    def _symlink(self, original: Any, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        original(src, self._overlay.to_make(self._resolve(dst, dir_fd, follow=False)), *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        original(self._overlay.to_make(self._resolve(path, dir_fd, follow=False)), mode)

    def _list(self, original: Any, path: Any = None) -> Any:
        folder = self._resolve("." if path is None else path)
        if not self._overlay.has_changes_in(folder):
            is_as_named = path is None or isinstance(path, int) or lexists(path)
            return original(path if is_as_named else folder)
        names: list[Any] = self._overlay.names_in(folder)
        if isinstance(path, bytes):
            names = [os.fsencode(name) for name in names]
        if original.__name__ == "listdir":
            return names
        parent = folder if isinstance(path, int) else path or "."
        return Entries([Entry(name, parent) for name in names])


def _place_of(descriptor: int) -> str:
    if sys.platform != "darwin":
        return os.readlink(f"/proc/self/fd/{descriptor}")
    import fcntl

    return os.fsdecode(fcntl.fcntl(descriptor, _GET_PATH, bytes(1024)).rstrip(b"\0"))
