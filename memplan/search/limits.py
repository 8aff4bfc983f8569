"""What the searches for a batch and for another size have in common: two values, each found on every card."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from memplan.cards.targets import Hardware, Target
from memplan.findings import Finding, Findings
from memplan.search.search import largest_on_all
from memplan.verdict.trial import Trial


class Bar(Enum):
    """What a value has to clear."""

    LIMIT = auto()
    SAFE = auto()

    def is_cleared_by(self, trial: Trial) -> bool:
        return trial.is_safe if self is Bar.SAFE else trial.is_within_limit

    def cap_bytes(self, target: Target) -> int:
        return target.safe_cap_bytes if self is Bar.SAFE else target.cap_bytes


@dataclass(frozen=True)
class Limits:
    limit: int
    """The largest value that survives, or 0."""
    recommended: int
    """The largest that is safe, or 0."""
    target: Target
    """The card that decides the limit."""
    shown: int
    """The value that the answer's figures and findings are about."""
    notes: Findings = ()


class LimitSearch(ABC):
    hardware: Hardware
    """As the job finds it, once `run` has traced that."""

    @abstractmethod
    def run(self) -> Limits: ...

    @abstractmethod
    def trial(self, target: Target, value: int) -> Trial:
        """Return the trial that an answer may quote for this value."""

    @abstractmethod
    def what_sets(self, limits: Limits) -> Findings:
        """Return whatever other than memory has set the limit."""

    @abstractmethod
    def why_none_is_safe(self, limits: Limits, needed_bytes: int, available_bytes: int) -> Finding: ...

    @abstractmethod
    def _largest(self, bar: Bar, target: Target, ceiling: int) -> int: ...

    @abstractmethod
    def _holds(self, bar: Bar, target: Target, value: int) -> bool: ...

    def _largest_on_all(self, bar: Bar, ceiling: int) -> tuple[int, Target]:
        return largest_on_all(self.hardware.targets, partial(self._largest, bar), partial(self._holds, bar), ceiling)
