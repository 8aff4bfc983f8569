"""Lowers the batch sizes of the runs that are too large, and of no others unless they share the number."""

import math
from collections import defaultdict
from dataclasses import dataclass

from memplan.files.text_file import Spot
from memplan.findings import Reason
from memplan.profiles.flags.parsed import count_in
from memplan.profiles.invocation import Argument, Edits, Word
from memplan.records.results import Verdict
from memplan.suites.batch_choice import Rounding, safe_batch_size
from memplan.suites.decisions import Decision
from memplan.suites.global_batch import safe_split, samples_per_step
from memplan.suites.survey import Question, Survey


class _Group:
    """The runs that take their batch size from one spot. With no spot, it is a single run's, and cannot be edited."""

    def __init__(self, spot: Spot | None, decisions: list[Decision]) -> None:
        self.spot = spot
        self.decisions = decisions
        self.needy = [decision for decision in decisions if decision.is_needy]

    @property
    def ceiling(self) -> int:
        """No run may end up with a larger batch than it had, and a needy one must get a smaller."""
        per_gpu = self.needy[0].entry.per_gpu
        as_they_are = [per_gpu(decision.batch_size or 1) for decision in self.decisions]
        lowered = [per_gpu(decision.batch_size or 1) - 1 for decision in self.needy]
        return min(*as_they_are, *lowered)

    @property
    def to_prove(self) -> list[Decision]:
        """Fitting is not monotonic, so also those that fit now, unless each trial would be a run of a program."""
        return [
            decision
            for decision in self.decisions
            if decision in self.needy
            or (decision.current.verdict_as_read is Verdict.FITS and not decision.entry.as_read)
        ]


@dataclass(frozen=True)
class BatchLowerer:
    survey: Survey
    rounding: Rounding
    edits: Edits
    is_alone: bool
    """The profile has one run, so no number in it is shared."""

    def lower(self, decisions: list[Decision]) -> None:
        for group in _groups(decisions):
            if not group.needy:
                continue
            if all(samples_per_step(decision.entry) for decision in group.decisions):
                self._lower_and_accumulate(group)
            else:
                self._lower_alone(group)

    def _search(self, decision: Decision) -> Question:
        return decision.search(self.rounding.search_multiple)

    def _lower_alone(self, group: _Group) -> None:
        first = group.needy[0]
        searches = [self._search(decision) for decision in group.to_prove]
        per_gpu = safe_batch_size(searches, self.survey, self.rounding, group.ceiling)
        if per_gpu and group.spot is None:
            first.why_too_large = (Reason.BATCH_NOT_EDITABLE(batch_size=per_gpu * first.entry.shares),)
        batch_size = (per_gpu or self._last_resort(group)) * first.entry.shares
        if not batch_size or group.spot is None:
            return
        self.edits.replacements[group.spot] = str(batch_size)
        for decision in group.decisions:
            decision.batch_size = batch_size
            if decision not in group.needy:
                decision.remarks = (Reason.SHARES_BATCH(entry=first.entry.label),)

    def _last_resort(self, group: _Group) -> int:
        """Say why no batch is safe. Return one that at least runs, or 0."""
        fits = [self.survey.fit(self._search(decision), probed=True) for decision in group.needy]
        for decision, found in zip(group.needy, fits, strict=True):
            decision.why_too_large = found.reasons or (Reason.NO_SAFE_BATCH(),)
        if any(found.verdict is not Verdict.TIGHT for found in fits):
            return 0
        # Batch norm can refuse a batch of 1.
        return min(2, group.ceiling + 1, *(found.max_batch_size for found in fits))

    def _lower_and_accumulate(self, group: _Group) -> None:
        searches = [(decision.entry, self._search(decision)) for decision in group.to_prove]
        batch_size = safe_split(searches, self.survey, self.rounding, group.ceiling)
        if not batch_size:
            for decision in group.needy:
                decision.why_too_large = (Reason.NO_SAFE_BATCH(),)
            return
        for decision in group.decisions:
            settings = decision.entry.batch_settings
            assert settings is not None
            decision.batch_size = batch_size
            decision.accumulate = math.ceil((samples_per_step(decision.entry) or 1) / batch_size)
            self._write(decision, settings.batch, batch_size, group.spot)
            self._write(decision, settings.accumulate, decision.accumulate)
            if settings.validation and (count_in(settings.validation) or 0) > batch_size:
                decision.validation_batch_size = batch_size
                self._write(decision, settings.validation, batch_size)

    def _write(self, decision: Decision, setting: Argument, count: int, spot: Spot | None = None) -> None:
        """A number that other runs may share is changed where this run uses it. One that is not written is added."""
        spots = setting.value.spots() if setting.value else ()
        if spot is None and spots:
            spot = spots[0] if self.is_alone else spots[-1]
        if spot is None:
            self.edits.add(decision.entry.run.anchor, Argument(setting.flag, Word(str(count))))
        else:
            self.edits.replacements[spot] = str(count)


def _groups(decisions: list[Decision]) -> list[_Group]:
    """A number can be changed where a variable is set or where it is used. The place with fewer unlike runs wins."""
    unlike_runs: dict[Spot, set[tuple[object, ...]]] = defaultdict(set)
    for decision in decisions:
        for spot in decision.entry.batch_spots:
            unlike_runs[spot].add((decision.entry.workload, decision.batch_size))
    chosen = set()
    without_spot = []
    for decision in decisions:
        if decision.is_needy and decision.entry.batch_spots:
            chosen.add(min(decision.entry.batch_spots, key=lambda spot: len(unlike_runs[spot])))
        elif decision.is_needy:
            without_spot.append(_Group(None, [decision]))
    by_spot: dict[Spot, list[Decision]] = defaultdict(list)
    for decision in decisions:
        if spots := [spot for spot in decision.entry.batch_spots if spot in chosen]:
            by_spot[spots[-1]].append(decision)
    return [*(_Group(spot, sharers) for spot, sharers in by_spot.items()), *without_spot]
