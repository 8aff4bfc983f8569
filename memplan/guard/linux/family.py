"""The processes of a program: finding them, ending them, and keeping their signals among themselves."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from memplan.guard import layout
from memplan.guard.linux.seccomp import Call, as_int
from memplan.guard.linux.supervisor import Handler
from memplan.guard.linux.system import libc

_SET_CHILD_SUBREAPER = 36


class _Process(NamedTuple):
    pid: int
    name: str
    parent: int
    group: int


def adopt_orphans() -> None:
    """A daemon that the program starts is then still found."""
    libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_for(pid: int) -> int:
    """Return the child's exit code. Orphans that end meanwhile are reaped too."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def kill_orphans() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for process in _processes():
                if process.parent == os.getpid():
                    with suppress(OSError):
                        os.kill(process.pid, signal.SIGKILL)
            time.sleep(0.005)


class SignalCalls:
    """A signal to a process outside the program, as from `pkill tensorboard`, seems to be sent and is not."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._supervisor = os.getpid()

    def handlers(self) -> dict[str, Handler]:
        by_pid = dict.fromkeys(("kill", "tkill", "tgkill", "rt_sigqueueinfo"), self._kill)
        return {**by_pid, "pidfd_send_signal": self._kill_by_descriptor}

    def _kill_by_descriptor(self, call: Call, descriptor: int, *_: int) -> int | None:
        pid = int(call.details_of(descriptor).get("Pid") or os.path.basename(call.opened_at(descriptor)))
        return self._kill(call, pid) if pid > 0 else None  # the process has ended

    def _kill(self, call: Call, pid: int, *_: int) -> int | None:
        strangers = [process.name for process in _addressed(as_int(pid)) if not self._is_the_programs(process)]
        if not strangers:
            return None
        layout.log(self._folder, layout.HELD_BACK, f"a signal to {strangers[0]}")
        return 0

    def _is_the_programs(self, process: _Process) -> bool:
        """The keeper is the supervisor's only child, and all below the keeper is the program."""
        above = _process(process.parent)
        while above is not None:
            if above.parent == self._supervisor:
                return True
            above = _process(above.parent)
        return False


def _addressed(pid: int) -> list[_Process]:
    """Return the processes that `kill` means by this number, but for the caller's own group."""
    if pid >= 0:
        return list(filter(None, [_process(pid)]))
    return [process for process in _processes() if pid in (-1, -process.group)]


def _processes() -> Iterator[_Process]:
    return filter(None, (_process(int(name)) for name in os.listdir("/proc") if name.isdigit()))


def _process(pid: int) -> _Process | None:
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            before, _, after = file.read().rpartition(")")
        _, parent, group, *_ = after.split()
    except (FileNotFoundError, ProcessLookupError, ValueError):
        return None
    except PermissionError:  # /proc may hide the processes of other users
        return _Process(pid, f"process {pid}", 0, 0)
    return _Process(pid, before.partition("(")[2], int(parent), int(group))
