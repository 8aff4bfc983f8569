"""The turns that were seen, and which of them can be relied on."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from memplan.following.skipping.learning.registers import LOST, Changes, path_of
from memplan.following.skipping.recording.recording import Refusal
from memplan.following.skipping.state.paths import Paths

_MOST_SIGHTINGS_NEEDED = 256


@dataclass(eq=False)
class Turn:
    """What happened from one moment at which a loop came round to the next, which may be in another loop."""

    start: int
    """The shape of the program's state before it, as `end` is that after it."""
    end: int
    where: str
    guards: dict[str, str]
    """It is this turn that runs if each variable has this value."""
    choice: int
    """Tells apart turns that differ only in branches on what is not known."""
    changes: Changes
    effects: Hashable
    """The instructions that ran, and what was allocated."""
    live_bytes: int
    """What was alive before it, when it was last seen."""
    highest_bytes: int
    """The most that was alive in any sighting of it."""
    kept_bytes: int
    """By how much more is alive after it than before."""
    rise_bytes: int
    """How far its peak is above what was alive before it."""
    asks_about_memory: bool
    tally: Counter[Hashable]
    """What it adds to the counts of steps, beats and the like."""
    work: float
    calls: range
    """Its operators, by their places in the log that times are worked out from."""
    sightings: int = 1
    sightings_needed: int = 2
    era: int = 0

    def is_like(self, other: "Turn") -> bool:
        mine = self.end, self.changes, self.effects, self.kept_bytes, self.rise_bytes
        return mine == (other.end, other.changes, other.effects, other.kept_bytes, other.rise_bytes)


class Turns:
    """The turns that were seen. One is *reliable* once it has done the same twice, or more often if it once varied.

    Code that runs for the first time may change state that memplan does not see. So it begins a new *era*, in which
    each turn must be seen again.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._by_start: dict[int, dict[Hashable, Turn]] = defaultdict(dict)
        self.era = 0
        self.guarded: set[str] = set()
        """The variables that any turn hangs on."""
        self.written: set[str] = set()

    def reliable_from(self, shape: int) -> list[Turn]:
        """Return the reliable turns that start from this shape, the most frequent first."""
        turns = self._by_start.get(shape, {}).values()
        reliable = (turn for turn in turns if turn.sightings >= turn.sightings_needed and turn.era == self.era)
        return sorted(reliable, key=lambda turn: -turn.sightings)

    def latest_from(self, shape: int) -> Turn | None:
        return next(reversed(self._by_start.get(shape, {}).values()), None)

    def learn(self, turn: Turn) -> Refusal | None:
        """Count a sighting of the turn. Return a refusal if it was seen before and did otherwise."""
        self.guarded.update(turn.guards)
        self.written.update(turn.changes.writes)
        turn.era = self.era
        known = self._by_start[turn.start]
        key = tuple(turn.guards.items()), turn.choice
        before = known.pop(key, None)
        known[key] = turn
        if before is None:
            return None
        turn.sightings_needed = before.sightings_needed
        if turn.is_like(before):
            turn.sightings = before.sightings + 1
            turn.highest_bytes = max(turn.highest_bytes, before.highest_bytes)
            return None
        if not self._find_unsteady(before, turn) and before.era == self.era:
            turn.sightings_needed = min(2 * before.sightings_needed, _MOST_SIGHTINGS_NEEDED)
        return Refusal(turn.where, "varies")

    def _find_unsteady(self, before: Turn, turn: Turn) -> bool:
        """Return whether some register was given one constant and then another, by code that is not followed."""
        earlier = before.changes.writes
        unsteady = [
            register
            for register, value in turn.changes.writes.items()
            if _is_constant(value) and _is_constant(earlier.get(register, LOST)) and earlier[register] != value
        ]
        self._paths.unsteady.update(map(path_of, unsteady))
        return bool(unsteady)


def _is_constant(written: str) -> bool:
    return written[0] in "(c"
