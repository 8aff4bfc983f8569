"""The hooks that the rewritten program calls. They follow its loops, and leave out turns when time is short."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from memplan.findings import Doubt
from memplan.programs.inside.conditions import Conditions
from memplan.programs.inside.feeds import Feed, LoaderCounts, RangeFeed
from memplan.programs.inside.loops import LEAVE, Loop, LoopSite
from memplan.programs.inside.pacing import Pacer
from memplan.programs.inside.rewriting import Site
from memplan.records.trace import Growth, Role
from memplan.virtual.crashes import obstacle_in_work
from memplan.virtual.gpu import process
from memplan.virtual.libraries.tqdm import range_behind
from memplan.virtual.repeats.memory import Repeats
from memplan.virtual.state import found
from memplan.virtual.user_code import short_line
from memplan.virtual.values.invention import Inventor


class Follower:
    def __init__(self, pacer: Pacer, repeats: Repeats, *, other_way: bool) -> None:
        self.pacer, self._repeats, self._recorder = pacer, repeats, process.gpu.recorder
        self.conditions = Conditions(other_way=other_way, on_force=self._on_force)
        self.compare, self.compare_remainder = self.conditions.compare, self.conditions.compare_remainder
        self.added = self.conditions.added
        self.sizes_seen: dict[int, None] = {}
        """Of the tensors that the program makes outside its models, such as its batches."""
        self.unseen_bytes = 0
        self.collected_in_part = ""
        self.growths: dict[str, Growth] = {}
        self.loaders = LoaderCounts()
        self._sites: dict[object, LoopSite] = defaultdict(LoopSite)
        self._open: list[Loop] = []

    def saw(self, size_bytes: int, operator: str) -> None:
        if size_bytes not in self.sizes_seen:
            self.sizes_seen[size_bytes] = None
            if (
                self.collected_in_part
                and operator == "aten._to_copy.default"
                and size_bytes > max(self.sizes_seen) // 2
            ):
                found(Doubt.COLLECTS_UNSEEN(self.collected_in_part))

    def caught(self, site: Site) -> None:
        """A program that catches an error of memplan's making goes on without the work that it would really do."""
        if obstacle := obstacle_in_work(sys.exception()):
            found(obstacle)

    def over(self, site: Site, items: Any) -> Any:
        if self.pacer.is_inside or not self.conditions.is_listening:
            return items
        items = range_behind(items)
        feed = RangeFeed(items) if type(items) is range and items.stop < sys.maxsize else Feed(items, self.loaders)
        return self.turns(site, short_line(*site[:2]), feed)

    @contextmanager
    def repeating(self, site: Site) -> Iterator[Callable[[], bool]]:
        if self.pacer.is_inside or not self.conditions.is_listening:
            yield lambda: True
            return
        with self._loop(site, short_line(*site[:2]), None) as loop:
            calls = count()

            def goes_on() -> bool:
                wanted = loop.end_turn() if next(calls) else 0
                if wanted == LEAVE:
                    loop.has_left()
                elif wanted == math.inf:
                    loop.begin_to_leave()
                else:
                    loop.has_skipped(int(wanted), looked_at=False)
                return wanted != LEAVE

            yield goes_on

    def turns(self, site: object, where: str, feed: Feed) -> Iterator[Any]:
        with self._loop(site, where, feed.length) as loop:
            loop.numbers, loop.owed = feed.numbers, 0 if feed.is_read_by_hand else None
            loop.reads_data = feed.numbers is None
            ahead: list[Any] = []
            while ahead := ahead or feed.read(loop):
                yield ahead.pop()
                wanted = loop.end_turn(may_skip=feed.may_skip)
                if wanted == LEAVE:
                    return loop.has_left()
                if wanted or loop.owed:
                    ahead = feed.skip(wanted or loop.owed or 0, loop)
            loop.site.was_seen_whole |= loop.has_looked_at_all and loop.turns > 2

    @contextmanager
    def _loop(self, site: object, where: str, length: int | None) -> Iterator[Loop]:
        self._open.append(loop := Loop(self, self._sites[site], where, length))
        try:
            yield loop
        finally:
            self._open.remove(loop)
            loop.close()

    def end_turn(self, loop: Loop) -> None:
        self.pacer.look_at_the_clock(loop.turns > 3)
        self._repeats.keep_log_short()
        self.conditions.is_pressed = Inventor.current.tries_both_ways = bool(self.pacer.cut_at)
        if loop.turns == 3:
            for outer in self._open[: self._open.index(loop)]:
                outer.site.has_inner_loops |= outer.turn_began <= loop.began and loop.has_beats

    def skipped(self, loop: Loop, turns: int) -> None:
        if loop.owed is not None:
            loop.owed = max(0, loop.owed - turns)
            return
        for loader in self._open:
            if loader.owed is not None and loader.turn_began >= loop.last_turn_began:
                loader.owed, loader.deadline = loader.owed + turns, loop.deadline

    def grew(self, loop: Loop, rate: int, first_number: int) -> None:
        recorder = self._recorder
        makers: Counter[str] = Counter()
        for number, size_bytes in list(recorder.log.live.items()):
            if number >= first_number and recorder.roles[number] is Role.ACTIVATIONS:
                makers[str(lines[-1]) if (lines := recorder.origins[number].lines) else "a library"] += size_bytes
        source = makers.most_common(1)[0][0] if makers else loop.where
        turns = loop.turns + loop.skipped
        if (inner := self.growths.get(source)) and loop.site.has_inner_loops:
            rate, turns = inner.bytes_per_step, turns * rate // inner.bytes_per_step
        seen = max(1, turns - self.unseen_bytes // rate)
        planned = None if loop.is_endless else turns
        self.growths[source] = Growth(rate, seen, planned, recorder.log.highest_bytes, source, self.unseen_bytes)

    def close(self) -> None:
        for loop in reversed(self._open):
            loop.close()

    def _on_force(self) -> None:
        self._recorder.start_guessing()
        self._repeats.check_all_again()
