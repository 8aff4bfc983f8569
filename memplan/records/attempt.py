"""How one process's run of a job went, on either GPU."""

import time
from dataclasses import dataclass, field, replace

from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Finding, Findings
from memplan.records.results import Probe
from memplan.records.trace import Trace


@dataclass(kw_only=True)
class Attempt:
    trace: Trace | None = None
    probe: Probe | None = None
    crash: str = ""
    """The job's own error, in one line."""
    traceback: str = ""
    obstacles: Findings = ()
    """Why memplan could not follow it to the end."""
    was_shortened: bool = False
    lacks_steps: bool = False
    unsettled_counts: list[str] = field(default_factory=list)
    """The lines at which an invented value may have become a size."""
    unsettled_branches: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.time)
    ended: float = 0.0

    @property
    def has_failed(self) -> bool:
        return bool(self.crash or self.obstacles)

    @property
    def highest_bytes(self) -> int:
        return self.trace.highest_tensor_bytes() if self.trace else 0

    def adding(self, *findings: Finding) -> "Attempt":
        assert self.trace is not None
        return replace(self, trace=replace(self.trace, findings=(*self.trace.findings, *findings)))

    def raise_if_failed(self) -> None:
        if self.obstacles:
            raise CouldNotTellError(*self.obstacles)
        if self.crash:
            error = BadInputError(self.crash)
            if self.traceback:
                error.add_note(self.traceback)
            raise error
