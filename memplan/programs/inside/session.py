"""One process of the program, from its import of torch to its report. This part is the same on both GPUs."""

import atexit
import os
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.nn.modules.module import register_module_parameter_registration_hook

from memplan.programs import protocol
from memplan.programs.inside.checkpoints import guard_checkpoints
from memplan.programs.inside.loaders import shorten_loaders
from memplan.programs.inside.loops import shorten_loops
from memplan.programs.inside.overlay import Overlay
from memplan.programs.inside.pacing import Pacer
from memplan.programs.inside.ranks import leave_if_another_rank, run_as_first_rank
from memplan.programs.protocol import Report, Request
from memplan.virtual.libraries.torchvision import fake_missing_data
from memplan.virtual.user_code import here

_SECONDS_TO_CLEAN_UP = 3
_sessions: list["Session"] = []


def start(folder: str) -> None:
    leave_if_another_rank()
    request = protocol.read_request(Path(folder))
    if request.probe:
        from memplan.programs.inside.on_real_gpu import RealSession as Kind
    else:
        from memplan.programs.inside.on_virtual_gpu import VirtualSession as Kind  # type: ignore[assignment]
    _sessions.append(Kind(Path(folder), request))
    current().install()


def current() -> "Session":
    return _sessions[0]


class Session(ABC):
    def __init__(self, folder: Path, request: Request) -> None:
        self.request, self.report = request, Report()
        self.pacer = Pacer(request.pace, self.clock, self._stop)
        self.overlay = Overlay(folder, lambda: self._has_model or self.has_used_gpu())
        self.notes: list[str] = []
        self.dropped: dict[str, None] = {}
        self.stopped_at = ""
        self.stands_for_a_long_run = False
        self._folder, self._pid = folder, os.getpid()
        self._has_model = self._has_reported = False

    def install(self) -> None:
        self.overlay.install()
        guard_checkpoints(self.overlay, self.dropped.setdefault)
        run_as_first_rank(self.joined_world)
        self.pacer.install()
        shorten_loaders(self.pacer, self.is_growing)
        shorten_loops(self.pacer, self.repeats)
        if self.request.fake_data:
            fake_missing_data(self.notes, self.pacer.doubts)
        register_module_parameter_registration_hook(lambda *_: setattr(self, "_has_model", True))
        sys.excepthook = lambda kind, error, trace: self._end(error)
        atexit.register(self._end)
        threading.Thread(target=self._die_with_parent, daemon=True).start()

    @abstractmethod
    def has_used_gpu(self) -> bool: ...

    @abstractmethod
    def fill_report(self, error: BaseException | None) -> None: ...

    def clock(self) -> int:
        """Marks a moment of the run."""
        return 0

    def repeats(self, marks: list[int]) -> bool:
        return True

    def is_growing(self, marks: list[int]) -> bool:
        return False

    def joined_world(self, ranks: int) -> None:
        return None

    def _stop(self) -> None:
        """SystemExit lets the program release what it holds, and passes any `except Exception`."""
        if self._has_reported:
            self._leave()
        self.stopped_at = here()
        self._report(None)
        timer = threading.Timer(_SECONDS_TO_CLEAN_UP, self._leave)
        timer.daemon = True
        timer.start()
        raise SystemExit(0)

    def _end(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._pid:  # a forked worker
            return
        if not self._has_reported:
            self._report(error or _uncaught_error())
        if self.stopped_at:
            self._leave()
        self.overlay.tidy_up()

    def _report(self, error: BaseException | None) -> None:
        self._has_reported = True
        self.report.was_shortened = self.pacer.was_shortened
        try:
            self.fill_report(error)
        except Exception as bug:  # without a report, the parent would say that the GPU was never used
            self.report = Report(obstacle=f"memplan failed on this program, which is a bug to report: {bug!r}")
        protocol.write_report(self._folder, self.report)

    def _leave(self) -> None:
        self.overlay.tidy_up()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(0)

    def _die_with_parent(self) -> None:
        with suppress(ProcessLookupError):
            while hasattr(os, "killpg"):
                os.kill(self.request.parent_pid, 0)
                time.sleep(1)
            return
        os.killpg(0, signal.SIGKILL)


def _uncaught_error() -> Any:
    """Where the program has put in an exception hook of its own."""
    return getattr(sys, "last_value", None)
