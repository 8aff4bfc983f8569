"""The JSON of `memplan explain`."""

from typing import Any

from memplan.diagnosis.explanation import Explanation
from memplan.diagnosis.refit import Refit
from memplan.reports.text.explain import next_step, nothing_found, reason_for, worded_explanation
from memplan.reports.wording import sentences, worded


def explanation_to_dict(found: Explanation, after: Refit) -> dict[str, Any]:
    return {
        **worded_explanation(found).to_dict(),
        "reason": reason_for(found) if found.cause else nothing_found(found),
        "next_step": next_step(found),
        "fit": after.fit and worded(after.fit).to_dict(),
        "estimate": after.estimate and worded(after.estimate).to_dict(),
        "fit_obstacle": sentences([after.obstacle]),
    }
