"""Does every entry of these profiles fit on these cards?"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from memplan.cards.targets import CardChoice, Hardware
from memplan.errors import BadInputError
from memplan.findings import Doubt, Findings
from memplan.planning.verdict import judge
from memplan.profiles.entries import Entry
from memplan.records.results import Estimate, Grounds, Verdict
from memplan.records.workload import Workload
from memplan.suites.survey import Question, Survey

SKIPPED = "skipped"


@dataclass(frozen=True)
class Row:
    """One entry on one card. `judge_rows` fills in the rest."""

    profile: Path
    """The file that was asked about. The entry may be in one that it includes."""
    entry: Entry
    card: CardChoice
    verdict: Verdict | None = None
    """None if the entry is skipped."""
    reasons: Findings = ()
    question: Question | None = None
    estimate: Estimate | None = None
    verdict_as_read: Verdict | None = None
    """What the figures say, leaving aside doubts about the entry's flags and probes that came to nothing."""
    recommended_batch_size: int | None = None
    baseline_needed_bytes: int | None = None

    @property
    def needed_bytes(self) -> int | None:
        return self.estimate.needed_bytes if self.estimate else None

    @property
    def growth(self) -> float | None:
        """Of the need since the baseline, as a share."""
        if not self.needed_bytes or not self.baseline_needed_bytes:
            return None
        return self.needed_bytes / self.baseline_needed_bytes - 1

    @property
    def is_too_large(self) -> bool:
        return self.verdict_as_read in (Verdict.OOM, Verdict.TIGHT)


@dataclass(frozen=True)
class Check:
    """The rows, and the gate that they must pass."""

    rows: Sequence[Row]
    allow_tight: bool = False
    allow_unknown: bool = False
    max_growth: float | None = None
    has_baseline: bool = False
    removed: Sequence[str] = ()
    """Entries of the baseline that are there no longer."""

    def has_grown(self, row: Row) -> bool:
        return self.max_growth is not None and (row.growth or 0) > self.max_growth

    def stops(self, row: Row) -> bool:
        """An unknown entry that is too large even as far as it could be read does not pass for merely unknown."""
        allowed = {None: True, Verdict.FITS: True, Verdict.TIGHT: self.allow_tight, Verdict.UNKNOWN: self.allow_unknown}
        return self.has_grown(row) or not (allowed.get(row.verdict) and allowed.get(row.verdict_as_read))

    @property
    def unchecked_profiles(self) -> list[Path]:
        """Those in which nothing could be checked. They never pass."""
        checked = {row.profile for row in self.rows if row.verdict not in (None, Verdict.UNKNOWN)}
        return [profile for profile in dict.fromkeys(row.profile for row in self.rows) if profile not in checked]

    @property
    def outcome(self) -> Verdict:
        """For the exit code: `fits` if the gate is passed, `oom` for an OOM or too much growth, and else `unknown`."""
        if any(row.verdict is Verdict.OOM or self.has_grown(row) for row in self.rows):
            return Verdict.OOM
        return Verdict.UNKNOWN if self.unchecked_profiles or any(map(self.stops, self.rows)) else Verdict.FITS


def judge_rows(unjudged: Iterable[Row], survey: Survey, multiple_of: int | None = None) -> list[Row]:
    """With `multiple_of`, each also gets a recommended batch size."""
    hardware_of = cache(CardChoice.hardware)
    rows = [_posed(row, hardware_of) for row in unjudged]
    questions = [row.question for row in rows if row.question]
    estimates = [question for question in questions if question.batch_size]
    searches = [question.largest(multiple_of) for question in questions] if multiple_of else []
    survey.prepare([*searches, *estimates])
    survey.prepare(estimates, probed=True)
    rows = [_judged(row, survey) for row in rows]
    return [_with_recommendation(row, survey, multiple_of) for row in rows] if multiple_of else rows


def _posed(row: Row, hardware_of: Callable[[CardChoice, Workload], Hardware]) -> Row:
    """With its question, if there is one to ask. It is unknown until that is answered."""
    entry = row.entry
    if entry.skip:
        return replace(row, reasons=(entry.skip,))
    row = replace(row, verdict=judge(Grounds(entry.doubts)), reasons=entry.doubts)
    if entry.workload is None:
        return row
    batch_size = entry.batch_size and entry.per_gpu(entry.batch_size)
    if entry.workload.command and not entry.workload.command.takes_batch:
        batch_size = 1  # it runs as it is written
    try:
        return replace(row, question=Question(entry.workload, hardware_of(row.card, entry.workload), batch_size))
    except BadInputError as error:  # the card lacks the precision
        return replace(row, reasons=(Doubt.REFUSED(error=str(error)),))


def _judged(row: Row, survey: Survey) -> Row:
    if row.question is None or row.question.batch_size is None:
        return row
    try:
        predicted, found = survey.estimate(row.question), survey.estimate(row.question, probed=True)
    except BadInputError as error:
        if row.entry.is_declared:
            raise row.entry.run.location.error(f"{row.entry.label}: {error}") from None
        return replace(row, reasons=(Doubt.REFUSED(error=str(error)),))
    as_read = predicted.verdict if found.verdict is Verdict.UNKNOWN and not found.confirmed else found.verdict
    verdict, reasons = judge(found.grounds.adding(*row.entry.doubts)), (*found.reasons, *row.entry.doubts)
    return replace(row, estimate=found, verdict=verdict, verdict_as_read=as_read, reasons=reasons)


def _with_recommendation(row: Row, survey: Survey, multiple_of: int) -> Row:
    """An entry whose flags are in doubt gets none, unless its batch size is all that is missing or wrong."""
    if row.question is None or (row.entry.doubts and row.entry.batch_size and not row.is_too_large):
        return row
    with suppress(BadInputError):  # the model may refuse some small batch that the search tries
        question = row.question.largest(multiple_of)
        found = survey.fit(question)
        if row.verdict is Verdict.OOM and found.batch_size >= (row.question.batch_size or 0):
            found = survey.fit(question, probed=True)  # a probe has contradicted the prediction
        if found.verdict is not Verdict.UNKNOWN:
            return replace(row, recommended_batch_size=found.batch_size * row.entry.shares)
    return row
