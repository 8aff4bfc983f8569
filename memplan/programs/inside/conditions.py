"""What the program's counters and comparisons have done, so that turns can be left out without missing a branch.

Counters are moved on by what the missing turns would have added, and a loop lands just before the turn at which a
comparison will first go the other way. One whose operands cannot be moved on, such as a library's counter or the
clock, is made to go the other way.
"""

import linecache
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from typing import Any

from memplan.programs.inside.rewriting import OPERATORS, Site, rewritten
from memplan.virtual.user_code import here, short_line
from memplan.virtual.values.branches import Stakes, stakes_at
from memplan.virtual.values.invention import InventedFloat, Inventor

_TURNS_OF_APPROACH = 2
_TIMES_FORCED = 3
_MOST_BOUNDS = 8
_TELLS_TIME = re.compile(r"\b(time|perf_counter|monotonic|now)\(\)")
_NAMES_A_RANK = re.compile(r"rank|process_index", re.IGNORECASE)


class _InventedCount(int):
    """It counts how often an invented value went one way, as a count of epochs without progress does."""

    def __radd__(self, other: int) -> "_InventedCount":
        return _InventedCount(int(self) + int(other))


@dataclass
class _Counter:
    value: int
    heard_at: int = 0
    reset_at: int = 0
    owed: int = 0


@dataclass
class Comparison:
    site: Site
    name: str
    value: float
    """Its left side less its right, before any remainder is taken."""
    modulus: int = 0
    step: float = 0
    heard_at: int = 0
    outcomes: list[int] = field(default_factory=lambda: [0, 0])
    has_turned_back: bool = False
    is_uncertain: bool = False
    """It hangs on the clock or on invented values, so even a whole run may miss its other side."""
    is_by_chance: bool = False
    """It wanders, as a random draw does, so turns that are left out may have gone the other way."""
    lags: bool | None = False
    """Whether it failed to keep up with turns that were left out. None while that is being found out."""

    @property
    def could_turn(self) -> bool:
        if not self.step or min(self.outcomes) >= (_TIMES_FORCED if self.modulus else 1):
            return False
        is_approaching = self.step * self.value <= 0 and not self.has_turned_back
        is_unforeseeable = self.name in ("In", "NotIn") or self.is_uncertain or self.is_by_chance
        return bool(self.modulus) or is_approaching or is_unforeseeable

    @property
    def is_wanted(self) -> bool:
        """Its other side has not been seen, and could matter."""
        return self.could_turn and not min(self.outcomes) and stakes_at(*self.site[:2]) is Stakes.ANYTHING

    def distance(self) -> float:
        return -self.value % self.modulus if self.modulus else abs(self.value)


class Conditions:
    def __init__(self, *, other_way: bool, on_force: Callable[[], None]) -> None:
        self.clock = self._set_up_until = 0
        self.forced_at = 0
        self.forced_line = ""
        self.comparisons: dict[Site, Comparison] = {}
        self.ranks_named: set[int] = set()
        self.is_listening = True
        self.is_pressed = False
        """The run will be cut short, so whatever hangs on the clock is tried now."""
        self._counters: dict[Site, _Counter] = {}
        self._bounds: dict[Site, dict[object, bool]] = {}
        self._last_bounds: dict[Site, object] = {}
        self._other_way, self._on_force = other_way, on_force

    def compare(self, site: Site, name: str, left: Any, right: Any) -> Any:
        outcome = OPERATORS[name](left, right)
        if not self.is_listening or not _is_number(left):
            return outcome
        if name in ("In", "NotIn"):
            return self._heard(site, name, left, 0, bool(outcome), False)
        if not _is_number(right):
            return outcome
        if site not in self.comparisons and _NAMES_A_RANK.search(linecache.getline(*site[:2])):
            self.ranks_named.update(int(side) + (name == "Gt") for side in (left, right) if isinstance(side, int))
        is_invented = _InventedCount in (type(left), type(right))
        return self._heard(self._told_apart(site, right), name, left - right, 0, bool(outcome), is_invented)

    def compare_remainder(self, site: Site, name: str, number: Any, modulus: Any, right: Any) -> Any:
        if not (
            self.is_listening and all(type(operand) is int for operand in (number, modulus, right)) and modulus > 1
        ):
            return self.compare(site, name, number % modulus, right)
        if site not in self.comparisons and _NAMES_A_RANK.search(linecache.getline(*site[:2])):
            self.ranks_named.add(right or 1)
        site = self._told_apart(site, (modulus, right))
        return self._heard(site, name, number - right, modulus, OPERATORS[name](number % modulus, right), False)

    def added(self, site: Site, total: Any, amount: Any) -> Any:
        if type(amount) is not int or not isinstance(total, int) or not self.is_listening:
            return amount
        file, line, _ = Inventor.current.last_branch
        if file == site[0] and _is_within_branch(file, line, site[1]):
            return _InventedCount(amount)
        counter = self._counters.get(site) or self._counters.setdefault(site, _Counter(total))
        counter.heard_at = self.clock = self.clock + 1
        if total < counter.value:
            counter.reset_at, counter.owed = self.clock, 0
        amount, counter.owed = amount + counter.owed, 0
        counter.value = total + amount
        return amount

    def _told_apart(self, site: Site, bound: object) -> Site:
        """One line can serve several bounds in turn, as a helper `every(step, n)` does. Each is followed by itself."""
        has_recurred, last = self._bounds.setdefault(site, {}), self._last_bounds.get(site, bound)
        self._last_bounds[site] = bound
        if bound in has_recurred and bound != last:
            has_recurred[bound] = True
        elif len(has_recurred) < _MOST_BOUNDS:
            has_recurred.setdefault(bound, False)
        return (*site[:2], hash((site, bound))) if has_recurred.get(bound) else site

    def _heard(self, site: Site, name: str, value: float, modulus: int, outcome: bool, is_invented: bool) -> bool:
        seen = self.comparisons.get(site)
        if seen is None:
            seen = self.comparisons[site] = Comparison(site, name, value, modulus)
            seen.is_uncertain = isinstance(value, float) and _hangs_on_the_clock(*site[:2])
        seen.heard_at = self.clock = self.clock + 1
        seen.is_uncertain |= is_invented
        if step := value - seen.value:
            if seen.lags is None and abs(step) > 1.5 * abs(seen.step):
                seen.lags = False
            else:
                seen.has_turned_back |= step * seen.step < 0
                seen.is_by_chance |= seen.has_turned_back and isinstance(value, float)
                seen.step = step
            seen.value = value
        is_due = seen.lags or (seen.is_uncertain and (self._other_way or (self.is_pressed and not is_invented)))
        is_rare = seen.outcomes[not outcome] < (_TIMES_FORCED if seen.modulus else 1)
        if is_due and is_rare and (seen.could_turn or seen.is_uncertain) and stakes_at(*site[:2]) is Stakes.ANYTHING:
            outcome, self.forced_at, self.forced_line = not outcome, self.clock, here()
            self._on_force()
        seen.outcomes[outcome] += 1
        return outcome

    def positions(self) -> dict[Site, float]:
        """Two of these, a turn apart, give the rates at which everything moves."""
        counters = {(file, line, -1): c.value + c.owed for (file, line, _), c in self._counters.items()}
        return {site: seen.value for site, seen in self.comparisons.items()} | counters

    def counters_at(self, rates: dict[Site, float], since: int) -> Iterator[tuple[int, float]]:
        for (file, line, _), counter in self._counters.items():
            if counter.heard_at > since:
                yield counter.value + counter.owed, rates.get((file, line, -1), 0)

    def heard_since(self, clock: int) -> Iterator[Comparison]:
        return (seen for seen in self.comparisons.values() if seen.heard_at > clock)

    def turns_to_landing(self, rates: dict[Site, float], since: int) -> float:
        """How many turns can be left out before one of the loop's comparisons goes the other way."""
        turns = math.inf
        for seen in self.heard_since(since):
            is_worthwhile = stakes_at(*seen.site[:2]) is not Stakes.NONE and seen.name not in ("In", "NotIn")
            if (
                rates.get(seen.site)
                and seen.could_turn
                and is_worthwhile
                and not (seen.lags or seen.is_uncertain or seen.is_by_chance)
            ):
                turns = min(turns, max(0, seen.distance() // abs(rates[seen.site]) - _TURNS_OF_APPROACH))
        return turns

    def move_on(self, turns: int, rates: dict[Site, float], since: int, loop_began: int) -> None:
        for (file, line, _), counter in self._counters.items():
            if counter.heard_at > since and counter.reset_at <= loop_began:
                counter.owed += int(turns * rates.get((file, line, -1), 0))
        for seen in self.heard_since(since):
            if seen.lags is False:
                seen.lags = True if seen.name in ("In", "NotIn") or seen.is_by_chance else None

    def settle_lags(self, since: int) -> None:
        for seen in self.heard_since(since):
            seen.lags = seen.lags is not False

    def end_set_up(self) -> None:
        self._set_up_until = self.clock

    def give_up_on_all(self) -> None:
        """But for those that were last heard while the program was still building its model."""
        self.give_up_waiting(self._set_up_until)

    def give_up_waiting(self, since: int) -> None:
        for seen in self.heard_since(since):
            seen.lags = True

    def unreached(self) -> list[str]:
        return [
            short_line(*seen.site[:2])
            for seen in self.comparisons.values()
            if seen.lags is not False and seen.is_wanted
        ]

    def unsettled(self) -> list[str]:
        """The lines for which a second run is due."""
        return [
            short_line(*seen.site[:2])
            for seen in self.comparisons.values()
            if seen.is_uncertain and not min(seen.outcomes) and stakes_at(*seen.site[:2]) is Stakes.ANYTHING
        ]


def _is_number(value: Any) -> bool:
    kind = type(value)
    return kind is int or kind is float or (isinstance(value, Real) and kind is not bool and kind is not InventedFloat)


@cache
def _is_within_branch(file: str, branch_line: int, line: int) -> bool:
    """By indentation, which also covers the branch's `else`."""
    lines = [text for text in linecache.getlines(file)[branch_line - 1 : line] if text.strip()]
    depths = [len(text) - len(text.lstrip()) for text in lines]
    inner = (
        depth > depths[0] or text.lstrip().startswith(("else", "elif", "#"))
        for depth, text in zip(depths[1:], lines[1:], strict=True)
    )
    return bool(lines) and all(inner)


def _hangs_on_the_clock(file: str, line: int) -> bool:
    """Whether the line asks the time, or uses a name that is set where the time is asked."""
    source, text = rewritten.get(file, ""), linecache.getline(file, line)
    names = set(re.findall(r"(\w+) *[-+]?=(?!=).*" + _TELLS_TIME.pattern.replace("(time", "(?:time"), source))
    for _ in range(2 * bool(names)):
        names |= set(re.findall(rf"(\w+) *[-+]?=(?!=).*\b(?:{'|'.join(names)})\b", source))
    return bool(_TELLS_TIME.search(text) or names & set(re.findall(r"\w+", text)))
