"""The one place where replays, probes and findings become a verdict."""

from dataclasses import replace
from typing import Any, TypeVar

from memplan.findings import Doubt, Note, Obstacle, Reason, doubts_among
from memplan.records.results import Answer, Grounds, Standing, Verdict

AnyAnswer = TypeVar("AnyAnswer", bound=Answer)
# A probe is short and has the local GPU's kernels, so it says nothing of a long run's growth or of another card.
_BEYOND_A_PROBE = (Note.STAND_IN, Note.PROBE_CUT_SHORT, Reason.LEAK, Doubt.LEAK, Note.LEAK)
_VERDICTS = {Standing.FAILS: Verdict.OOM, Standing.SURVIVES: Verdict.TIGHT, Standing.SAFE: Verdict.FITS}


def judge(grounds: Grounds) -> Verdict:
    """A job that fails does so whatever is in doubt, since a doubt can only make it larger."""
    standing, doubts = grounds.replayed, doubts_among(grounds.findings)
    if grounds.probed is Standing.FAILS or (grounds.probed and probe_overrules(grounds)):
        standing = grounds.probed
        if grounds.replayed is None:
            doubts = tuple(doubt for doubt in doubts if not isinstance(doubt.kind, Obstacle))
    elif standing and grounds.probed:
        standing = min(standing, grounds.probed)
    if standing is None or (doubts and standing is not Standing.FAILS):
        return Verdict.UNKNOWN
    return _VERDICTS[standing]


def probe_overrules(grounds: Grounds) -> bool:
    """Otherwise the worse of prediction and probe counts."""
    return grounds.find(*_BEYOND_A_PROBE) is None


def judged(answer: AnyAnswer, grounds: Grounds, **changes: Any) -> AnyAnswer:
    return replace(answer, grounds=grounds, verdict=judge(grounds), **changes)
