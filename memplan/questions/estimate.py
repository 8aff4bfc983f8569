"""Will this batch fit?"""

from dataclasses import replace
from functools import partial

from memplan.allocator import UNLIMITED
from memplan.cards.targets import ENDLESS_CARD, Hardware, Target, endless_target
from memplan.errors import CouldNotTellError
from memplan.measuring.prober import Prober
from memplan.questions.confirmation import confirm_estimate
from memplan.records.results import Breakdown, Estimate, Grounds, Standing, Verdict
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces
from memplan.verdict.ends import without_unearned_failure
from memplan.verdict.judge import judge, judged
from memplan.verdict.leaks import leak_in
from memplan.verdict.trial import (
    adapted,
    card_fields,
    doubts_about,
    grounds_of,
    least_cap_bytes,
    replay_on,
    standing_of,
)

_WORST_FIRST = (Verdict.OOM, Verdict.UNKNOWN, Verdict.TIGHT, Verdict.FITS)


def estimate_on(hardware: Hardware | None, traces: Traces, batch_size: int, prober: Prober | None = None) -> Estimate:
    """Callers that ask several questions share the traces between them."""
    workload = traces.workload
    target = hardware.targets[0] if hardware else endless_target(workload)
    predict = (
        partial(_on_worst_card, traces, batch_size, hardware) if hardware else partial(_on_no_card, traces, batch_size)
    )
    try:
        target, predicted = traces.remembered(predict, "estimate", hardware, batch_size)
    except CouldNotTellError as error:
        card = card_fields(hardware, target) if hardware else {}
        predicted = judged(
            Estimate(workload=workload, batch_size=batch_size, verdict=None, **card), Grounds(error.findings)
        )
    return confirm_estimate(predicted, target, prober) if prober else predicted


def _on_no_card(traces: Traces, batch_size: int) -> tuple[Target, Estimate]:
    trace = traces.traced(ENDLESS_CARD, batch_size)
    target = endless_target(traces.workload).running(trace.usage)
    replay = replay_on(target, trace, traces.workload)
    found = _figures(replay, target, traces.workload, grounds_of(replay, target, traces.workload, Standing.SAFE))
    return target, found if doubts_about(trace, traces.workload) else replace(found, verdict=None)


def _on_worst_card(traces: Traces, batch_size: int, hardware: Hardware) -> tuple[Target, Estimate]:
    hardware = adapted(hardware, traces, batch_size)
    workload, targets = traces.workload, hardware.targets
    replays = {target: replay_on(target, traces.traced(target.card, batch_size), workload) for target in targets}
    grounds = {t: grounds_of(replay, t, workload, standing_of(replay, t)) for t, replay in replays.items()}
    target = min(targets, key=lambda t: (_WORST_FIRST.index(judge(grounds[t])), t.cap_bytes - replays[t].least_bytes))
    earned = without_unearned_failure(grounds[target], replays[target], target, traces)
    found = _figures(replays[target], target, workload, earned.adding(*hardware.findings))
    assert found.needed_bytes is not None
    return target, replace(
        found, headroom_bytes=target.available_bytes - found.needed_bytes, **card_fields(hardware, target)
    )


def _figures(replay: Replay, target: Target, workload: Workload, grounds: Grounds) -> Estimate:
    verdict, fails = judge(grounds), not replay.survives(target.cap_bytes)
    needed_cap_bytes, context_bytes = least_cap_bytes(replay, target), target.overhead_bytes
    outcome = replay.run(needed_cap_bytes if fails else target.cap_bytes)
    if not outcome.survived:
        outcome = replay.run(UNLIMITED)
    by_role = replay.bytes_by_role(outcome)
    reserved_bytes = max(outcome.peak_reserved_bytes, needed_cap_bytes if fails else 0)
    found = Estimate(
        workload=workload,
        batch_size=replay.trace.batch_size,
        sample=str(replay.trace.sample or ""),
        verdict=verdict,
        grounds=grounds,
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
    return replace(found, growth_bytes_per_step=leak["step_bytes"], oom_step=leak["oom_step"] or None)
