"""What a replay means for one card: the verdict and the need."""

from dataclasses import replace
from typing import Any

from gpu_catalog import MIB
from memplan.allocator import UNLIMITED, AllocatorSettings, OldestFirst, Shuffled
from memplan.cards.targets import Hardware, Target
from memplan.kernels import ConvolutionWorkspace
from memplan.planning.leaks import Leak, worst_leak
from memplan.records.results import Verdict
from memplan.records.trace import Trace, Usage
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces

_NEED_PRECISION = 0.004


def adapted(hardware: Hardware, traces: Traces, batch_size: int) -> Hardware:
    """Only a trace shows what a program asks of its card. One that uses bf16 is not meant for cards without it."""
    usages = {target: _usage(traces.traced(target.card, batch_size), traces.workload) for target in hardware.targets}
    targets = [target.running(usage) for target, usage in usages.items()]
    able = [target for target in targets if not _lacks_bf16(target)] or targets
    left_out = ", ".join(target.card.id for target in targets if target not in able)
    notes = (*hardware.notes, f"The program uses bf16, which leaves out {left_out}.") if left_out else hardware.notes
    return replace(hardware, targets=tuple(able), notes=notes)


def _usage(trace: Trace, workload: Workload) -> Usage:
    return trace.usage._replace(
        cudnn=trace.usage.cudnn or ConvolutionWorkspace in set(map(type, trace.sizes)),
        cudnn_benchmark=trace.usage.cudnn_benchmark or workload.cudnn_benchmark,
        grows=bool(trace.growths),
    )


def _lacks_bf16(target: Target) -> bool:
    return target.usage.bf16 and "bf16" not in target.card.precisions


def _settings(trace: Trace, workload: Workload) -> AllocatorSettings:
    return AllocatorSettings.parse(trace.usage.alloc_conf or workload.alloc_conf)


def leak_in(replay: Replay, target: Target) -> Leak | None:
    return worst_leak(replay.trace, target, replay.least_bytes)


def replay_on(target: Target, trace: Trace, workload: Workload) -> Replay:
    return Replay(trace, target.card.architecture, _settings(trace, workload))


def is_within_limit(replay: Replay, target: Target) -> bool:
    leak = leak_in(replay, target)
    fills_the_card = leak is not None and leak.verdict is Verdict.OOM
    return replay.trace.broken_limit is None and not fills_the_card and replay.survives(target.cap_bytes)


def is_safe(replay: Replay, target: Target) -> bool:
    """Whether the job also survives with the margin held back, however the things that are not known turn out.

    Those are the plans that cuDNN picks, how fragmentation drifts in a long run, and the order of free blocks, which
    depends on the release of torch. More memory can fail where less did not, so the caps differ too.
    """
    if (leak := leak_in(replay, target)) and leak.verdict is not Verdict.FITS:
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


def judge(replay: Replay, target: Target, workload: Workload) -> tuple[Verdict, str]:
    """The verdict, and its reason where the figures do not speak for themselves."""
    if not replay.survives(target.cap_bytes):
        return Verdict.OOM, ""
    if (leak := leak_in(replay, target)) and leak.verdict is not Verdict.FITS:
        return leak.verdict, leak.sentence
    if replay.trace.broken_limit:
        return Verdict.UNKNOWN, size_limit_reason(replay.trace)
    if reason := reason_for_doubt(replay.trace, workload, target):
        return Verdict.UNKNOWN, reason
    return Verdict.FITS if is_safe(replay, target) else Verdict.TIGHT, ""


def size_limit_reason(trace: Trace) -> str:
    limit = trace.broken_limit
    if limit is None:
        return ""
    return (
        f"A kernel's size limit, not memory, is in the way: {limit.operator} takes at most {limit.bound:,} "
        f"{limit.unit}, and batch {trace.batch_size:,} gives it {limit.used:,}."
    )


def reason_for_doubt(trace: Trace, workload: Workload, target: Target | None = None) -> str:
    doubts = list(dict.fromkeys(trace.doubts))
    if unmodelled := _settings(trace, workload).unmodelled:
        doubts.append(f"The allocator model does not follow {', '.join(unmodelled)}.")
    if target and _lacks_bf16(target):
        doubts.append(f"The program uses bf16, which {target.card.name} lacks: it fails there, or is emulated.")
    return " ".join(doubts)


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
