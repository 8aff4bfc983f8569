"""What memory that grows with every step means on one card."""

from dataclasses import dataclass

from gpu_catalog import format_bytes
from memplan.planning.targets import Target
from memplan.results import Verdict
from memplan.trace import Growth, Trace

# A run whose length is not known is taken to be shorter than this.
_LONGEST_RUN_STEPS = 1_000_000
# What is collected is usually concatenated in the end, and then exists twice.
_COPIES = 2
_HARMLESS_SHARE = 0.005


@dataclass(frozen=True)
class Leak:
    bytes_per_step: int
    oom_step: int
    verdict: Verdict
    sentence: str


def worst_leak(trace: Trace, target: Target, least_bytes: int) -> Leak | None:
    leaks = [_judged(growth, target, least_bytes) for growth in trace.growths]
    ranks = (Verdict.OOM, Verdict.UNKNOWN, Verdict.FITS)
    return min(leaks, key=lambda leak: (ranks.index(leak.verdict), leak.oom_step), default=None)


def _judged(growth: Growth, target: Target, least_bytes: int) -> Leak:
    per_step, planned = growth.bytes_per_step, growth.steps_planned
    oom_step = growth.steps_seen + max(0, target.cap_bytes - growth.highest_bytes) // per_step + 1
    unseen_bytes = per_step * max(0, (planned or _LONGEST_RUN_STEPS) - growth.steps_seen)
    if planned and planned >= oom_step:
        verdict = Verdict.OOM
    elif (
        unseen_bytes <= _HARMLESS_SHARE * target.cap_bytes
        or least_bytes + _COPIES * unseen_bytes <= 0.9 * target.safe_cap_bytes
    ):
        verdict = Verdict.FITS
    else:
        verdict = Verdict.UNKNOWN
    amount = format_bytes(per_step) if per_step >= 2**20 else f"{per_step:,} bytes"
    sentence = (
        f"Memory grows by {amount} with every step, and would run out at about step {oom_step:,}"
        f"{f' of {planned:,}' if planned else ''}: tensors made at {growth.source} are kept."
    )
    advice = "" if verdict is Verdict.FITS else " Keep .item() or .cpu() of them instead."
    return Leak(per_step, oom_step, verdict, sentence + advice)
