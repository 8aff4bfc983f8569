"""What a replay means for one card: the job's standing there, and its need."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gpu_catalog import MIB
from memplan.allocator import UNLIMITED, AllocatorSettings, OldestFirst, Shuffled
from memplan.cards.targets import Hardware, Target
from memplan.findings import Doubt, Finding, Findings, Kind, Note, Reason, doubts_among
from memplan.records.results import Grounds, Standing
from memplan.records.trace import Trace
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces
from memplan.verdict.assumptions import assumptions
from memplan.verdict.leaks import leak_in

_NEED_PRECISION = 0.004

Test = Callable[[Replay, Target], bool]


def adapted(hardware: Hardware, traces: Traces, batch_size: int | None = None) -> Hardware:
    """Only a trace shows what a program asks of its card. One that uses bf16 is not meant for cards without it."""
    trace = partial(traces.traced, batch_size=batch_size) if batch_size else traces.sketch
    targets = [target.running(trace(target.card).usage) for target in hardware.targets]
    able = [target for target in targets if not _lacks_bf16(target)] or targets
    left_out = tuple(target.card.id for target in targets if target not in able)
    findings = (*hardware.findings, Note.CARDS_WITHOUT_BF16(cards=left_out)) if left_out else hardware.findings
    return replace(hardware, targets=tuple(able), findings=findings)


def _lacks_bf16(target: Target) -> bool:
    return target.usage.bf16 and "bf16" not in target.card.precisions


def _settings(trace: Trace, workload: Workload) -> AllocatorSettings:
    return AllocatorSettings.parse(trace.usage.alloc_conf or workload.alloc_conf)


def replay_on(target: Target, trace: Trace, workload: Workload) -> Replay:
    return Replay(trace, target.card.architecture, _settings(trace, workload))


def is_within_limit(replay: Replay, target: Target) -> bool:
    return replay.trace.broken_limit is None and _survives(replay, target)


def _survives(replay: Replay, target: Target) -> bool:
    leak = leak_in(replay, target)
    return not (leak and leak.kind is Reason.LEAK) and replay.survives(target.cap_bytes)


def is_safe(replay: Replay, target: Target) -> bool:
    """Whether the job also survives with the margin held back, however the things that are not known turn out.

    Those are the plans that cuDNN picks, how fragmentation drifts in a long run, and the order of free blocks, which
    depends on the release of torch. More memory can fail where less did not, so the caps differ too.
    """
    if (leak := leak_in(replay, target)) and leak.kind is not Note.LEAK:
        return False
    if target.safe_cap_bytes == target.cap_bytes:
        return is_within_limit(replay, target)
    halfway_bytes = (target.safe_cap_bytes + target.cap_bytes) // 2
    return (
        replay.least_bytes <= target.safe_cap_bytes
        and replay.rivals_survive(halfway_bytes)
        and replay.survives(target.safe_cap_bytes, is_long=True)
        and replay.survives(target.safe_cap_bytes, OldestFirst)
        and replay.survives(halfway_bytes, Shuffled)
        and is_within_limit(replay, target)
    )


def standing_of(replay: Replay, target: Target) -> Standing:
    if not _survives(replay, target):
        return Standing.FAILS
    return Standing.SAFE if is_safe(replay, target) else Standing.SURVIVES


def grounds_of(replay: Replay, target: Target, workload: Workload, standing: Standing) -> Grounds:
    trace, leak = replay.trace, leak_in(replay, target)
    limit = size_limit(Doubt.SIZE_LIMIT, trace) if standing is not Standing.FAILS else None
    findings = leak, limit, *trace.findings, *doubts_about(trace, workload, target), *assumptions(target, workload)
    return Grounds(tuple(dict.fromkeys(filter(None, findings))), replayed=standing)


def size_limit(kind: Kind, trace: Trace) -> Finding | None:
    limit = trace.broken_limit
    return kind(batch_size=trace.batch_size, **limit._asdict()) if limit else None


def doubts_about(trace: Trace, workload: Workload, target: Target | None = None) -> Findings:
    """Those that no other batch size would settle."""
    doubts = list(doubts_among(trace.findings))
    if unmodelled := _settings(trace, workload).unmodelled:
        doubts.append(Doubt.ALLOCATOR_OPTIONS(options=unmodelled))
    if target and _lacks_bf16(target):
        doubts.append(Doubt.LACKS_BF16(card=target.card.name))
    return tuple(doubts)


def least_cap_bytes(replay: Replay, target: Target | None = None) -> int:
    """The smallest cap under which the job survives, on the same side of the target's cap as its verdict."""
    failing, passing = replay.least_bytes - 1, replay.run(UNLIMITED).peak_reserved_bytes
    if target and replay.survives(target.cap_bytes):
        passing = min(passing, target.cap_bytes)
    elif target:
        failing, passing = max(failing, target.cap_bytes), max(passing, target.cap_bytes + 1)
    while passing - failing > max(2 * MIB, passing * _NEED_PRECISION):
        # The need is mostly just above what the tensors take, and a replay that fails ends early.
        middle = failing + (passing - failing) // 3
        failing, passing = (failing, middle) if replay.survives(middle) else (middle, passing)
    return passing


def card_fields(hardware: Hardware, target: Target) -> dict[str, Any]:
    """The fields of an answer that describe its card."""
    return {
        "gpu": target.card.id,
        "gpu_name": target.card.name,
        "gpu_mem": hardware.gpu_mem,
        "capacity_bytes": target.card.capacity_bytes,
        "available_bytes": target.available_bytes,
        "margin": target.margin,
    }
