"""A smaller batch with more accumulation, so that a step sees as many samples as before."""

import math
from collections.abc import Sequence

from memplan.jobs.kinds import job_for
from memplan.jobs.model import MOST_ACCUMULATED
from memplan.profiles.entries import Entry
from memplan.profiles.flags.parsed import count_in
from memplan.profiles.invocation import Argument, Word
from memplan.records.results import Verdict
from memplan.records.workload import Workload
from memplan.search.allowed import Divisors
from memplan.search.search import GoOn, Stop, search, the_ceiling
from memplan.suites.batch_choice import Rounding, verdicts_on
from memplan.suites.survey import Question, Survey


def samples_per_step(entry: Entry) -> int | None:
    """Return those of one GPU, or None for an entry whose accumulation is not known."""
    accumulate = count_in(entry.batch_settings.accumulate) if entry.batch_settings else None
    return accumulate * entry.batch_size if accumulate and entry.batch_size else None


def accumulating(entry: Entry, workload: Workload, count: int) -> Workload:
    assert entry.batch_settings is not None
    argument = Argument(entry.batch_settings.accumulate.flag, Word(str(count)))
    return job_for(workload).accumulating(count, argument.as_typed().split()).workload


def safe_split(questions: Sequence[tuple[Entry, Question]], survey: Survey, rounding: Rounding, ceiling: int) -> int:
    """Return the largest round batch that divides each entry's step and is safe for all of them, or 0."""

    def with_count(entry: Entry, question: Question, count: int) -> Question:
        return question._replace(workload=accumulating(entry, question.workload, count))

    def verify(batch_size: int) -> Stop | GoOn:
        trials = [
            with_count(entry, question, (samples_per_step(entry) or 1) // batch_size).at(batch_size)
            for entry, question in questions
        ]
        is_safe = verdicts_on(trials, survey, probed=True) == {Verdict.FITS}
        return Stop(batch_size) if is_safe else GoOn(batch_size - 1)

    for entry, question in questions:
        found = survey.fit(with_count(entry, question, MOST_ACCUMULATED).largest(1), probed=True)
        ceiling = min(ceiling, found.batch_size)
    common_step = math.gcd(*(samples_per_step(entry) or 1 for entry, _ in questions))
    return search(Divisors(common_step, among=rounding), the_ceiling, verify, ceiling)
