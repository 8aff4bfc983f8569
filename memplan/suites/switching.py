"""Keeps the batch of an entry that is too large in fp32, by switching it to fp16."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from memplan.config.reader import Config
from memplan.findings import Reason
from memplan.jobs.program import ProgramJob
from memplan.profiles.editing.fp16_switch import Switch, find_switch, fp16_flags_by_program
from memplan.profiles.entries import Entry, interpret
from memplan.profiles.invocation import Edits
from memplan.suites.decisions import Decision, by_entry
from memplan.suites.rows import Row


def switch_to_fp16(
    decisions: list[Decision], config: Config, judge: Callable[[Iterable[Entry]], list[Row]], edits: Edits
) -> None:
    """The runs of one entry share its flags, so they are switched together or not at all."""
    known_flags = fp16_flags_by_program(_by_flags(decision.entry) for decision in decisions)
    switched: dict[Decision, Entry] = {}
    for anchor, group in by_entry(decisions).items():
        if not any(decision.current.is_surely_too_large and _is_fp32(decision.entry) for decision in group):
            continue
        switches = list(filter(None, (_switched(decision.entry, config, known_flags) for decision in group)))
        if len(switches) < len(group):
            for decision in group:
                decision.remarks = (Reason.NO_FP16_FLAG(),)
            continue
        for decision, (switch, entry) in zip(group, switches, strict=True):
            decision.switch = str(switch.argument)
            switched[decision] = entry
            if switch.spot and switch.argument.value:
                edits.replacements[switch.spot] = switch.argument.value.text
            else:
                edits.add(anchor, switch.argument)
    for decision, row in zip(switched, judge(switched.values()), strict=True):
        decision.current = row


def _switched(entry: Entry, config: Config, known_flags: dict[str, str]) -> tuple[Switch, Entry] | None:
    """Return the switch and the entry as it would be afterwards, or None if it has no flag for that."""
    run = entry.run
    description = config.describe(run.name)
    switch = find_switch(run, description.fp16_flag or run.fp16_flag or known_flags.get(run.program, ""))
    if switch is None or not _is_fp32(entry):
        return None
    after = interpret(switch.run, description)
    if after.workload is None or _is_fp32(after):
        return None
    if entry.as_read is None:
        return switch, after
    assert entry.workload is not None
    job = ProgramJob(entry.workload).with_arguments(switch.argument.as_typed().split())  # the last of a flag counts
    return switch, replace(entry, run=switch.run, workload=job.workload, as_read=after)


def _by_flags(entry: Entry) -> Entry:
    return entry.as_read or entry


def _is_fp32(entry: Entry) -> bool:
    workload = _by_flags(entry).workload
    return workload is not None and workload.precision == "fp32"
