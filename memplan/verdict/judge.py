"""The one place where replays, probes and findings become a verdict."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from memplan.findings import Doubt, Note, Obstacle, Reason, doubts_among
from memplan.records.acceptance import Acceptance
from memplan.records.results import Answer, Grounds, Standing, Verdict
from memplan.records.workload import Workload

AnyAnswer = TypeVar("AnyAnswer", bound=Answer)
WORST_FIRST = (Verdict.OOM, Verdict.UNKNOWN, Verdict.TIGHT, Verdict.FITS)
# A probe is short and has the local GPU's kernels, so it says nothing of a long run's growth or of another card.
_BEYOND_A_PROBE = (Note.STAND_IN, Note.PROBE_CUT_SHORT, Reason.LEAK, Doubt.LEAK, Note.LEAK)
_VERDICTS = {Standing.FAILS: Verdict.OOM, Standing.SURVIVES: Verdict.TIGHT, Standing.SAFE: Verdict.FITS}


def judge(grounds: Grounds) -> Verdict:
    """Return `oom` if the job fails at its lightest, and `fits` if it is safe at its heaviest with no doubt open."""
    standing = _standing(grounds)
    if standing is Standing.FAILS:  # a doubt could only make it larger
        return Verdict.OOM
    doubts = doubts_among(grounds.findings)
    if grounds.replayed is None:  # a probe needs no trace, so what ended the trace does not count against it
        doubts = tuple(doubt for doubt in doubts if not isinstance(doubt.kind, Obstacle))
    if standing is None or doubts:
        return Verdict.UNKNOWN
    return _VERDICTS[standing]


def _standing(grounds: Grounds) -> Standing | None:
    predicted = grounds.replayed
    if predicted is Standing.FAILS and grounds.may_be_lighter:
        predicted = Standing.SURVIVES
    if grounds.probed is None:
        return predicted
    if grounds.probed is Standing.FAILS or probe_overrules(grounds):
        return grounds.probed
    return min(predicted, grounds.probed) if predicted else None


def probe_overrules(grounds: Grounds) -> bool:
    """Return whether a probe that passed settles the matter. If not, the worse of prediction and probe counts."""
    return grounds.find(*_BEYOND_A_PROBE) is None


def with_accepted(grounds: Grounds, workload: Workload) -> Grounds:
    """Close the doubts that the user has judged. With no figures there is nothing that they could let pass."""
    acceptance = Acceptance.of(workload)
    has_figures = grounds.replayed or grounds.probed
    findings = acceptance.applied(grounds.findings) if has_figures else acceptance.named(grounds.findings)
    return replace(grounds, findings=findings)


def judged(answer: AnyAnswer, grounds: Grounds, **changes: Any) -> AnyAnswer:
    """Return the answer with these grounds, and the verdict that follows from them."""
    grounds = with_accepted(grounds, answer.workload)
    return replace(answer, grounds=grounds, verdict=judge(grounds), **changes)


def best_of(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict on a job that may have any of several cards. With none, it does not fit."""
    return max(verdicts, key=WORST_FIRST.index, default=Verdict.OOM)
