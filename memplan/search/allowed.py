"""The values that a search may answer with."""

from dataclasses import dataclass

from memplan.search.search import Allowed


@dataclass(frozen=True)
class Multiples:
    step: int = 1
    or_smaller: bool = False
    """Whether a value under one step is allowed too, being better than none."""

    def at_most(self, value: int) -> int:
        if value < self.step and self.or_smaller:
            return value
        return value // self.step * self.step


@dataclass(frozen=True)
class PowersOfTwo:
    def at_most(self, value: int) -> int:
        return 1 << (value.bit_length() - 1) if value > 0 else 0


@dataclass(frozen=True)
class Divisors:
    whole: int
    among: Allowed

    def at_most(self, value: int) -> int:
        value = self.among.at_most(min(value, self.whole))
        while value and self.whole % value:
            value = self.among.at_most(value - 1)
        return value
