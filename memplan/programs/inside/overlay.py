"""Keeps the program from replacing or deleting the user's files with what a few invented steps produce.

Once it has a model, the binary files that it writes go to a scratch folder, from which it can read them back. Files
that were there before it started are never deleted or renamed; they only seem so to the program.
"""

import builtins
import io
import os
import shutil
import site
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from memplan.virtual.patching import wrap

_stat, _lstat, _scandir, _mkdir, _rmdir, _remove = os.stat, os.lstat, os.scandir, os.mkdir, os.rmdir, os.remove
_rmtree, _replace = shutil.rmtree, os.replace
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")


class Overlay:
    def __init__(self, scratch: Path, is_armed: Callable[[], bool]) -> None:
        self._root, self._is_armed = str(scratch / "files"), is_armed
        self._started = _stat(scratch / "request").st_ctime
        self._never_guarded = _prefixes(str(scratch), "/dev", "/proc", "/sys")
        chosen_caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        self._caches = _prefixes(*site.getsitepackages(), *chosen_caches, str(Path.home() / ".cache"))
        # Earlier processes of the same command may have left some.
        self.diverted = {str(p).removeprefix(self._root) for p in Path(self._root).rglob("*") if p.is_file()}
        self.spared: set[str] = set()
        """Files and folders of the user's that the program believes are gone."""
        self.ever_diverted: dict[str, None] = {}
        self.ever_spared: dict[str, None] = {}
        self._with_weights: set[str] = set()
        self._new_folders: list[str] = []
        self._open_files: WeakSet[Any] = WeakSet()

    def install(self) -> None:
        wrap(builtins, "open", self._open)
        io.open = builtins.open
        for name in ("stat", "lstat", "access", "chmod", "utime", "listxattr", "getxattr", "setxattr"):
            if hasattr(os, name):  # extended attributes are Linux's
                wrap(os, name, self._reading)
        wrappers: dict[str, Callable[..., Any]] = {
            "remove unlink rmdir": self._delete,
            "rename replace": self._rename,
            "symlink link": self._link,
            "mkdir": self._make_folder,
            "listdir": self._list,
            "scandir": self._scan,
        }
        for names, wrapper in wrappers.items():
            for name in names.split():
                wrap(os, name, wrapper)
        wrap(shutil, "rmtree", self._delete_tree)

    def for_writing(self, file: Any) -> Any:
        """Where a file that holds weights must go in place of `file`."""
        path = self._guarded(file, even_caches=True)
        if path is None:
            return file
        self.diverted.add(path)
        self.spared.discard(path)
        self.ever_diverted[path] = None
        os.makedirs(os.path.dirname(self._root + path), exist_ok=True)
        return self._root + path

    def for_reading(self, file: Any) -> Any:
        path = self._guarded(file, even_caches=True) if self.diverted or self.spared else None
        return self._root + path if path and (path in self.diverted or path in self.spared) else file

    def holds_weights(self, file: Any) -> None:
        """For a real file that was opened past the overlay, as a named temporary one is."""
        if path := self._guarded(getattr(file, "name", None), even_caches=True):
            self._with_weights.add(path)

    def tidy_up(self) -> None:
        """An empty folder could pass for a checkpoint or a data set in a later, real run."""
        for file in list(self._open_files):
            with suppress(OSError, ValueError):
                file.flush()
        for path in self._with_weights:
            with suppress(OSError):
                _remove(path)
        for path in reversed(self._new_folders):
            with suppress(OSError):
                _stat(self._root + path)
                _rmdir(path)

    def _guarded(self, file: Any, *, even_caches: bool = False) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(file))
        exempt = self._never_guarded + (() if even_caches else self._caches)
        return None if os.path.join(path, "").startswith(exempt) or "__pycache__" in path else path

    def _is_the_users(self, path: str) -> bool:
        """Whether it was there before the program started. A folder counts if anything in it does."""
        try:
            status = _lstat(path)
        except OSError:
            return False
        if os.path.isdir(path) and not os.path.islink(path):
            return path not in self._new_folders or any(self._is_the_users(entry.path) for entry in _scandir(path))
        return status.st_ctime <= self._started

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path, writes = self._guarded(file), mode.strip("rbt") != ""
        if path and writes and "b" in mode and self._is_armed() and not kwargs.get("opener"):
            _stat(os.path.dirname(path))
            before, file = self.for_reading(file), self.for_writing(file)
            if mode.strip("+bt") in ("a", "r") and before != file and not os.path.exists(file):
                with suppress(FileNotFoundError), original(before, "rb") as old, original(file, "wb") as new:
                    shutil.copyfileobj(old, new)
        elif path in self.spared and writes:
            file = self.for_writing(file)
        else:
            file = self.for_reading(file)
        opened = original(file, mode, *args, **kwargs)
        if writes:
            self._open_files.add(opened)
        return opened

    def _reading(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(path if kwargs.get("dir_fd") else self.for_reading(path), *args, **kwargs)

    def _delete(self, original: Callable[..., None], file: Any, **kwargs: Any) -> None:
        path = None if kwargs.get("dir_fd") else self._guarded(file)
        if path is None or not (path in self.diverted or path in self.spared or self._is_the_users(path)):
            return original(file, **kwargs)
        _lstat(self.for_reading(path))
        return self._forget(path)

    def _forget(self, path: str) -> None:
        was_diverted = path in self.diverted
        if was_diverted:
            self.diverted.remove(path)
            _remove(self._root + path)
        with suppress(OSError):
            _lstat(path)
            self.spared.add(path)
            self.ever_spared[path] = None

    def _delete_tree(self, original: Callable[..., None], folder: Any, *args: Any, **kwargs: Any) -> None:
        path = None if kwargs.get("dir_fd") else self._guarded(folder)
        if path is None:
            return original(folder, *args, **kwargs)
        for inner in [inner for inner in self.diverted if inner.startswith(path + os.sep)]:
            self._forget(inner)
        if path in self.spared or not self._is_the_users(path):
            return None if path in self.spared else original(folder, *args, **kwargs)
        with suppress(OSError):
            _rmtree(self._root + path)
        self.spared.update(_everything_in(path))
        return self._forget(path)

    def _rename(self, original: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
        old, new = self._guarded(source), self._guarded(target)
        if new is None or kwargs:
            return original(self.for_reading(source), target, **kwargs)
        real = os.fsdecode(self.for_reading(source))
        if os.path.isdir(real):
            return self._rename_folder(original, os.path.abspath(real), new)
        if old and old not in self.diverted and self._is_the_users(old):
            _stat(real)
            shutil.copyfile(real, self.for_writing(new))
            return self._forget(old)
        may_hold_weights = self._is_armed() and (old is None or self._is_the_users(new))
        if not (may_hold_weights or old in self.diverted or old in self._with_weights or new in self.spared):
            return original(source, target)
        _lstat(real)
        try:
            _replace(real, self.for_writing(new))
        except OSError:  # the scratch folder is on another disk
            shutil.copyfile(real, self.for_writing(new))
            _remove(real)
        if old in self.diverted:
            self.diverted.remove(old)
            self.ever_diverted.pop(old, None)
        return None

    def _rename_folder(self, original: Callable[..., None], old: str, new: str) -> None:
        for inner in [inner for inner in self.diverted if inner.startswith(old + os.sep)]:
            self._rename(original, inner, new + inner.removeprefix(old))
        if self._is_the_users(old):
            self._delete_tree(_rmtree, old)
        elif self._is_the_users(new):
            _rmtree(old)
            self.spared.discard(new)
        else:
            original(old, new)
            self._new_folders.append(new)

    def _link(self, original: Callable[..., None], source: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        new = self._guarded(target)
        if new is None or not self._is_armed():
            return original(source, target, *args, **kwargs)
        real = self.for_reading(os.path.join(os.path.dirname(new), source))
        return original(real, self.for_writing(new), *args, **kwargs)

    def _make_folder(self, original: Callable[..., None], folder: Any, *args: Any, **kwargs: Any) -> None:
        path = None if kwargs.get("dir_fd") else self._guarded(folder)
        if path in self.spared:
            return self.spared.remove(path)
        original(folder, *args, **kwargs)
        return self._new_folders.append(path) if path else None

    def _entries(self, folder: Any, path: str) -> list[os.DirEntry[str]]:
        found = {entry.name: entry for entry in _scandir(folder) if os.path.join(path, entry.name) not in self.spared}
        with suppress(OSError):
            found.update(
                {e.name: e for e in _scandir(self._root + path) if os.path.join(path, e.name) in self.diverted}
            )
        return list(found.values())

    def _changed_folder(self, folder: Any) -> str | None:
        path = self._guarded(folder) if (self.diverted or self.spared) and not isinstance(folder, bytes) else None
        return (
            path if path and any(os.path.dirname(inner) == path for inner in (*self.diverted, *self.spared)) else None
        )

    def _list(self, original: Callable[..., Any], path: Any = ".") -> Any:
        changed = self._changed_folder(path)
        return [entry.name for entry in self._entries(path, changed)] if changed else original(path)

    def _scan(self, original: Callable[..., Any], path: Any = ".") -> Any:
        changed = self._changed_folder(path)
        return _Entries(self._entries(path, changed)) if changed else original(path)


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    __enter__ = __iter__

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        return None

    __exit__ = close


def _prefixes(*folders: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)


def _everything_in(folder: str) -> Iterator[str]:
    for entry in _scandir(folder):
        yield entry.path
        if entry.is_dir(follow_symlinks=False):
            yield from _everything_in(entry.path)
