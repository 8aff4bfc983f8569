"""The reports of `memplan profile trim` and `memplan profile new`."""

from collections.abc import Sequence
from pathlib import Path

from memplan.findings import Reason
from memplan.records.results import Verdict
from memplan.reports.text.check import grouped, notes_on
from memplan.reports.text.layout import describe_workload, paragraph, sections, size, table, titled_list
from memplan.reports.wording import sentence, sentences
from memplan.suites.decisions import Decision, Trim
from memplan.suites.new_profile import NewEntry

_FATES = {"written": "Wrote {}.", "unchanged": "{} is already as it should be.", "dry_run": "Would write {}."}


def render_trim(trim: Trim, fate: str) -> str:
    changed = [decision for decision in trim.decisions if decision.is_changed]
    lists = {
        "Changed": [f"{_where(decision)}: {_change(decision)}. {why_changed(decision)}" for decision in changed],
        "Still too large": [f"{_where(d)}: {sentences(d.why_too_large)}" for d in trim.decisions if d.why_too_large],
        "Kept, but unchecked": grouped(
            (sentences(d.current.reasons), d.current) for d in trim.decisions if is_unchecked(d)
        ),
        "Read as": grouped((note, decision.current) for decision in changed for note in notes_on(decision.entry)),
    }
    fitting = sum(d.before.verdict is Verdict.FITS and not d.is_changed for d in trim.decisions)
    return sections(
        paragraph(f"{trim.profile} for {trim.card_label}: {len(changed):,} changed, {fitting:,} fit as they are."),
        *(titled_list(title, lines) for title, lines in lists.items()),
        paragraph(_FATES[fate].format(trim.output)),
    )


def render_new_profile(entries: Sequence[NewEntry], output: Path | None, fate: str) -> str:
    rows = [(entry.name, entry.batch_size or "left out", describe_workload(entry.workload, "")) for entry in entries]
    return sections(
        table(rows, ["Entry", "Batch", "Sized as"], "lrl"),
        "\n".join(
            paragraph(f"{entry.name}: {_why_left_out(entry)}", "- ") for entry in entries if not entry.batch_size
        ),
        paragraph(_FATES[fate].format(output)) if output else "",
    )


def _why_left_out(entry: NewEntry) -> str:
    return " ".join(f"{found.gpu}: {sentences(found.reasons)}" for found in entry.misses) or sentence(
        Reason.NO_SAFE_BATCH()
    )


def is_unchecked(decision: Decision) -> bool:
    return decision.current.verdict is Verdict.UNKNOWN or (
        bool(decision.entry.doubts) and decision.current.verdict is not Verdict.FITS
    )


def _where(decision: Decision) -> str:
    return f"{decision.entry.label} ({decision.entry.run.location})"


def _change(decision: Decision) -> str:
    if decision.is_dropped:
        return "dropped"
    old = decision.entry.batch_size
    lowered = f"batch {old} -> {decision.batch_size}" if decision.batch_size != old else ""
    raised = decision.accumulate and f"with {decision.accumulate} batches in a step"
    validation = decision.validation_batch_size and f"evaluation batch {decision.validation_batch_size}"
    parts = decision.switch and f"now with {decision.switch}", lowered, raised, validation
    return ", ".join(str(part) for part in parts if part)


def why_changed(decision: Decision) -> str:
    row = decision.before
    if decision.is_dropped or not (row.is_too_large and row.estimate):
        return sentences(decision.remarks) or "It shares its flags with a run that is too large."
    figures = f"It needed {size(row.needed_bytes)} of the {size(row.estimate.available_bytes)} on {row.estimate.gpu}"
    margin = ", which is inside the safety margin" if row.verdict_as_read is Verdict.TIGHT else ""
    return " ".join(filter(None, [f"{figures}{margin}.", sentences([*row.estimate.reasons, *decision.remarks])]))
