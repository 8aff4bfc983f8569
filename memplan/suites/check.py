"""Does every entry of these profiles fit on these cards?"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from memplan.cards.targets import CardChoice, Hardware
from memplan.errors import BadInputError
from memplan.findings import Doubt, Findings, Reason
from memplan.profiles.entries import Entry
from memplan.records.results import Estimate, Grounds, Standing, Verdict
from memplan.records.workload import Workload
from memplan.suites.survey import Question, Survey
from memplan.verdict.judge import judge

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
    card_doubts: Findings = ()
    """Why the question is not quite the entry's: the card lacks its precision."""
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

    @property
    def is_surely_too_large(self) -> bool:
        """Without anything that is unread or assumed, so that there are grounds to change it."""
        is_assumed = any(reason.kind in (Doubt.ASSUMPTION_DECIDES, Reason.NCCL_DECIDES) for reason in self.reasons)
        return self.verdict in (Verdict.OOM, Verdict.TIGHT) and not is_assumed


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
        is_allowed = allowed.get(row.verdict) and allowed.get(row.verdict_as_read) and not row.entry.mistake
        return self.has_grown(row) or not is_allowed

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
    searches = [
        row.question.largest(multiple_of) for row in rows if multiple_of and row.question and not row.entry.as_read
    ]
    survey.prepare([*searches, *estimates])
    survey.prepare(estimates, probed=True)
    rows = [_judged(row, survey) for row in rows]
    survey.prepare(question for row in rows if (question := _lightest_question(row) or _validation_question(row)))
    rows = [_weighed(row, survey) for row in rows]
    unrun = {
        n: row
        for n, row in enumerate(rows)
        if row.entry.as_read and row.entry.as_read.workload and not row.needed_bytes
    }
    as_read = [Row(row.profile, row.entry.as_read, row.card) for row in unrun.values() if row.entry.as_read]
    for (number, row), read in zip(unrun.items(), judge_rows(as_read, survey) if as_read else [], strict=True):
        rows[number] = replace(read, reasons=(*read.reasons, *row.reasons))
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
        row = replace(row, verdict=Verdict.UNKNOWN, reasons=(Doubt.REFUSED(error=str(error)),))
    with suppress(BadInputError):  # what is too large in the other half precision does not fit either way
        twin = _in_fp16(entry.workload)
        question = Question(twin, hardware_of(row.card, twin), batch_size)
        return replace(row, question=question, card_doubts=row.reasons)
    return row


def _in_fp16(workload: Workload) -> Workload:
    return replace(workload, precision=workload.precision.replace("bf16", "fp16"))


def _judged(row: Row, survey: Survey) -> Row:
    if row.question is None or row.question.batch_size is None:
        return row
    try:
        predicted, found = survey.estimate(row.question), survey.estimate(row.question, probed=True)
    except BadInputError as error:
        if row.entry.is_declared:
            raise row.entry.run.location.error(f"{row.entry.label}: {error}") from None
        return replace(row, verdict=Verdict.UNKNOWN, reasons=(Doubt.REFUSED(error=str(error)),))
    as_read = predicted.verdict if found.verdict is Verdict.UNKNOWN and not found.confirmed else found.verdict
    return _with_doubts(replace(row, estimate=found, verdict_as_read=as_read), row.entry.doubts)


def _with_doubts(row: Row, doubts: Findings, *, is_earned: bool = True) -> Row:
    """A failure that is not earned counts as mere survival, which an open doubt makes `unknown`."""
    assert row.estimate is not None
    grounds, doubts = row.estimate.grounds, (*doubts, *row.card_doubts)
    if not is_earned:
        grounds = replace(grounds, replayed=Standing.SURVIVES, probed=None)
    return replace(row, verdict=judge(grounds.adding(*doubts)), reasons=(*row.estimate.reasons, *doubts))


def _lightest_question(row: Row) -> Question | None:
    lightest, question = row.entry.lightest, row.question
    if not (lightest and question and question.batch_size and row.is_too_large) or row.entry.may_be_smaller:
        return None
    workload = _in_fp16(lightest.workload) if row.card_doubts else lightest.workload
    return Question(workload, row.card.hardware(workload), max(question.batch_size // lightest.shares, 1))


def _validation_question(row: Row) -> Question | None:
    """A batch needs no more in evaluation than it would in training."""
    size = row.entry.validation_batch_size
    return row.question.at(size) if row.question and size and row.verdict_as_read is Verdict.FITS else None


def _weighed(row: Row, survey: Survey) -> Row:
    """Whether its verdict holds however the things turn out that the entry leaves open."""
    entry = row.entry
    if row.verdict is Verdict.OOM and entry.may_be_smaller:
        return _with_doubts(row, (*entry.doubts, Doubt.UNREAD_DECIDES()), is_earned=False)
    if (question := _validation_question(row)) and _verdict_of(question, survey) is Verdict.FITS:
        return _with_doubts(row, tuple(doubt for doubt in entry.doubts if doubt.kind is not Doubt.VALIDATION_BATCH))
    if not (entry.lightest and (question := _lightest_question(row))):
        return row
    if _verdict_of(question, survey) in (Verdict.OOM, row.verdict_as_read):
        return row
    why = Doubt.ASSUMPTION_DECIDES(), *entry.lightest.assumptions
    if row.verdict is Verdict.TIGHT:
        return replace(row, reasons=(*row.reasons, *why))
    return replace(_with_doubts(row, (*entry.doubts, *why), is_earned=False), verdict_as_read=Verdict.UNKNOWN)


def _verdict_of(question: Question, survey: Survey) -> Verdict | None:
    with suppress(BadInputError):  # such as a model that takes no image that small
        return survey.estimate(question).verdict
    return None


def _with_recommendation(row: Row, survey: Survey, multiple_of: int) -> Row:
    """An entry whose flags are in doubt gets none, unless its batch size is all that is missing or wrong."""
    if row.question is None or (row.entry.doubts and row.entry.batch_size and not row.is_too_large):
        return row
    if row.card_doubts or (row.entry.as_read and not row.is_too_large):  # a search costs several runs of a program
        return row
    with suppress(BadInputError):  # the model may refuse some small batch that the search tries
        question = row.question.largest(multiple_of)
        found = survey.fit(question)
        if row.verdict is Verdict.OOM and found.batch_size >= (row.question.batch_size or 0):
            found = survey.fit(question, probed=True)  # a probe has contradicted the prediction
        if found.verdict is not Verdict.UNKNOWN:
            return replace(row, recommended_batch_size=found.batch_size * row.entry.shares)
    return row
