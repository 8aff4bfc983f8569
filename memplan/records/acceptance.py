"""Gives each finding a lasting id, and closes the doubts whose ids the user has accepted."""

import hashlib
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from memplan.findings import Finding, Findings
from memplan.records.workload import Workload

_PLACE = re.compile(r"([^\s,][^,]*?):(\d+)(?=,|$)")
# These differ between runs of one job, or between cards.
_PASSING_FIGURES = ("error", "detail", "card", "gpu", "command")
_ID_DIGITS = 8


@dataclass(frozen=True)
class Acceptance:
    subject: str
    """What the findings are about. A doubt that was judged for one job stays open for every other."""
    ids: Collection[str] = ()
    directory: str = ""
    """Where the files that the findings name are."""

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(workload.subject, workload.accept, workload.directory)

    def named(self, findings: Iterable[Finding]) -> Findings:
        """Return the findings with their ids, each once."""
        with_ids = (finding if finding.id else replace(finding, id=self._id_of(finding)) for finding in findings)
        return tuple(dict.fromkeys(with_ids))

    def applied(self, findings: Iterable[Finding]) -> Findings:
        """Return the findings with their ids, and with the accepted doubts closed."""
        return tuple(dict.fromkeys(map(self._closed_if_accepted, self.named(findings))))

    def _closed_if_accepted(self, finding: Finding) -> Finding:
        if finding.can_be_accepted and finding.id in self.ids:
            return replace(finding, is_accepted=True)
        return finding

    def _id_of(self, finding: Finding) -> str:
        """Numbers are left out, since they move with the batch size and the card."""
        texts = [finding.where]
        for name, figure in finding.figures:
            if name not in _PASSING_FIGURES:
                parts = figure if isinstance(figure, tuple) else (figure,)
                texts += [part for part in parts if isinstance(part, str)]
        lasting = sorted({_PLACE.sub(self._by_content, text) for text in texts})
        digest = hashlib.sha256(ascii((self.subject, lasting)).encode()).hexdigest()
        return f"{finding.kind.name.lower().replace('_', '-')}-{digest[:_ID_DIGITS]}"

    def _by_content(self, place: re.Match[str]) -> str:
        """Name a line by its code and not its number, which moves when other lines are added."""
        file = Path(self.directory, place[1])
        with suppress(OSError, ValueError, IndexError):
            lines = [line.strip() for line in file.read_bytes().splitlines()] if file.is_file() else []
            index = int(place[2]) - 1
            twins_above = lines[:index].count(lines[index])
            return f"{file.name}:{lines[index]!r}:{twins_above}"
        return place[0]
