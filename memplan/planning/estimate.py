"""Will this batch fit?"""

from dataclasses import replace
from functools import partial

from gpu_catalog import Card
from memplan.allocator import UNLIMITED
from memplan.cards.targets import ENDLESS_CARD, Hardware, Size, Target, endless_target, resolve_hardware
from memplan.errors import CouldNotTellError
from memplan.measuring.prober import DEFAULT_TIMEOUT_S, OnProgress, Prober
from memplan.planning.assumptions import assumptions
from memplan.planning.confirmation import confirm_estimate
from memplan.planning.replays import adapted, card_fields, judge, leak_in, least_cap_bytes, reason_for_doubt, replay_on
from memplan.records.counts import checked_count
from memplan.records.results import Breakdown, Estimate, Verdict
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces

_WORST_FIRST = (Verdict.OOM, Verdict.UNKNOWN, Verdict.TIGHT, Verdict.FITS)


def estimate(
    workload: Workload,
    batch_size: int,
    gpu: str | Card | None = None,
    *,
    gpu_mem: str | float | None = None,
    allocator_cap: Size | None = None,
    reserve: Size = 0,
    margin: float | None = None,
    layers: bool = False,
    probe: bool | None = False,
    probe_timeout: float = DEFAULT_TIMEOUT_S,
    on_progress: OnProgress | None = None,
) -> Estimate:
    """Predict the memory of one batch size, and judge it on a card.

    With neither `gpu` nor `gpu_mem` the card is the local one; if there is none, the verdict is None.
    `probe=True` also runs the batch on the local GPU, and `probe=None` does so if there is one.
    Raises BadInputError for a question that makes no sense, or a model that fails.
    """
    batch_size = checked_count("--batch-size", batch_size)
    hardware = resolve_hardware(workload, gpu, gpu_mem, allocator_cap, reserve, margin)
    prober = Prober.if_wanted(probe, workload, probe_timeout, on_progress)
    return estimate_on(hardware, Traces(workload, with_layers=layers), batch_size, prober)


def estimate_on(hardware: Hardware | None, traces: Traces, batch_size: int, prober: Prober | None) -> Estimate:
    """`estimate`, for callers that ask several questions and share the traces between them."""
    workload = traces.workload
    target = hardware.targets[0] if hardware else endless_target(workload)
    predict = (
        partial(_judged, traces, batch_size, hardware) if hardware else partial(_unjudged, traces, batch_size, target)
    )
    try:
        target, predicted = traces.remembered(predict, "estimate", hardware, batch_size)
    except CouldNotTellError as error:
        card = card_fields(hardware, target) if hardware else {}
        predicted = Estimate(
            workload=workload, batch_size=batch_size, verdict=Verdict.UNKNOWN, reason=str(error), **card
        )
    return confirm_estimate(predicted, target, prober) if prober else predicted


def _unjudged(traces: Traces, batch_size: int, target: Target) -> tuple[Target, Estimate]:
    replay = replay_on(target, traces.traced(target.card, batch_size), traces.workload)
    target = target.running(replay.trace.usage)
    doubt = reason_for_doubt(replay.trace, traces.workload)
    return target, _figures(replay, target, traces.workload, Verdict.UNKNOWN if doubt else None, doubt)


def _judged(traces: Traces, batch_size: int, hardware: Hardware) -> tuple[Target, Estimate]:
    """The estimate for the card on which the job does worst."""
    hardware = adapted(hardware, traces, batch_size)
    workload, targets = traces.workload, hardware.targets
    replays = {target: replay_on(target, traces.traced(target.card, batch_size), workload) for target in targets}
    rulings = {target: judge(replay, target, workload) for target, replay in replays.items()}
    target = min(targets, key=lambda t: (_WORST_FIRST.index(rulings[t][0]), t.cap_bytes - replays[t].least_bytes))
    found = _figures(replays[target], target, workload, *rulings[target])
    assert found.needed_bytes is not None
    return target, replace(
        found,
        headroom_bytes=target.available_bytes - found.needed_bytes,
        assumptions=(*hardware.notes, *found.assumptions),
        **card_fields(hardware, target),
    )


def _figures(replay: Replay, target: Target, workload: Workload, verdict: Verdict | None, reason: str) -> Estimate:
    needed_cap_bytes, context_bytes = least_cap_bytes(replay, target), target.overhead_bytes
    outcome = replay.run(needed_cap_bytes if verdict is Verdict.OOM else target.cap_bytes)
    if not outcome.survived:
        outcome = replay.run(UNLIMITED)
    by_role = replay.bytes_by_role(outcome)
    reserved_bytes = max(outcome.peak_reserved_bytes, needed_cap_bytes if verdict is Verdict.OOM else 0)
    found = Estimate(
        workload=workload,
        batch_size=replay.trace.batch_size,
        sample=replay.trace.sample,
        verdict=verdict,
        reason=reason,
        peak_allocated_bytes=outcome.peak_allocated_bytes,
        peak_reserved_bytes=reserved_bytes,
        total_bytes=reserved_bytes + context_bytes,
        needed_bytes=needed_cap_bytes + context_bytes,
        breakdown=Breakdown(
            **{f"{role}_bytes": size_bytes for role, size_bytes in by_role.items()},
            fragmentation_bytes=reserved_bytes - sum(by_role.values()),
            cuda_context_bytes=context_bytes,
        ),
        layers=replay.trace.layers,
        assumptions=assumptions(replay.trace, target, workload),
    )
    return _located(found, replay, target, replay.last_before_peak(outcome)) if workload.command else found


def _located(found: Estimate, replay: Replay, target: Target, peak: int | None) -> Estimate:
    """Adds the lines of the user's program."""
    origins, failed, leak = replay.trace.origins, replay.run(target.cap_bytes).failed, leak_in(replay, target)
    found = replace(
        found,
        reach=replay.trace.reach,
        peak_at=() if peak is None else origins[peak].lines,
        oom_at=() if failed is None else origins[failed].lines,
    )
    if leak is None:
        return found
    final_bytes = max(growth.final_bytes for growth in replay.trace.growths)
    found = _with_activations(found, max(0, final_bytes - (found.peak_allocated_bytes or 0)))
    if target.card is ENDLESS_CARD:
        reason = leak.sentence.partition(", and would")[0].removesuffix(".") + "."
        return replace(found, growth_bytes_per_step=leak.bytes_per_step, reason=reason)
    notes = found.assumptions if leak.sentence == found.reason else (leak.sentence, *found.assumptions)
    return replace(found, growth_bytes_per_step=leak.bytes_per_step, oom_step=leak.oom_step, assumptions=notes)


def _with_activations(found: Estimate, more_bytes: int) -> Estimate:
    """For what an evaluation collects in the batches that were not run."""
    assert found.breakdown is not None
    totals = ("peak_allocated_bytes", "peak_reserved_bytes", "total_bytes", "needed_bytes")
    breakdown = replace(found.breakdown, activations_bytes=found.breakdown.activations_bytes + more_bytes)
    return replace(found, breakdown=breakdown, **{name: getattr(found, name) + more_bytes for name in totals})
