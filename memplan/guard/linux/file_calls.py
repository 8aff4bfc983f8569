"""Redirects the calls on files of every process to the `Overlay`, where Landlock alone would refuse them.

Only `chdir` and `execve` cannot be made for another process. They fail for what the program itself has made.
"""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Callable
from functools import partial

from memplan.guard import layout
from memplan.guard.linux.listings import Listings
from memplan.guard.linux.paths import Paths, place_of
from memplan.guard.linux.seccomp import Call
from memplan.guard.linux.supervisor import Handler
from memplan.guard.linux.system import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    for_this_machine,
    syscall,
)
from memplan.guard.overlay import WRITE_FLAGS, is_special, os_error

_RENAME_NOREPLACE = 1
_STATX_BYTES = 256
_STATFS_BYTES = 120
_CREAT_FLAGS = os.O_CREAT | os.O_WRONLY | os.O_TRUNC


def _plain(handler: Handler, argument_count: int, *last_arguments: int) -> Handler:
    """Turn an old call, whose path starts from the working folder, into the newer one that takes a folder."""
    return lambda call, *arguments: handler(call, AT_FDCWD, *arguments[:argument_count], *last_arguments)


class FileCalls:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.paths = Paths(folder)
        self._overlay = self.paths.overlay
        self._listings = Listings(self.paths)
        self._stat_bytes = for_this_machine(144, 128) or 0

    def handlers(self) -> dict[str, Handler]:
        return {**self._that_look(), **self._that_write(), **self._that_alter()}

    def _that_look(self) -> dict[str, Handler]:
        return {
            "newfstatat": self._stat,
            "stat": _plain(self._stat, 2, 0),
            "lstat": _plain(self._stat, 2, AT_SYMLINK_NOFOLLOW),
            "statx": self._statx,
            "statfs": self._statfs,
            "faccessat2": self._access,
            "faccessat": lambda call, folder, name, mode, *_: self._access(call, folder, name, mode, 0),
            "access": _plain(self._access, 2, 0),
            "readlinkat": self._read_link,
            "readlink": _plain(self._read_link, 3),
            "getdents64": self._listings.read,
            "getcwd": self._working_folder,
            "chdir": partial(self._refuse_if_made, "entering the new folder"),
            "execve": partial(self._refuse_if_made, "running the new file"),
            **dict.fromkeys(("getxattr", "lgetxattr", "listxattr", "llistxattr"), self._read_attributes),
        }

    def _that_write(self) -> dict[str, Handler]:
        return {
            "openat": self._open,
            "open": _plain(self._open, 3),
            "creat": lambda call, name, mode, *_: self._open(call, AT_FDCWD, name, _CREAT_FLAGS, mode),
            "truncate": self._truncate,
            "mkdirat": self._make_folder,
            "mkdir": _plain(self._make_folder, 2),
            "mknodat": self._make_node,
            "mknod": _plain(self._make_node, 2),
            "unlinkat": self._delete,
            "unlink": _plain(self._delete, 1, 0),
            "rmdir": _plain(self._delete, 1, AT_REMOVEDIR),
            "renameat2": self._rename,
            "renameat": lambda call, *arguments: self._rename(call, *arguments[:4], 0),
            "rename": lambda call, old, new, *_: self._rename(call, AT_FDCWD, old, AT_FDCWD, new, 0),
            "linkat": self._link,
            "link": lambda call, old, new, *_: self._link(call, AT_FDCWD, old, AT_FDCWD, new, 0),
            "symlinkat": self._symlink,
            "symlink": lambda call, target, name, *_: self._symlink(call, target, AT_FDCWD, name),
        }

    def _that_alter(self) -> dict[str, Handler]:
        """Landlock refuses none of these, so none may ever be let through."""
        owners = ("chown", "fchown", "lchown", "fchownat")
        attributes = ("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr")
        coarse_times = ("utime", "utimes", "futimesat")
        return {
            "fchmodat2": self._change_mode,
            "fchmodat": lambda call, folder, name, mode, *_: self._change_mode(call, folder, name, mode, 0),
            "chmod": _plain(self._change_mode, 2, 0),
            "fchmod": lambda call, descriptor, mode, *_: self._change_mode(call, descriptor, 0, mode, 0),
            "utimensat": self._change_times,
            # These seem to work, and do nothing.
            **dict.fromkeys((*owners, *attributes, *coarse_times), lambda *_: 0),
        }

    def _stat(self, call: Call, folder: int, name: int, buffer: int, flags: int, *_: int) -> int | None:
        file = self.paths.redirected(call, folder, name, follow=not flags & AT_SYMLINK_NOFOLLOW)
        ask = lambda path, out: syscall("newfstatat", AT_FDCWD, path, out, flags)  # noqa: E731
        return _ask_in_its_place(call, file, ask, buffer, self._stat_bytes)

    def _statx(self, call: Call, folder: int, name: int, flags: int, mask: int, buffer: int, *_: int) -> int | None:
        file = self.paths.redirected(call, folder, name, follow=not flags & AT_SYMLINK_NOFOLLOW)
        ask = lambda path, out: syscall("statx", AT_FDCWD, path, flags, mask, out)  # noqa: E731
        return _ask_in_its_place(call, file, ask, buffer, _STATX_BYTES)

    def _statfs(self, call: Call, name: int, buffer: int, *_: int) -> int | None:
        file = self.paths.redirected(call, AT_FDCWD, name, follow=True)
        return _ask_in_its_place(call, file, partial(syscall, "statfs"), buffer, _STATFS_BYTES)

    def _access(self, call: Call, folder: int, name: int, mode: int, flags: int, *_: int) -> int | None:
        file = self.paths.redirected(call, folder, name, follow=not flags & AT_SYMLINK_NOFOLLOW)
        if file is None:
            return None
        return 0 if os.path.islink(file) else syscall("faccessat", AT_FDCWD, os.fsencode(file), mode)

    def _read_link(self, call: Call, folder: int, name: int, buffer: int, size_bytes: int, *_: int) -> int | None:
        file = self.paths.redirected(call, folder, name, follow=False)
        if file is None:
            return None
        target = os.fsencode(os.readlink(file))[:size_bytes]
        call.write(buffer, target)
        return len(target)

    def _read_attributes(self, call: Call, name: int, *_: int) -> None:
        if file := self.paths.redirected(call, AT_FDCWD, name, follow=False):
            os.lstat(file)
            raise os_error(errno.ENOTSUP)

    def _working_folder(self, call: Call, buffer: int, size_bytes: int, *_: int) -> int | None:
        place = place_of(call, AT_FDCWD)
        if self._overlay.shown(place) == place:
            return None
        path = os.fsencode(self._overlay.shown(place)) + b"\0"
        if len(path) > size_bytes:
            raise os_error(errno.ERANGE)
        call.write(buffer, path)
        return len(path)

    def _refuse_if_made(self, what: str, call: Call, name: int, *_: int) -> None:
        file = self.paths.redirected(call, AT_FDCWD, name, follow=True)
        if file is None:
            return
        wanted = os.stat(file)
        found_by_kernel = os.path.join(place_of(call, AT_FDCWD), call.text(name))
        if not (os.path.exists(found_by_kernel) and os.path.samestat(wanted, os.stat(found_by_kernel))):
            raise self._refusal(f"{what} {self._overlay.shown(file)}")

    def _open(self, call: Call, folder: int, name: int, flags: int, mode: int, *_: int) -> int | None:
        self._listings.forget_closed()
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if flags & WRITE_FLAGS and not flags & os.O_PATH:
            file = self._to_write(call, self.paths.resolved(call, folder, name, follow), flags)
        else:
            file = self.paths.redirected(call, folder, name, follow)
        if file is None or _is_pipe(file):  # opening a pipe waits for its other end, which the supervisor must not
            return None
        # The kernel hands over no descriptor that is only a path.
        descriptor = os.open(file, flags & ~os.O_PATH, mode & 0o7777)
        try:
            return call.give(descriptor, flags)
        finally:
            os.close(descriptor)

    def _to_write(self, call: Call, path: str, flags: int) -> str | None:
        if layout.is_within(path, ["/proc", "/sys"]) and not re.match(rf"/proc/({call.pid}|\d+/task)/", path):
            raise os_error(errno.EACCES)
        if is_special(path) and not _is_plain_device(path):
            return None  # a GPU or a terminal belongs to the process that opens it
        if flags & os.O_TMPFILE == os.O_TMPFILE and not self._overlay.is_exempt(path):
            raise os_error(errno.ENOTSUP)  # its callers then make a file with a name
        file = self._overlay.to_open(path, flags)
        if _is_pipe(file) and not self._overlay.is_exempt(path):
            raise self._refusal(f"writing to the pipe {path}")
        return file

    def _truncate(self, call: Call, name: int, size_bytes: int, *_: int) -> int:
        path = self.paths.through_descriptor(call, self.paths.resolved(call, AT_FDCWD, name, follow=True))
        os.truncate(self._overlay.to_open(path, os.O_WRONLY), size_bytes)
        return 0

    def _make_folder(self, call: Call, folder: int, name: int, mode: int, *_: int) -> int:
        os.mkdir(self._overlay.to_make(self.paths.resolved(call, folder, name, follow=False)), mode & 0o7777)
        return 0

    def _make_node(self, call: Call, folder: int, name: int, *_: int) -> None:
        path = self.paths.resolved(call, folder, name, follow=False)
        if not self._overlay.is_exempt(path):
            raise self._refusal(f"making the pipe {path}")

    def _delete(self, call: Call, folder: int, name: int, flags: int, *_: int) -> int:
        path = self.paths.resolved(call, folder, name, follow=False)
        self._overlay.delete(path, as_folder=bool(flags & AT_REMOVEDIR))
        return 0

    def _rename(self, call: Call, old_folder: int, old: int, new_folder: int, new: int, flags: int, *_: int) -> int:
        if flags & 0xFF not in (0, _RENAME_NOREPLACE):
            raise os_error(errno.EINVAL)  # as on the many file systems that cannot swap two names
        goal = self.paths.resolved(call, new_folder, new, follow=False)
        if flags & _RENAME_NOREPLACE and os.path.lexists(self._overlay.seen(goal)):
            raise os_error(errno.EEXIST)
        self._overlay.rename(self.paths.resolved(call, old_folder, old, follow=False), goal)
        return 0

    def _link(self, call: Call, old_folder: int, old: int, new_folder: int, new: int, flags: int, *_: int) -> int:
        source = self.paths.resolved(call, old_folder, old, follow=bool(flags & AT_SYMLINK_FOLLOW))
        self._overlay.link(source, self.paths.resolved(call, new_folder, new, follow=False))
        return 0

    def _symlink(self, call: Call, target: int, folder: int, name: int, *_: int) -> int:
        os.symlink(call.text(target), self._overlay.to_make(self.paths.resolved(call, folder, name, follow=False)))
        return 0

    def _change_mode(self, call: Call, folder: int, name: int, mode: int, flags: int, *_: int) -> int:
        file = self._to_alter(call, folder, name, flags)
        if file and not os.path.islink(file):
            os.chmod(file, mode & 0o7777)
        return 0

    def _change_times(self, call: Call, folder: int, name: int, times: int, flags: int, *_: int) -> int:
        if file := self._to_alter(call, folder, name, flags):
            both_times = call.read(times, struct.calcsize("4q")) if times else None
            syscall("utimensat", AT_FDCWD, os.fsencode(file), both_times, AT_SYMLINK_NOFOLLOW)
        return 0

    def _to_alter(self, call: Call, folder: int, name: int, flags: int) -> str | None:
        if name and not (flags & AT_EMPTY_PATH and not call.text(name)):
            path = self.paths.resolved(call, folder, name, follow=not flags & AT_SYMLINK_NOFOLLOW)
            return self._overlay.to_alter(self.paths.through_descriptor(call, path))
        place = call.opened_at(folder)
        has_a_name = place.startswith("/") and os.path.lexists(place)
        return self._overlay.to_alter(self._overlay.shown(place)) if has_a_name else None

    def _refusal(self, what: str) -> OSError:
        layout.log(self._folder, layout.REFUSED, what)
        return os_error(errno.EACCES)


def _ask_in_its_place(
    call: Call, file: str | None, ask: Callable[[bytes, object], int], buffer: int, size_bytes: int
) -> int | None:
    """Make a call that fills a buffer, on another file than it names."""
    if file is None:
        return None
    out = ctypes.create_string_buffer(size_bytes)
    result = ask(os.fsencode(file), out)
    call.write(buffer, out.raw)
    return result


def _is_plain_device(path: str) -> bool:
    return path in ("/dev/null", "/dev/zero")


def _is_pipe(file: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(file).st_mode)
    except OSError:
        return False
