"""What `trim` decides about each run of a profile."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from memplan.findings import Findings
from memplan.profiles.entries import Entry
from memplan.records.results import Verdict
from memplan.records.workload import Workload
from memplan.suites.global_batch import accumulating
from memplan.suites.rows import Row
from memplan.suites.survey import Question


@dataclass(eq=False)
class Decision:
    """What becomes of one run."""

    before: Row
    current: Row
    """The same, or after the switch to fp16."""
    batch_size: int | None
    switch: str = ""
    accumulate: int | None = None
    """The new number of batches in a step, where it is raised to keep the global batch."""
    validation_batch_size: int | None = None
    """The new one, where it is lowered along with the batch."""
    is_dropped: bool = False
    remarks: Findings = ()
    why_too_large: Findings = ()
    """Empty unless it stays so."""

    @property
    def entry(self) -> Entry:
        return self.current.entry

    @property
    def workload_as_read(self) -> Workload | None:
        """What its flags will say afterwards."""
        read = self.entry.as_read or self.entry
        if read.workload and self.accumulate:
            return accumulating(read, read.workload, self.accumulate)
        return read.workload

    def search(self, multiple_of: int) -> Question:
        """Return the question for its largest batch."""
        assert self.current.question is not None
        return self.current.question.largest(multiple_of)

    @property
    def is_needy(self) -> bool:
        """It is too large, and nothing is known yet that keeps it so."""
        return self.current.is_surely_too_large and not self.why_too_large

    @property
    def remaining_verdict(self) -> Verdict | None:
        """Of a run that is still too large."""
        if not self.why_too_large:
            return None
        if not self.current.is_surely_too_large:
            return self.current.verdict
        return self.current.verdict_as_read if self.batch_size == self.entry.batch_size else Verdict.TIGHT

    @property
    def is_changed(self) -> bool:
        return self.is_dropped or bool(self.switch) or self.batch_size != self.before.entry.batch_size


@dataclass(frozen=True)
class Trim:
    profile: Path
    output: Path
    card_label: str
    decisions: list[Decision]
    content: bytes = field(repr=False)


def by_entry(decisions: Iterable[Decision]) -> dict[Hashable, list[Decision]]:
    """Group the runs that one entry makes, by its anchor."""
    groups = defaultdict(list)
    for decision in decisions:
        groups[decision.entry.run.anchor].append(decision)
    return groups
