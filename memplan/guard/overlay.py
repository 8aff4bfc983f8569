"""The files as a guarded program sees them, where the kernel cannot mount an overlay. Must be valid in Python 3.8.

Whatever is new or changed lies in the scratch folder, under its own absolute path. A deletion only leaves a mark there,
which hides the real file and all below it. All state is on disk, so every process of a run sees the same.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from os.path import basename, dirname, isdir, isfile, islink, join, lexists

from memplan.guard.layout import files_in, is_within, mirrored, redirected_tree, unmirrored

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MARK = "~"  # it ends the name of a mark, so that a folder can have one and hold others
_MOST_LINKS = 40


def os_error(number: int, path: str = "") -> OSError:
    return OSError(number, os.strerror(number), path)


def is_folder(path: str) -> bool:
    return isdir(path) and not islink(path)


def is_special(path: str) -> bool:
    """Return whether the path names a device or a setting of the kernel, of which there can be no copy."""
    if os.name == "nt":
        return basename(path).lower() == "nul"
    return is_within(path, ["/dev", "/proc", "/sys"]) and not is_within(path, ["/dev/shm"])


def ancestors(path: str) -> Iterator[str]:
    """Yield an absolute path and each folder above it, but for the root."""
    while dirname(path) != path:
        yield path
        path = dirname(path)


def deleted_paths(folder: str) -> list[str]:
    root = join(folder, "gone")
    return sorted(unmirrored(root, mark)[: -len(_MARK)] for mark in files_in(root))


class Overlay:
    """Its methods take absolute paths from `resolve`, and fail as the system calls that they stand for would."""

    def __init__(self, folder: str, on_change: Callable[[str], None] = lambda path: None) -> None:
        self._folder = folder
        self._upper = redirected_tree(folder)
        self._gone = join(folder, "gone")
        self._on_change = on_change

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """Follow the links that the program sees in an absolute path, and with `follow` also a last one."""
        if links > _MOST_LINKS:
            raise os_error(errno.ELOOP, path)
        if dirname(path) == path or path.startswith(("/proc/", "/dev/fd/", "/dev/std")):
            return path
        parent = self.resolve(dirname(path), links=links)
        path = os.path.normpath(join(parent, basename(path)))
        if follow and islink(self.seen(path)):
            return self.resolve(join(parent, os.readlink(self.seen(path))), links=links + 1)
        return path

    def shown(self, place: str) -> str:
        """Return the path by which the program knows a file that it has open, or its working folder."""
        return unmirrored(self._upper, place) if is_within(place, [self._upper]) else place

    def is_exempt(self, path: str) -> bool:
        return is_special(path) or is_within(path, [self._folder])

    def seen(self, path: str) -> str:
        """Return where what the program sees at this path is. Nothing is there if it sees nothing."""
        copy = self._copy_of(path)
        if self._is_hidden(path):
            return copy
        if not lexists(copy):
            return path
        only_holds_copies = is_folder(copy) and is_folder(path)
        return path if only_holds_copies else copy

    def names_in(self, path: str) -> list[str]:
        names = set(os.listdir(self.seen(path)))
        if isdir(self._copy_of(path)):
            names.update(os.listdir(self._copy_of(path)))
        if isdir(mirrored(self._gone, path)):
            return sorted(name for name in names if lexists(self.seen(join(path, name))))
        return sorted(names)

    def has_changes_in(self, path: str) -> bool:
        return isdir(mirrored(self._upper, path)) or isdir(mirrored(self._gone, path)) or self._is_hidden(path)

    def to_open(self, path: str, flags: int) -> str:
        """Return the file to open with these flags in place of this one."""
        seen = self.seen(path)
        if not flags & WRITE_FLAGS or self.is_exempt(path):
            return seen
        if not lexists(seen):
            return self.to_make(path) if flags & os.O_CREAT else seen
        if flags & os.O_EXCL:
            raise os_error(errno.EEXIST, path)
        if seen != path or islink(path) or not isfile(path):
            return seen
        if not os.access(path, os.W_OK):
            raise os_error(errno.EACCES, path)
        return self._copy_up(path, with_content=not flags & os.O_TRUNC)

    def to_alter(self, path: str) -> str | None:
        """Return the file whose mode, owner or times to change. None means that the change is to be dropped."""
        seen = self.seen(path)
        os.lstat(seen)
        if seen != path or is_within(path, [self._folder]):
            return seen
        if is_special(path) or not (isfile(path) or islink(path)):
            return None
        return self._copy_up(path)

    def to_make(self, path: str) -> str:
        """Return where to make a new file, folder or link."""
        if lexists(self.seen(path)):
            raise os_error(errno.EEXIST, path)
        self._check_parent(path)
        return self._room_for(path)

    def delete(self, path: str, *, as_folder: bool) -> None:
        seen = self.seen(path)
        self._check_removable(path, as_folder)
        self._check_parent(path)
        if as_folder and seen == path and not self.is_exempt(path):
            shutil.rmtree(self._copy_of(path), ignore_errors=True)
        elif lexists(self._copy_of(path)):
            remove = os.rmdir if as_folder else os.remove
            remove(self._copy_of(path))
        self._hide(path)

    def rename(self, old: str, new: str) -> None:
        """A real file or folder is copied, since it has to stay where it is."""
        source = self.seen(old)
        moves_folder = stat.S_ISDIR(os.lstat(source).st_mode)
        if old == new:
            return
        if is_within(new, [old]):
            raise os_error(errno.EINVAL, old)
        self._check_parent(old)
        self._check_parent(new)
        if lexists(self.seen(new)):
            self._check_removable(new, moves_folder)
            if moves_folder:
                self.delete(new, as_folder=True)
        if moves_folder and source != self._copy_of(old):
            os.mkdir(self.to_make(new))
            for name in self.names_in(old):
                self.rename(join(old, name), join(new, name))
            self.delete(old, as_folder=True)
            return
        if source != self._copy_of(old):
            source = self._copy_up(old)
        _move(source, self._room_for(new))
        self._hide(old)

    def link(self, old: str, new: str) -> None:
        source = self.to_alter(old)
        if source is None:
            raise os_error(errno.EPERM, old)
        os.link(source, self.to_make(new), follow_symlinks=False)

    def _copy_of(self, path: str) -> str:
        return path if self.is_exempt(path) else mirrored(self._upper, path)

    def _is_hidden(self, path: str) -> bool:
        if not isdir(self._gone) or self.is_exempt(path):
            return False
        return any(os.access(mirrored(self._gone, above) + _MARK, os.F_OK) for above in ancestors(path))

    def _hide(self, path: str) -> None:
        if lexists(path) and not self.is_exempt(path) and not self._is_hidden(path):
            self._on_change(path)
            mark = mirrored(self._gone, path) + _MARK
            os.makedirs(dirname(mark), exist_ok=True)
            os.close(os.open(mark, os.O_CREAT | os.O_WRONLY))

    def _room_for(self, path: str) -> str:
        copy = self._copy_of(path)
        if copy != path:
            self._on_change(path)
            os.makedirs(dirname(copy), exist_ok=True)
        return copy

    def _copy_up(self, path: str, with_content: bool = True) -> str:
        copy = self._room_for(path)
        if with_content:
            shutil.copy2(path, copy, follow_symlinks=False)
        else:
            with suppress(FileExistsError):  # another process was quicker
                os.close(os.open(copy, os.O_CREAT | os.O_EXCL | os.O_WRONLY, os.stat(path).st_mode))
        return copy

    def _check_parent(self, path: str) -> None:
        parent = self.seen(dirname(path))
        if not stat.S_ISDIR(os.stat(parent).st_mode):
            raise os_error(errno.ENOTDIR, path)
        if is_special(path) or not os.access(parent, os.W_OK):
            raise os_error(errno.EACCES, path)

    def _check_removable(self, path: str, as_folder: bool) -> None:
        is_a_folder = stat.S_ISDIR(os.lstat(self.seen(path)).st_mode)
        if is_a_folder != as_folder:
            raise os_error(errno.EISDIR if is_a_folder else errno.ENOTDIR, path)
        if is_a_folder and self.names_in(path):
            raise os_error(errno.ENOTEMPTY, path)


def _move(source: str, goal: str) -> None:
    try:
        os.replace(source, goal)
    except OSError as error:
        if error.errno != errno.EXDEV:  # which the first version of Landlock gives for any move between folders
            raise
        shutil.move(source, goal)
