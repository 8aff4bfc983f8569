"""What memory that grows with every step means on one card."""

from dataclasses import dataclass

from gpu_catalog import MIB, format_bytes
from memplan.cards.targets import Target
from memplan.records.results import Verdict
from memplan.records.trace import Growth, Trace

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
    rise_bytes = max(per_step, growth.evaluation_bytes_per_step)
    oom_step = growth.steps_seen + max(0, target.cap_bytes - growth.highest_bytes) // rise_bytes + 1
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
    return Leak(per_step, oom_step, verdict, _sentence(growth, oom_step, verdict))


def _sentence(growth: Growth, oom_step: int, verdict: Verdict) -> str:
    per_step, planned = growth.bytes_per_step, growth.steps_planned
    amount = format_bytes(per_step) if per_step >= MIB else f"{per_step:,} bytes"
    outlook = f"every step, and would run out at about step {oom_step:,}{f' of {planned:,}' if planned else ''}"
    if planned and planned < oom_step:
        outlook = f"each of {planned:,} steps"
    in_trainer = " (in a Trainer, set eval_accumulation_steps)" if growth.evaluation_bytes_per_step else ""
    advice = "" if verdict is Verdict.FITS else f" Keep .item() or .cpu() of them instead{in_trainer}."
    return f"Memory grows by {amount} with {outlook}: tensors made at {growth.source} are kept.{advice}"
