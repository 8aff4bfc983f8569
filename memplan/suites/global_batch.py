"""A smaller batch with more accumulation, so that a step sees as many samples as before."""

import math
from collections.abc import Sequence
from dataclasses import replace

from memplan.profiles.entries import Entry
from memplan.profiles.flags.parsed import count_in
from memplan.profiles.invocation import Argument, Word
from memplan.records.command import PLACEHOLDER
from memplan.records.results import Verdict
from memplan.records.workload import Workload
from memplan.suites.batch_choice import Rounding
from memplan.suites.survey import Question, Survey

# Gradients are alive in the forward pass from the second batch of a step on, and nothing changes after the fourth.
_ANY_ACCUMULATION = 4


def samples_per_step(entry: Entry) -> int | None:
    """On one GPU. None for an entry whose accumulation is not known."""
    accumulate = count_in(entry.batch_settings.accumulate) if entry.batch_settings else None
    return accumulate * entry.batch_size if accumulate and entry.batch_size else None


def accumulating(entry: Entry, workload: Workload, count: int) -> Workload:
    if workload.command is None:
        return replace(workload, accumulate=count)
    assert entry.batch_settings is not None
    added = Argument(entry.batch_settings.accumulate.flag, Word(str(count))).as_typed().split()
    return Workload(replace(workload.command, program=[*workload.command.words(PLACEHOLDER), *added]))


def safe_split(jobs: Sequence[tuple[Entry, Question]], survey: Survey, rounding: Rounding, ceiling: int) -> int:
    """The largest round batch that divides each job's step and is safe for all of them. 0 if there is none."""
    totals = [samples_per_step(entry) or 1 for entry, _ in jobs]

    def asked(entry: Entry, question: Question, count: int) -> Question:
        return question._replace(workload=accumulating(entry, question.workload, count))

    def is_safe(batch_size: int) -> bool:
        trials = [asked(*job, total // batch_size).at(batch_size) for job, total in zip(jobs, totals, strict=True)]
        survey.prepare(trials, probed=True)
        return all(survey.estimate(trial, probed=True).verdict is Verdict.FITS for trial in trials)

    limits = [survey.fit(asked(*job, _ANY_ACCUMULATION).largest(1), probed=True).batch_size for job in jobs]
    common = math.gcd(*totals)
    sizes = (size for size in range(min(ceiling, *limits), 0, -1) if not common % size and rounding.down(size) == size)
    return next(filter(is_safe, sizes), 0)
