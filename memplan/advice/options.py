"""The answer of `advise`. The field names are the keys of `--json`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from memplan.advice.scenarios import Scenario, Traits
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


@dataclass(frozen=True)
class Option:
    changes: tuple[Change, ...]
    estimate: Estimate
    """Of the fixed job."""
    asked: Scenario = field(repr=False)
    fixed: Scenario = field(repr=False)
    traits: Traits = field(repr=False)

    @property
    def flags(self) -> tuple[str, ...]:
        """Appended to the same `estimate` command, these make it exit 0."""
        return self.fixed.flags_since(self.asked)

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
