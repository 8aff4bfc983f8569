"""The JSON of `memplan fit`."""

from collections.abc import Sequence
from typing import Any

from memplan.records.results import Fit
from memplan.reports.text.fit import worst_fit
from memplan.reports.wording import worded


def fits_to_dict(fits: Sequence[Fit]) -> dict[str, Any]:
    """`results` has every row. The other keys are those of the worst row, so one card reads like several."""
    return {**worded(worst_fit(fits)).to_dict(), "results": [worded(found).to_dict() for found in fits]}
