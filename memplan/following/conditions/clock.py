"""The time as the program reads it. It moves by a tick with each look, whatever the machine is doing."""

import datetime
import sys
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

from memplan.following.interpreter.slots import are_frames_readable, set_on_builtin
from memplan.following.territory import Territory, is_known, module_in, territory_of
from memplan.patching import wrap
from memplan.virtual.gpu import process
from memplan.virtual.state import Sense

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_TICK_S = 0.001
_FAST_TICK_S = 0.0037
_NANOSECONDS = 10**9


class Clock:
    """Whatever waits, for a thread or a server, needs the true time. So do all threads but the first."""

    def __init__(self, *, is_fast: bool) -> None:
        self.was_read_by_program = False
        self._tick_s = _FAST_TICK_S if is_fast else _TICK_S
        self._elapsed_s = 0.0
        self._began = time.time()
        self._thread = threading.get_ident()

    def install(self) -> None:
        originals = {id(getattr(time, name)): name for clock in _CLOCKS for name in (clock, f"{clock}_ns")}
        for name in _CLOCKS:
            # A whole number of seconds, so that the differences of two readings are rounded alike in every run.
            began = float(int(getattr(time, name)()))
            wrap(time, name, partial(self._read, began, 1))
            wrap(time, f"{name}_ns", partial(self._read, began, _NANOSECONDS))
        _replace_where_imported(originals)
        timeit.default_timer = time.perf_counter
        wrap(time, "sleep", self._sleep)
        if are_frames_readable():
            now = datetime.datetime.now
            set_on_builtin(datetime.datetime, "now", classmethod(lambda kind, tz=None: self._now(kind, tz, now)))

    def _read(self, began: float, units: int, true_clock: Callable[[], Any]) -> Any:
        if not self._is_asked_by_program(depth=3):
            return true_clock()
        seconds = began + self._elapsed_s
        return seconds if units == 1 else int(seconds * units)

    def _now(self, kind: Any, zone: Any, true_now: Callable[..., Any]) -> Any:
        if self._is_asked_by_program(depth=3):
            return kind.fromtimestamp(int(self._began) + self._elapsed_s, zone)
        return kind.fromtimestamp(true_now(datetime.UTC).timestamp(), zone)

    def _sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        if threading.get_ident() == self._thread:
            self._elapsed_s += seconds
        sleep(seconds)

    def _is_asked_by_program(self, depth: int) -> bool:
        if threading.get_ident() != self._thread:
            return False
        try:
            code = sys._getframe(depth).f_code
        except ValueError:  # the interpreter itself asks
            return False
        package = module_in(code.co_filename).partition(".")[0]
        if package != "tqdm" and (package in sys.stdlib_module_names or territory_of(code) is not Territory.FOLLOWED):
            return False
        self._elapsed_s += self._tick_s
        self.was_read_by_program |= not is_known(code.co_filename)
        process.gpu.sense(Sense.INVENTED)
        return True


def _replace_where_imported(originals: dict[int, str]) -> None:
    """The program may have imported a clock by name before it imported torch."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch.", "sympy.", "numpy.")):
            continue
        names = getattr(module, "__dict__", {})
        if isinstance(file := names.get("__file__"), str) and (not is_known(file) or name == "tqdm.std"):
            aliases = {alias: originals[id(value)] for alias, value in names.items() if id(value) in originals}
            names.update({alias: getattr(time, clock) for alias, clock in aliases.items()})
