"""The conditions of a program, what one run heard of them, and what the next is to do with them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    CHOOSES = auto()
    LEAVES = auto()
    """One of its ways leaves a loop."""
    FAILS = auto()
    """One of its ways only raises an error, and need not be tried unless that may be caught."""
    ROUNDS = auto()
    """It has no ways, but makes a whole number, which may be a size or an index."""


class Site(NamedTuple):
    file: str
    lines: tuple[int, int]
    columns: tuple[int, int]
    code: str
    role: Role
    leaves_if: bool | None = None


class Dependence(Enum):
    CHANCE = auto()
    """It hangs on random draws or on the contents of the data."""
    INVENTED = auto()
    """It hangs on a loss or on the time."""


Moment = tuple[int, int]
"""The count of beats, and how often the site was heard since the last."""


@dataclass
class Heard:
    where: str
    times: int = 0
    outcomes: set[bool] = field(default_factory=set)
    records: dict[Moment, tuple[tuple[object, ...], object]] = field(default_factory=dict)
    """Its operands and its outcome at some moments."""
    follows_unknown: bool = False
    """It was heard after something was read that memplan cannot know."""
    dependence: Dependence | None = None
    held: bool | None = None
    """The way that it was made to keep to."""
    may_be_caught: bool = False
    """The program may go on after the way that fails."""

    @property
    def only_way(self) -> bool | None:
        if self.held is not None:
            return self.held
        return next(iter(self.outcomes)) if len(self.outcomes) == 1 else None


@dataclass(frozen=True)
class Plan:
    has_other_values: bool = False
    """Losses are low and rise, where they were middling and fell, and the clock runs faster."""
    holds: dict[Site, bool] = field(default_factory=dict)
    late_holds: frozenset[Site] = frozenset()
    """Those that begin at their second time."""
    earlier: dict[Site, Heard] = field(default_factory=dict)
    """What a run heard that differed in its values alone. This one is kept to the same ways."""
