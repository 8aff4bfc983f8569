"""What has to change in a profile for it to run on a card, and no more than that."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from memplan.cards.targets import CardChoice
from memplan.config.reader import Config
from memplan.errors import BadInputError
from memplan.files.text_file import Spot, TextFile
from memplan.findings import Doubt, Findings, Reason
from memplan.profiles.editing.fp16_switch import Switch, find_switch, fp16_flags_by_program
from memplan.profiles.entries import Entry, interpret
from memplan.profiles.flags.parsed import count_in
from memplan.profiles.invocation import Argument, Edits, Word
from memplan.profiles.reader import Profile, read_profile
from memplan.records.results import Verdict
from memplan.records.workload import Workload
from memplan.suites.batch_choice import Rounding, prepare_searches, safe_batch_size
from memplan.suites.check import Row, judge_rows
from memplan.suites.global_batch import accumulating, safe_split, samples_per_step
from memplan.suites.survey import Question, Survey


@dataclass(eq=False)
class Decision:
    """What becomes of one run."""

    before: Row
    current: Row
    """The same, or after the switch to fp16."""
    batch_size: int | None
    switch: str = ""
    accumulate: int | None = None
    """The new number of batches in a step, where it is raised to keep the global batch."""
    validation_batch_size: int | None = None
    """The new one, where it is lowered along with the batch."""
    is_dropped: bool = False
    remarks: Findings = ()
    why_too_large: Findings = ()
    """Empty unless it stays so."""

    @property
    def entry(self) -> Entry:
        return self.current.entry

    @property
    def workload_as_read(self) -> Workload | None:
        """What its flags will say afterwards."""
        read = self.entry.as_read or self.entry
        return (
            accumulating(read, read.workload, self.accumulate) if read.workload and self.accumulate else read.workload
        )

    @property
    def is_needy(self) -> bool:
        """It is too large, and nothing is known yet that keeps it so."""
        return self.current.is_surely_too_large and not self.why_too_large

    @property
    def remaining_verdict(self) -> Verdict | None:
        """Of a run that is still too large."""
        if not self.why_too_large:
            return None
        if not self.current.is_surely_too_large:
            return self.current.verdict
        return self.current.verdict_as_read if self.batch_size == self.entry.batch_size else Verdict.TIGHT

    @property
    def is_changed(self) -> bool:
        return self.is_dropped or bool(self.switch) or self.batch_size != self.before.entry.batch_size


@dataclass(frozen=True)
class Trim:
    profile: Path
    output: Path
    card_label: str
    decisions: list[Decision]
    content: bytes = field(repr=False)


@dataclass(frozen=True)
class Trimmer:
    profile: Profile
    config: Config
    survey: Survey
    rounding: Rounding
    prefer_fp16: bool = False

    def trim(self, card: CardChoice, output: Path) -> Trim:
        decisions = [Decision(row, row, row.entry.batch_size) for row in self._judge(self.profile.entries, card)]
        edits = Edits()
        if self.prefer_fp16:
            self._switch_to_fp16(decisions, card, edits)
        for decision in decisions:
            row = decision.current
            is_assumed = any(reason.kind is Doubt.ASSUMPTION_DECIDES for reason in row.reasons)
            if (row.is_too_large or is_assumed) and not row.is_surely_too_large:
                decision.why_too_large = (*row.reasons, Reason.KEPT_UNSURE())
            elif row.is_surely_too_large and not _takes_batch(decision.entry):
                decision.why_too_large = (*row.reasons, Doubt.NO_BATCH_SIZE())
        searches = [self._search(decision) for decision in decisions if decision.is_needy]
        prepare_searches(searches, self.survey, self.rounding)
        self._drop_hopeless(decisions, edits)
        for spot, group in _batch_groups([decision for decision in decisions if not decision.is_dropped]):
            self._lower_batch(spot, group, edits)
        if all(decision.is_dropped or decision.entry.skip for decision in decisions) and edits.drops:
            raise BadInputError(f"No entry of {self.profile.source.path} can run on {card.label}, at any batch size.")
        content = self.profile.format.rewrite(self.profile.source, edits, output)
        self._verify(decisions, TextFile(output, content))
        return Trim(self.profile.source.path, output, card.label, decisions, content)

    def _judge(self, entries: Iterable[Entry], card: CardChoice) -> list[Row]:
        return judge_rows([Row(self.profile.source.path, entry, card) for entry in entries], self.survey)

    def _search(self, decision: Decision) -> Question:
        assert decision.current.question is not None
        return decision.current.question.largest(self.rounding.search_multiple)

    def _switch_to_fp16(self, decisions: list[Decision], card: CardChoice, edits: Edits) -> None:
        """The runs of one entry share its flags, so they are switched together or not at all."""
        known_flags = fp16_flags_by_program(self.profile.entries)
        switched: dict[Decision, Entry] = {}
        for anchor, group in _by_entry(decisions).items():
            if not any(decision.current.is_surely_too_large and _is_fp32(decision.entry) for decision in group):
                continue
            switches = [found for decision in group if (found := self._switch(decision.entry, known_flags))]
            if len(switches) < len(group):
                for decision in group:
                    decision.remarks = (Reason.NO_FP16_FLAG(),)
                continue
            for decision, (switch, entry) in zip(group, switches, strict=True):
                decision.switch, switched[decision] = str(switch.argument), entry
                if switch.spot and switch.argument.value:
                    edits.replacements[switch.spot] = switch.argument.value.text
                else:
                    edits.add(anchor, switch.argument)
        for decision, row in zip(switched, self._judge(switched.values(), card), strict=True):
            decision.current = row

    def _switch(self, entry: Entry, known_flags: dict[str, str]) -> tuple[Switch, Entry] | None:
        if not _is_fp32(entry):
            return None
        run, description = entry.run, self.config.describe(entry.run.name)
        switch = find_switch(run, description.fp16_flag or run.fp16_flag or known_flags.get(run.program, ""))
        after = interpret(switch.run, description) if switch else entry
        return (switch, after) if switch and after.workload and not _is_fp32(after) else None

    def _drop_hopeless(self, decisions: list[Decision], edits: Edits) -> None:
        for anchor, group in _by_entry(decisions).items():
            fits = {d: self.survey.fit(self._search(d), probed=True) for d in group if d.is_needy}
            hopeless = [decision for decision, found in fits.items() if found.verdict is Verdict.OOM]
            can_drop = len(hopeless) == len(group) and not any(decision.entry.doubts for decision in group)
            for decision in hopeless:
                if can_drop:
                    decision.is_dropped, decision.remarks = True, fits[decision].reasons
                    edits.drops.add(anchor)
                else:
                    kept = Reason.KEPT_UNREAD() if decision.entry.doubts else Reason.KEPT_IN_LIST()
                    decision.why_too_large = (*fits[decision].reasons, kept)

    def _lower_batch(self, spot: Spot | None, group: list[Decision], edits: Edits) -> None:
        needy = [decision for decision in group if decision.is_needy]
        if not needy:
            return
        entry = needy[0].entry
        # No run that shares the number may end up with a larger batch than it had.
        ceiling = min(entry.per_gpu(d.batch_size or 1) - (d in needy) for d in group)
        judged = [d for d in group if d in needy or (d.current.verdict_as_read is Verdict.FITS and not d.entry.as_read)]
        questions = [self._search(decision) for decision in judged]
        if all(samples_per_step(decision.entry) for decision in group):
            if batch_size := safe_split(
                [(d.entry, self._search(d)) for d in judged], self.survey, self.rounding, ceiling
            ):
                self._keep_global_batch(spot, group, batch_size, edits)
            for decision in needy if not batch_size else ():
                decision.why_too_large = (Reason.NO_SAFE_BATCH(),)
            return
        batch_size = safe_batch_size(questions, self.survey, self.rounding, ceiling)
        if not batch_size:
            fits = [self.survey.fit(self._search(decision), probed=True) for decision in needy]
            for decision, found in zip(needy, fits, strict=True):
                decision.why_too_large = found.reasons or (Reason.NO_SAFE_BATCH(),)
            if spot is None or any(found.verdict is not Verdict.TIGHT for found in fits):
                return
            # It runs, though with no margin. Batch norm can refuse a batch of 1, so that is the last resort.
            batch_size = min(2, ceiling + 1, *(found.max_batch_size for found in fits))
        elif spot is None:
            needy[0].why_too_large = (Reason.BATCH_NOT_EDITABLE(batch_size=batch_size * entry.shares),)
            return
        edits.replacements[spot] = str(batch_size * entry.shares)
        for decision in group:
            decision.batch_size = batch_size * entry.shares
            if decision not in needy:
                decision.remarks = (Reason.SHARES_BATCH(entry=needy[0].entry.label),)

    def _keep_global_batch(self, spot: Spot | None, group: list[Decision], batch_size: int, edits: Edits) -> None:
        """A number that other runs may share is changed where this run uses it. One that is not written is added."""

        def write(decision: Decision, setting: Argument, count: int, place: Spot | None = None) -> None:
            spots = setting.value.spots() if setting.value else ()
            if place := place or (spots[0 if len(self.profile.entries) == 1 else -1] if spots else None):
                edits.replacements[place] = str(count)
            else:
                edits.add(decision.entry.run.anchor, Argument(setting.flag, Word(str(count))))

        for decision in group:
            settings = decision.entry.batch_settings
            assert settings is not None
            decision.batch_size = batch_size
            decision.accumulate = -(-(samples_per_step(decision.entry) or 1) // batch_size)
            write(decision, settings.batch, batch_size, spot)
            write(decision, settings.accumulate, decision.accumulate)
            if settings.validation and (count_in(settings.validation) or 0) > batch_size:
                decision.validation_batch_size = batch_size
                write(decision, settings.validation, batch_size)

    def _verify(self, decisions: list[Decision], written: TextFile) -> None:
        """Read the result back, so that a file which says anything else than what is reported is never written."""
        kept = [decision for decision in decisions if not (decision.is_dropped or decision.entry.skip)]
        entries = read_profile(written, self.config).entries
        expected = {(decision.workload_as_read, decision.batch_size) for decision in kept}
        if {(entry.workload, entry.batch_size) for entry in entries if not entry.skip} != expected:
            raise BadInputError(
                f"{self.profile.source.path} cannot be trimmed into {written.path} without changing more than "
                "its batch sizes. Give each entry a batch size of its own, or write the result beside it."
            )


def _is_fp32(entry: Entry) -> bool:
    return entry.workload is not None and entry.workload.precision == "fp32" and entry.as_read is None


def _takes_batch(entry: Entry) -> bool:
    return entry.workload is not None and (entry.workload.command is None or entry.workload.command.takes_batch)


def _by_entry(decisions: Iterable[Decision]) -> dict[Hashable, list[Decision]]:
    groups = defaultdict(list)
    for decision in decisions:
        groups[decision.entry.run.anchor].append(decision)
    return groups


def _batch_groups(decisions: list[Decision]) -> list[tuple[Spot | None, list[Decision]]]:
    """The spots to change, each with the runs that will then take their batch size from it.

    A number can be changed where a variable is set or where it is used. The place with fewer unlike runs wins.
    """
    sharers: dict[Spot, set[tuple[object, ...]]] = defaultdict(set)
    for decision in decisions:
        for spot in decision.entry.batch_spots:
            sharers[spot].add((decision.entry.workload, decision.batch_size))
    needy = [decision for decision in decisions if decision.is_needy]
    chosen = {min(d.entry.batch_spots, key=lambda spot: len(sharers[spot])) for d in needy if d.entry.batch_spots}
    groups: dict[Spot, list[Decision]] = defaultdict(list)
    for decision in decisions:
        if spots := [spot for spot in decision.entry.batch_spots if spot in chosen]:
            groups[spots[-1]].append(decision)
    return [*groups.items(), *((None, [decision]) for decision in needy if not decision.entry.batch_spots)]
