"""The answer of `advise`. The field names are the keys of `--json`."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from memplan.advice.plans import Plan, Traits
from memplan.findings import Findings
from memplan.records.results import Estimate

_MEMORY_KEYS = ("needed_bytes", "headroom_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "total_bytes")


@dataclass(frozen=True)
class Change:
    """All but the remedy's name is filled in by `reports/`."""

    remedy: str
    title: str = ""
    cost: str = ""
    code: tuple[str, ...] = ()
    warning: str = ""


class Fix(NamedTuple):
    asked: Plan
    fixed: Plan
    traits: Traits
    estimate: Estimate
    """Of the fixed plan."""


@dataclass(frozen=True)
class Option:
    changes: tuple[Change, ...]
    flags: tuple[str, ...]
    """Appended to the same `estimate` command, these make it exit 0."""
    estimate: Estimate
    fix: Fix = field(repr=False)

    @property
    def title(self) -> str:
        return " + ".join(change.title for change in self.changes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "flags": list(self.flags),
            **{key: getattr(self.estimate, key) for key in _MEMORY_KEYS},
            "changes": [{**asdict(change), "code": list(change.code)} for change in self.changes],
            "estimate": self.estimate.to_dict(),
        }


@dataclass(frozen=True)
class Advice:
    estimate: Estimate
    """Of the job as it was asked about."""
    options: tuple[Option, ...] = ()
    """Those that change the training least come first, and another card last."""
    obstacle: str = ""
    """Why no fix could be proven, whatever it were: `doubts` in words."""
    doubts: Findings = field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        options = [option.to_dict() for option in self.options]
        return {**self.estimate.to_dict(), "options": options, "obstacle": self.obstacle}
