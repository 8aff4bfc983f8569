"""The order in which allocations come and go. A long run would fill any log, so its later steps are left out of it.

While the log is quiet, an allocation is written down only if it lasts. The most that was ever alive is still known
exactly, and so is what made it up.
"""

from array import array
from typing import NamedTuple

from memplan.allocator import block_size


class Summit(NamedTuple):
    """The highest moment of the quiet stretches."""

    live_bytes: int = 0
    position: int = 0
    unwritten: tuple[int, ...] = ()


class EventLog:
    def __init__(self) -> None:
        self.events: list[int] = []
        self.history = array("q")
        """Every event, those of quiet stretches too. It is read only if the program asks about its memory."""
        self.live: dict[int, int] = {}
        """The bytes of each allocation that is alive, oldest first."""
        self.live_bytes = self.highest_bytes = 0
        self.recent_highest_bytes = 0
        """For whoever measures a stretch, and resets this at its start."""
        self.highest_written_bytes = 0
        self.summit = Summit()
        self.is_quiet = self.was_quiet = False
        self._unwritten: dict[int, None] = {}
        self._old_below = 0

    def made(self, number: int, size_bytes: int) -> None:
        self.live[number] = size_bytes = block_size(size_bytes)
        self.live_bytes += size_bytes
        self.history.append(number)
        if self.is_quiet:
            self._unwritten[number] = None
        else:
            self.events.append(number)

    def freed(self, number: int, *, never_existed: bool = False) -> None:
        if not never_existed:
            self.note_height()
        self.live_bytes -= self.live.pop(number)
        self.history.append(~number)
        if self._unwritten.pop(number, True):
            self.events.append(~number)

    def note_height(self) -> None:
        live_bytes = self.live_bytes
        self.recent_highest_bytes = max(self.recent_highest_bytes, live_bytes)
        if not self.is_quiet:
            self.highest_written_bytes = max(self.highest_written_bytes, live_bytes)
        elif live_bytes > self.highest_bytes:
            self.summit = Summit(live_bytes, len(self.events), tuple(self._unwritten))
        self.highest_bytes = max(self.highest_bytes, live_bytes)

    def heights(self) -> tuple[int, int, Summit]:
        return self.highest_bytes, self.highest_written_bytes, self.summit

    def forget_heights_since(self, heights: tuple[int, int, Summit]) -> None:
        self.highest_bytes, self.highest_written_bytes, self.summit = heights

    def be_quiet(self) -> None:
        self.note_height()
        self.is_quiet = self.was_quiet = True

    def be_complete(self) -> None:
        self.note_height()
        self._write(list(self._unwritten))
        self.is_quiet = False

    def write_what_lasts(self, next_number: int) -> None:
        """What was already alive at the last call."""
        self.note_height()
        self._write([number for number in list(self._unwritten) if number < self._old_below])
        self._old_below = next_number

    def _write(self, numbers: list[int]) -> None:
        for number in numbers:
            if self._unwritten.pop(number, True) is None:
                self.events.append(number)
