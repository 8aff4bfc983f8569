"""The batch size to write into a profile: round, and safe for everything that will use it."""

from collections.abc import Sequence
from dataclasses import dataclass

from memplan.records.counts import LARGEST_COUNT
from memplan.records.results import Verdict
from memplan.suites.survey import Question, Survey

DEFAULT_MULTIPLE = 8


@dataclass(frozen=True)
class Rounding:
    multiple_of: int = DEFAULT_MULTIPLE
    power_of_two: bool = False

    @property
    def search_multiple(self) -> int:
        return 1 if self.power_of_two else self.multiple_of

    def down(self, batch_size: int) -> int:
        """A batch that is smaller than one multiple stays as it is."""
        if self.power_of_two:
            return 1 << batch_size.bit_length() >> 1
        return batch_size // self.multiple_of * self.multiple_of or batch_size


def prepare_searches(searches: Sequence[Question], survey: Survey, rounding: Rounding) -> None:
    """Do in parallel most of what `safe_batch_size` will ask for in turn."""
    survey.prepare(searches, probed=True)
    sizes = [rounding.down(survey.fit(search, probed=True).batch_size) for search in searches]
    survey.prepare(search.at(size) for search, size in zip(searches, sizes, strict=True) if size)


def safe_batch_size(
    questions: Sequence[Question], survey: Survey, rounding: Rounding, ceiling: int = LARGEST_COUNT
) -> int:
    """The largest round batch that `check` will pass for all of these. 0 if there is none, or none is known."""
    fits = [survey.fit(question.largest(rounding.search_multiple), probed=True) for question in questions]
    batch_size = rounding.down(min(ceiling, *(found.batch_size if found.fits else 0 for found in fits)))
    # Fitting is not monotonic, so a batch under every recommendation still has to prove itself.
    while batch_size:
        trials = [question.at(batch_size) for question in questions]
        if _verdicts(trials, survey, probed=False) == {Verdict.FITS}:
            verdicts = _verdicts(trials, survey, probed=True)
            if verdicts == {Verdict.FITS} or Verdict.UNKNOWN in verdicts:
                return batch_size if verdicts == {Verdict.FITS} else 0
        batch_size = rounding.down(batch_size - 1 - batch_size // 128)
    return 0


def _verdicts(trials: Sequence[Question], survey: Survey, *, probed: bool) -> set[Verdict | None]:
    survey.prepare(trials, probed=probed)
    return {survey.estimate(trial, probed=probed).verdict for trial in trials}
