"""One run through a loop: what its turns do and keep, and how many to leave out once time is short."""

import math
import time
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from memplan.findings import Doubt
from memplan.programs.inside.conditions import Conditions
from memplan.programs.inside.held_bytes import HeldBytes
from memplan.programs.inside.landmarks import landmarks
from memplan.programs.inside.pacing import Pacer
from memplan.programs.inside.rewriting import Site
from memplan.virtual.gpu import process
from memplan.virtual.state import found

# A smaller growth than this is a list of losses, which nothing large is ever made of.
_SCALARS_BYTES = 4096
_NEW_SIZES_IF_VARYING = 4
_ENDLESS_TURNS = 1_000_000
_MOST_TURNS_TO_LEAVE = 6
_SLOW_LOOP_S = 1.0
_FEWEST_TO_SETTLE, _TIMES_TO_SETTLE = 1000, 10
_LANDMARK_TURNS = 2
LEAVE = -1


@dataclass
class LoopSite:
    """What holds for every run through one loop."""

    hurried_runs: int = 0
    turns_with_new_sizes: int = 0
    turns: int = 0
    newest_size_at: int = 0
    largest_bytes: float = 0
    """Of its new sizes, for as long as each is larger than the last."""
    was_seen_whole: bool = False
    has_inner_loops: bool = False

    @property
    def varies(self) -> bool:
        """Its turns differ in size, and some have not been looked at."""
        return self.turns_with_new_sizes >= _NEW_SIZES_IF_VARYING and not (self.was_seen_whole or self.has_inner_loops)

    def saw_new_size(self, size_bytes: int) -> None:
        self.turns_with_new_sizes += 1
        self.newest_size_at = self.turns
        self.largest_bytes = size_bytes if size_bytes > self.largest_bytes else math.inf

    @property
    def is_foreseeable(self) -> bool:
        """Its sizes only rise, and so are largest at its end, or come from a short list that was all seen long ago."""
        return self.largest_bytes < math.inf or self.turns >= max(
            _FEWEST_TO_SETTLE, _TIMES_TO_SETTLE * self.newest_size_at
        )


class Overseer(Protocol):
    pacer: Pacer
    conditions: Conditions
    sizes_seen: dict[int, None]
    unseen_bytes: int
    collected_in_part: str

    def end_turn(self, loop: "Loop") -> None: ...
    def skipped(self, loop: "Loop", turns: int) -> None: ...
    def grew(self, loop: "Loop", rate: int, first_number: int) -> None: ...


class Loop:
    def __init__(self, follower: Overseer, site: LoopSite, where: str, length: int | None) -> None:
        self._follower, self.site, self.where, self.length = follower, site, where, length
        self._pacer, self._conditions, self._recorder = follower.pacer, follower.conditions, process.gpu.recorder
        self.turns = self.skipped = 0
        self.has_looked_at_all = True
        self.reads_data = False
        """Its items can be looked at without running their turns."""
        self.numbers: range | None = None
        self.owed: int | None = None
        """For a loader that another loop reads by hand, the turns which that loop has left out."""
        self._landmarks: list[int] | None = None
        self.deadline = math.inf
        """Of the time that it may take in a hurry."""
        self.began, self._clock_began, self._first_number = (
            time.monotonic(),
            self._conditions.clock,
            len(self._recorder.sizes),
        )
        self._held = HeldBytes()
        self._downloads = len(process.gpu.downloads)
        self._rates: dict[Site, float] = {}
        self._positions: dict[Site, float] | None = None
        self._turns_since_skip, self._turns_leaving = math.inf, 0
        self._first_beats, self.is_endless = self._pacer.beats, False
        self._skip_clock, self.last_turn_began = self._clock_began, self.began
        self._begin_turn(self.began)

    def _begin_turn(self, now: float) -> None:
        self.turn_began, self._turn_clock = now, self._conditions.clock
        self._turn_number, self._turn_beats = len(self._recorder.sizes), self._pacer.beats
        self._turn_sizes = len(self._follower.sizes_seen)

    def end_turn(self, *, may_skip: bool = True) -> float:
        """How many turns to leave out next: infinity for as many as there are, and LEAVE to end the loop here."""
        self.turns += 1
        if self._turn_number == len(self._recorder.sizes) and self._turn_beats == self._pacer.beats:
            return 0
        now, follower = time.monotonic(), self._follower
        follower.end_turn(self)
        self._held.add(self._recorder.log.live_bytes + follower.unseen_bytes)
        self.site.turns += 1
        if self.turns > 2 and (new := len(follower.sizes_seen) - self._turn_sizes):
            self.site.saw_new_size(max(islice(reversed(follower.sizes_seen), new)))
        self._turns_since_skip += 1
        wanted: float = 0
        if self._turn_beats != self._pacer.beats or now - self.began > _SLOW_LOOP_S:
            self._pacer.expect((now - self.began) / self.turns * (self.length or 0))
            if may_skip and (self._pacer.is_hurried or self.site.has_inner_loops):
                self._measure_rates()
            if may_skip and self._pacer.is_hurried:
                wanted = self._turns_to_skip(now)
        self._skip_clock, self.last_turn_began = self._turn_clock, self.turn_began
        self._begin_turn(now)
        return wanted

    def _measure_rates(self) -> None:
        before, self._positions = self._positions, self._conditions.positions()
        if before is not None and self._turns_since_skip > 2:
            self._rates = {site: value - before[site] for site, value in self._positions.items() if site in before}

    def _turns_to_skip(self, now: float) -> float:
        pacer, conditions, since = self._pacer, self._conditions, self._turn_clock
        if self.deadline == math.inf:
            self.site.hurried_runs += 1
            share = 0.6 if self.site.has_inner_loops else 0.25
            self.deadline = now + share * pacer.seconds_left / self.site.hurried_runs**2
            if not self.site.has_inner_loops:
                return 0
        if self._turns_since_skip == 2:
            conditions.settle_lags(since)
        is_irregular = (self._may_miss_a_size and not self.reads_data) or self._collects()
        # What a branch has just set shows only in the next turn.
        if len(self._held) < 3 or conditions.forced_at > since or (is_irregular and not pacer.is_late):
            return 0
        if pacer.is_late or self._turns_leaving:
            conditions.give_up_waiting(since)
        wishes = [seen for seen in conditions.heard_since(since) if seen.is_wanted and seen.lags is not False]
        if (wishes or self._turns_since_skip < 2) and self._turns_leaving < _MOST_TURNS_TO_LEAVE:
            self._turns_leaving += bool(self._turns_leaving) or pacer.is_late
            if self._turns_since_skip < 2 or any(seen.lags for seen in wishes):
                return 0
        landing = min(conditions.turns_to_landing(self._rates, since), self._turns_to_landmark(since))
        if self._turns_leaving and (self.length is None or (self.reads_data and pacer.is_overdue)):
            return LEAVE
        if self.length is None:
            return landing
        left = self.length - self.turns - self.skipped
        affordable = max(1.0, (self.deadline - now) / (now - self.turn_began) / 2)
        return max(0, min(landing, int(left / affordable), left - 2))

    def _turns_to_landmark(self, since: int) -> float:
        """A loop runs a few turns on either side of one, since it may count from 0 or from 1."""
        if self._landmarks is None:
            self._landmarks = landmarks(self.length)
        done = self.turns + self.skipped
        places = [(done, 1.0), *self._conditions.counters_at(self._rates, since)]
        places += [(self.numbers[done - 1], self.numbers.step)] if self.numbers else []
        ahead = (
            (mark - place) // rate - _LANDMARK_TURNS
            for place, rate in places
            for mark in self._landmarks
            if rate > 0 and mark >= place - 1
        )
        return math.inf if self._pacer.is_overdue else max(0, min(ahead, default=math.inf))

    def begin_to_leave(self) -> None:
        """For a loop whose end is out of reach. Its comparisons get a few more turns in which to go the other way."""
        self._turns_leaving = max(1, self._turns_leaving)
        self._conditions.give_up_waiting(self._skip_clock)

    def has_skipped(self, turns: int, *, looked_at: bool) -> None:
        if not turns:
            return
        self.skipped += turns
        self._turns_since_skip = 0
        self._conditions.move_on(turns, self._rates, self._skip_clock, self._clock_began)
        self._positions = None
        self._follower.skipped(self, turns)
        self._account_for(turns, looked_at=looked_at)

    @property
    def _may_miss_a_size(self) -> bool:
        return self.site.varies and (self.reads_data or self.is_endless or not self.site.is_foreseeable)

    @property
    def has_beats(self) -> bool:
        return self._pacer.beats > self._first_beats

    @property
    def has_worked(self) -> bool:
        return bool(self._held)

    def has_time_to_look(self) -> bool:
        """At items that are passed over. Only a stream of items that are all alike is given up on early."""
        if self.site.varies or self.length:
            return not self._pacer.is_overdue_now()
        return time.monotonic() < self.deadline

    def has_missed_data(self) -> None:
        self._pacer.cut_at[self.where] = None
        self.has_looked_at_all = False

    def has_left(self) -> None:
        self.is_endless = True
        self._account_for(_ENDLESS_TURNS, looked_at=False)

    def _account_for(self, turns: int, *, looked_at: bool) -> None:
        follower, rate = self._follower, self._held.rate()
        self._pacer.cut_at[self.where] = None
        self.has_looked_at_all &= looked_at
        if self._may_miss_a_size and not looked_at:
            found(Doubt.BATCHES_UNSEEN(self.where))
        if rate > _SCALARS_BYTES:
            found(Doubt.COLLECTS_UNSEEN(self.where))
        if self._collects_on_host():
            follower.collected_in_part = self.where
        follower.unseen_bytes += rate * turns
        self._held.raise_by(rate * turns)

    def close(self) -> None:
        if rate := self._held.rate():
            self._follower.grew(self, rate, self._first_number)

    def _collects(self) -> bool:
        return self._held.rate() > _SCALARS_BYTES or self._collects_on_host()

    def _collects_on_host(self) -> bool:
        return len(process.gpu.downloads) - self._downloads >= max(3, len(self._held) // 2)
