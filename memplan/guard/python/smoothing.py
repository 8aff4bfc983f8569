"""Lets Python get round the few things that the kernel's guards on Linux cannot do."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memplan.guard.python.stand_ins import StandIn, on_real_files
from memplan.patching import patch

_LONGEST_SOCKET_PATH_BYTES = 107


def for_long_paths() -> None:
    patch("multiprocessing.connection", "arbitrary_address", _short_address)


def _short_address(make: Callable[[str], Any], family: str) -> Any:
    """The scratch folder may use up the bytes that a socket's path can have. Linux also has names that are no paths."""
    address = make(family)
    if family == "AF_UNIX" and len(os.fsencode(address)) > _LONGEST_SOCKET_PATH_BYTES:
        return f"\0memplan-{os.urandom(8).hex()}"
    return address


def for_overlays() -> None:
    for name in ("rename", "replace"):
        StandIn(os, name, _rename_across_overlays)


def for_supervisor() -> None:
    StandIn(os, "chdir", lambda chdir, path: chdir(_true_folder(path)))
    patch("subprocess:Popen", "__init__", _start_in_true_folder)
    patch("signal", "signal", _restart_after_children)


def _rename_across_overlays(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    """The kernel cannot rename from one overlay to another, nor always an existing folder."""
    try:
        original(src, dst, **kwargs)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EOVERFLOW) or any(kwargs.values()):
            raise
        import shutil

        os.lstat(src)
        if os.path.lexists(dst):
            remove = os.rmdir if os.path.isdir(src) and not os.path.islink(src) else os.remove
            remove(dst)
        on_real_files(shutil.move, src, dst)


def _true_folder(path: Any) -> Any:
    """The supervisor can open a new folder for a process, but cannot enter it."""
    with suppress(OSError, TypeError):  # the call itself has its own way with a bad path
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return os.readlink(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)
    return path


def _start_in_true_folder(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.get("cwd") is not None:
        kwargs["cwd"] = _true_folder(kwargs["cwd"])
    start(*args, **kwargs)


def _restart_after_children(handle: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """A call that waits for the supervisor can be interrupted, as by a loader's worker ending. `os.stat` never is."""
    import signal

    before = handle(signalnum, handler)
    if signalnum == signal.SIGCHLD:
        signal.siginterrupt(signalnum, False)
    return before
