"""Python's guard: stands in for `open` and the functions of `os`, from the interpreter's first line.

What would change an existing file goes to a copy in the scratch folder, and a deletion only leaves a mark there, so all
processes of a run agree. New folders, and new files that would stay anyway, are real: other programs can use them.
Must be valid in any Python 3.
"""

from __future__ import annotations

import builtins
import errno
import io
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from os.path import basename, dirname, isdir, isfile, islink, join, lexists
from typing import Any

from memplan.programs.guard.layout import (
    CHECKPOINT_POINTER,
    MARK,
    NUMBERED_CHECKPOINT,
    append,
    is_within,
    lines,
    mirrored,
    model_time,
)

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_thread = threading.local()
guards: list[Guard] = []
"""That of this process, if Python's guard is in force."""


class _StandIn:
    """Like the built-in function that it replaces, it does not become a method when a class holds it."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper, self._name = getattr(owner, name), wrapper, name
        update_wrapper(self, self._original)
        self.__module__ = owner.__name__
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            able.update([self] if self._original in able else [])
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs) if _sees_guard() else self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def _sees_guard() -> bool:
    return not getattr(_thread, "is_inside", False)


def _on_real_files(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, _thread.is_inside = not _sees_guard(), True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_inside = before


def _is_folder(path: str) -> bool:
    return isdir(path) and not islink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def install(folder: str, when_imported: Callable[..., None]) -> None:
    plan = json.loads("".join(lines(folder, "plan")))
    if plan["guard"] == "python":
        guards.append(Guard(folder, plan["caches"], plan["keeps_files"]))
        guards[0].install()
        when_imported("_sqlite3", lambda module: _StandIn(module, "connect", guards[0].connect))
    else:
        for name in ("rename", "replace"):
            _StandIn(os, name, _rename_across_overlays)


def _rename_across_overlays(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    """The kernel's guard cannot rename from one overlay to another, nor always an existing folder."""
    try:
        original(src, dst, **kwargs)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EOVERFLOW) or any(kwargs.values()):
            raise
        import shutil

        os.lstat(src)
        if lexists(dst):
            os.rmdir(dst) if _is_folder(src) else os.remove(dst)
        _on_real_files(shutil.move, src, dst)


def path_for(file: Any, *, saves_weights: bool = False) -> Any:
    """What to give a library that opens files in native code."""
    if not guards or not isinstance(file, (str, bytes, os.PathLike)):
        return file
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if saves_weights else os.O_RDONLY
    return _on_real_files(guards[0].locate, file, flags, kind="held")


class Guard:
    def __init__(self, folder: str, caches: list[str], keeps_files: bool) -> None:
        self._folder, self._keeps_files, self._caches = folder, keeps_files, [*caches, "/dev/shm"]
        self._upper, self._read = join(folder, "layers", "python", "upper"), {""}

    def install(self) -> None:
        _StandIn(builtins, "open", self._open)
        _StandIn(io, "open", self._open)
        wrappers: dict[str, Callable[..., Any]] = {
            "open": self._open_descriptor,
            "stat access getxattr listxattr": partial(self._look, True),
            "lstat readlink": partial(self._look, False),
            "chmod chown lchown utime truncate setxattr removexattr chflags": self._alter,
            "remove unlink rmdir": self._delete,
            "rename replace link": self._transfer,
            "symlink": self._symlink,
            "mkdir": self._make_folder,
            "listdir scandir": self._list,
        }
        for names, wrapper in wrappers.items():
            for name in names.split():
                if hasattr(os, name):
                    _StandIn(os, name, partial(_on_real_files, wrapper))

    def locate(
        self, file: Any, flags: int, dir_fd: int | None = None, kind: str = "binary", follow: bool = True
    ) -> Any:
        """The file to open in place of this one. Its `kind` is text, binary, or held back wherever it is."""
        path = self._resolve(file, dir_fd, follow and not flags & os.O_EXCL)
        seen, copy = self._seen(path), mirrored(self._upper, path)
        if self._is_exempt(path):
            return path
        if not flags & _WRITES or (lexists(seen) and not isfile(seen) and not islink(seen)):
            return self._noting_read(seen)
        if lexists(seen) and flags & os.O_EXCL:
            raise _error(errno.EEXIST, file)
        if not (isdir(self._seen(dirname(path))) and (lexists(seen) or flags & os.O_CREAT)):
            raise _error(errno.ENOENT, file)
        if seen == path and (not lexists(path) or self._has_mark("own", path)) and self._may_be_real(path, kind):
            self._mark("own", path)
            return path
        os.makedirs(dirname(copy), exist_ok=True)
        if seen == path and lexists(path):
            import shutil

            if flags & os.O_TRUNC:
                os.close(os.open(copy, os.O_CREAT, os.stat(path).st_mode))
            else:
                shutil.copy2(self._noting_read(path), copy, follow_symlinks=False)
        return copy

    def connect(self, original: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
        """For sqlite3."""
        from urllib.parse import quote, unquote

        name = os.fsdecode(database)
        is_uri = name.startswith("file:")
        file, _, query = name[5:].replace("//localhost/", "/", 1).partition("?") if is_uri else (name, "", "")
        file = unquote(file) if is_uri else file
        if file in ("", ":memory:") or "mode=memory" in query:
            return original(database, *args, **kwargs)
        flags = os.O_RDONLY if "mode=ro" in query or "immutable=1" in query else os.O_RDWR | os.O_CREAT
        if os.path.exists(file + "-wal"):  # it holds the latest rows
            _on_real_files(self.locate, file + "-wal", flags, kind="held")
        file = _on_real_files(self.locate, file, flags, kind="held")
        return original(f"file:{quote(file)}?{query}" if is_uri else file, *args, **kwargs)

    def _resolve(self, file: Any, dir_fd: int | None = None, follow: bool = True, links: int = 0) -> str:
        """The absolute path, through the links that the program sees."""
        if isinstance(file, int):
            if sys.platform != "darwin":
                return os.readlink(f"/proc/self/fd/{file}")
            import fcntl

            return os.fsdecode(fcntl.fcntl(file, 50, bytes(1024)).rstrip(b"\0"))  # F_GETPATH
        path = os.fsdecode(file)
        if not path or links > 40:
            raise _error(errno.ELOOP if path else errno.ENOENT, file)
        if not os.path.isabs(path):
            path = join(os.getcwd() if dir_fd is None else self._resolve(dir_fd), path)
        if dirname(path) == path or path.startswith(("/proc/", "/dev/fd/", "/dev/std")):
            return path
        path = os.path.normpath(join(self._resolve(dirname(path), links=links), basename(path)))
        if follow and islink(self._seen(path)):
            return self._resolve(join(dirname(path), os.readlink(self._seen(path))), links=links + 1)
        return path

    def _seen(self, path: str) -> str:
        """Where what the program sees at this path is. Nothing is there if it sees nothing."""
        copy = mirrored(self._upper, path)
        if self._has_mark("gone", path):
            return copy if not _is_folder(copy) else join(self._folder, "nothing")
        return copy if lexists(copy) and not (_is_folder(copy) and _is_folder(path)) else path

    def _is_exempt(self, path: str) -> bool:
        is_device = is_within(path, ["/dev", "/proc", "/sys"]) and not is_within(path, ["/dev/shm"])
        return is_device or is_within(path, [self._folder]) or basename(path).lower() == "nul"

    def _may_be_real(self, path: str, kind: str) -> bool:
        if kind == "held" or self._seen(dirname(path)) != dirname(path):
            return False
        if is_within(path, self._caches):
            return True
        in_checkpoint = NUMBERED_CHECKPOINT.search(basename(dirname(path))) and self._has_mark("own", dirname(path))
        is_plain_text = kind == "text" and not in_checkpoint and not CHECKPOINT_POINTER.fullmatch(basename(path))
        return self._keeps_files and "-packages" not in path and (is_plain_text or model_time(self._folder) is None)

    def _has_mark(self, kind: str, path: str) -> bool:
        return os.access(mirrored(join(self._folder, kind), path) + MARK, os.F_OK)

    def _mark(self, kind: str, path: str, is_set: bool = True) -> None:
        mark = mirrored(join(self._folder, kind), path) + MARK
        os.makedirs(dirname(mark), exist_ok=True)
        open(mark, "w").close() if is_set else os.remove(mark)

    def _noting_read(self, path: str) -> str:
        if path not in self._read and "-packages" not in path and not is_within(path, [self._folder, *self._caches]):
            self._read.add(path)
            if isfile(path) and not self._has_mark("own", path):
                status = os.lstat(path)
                append(self._folder, "read", json.dumps([path, status.st_size, status.st_mtime_ns]))
        return path

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and len(args) < 6 and not kwargs.get("opener"):  # an opener calls os.open
            kind = "binary" if "b" in mode else "text"
            kwargs["opener"] = partial(_on_real_files, self._open_descriptor, os.open, mode=0o666, kind=kind)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None, kind: str = "binary"
    ) -> Any:
        try:
            follow = not flags & getattr(os, "O_NOFOLLOW", 0)
            return original(self.locate(path, flags, dir_fd, kind, follow), flags, mode)
        except OSError as error:
            error.filename = path
            raise

    def _look(self, follow: bool, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError, ValueError):  # the original has its own way with a bad path
            if not isinstance(path, int):
                real = self._resolve(path, kwargs.get("dir_fd"), follow and kwargs.get("follow_symlinks", True))
                path = os.fsencode(self._seen(real)) if isinstance(path, bytes) else self._seen(real)
        return original(path, *args, **kwargs)

    def _alter(self, original: Any, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        follow = kwargs.get("follow_symlinks", original.__name__ != "lchown")
        real = self._resolve(path, dir_fd, follow)
        if self._is_exempt(real) or (self._has_mark("own", real) and self._seen(real) == real):
            original(path if isinstance(path, int) else real, *args, **kwargs)
        elif not _is_folder(self._seen(real)):
            original(self.locate(real, os.O_WRONLY, follow=False), *args, **kwargs)

    def _delete(self, original: Any, path: Any, *, dir_fd: Any = None) -> None:
        path = self._resolve(path, dir_fd, follow=False)
        if self._is_exempt(path):
            return original(path)
        seen = self._seen(path)
        os.lstat(seen)
        is_folder = _is_folder(seen)
        if is_folder != (original.__name__ == "rmdir"):
            raise _error(errno.EISDIR if is_folder else errno.ENOTDIR, path)
        if is_folder and self._list(os.listdir, path):
            raise _error(errno.ENOTEMPTY, path)
        with suppress(FileNotFoundError):
            original(mirrored(self._upper, path))
        if self._has_mark("own", path):
            with suppress(OSError):  # a folder may hold what another program wrote
                original(path)
                self._mark("own", path, False)
        return self._mark("gone", path) if lexists(path) else None

    def _transfer(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """Renames, or links. A file of the user's is copied instead."""
        import shutil

        old, new = (self._resolve(p, kwargs.get(f"{end}_dir_fd"), False) for p, end in ((src, "src"), (dst, "dst")))
        seen, moves = self._seen(old), original.__name__ != "link"
        os.lstat(seen)
        if self._is_exempt(old) and self._is_exempt(new):
            return original(old, new)
        if old == new and moves:
            return None
        if _is_folder(seen):
            if is_within(new, [old]) or not moves:
                raise _error(errno.EINVAL, src)
            if lexists(self._seen(new)):
                self._delete(os.rmdir, new)
            self._make_folder(os.mkdir, new)
            for name in self._list(os.listdir, old):
                self._transfer(original, join(old, name), join(new, name))
            return self._delete(os.rmdir, old)
        if moves and lexists(self._seen(new)):
            self._delete(os.remove, new)
        is_own = seen == old and self._has_mark("own", old)
        is_the_users = not is_own and os.lstat(seen).st_ctime <= os.stat(join(self._folder, "plan")).st_ctime
        kind = "held" if seen != old or is_the_users else "text" if is_own else "binary"
        goal = self.locate(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, kind=kind)
        if moves and (seen != old or is_own or self._is_exempt(old)):
            shutil.move(seen, goal)
            return self._mark("gone", old) if lexists(old) else self._mark("own", old, False) if is_own else None
        shutil.copy2(self._noting_read(seen), goal, follow_symlinks=False)
        return self._delete(os.remove, old) if moves else None

    def _symlink(self, original: Any, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        original(src, self.locate(dst, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd), *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        path = self._resolve(path, dir_fd, follow=False)
        if lexists(self._seen(path)):
            raise _error(errno.EEXIST, path)
        os.stat(self._seen(dirname(path)))
        if self._has_mark("gone", path):
            self._mark("gone", path, False)
        if lexists(path) or self._seen(dirname(path)) != dirname(path):
            return os.makedirs(mirrored(self._upper, path), exist_ok=True)
        original(path, mode)
        return None if self._is_exempt(path) else self._mark("own", path)

    def _list(self, original: Any, path: Any = None) -> Any:
        real = self._resolve("." if path is None else path)
        copy = mirrored(self._upper, real)
        if not (isdir(copy) or isdir(mirrored(join(self._folder, "gone"), real)) or self._seen(real) != real):
            return original(path if path is None or isinstance(path, int) or lexists(path) else real)
        names = {*os.listdir(self._seen(real)), *(os.listdir(copy) if isdir(copy) else ())}
        shown: list[Any] = sorted(name for name in names if lexists(self._seen(join(real, name))))
        shown = list(map(os.fsencode, shown)) if isinstance(path, bytes) else shown
        if original.__name__ == "listdir":
            return shown
        return _Entries([_Entry(name, real if isinstance(path, int) else path or ".") for name in shown])


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, name: Any, folder: Any) -> None:
        self.name, self.path = name, join(folder, name)
        self.stat, self.is_symlink = partial(os.stat, self.path), partial(islink, self.path)
        self.is_dir, self.is_file = partial(self._is, isdir), partial(self._is, isfile)
        self.inode, self.is_junction = lambda: os.lstat(self.path).st_ino, bool

    def _is(self, test: Callable[[Any], bool], *, follow_symlinks: bool = True) -> bool:
        return test(self.path) and (follow_symlinks or not islink(self.path))

    def __fspath__(self) -> Any:
        return self.path


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    __enter__ = __iter__

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        return None

    __exit__ = close
