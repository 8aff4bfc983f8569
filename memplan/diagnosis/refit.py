"""Goes on from a log to `fit`, for the card and the conditions that the log shows."""

from dataclasses import dataclass, replace

from gpu_catalog import MIB, Card, format_bytes, generic_card, load_catalog
from memplan.cards.targets import Hardware, Target, resolve_hardware
from memplan.diagnosis.causes import Cause
from memplan.diagnosis.explanation import Explanation
from memplan.planning.estimate import estimate_on
from memplan.planning.fit import fit_on
from memplan.records.results import Estimate, Fit, Verdict
from memplan.records.workload import Workload
from memplan.tracing.traces import Traces


@dataclass(frozen=True)
class Refit:
    fit: Fit | None = None
    estimate: Estimate | None = None
    """Of the batch that failed."""
    obstacle: str = ""
    """Why there is no fit."""


def refit(found: Explanation, workload: Workload, batch_size: int | None, gpu: str | None) -> Refit:
    if found.cause is Cause.HOST_MEMORY:
        return Refit(obstacle="It was the host's memory that ran out, which `fit` does not size.")
    if not gpu and found.backend not in ("cuda", "hip", None):
        return Refit(obstacle=f"memplan sizes jobs for NVIDIA and AMD cards, and this is {found.backend}.")
    cards = [load_catalog().find(gpu)] if gpu else _cards_in(found, workload)
    if not cards:
        return Refit(obstacle="The log does not tell which card this was. Name it with --gpu.")
    hardware, traces = _as_in_log(found, cards, workload), Traces(workload)
    fit = fit_on(hardware, traces, 1, None)
    if batch_size is None:
        return Refit(fit)
    estimate = estimate_on(hardware, traces, batch_size, None)
    if estimate.fits or fit.batch_size >= batch_size:
        reason = (
            f"Batch {batch_size} of this workload is predicted to fit, yet the job failed, so it holds more than was "
            "described. Check the precision, optimizer and input size, and look for tensors kept between steps."
        )
        fit = replace(fit, verdict=Verdict.UNKNOWN, reason=reason, max_batch_size=0, batch_size=0)
        estimate = replace(estimate, verdict=Verdict.UNKNOWN, reason=reason)
    return Refit(fit, estimate)


def _cards_in(found: Explanation, workload: Workload) -> list[Card]:
    cards = [load_catalog().find(card_id) for card_id in found.likely_gpus]
    if not cards and found.capacity_bytes and found.backend != "hip":
        return [generic_card(found.capacity_bytes)]
    # If none runs the precision, the first says so.
    return [card for card in cards if workload.number_format in card.precisions] or cards[:1]


def _as_in_log(found: Explanation, cards: list[Card], workload: Workload) -> Hardware:
    reserve_bytes, notes = found.other_processes_bytes or 0, []
    targets: list[Target] = []
    for card in cards:
        if found.capacity_bytes and found.capacity_bytes + 6 * MIB < card.capacity_bytes:  # messages round to 0.01 GiB
            card = replace(card, capacity_bytes=found.capacity_bytes)
        hardware = resolve_hardware(workload, card, None, found.allowed_bytes, reserve_bytes, None)
        assert hardware is not None
        targets += hardware.targets
    if len(cards) > 1:
        ids = ", ".join(card.id for card in cards)
        notes.append(f"The answer holds on each card that the log could be from ({ids}). --gpu sizes for just one.")
    if reserve_bytes:
        notes.append(f"Other processes keep the {format_bytes(reserve_bytes)} that they hold in the log.")
    if found.allowed_bytes:
        notes.append(f"The allocator is capped at {format_bytes(found.allowed_bytes)}, as in the log.")
    return Hardware(tuple(sorted(targets, key=lambda target: target.cap_bytes)), notes=tuple(notes))
