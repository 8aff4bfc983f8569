"""The answer of `advise`. The field names are the keys of `--json`."""

from dataclasses import asdict, dataclass
from typing import Any

from memplan.records.results import Estimate
from memplan.reports.remedies import Change

_MEMORY_KEYS = ("needed_bytes", "headroom_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "total_bytes")


@dataclass(frozen=True)
class Option:
    changes: tuple[Change, ...]
    flags: tuple[str, ...]
    """Appended to the same `estimate` command, these make it exit 0."""
    estimate: Estimate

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
    """Why no fix could be proven, whatever it were."""

    def to_dict(self) -> dict[str, Any]:
        options = [option.to_dict() for option in self.options]
        return {**self.estimate.to_dict(), "options": options, "obstacle": self.obstacle}
