"""The batch size to write into a profile: round, and safe for everything that will use it."""

from collections.abc import Sequence
from dataclasses import dataclass

from memplan.records.counts import LARGEST_COUNT
from memplan.records.results import Verdict
from memplan.search.allowed import Multiples, PowersOfTwo
from memplan.search.search import GoOn, Stop, search, the_ceiling
from memplan.suites.survey import Question, Survey

DEFAULT_MULTIPLE = 8


@dataclass(frozen=True)
class Rounding:
    multiple_of: int = DEFAULT_MULTIPLE
    power_of_two: bool = False

    @property
    def search_multiple(self) -> int:
        return 1 if self.power_of_two else self.multiple_of

    def at_most(self, value: int) -> int:
        allowed = PowersOfTwo() if self.power_of_two else Multiples(self.multiple_of, or_smaller=True)
        return allowed.at_most(value)


def prepare_searches(searches: Sequence[Question], survey: Survey, rounding: Rounding) -> None:
    """Do in parallel most of what `safe_batch_size` will ask for in turn."""
    survey.prepare(searches, probed=True)
    sizes = [rounding.at_most(survey.fit(question, probed=True).batch_size) for question in searches]
    survey.prepare(question.at(size) for question, size in zip(searches, sizes, strict=True) if size)


def safe_batch_size(
    questions: Sequence[Question], survey: Survey, rounding: Rounding, ceiling: int = LARGEST_COUNT
) -> int:
    """Return the largest round batch that `check` will pass for all of these, or 0 if none is known."""
    fits = [survey.fit(question.largest(rounding.search_multiple), probed=True) for question in questions]
    if not all(found.fits for found in fits):
        return 0

    def verify(batch_size: int) -> Stop | GoOn:
        # Fitting is not monotonic, so a batch under every recommendation still has to prove itself.
        trials = [question.at(batch_size) for question in questions]
        if verdicts_on(trials, survey, probed=False) == {Verdict.FITS}:
            probed = verdicts_on(trials, survey, probed=True)
            if probed == {Verdict.FITS}:
                return Stop(batch_size)
            if Verdict.UNKNOWN in probed:
                return Stop(0)
        return GoOn(batch_size - 1 - batch_size // 128)

    return search(rounding, the_ceiling, verify, min(ceiling, *(found.batch_size for found in fits)))


def verdicts_on(trials: Sequence[Question], survey: Survey, *, probed: bool) -> set[Verdict | None]:
    survey.prepare(trials, probed=probed)
    return {survey.estimate(trial, probed=probed).verdict for trial in trials}
