"""What real steps measured."""

from memplan.records.results import Estimate, Fit, Probe, ProbeOutcome
from memplan.reports.text.layout import card_label, paragraph, size, table


def probes_in_brief(found: Fit) -> str:
    """Say which sizes ran, of those that decide the answer: the recommendation and the two around the limit."""
    ran = {_size_tried(probe) for probe in found.probes if probe.outcome is ProbeOutcome.FITS}
    failed = {_size_tried(probe) for probe in found.probes} - ran
    deciding = sorted({found.recommendation, max(ran)})
    outcome = " and ".join(f"{value:,}" for value in deciding) + " ran"
    if failed_above := [value for value in failed if value > max(ran)]:
        outcome += f", and {min(failed_above):,} did not"
    stand_in = ", capped to stand in for it" if found.imitated else ""
    return f"On {found.confirmed_on}{stand_in}, {outcome}."


def render_probes(answer: Estimate | Fit) -> str:
    """The probes in the order in which they ran, then the prediction for the answer's own batch."""
    if not answer.probes:
        return ""
    rows = [_row(probe) for probe in answer.probes]
    searched = answer.find if isinstance(answer, Fit) else None
    has_batch = answer.workload.takes_batch or bool(searched)
    if answer.peak_allocated_bytes is not None and (answer.batch_size or not has_batch):
        peaks = size(answer.peak_allocated_bytes), size(answer.peak_reserved_bytes)
        value = answer.recommendation if isinstance(answer, Fit) else answer.batch_size
        rows.append([str(value), "(predicted)", "", *peaks, "", ""])
    where = f" on {answer.confirmed_on}" if answer.confirmed_on else ""
    title = f"Probes{where}" + (f", capped to stand in for {card_label(answer)}" if answer.imitated else "")
    headers = [(searched or "batch").capitalize(), "Outcome", "Steps", "Allocated", "Reserved", "Step", "Samples/s"]
    shown = slice(None) if has_batch else slice(1, -1)
    return f"{paragraph(title)}\n{table([row[shown] for row in rows], headers[shown], 'rlrrrrr'[shown])}"


def _size_tried(probe: Probe) -> int:
    return probe.value or probe.batch_size


def _row(probe: Probe) -> list[str]:
    return [
        str(_size_tried(probe)),
        probe.outcome.replace("_", " "),
        str(probe.steps),
        size(probe.peak_allocated_bytes),
        size(probe.peak_reserved_bytes),
        "-" if probe.step_seconds is None else f"{1000 * probe.step_seconds:,.0f} ms",
        "-" if probe.samples_per_second is None else f"{probe.samples_per_second:,.1f}",
    ]
