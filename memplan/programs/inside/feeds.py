"""Where a `for` loop gets its items, and how it can pass over some without missing a large one."""

import math
from collections import Counter
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from memplan.programs.inside.loops import Loop

# Fewer items than this are a list of settings, each of which counts.
_FEWEST_SKIPPABLE = 64
_DEEPEST_BATCH, _MOST_PARTS, _MOST_NUMBERS = 6, 1024, 4
_PASSES_IF_ENDLESS = 3


@dataclass
class LoaderCounts:
    """Of all loaders. They tell a loop that its items come from one, which leaves out its own turns."""

    fetches: int = 0
    passes: int = 0
    skips: int = 0


class Feed:
    """Items that can only be read in turn. Each is handed on in a list of one, so that no name here keeps it alive."""

    is_read_by_hand = False
    numbers: range | None = None

    def __init__(self, items: Any, loaders: LoaderCounts) -> None:
        is_list = type(items) in (list, tuple, range) or (type(items).__name__ == "ndarray" and items.ndim == 1)
        self.length: int | None = len(items) if is_list else None
        self._is_data = _length(items) >= _FEWEST_SKIPPABLE
        self._items, self._loaders = iter(items), loaders
        self._largest = _Largest()
        self._is_from_loader, self._passes, self._skips = False, 0, 0

    @property
    def may_skip(self) -> bool:
        return self._passes > _PASSES_IF_ENDLESS if self._is_from_loader else self._is_data

    def read(self, loop: Loop) -> list[Any]:
        fetches, passes, skips = self._loaders.fetches, self._loaders.passes, self._loaders.skips
        read = list(islice(self._items, 1))
        self._is_from_loader = self._loaders.fetches != fetches
        self._passes += self._loaders.passes - passes
        self._skips += self._loaders.skips - skips
        if read and self._skips and type(self._items) is enumerate:
            return [(read[0][0] + self._skips, read[0][1])]
        if read and loop.has_worked and not self._is_from_loader:
            self._largest.is_topped_by(read[0])
        return read

    def skip(self, turns: float, loop: Loop) -> list[Any]:
        """Returns the item to run next, if it was read. One that is larger than all before is run, as is the last."""
        if self._is_from_loader:
            loop.begin_to_leave()
            return []
        read, passed = [], -1
        for item in self._items:
            read, passed = [item], passed + 1
            if self._largest.is_topped_by(item) or passed >= turns:
                break
            if not loop.has_time_to_look():
                loop.begin_to_leave()
                break
        loop.has_skipped(max(0, passed), looked_at=True)
        return read


class RangeFeed(Feed):
    may_skip = True
    numbers: range

    def __init__(self, items: range) -> None:
        self.numbers, self._items, self.length = items, iter(items), len(items)

    def read(self, loop: Loop) -> list[Any]:
        return list(islice(self._items, 1))

    def skip(self, turns: float, loop: Loop) -> list[Any]:
        loop.has_skipped(int(turns), looked_at=False)
        self._items = iter(self.numbers[loop.turns + loop.skipped :])
        return []


class _Largest:
    """The largest batch so far by several measures, since memory may go by any of them."""

    def __init__(self) -> None:
        self._trends: dict[int, tuple[int, int]] = {}
        self._most: Counter[object] = Counter()

    def is_topped_by(self, item: Any) -> bool:
        measures: Counter[object] = Counter()
        self._measure(item, measures, 0)
        is_topped = any(size > self._most[name] for name, size in measures.items())
        self._most |= measures
        return is_topped

    def _is_counting(self, place: int, number: int) -> bool:
        """An index rises evenly, and so is largest at the end, which is run anyway."""
        before, rise = self._trends.get(place, (number, 0))
        self._trends[place] = number, number - before
        return number - before == rise != 0

    def _measure(self, item: Any, measures: Counter[object], depth: int) -> None:
        if isinstance(item, Integral) and measures["numbers"] < _MOST_NUMBERS:
            place = measures["numbers"] = measures["numbers"] + 1
            measures["number", place] = 0 if self._is_counting(place, int(item)) else int(item)
        elif isinstance(shape := getattr(item, "shape", None), tuple):
            measures["elements"] += math.prod(shape)
            for axis, size in enumerate(shape):
                measures[len(shape), axis] = max(measures[len(shape), axis], size)
        elif isinstance(item, str | bytes):
            measures["text"] = max(measures["text"], len(item))
        elif depth < _DEEPEST_BATCH and not callable(item):
            parts = (
                item.values()
                if isinstance(item, Mapping)
                else item
                if isinstance(item, list | tuple)
                else getattr(item, "__dict__", {}).values()
            )
            measures["parts", depth] = max(measures["parts", depth], len(parts))
            for part in islice(parts, _MOST_PARTS):
                self._measure(part, measures, depth + 1)


def _length(items: Any) -> float:
    try:
        return len(items) if isinstance(items, Sized) else math.inf
    except TypeError:  # a loader or a progress bar over a stream
        return math.inf
