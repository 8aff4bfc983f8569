"""What memory that grows with every step means on one card."""

from memplan.cards.targets import ENDLESS_CARD, Target
from memplan.findings import Doubt, Finding, Note, Reason
from memplan.records.trace import Growth
from memplan.replay.replay import Replay

# A run whose length is not known is taken to be shorter than this.
_LONGEST_RUN_STEPS = 1_000_000
# What is collected is usually concatenated in the end, and then exists twice.
_COPIES = 2
_HARMLESS_SHARE = 0.005
_WORST_FIRST = (Reason.LEAK, Doubt.LEAK, Note.LEAK)


def leak_in(replay: Replay, target: Target) -> Finding | None:
    """The worst: a reason if it fills the card, a doubt if it may, and else a note."""
    leaks = [_leak(growth, target, replay.least_bytes) for growth in replay.trace.growths]
    return min(leaks, key=lambda leak: (_WORST_FIRST.index(leak.kind), leak["oom_step"]), default=None)


def _leak(growth: Growth, target: Target, least_bytes: int) -> Finding:
    per_step, planned = growth.bytes_per_step, growth.steps_planned
    rise_bytes = max(per_step, growth.evaluation_bytes_per_step)
    oom_step = growth.steps_seen + max(0, target.cap_bytes - growth.highest_bytes) // rise_bytes + 1
    unseen_bytes = per_step * max(0, (planned or _LONGEST_RUN_STEPS) - growth.steps_seen)
    is_harmless = (
        unseen_bytes <= _HARMLESS_SHARE * target.cap_bytes
        or least_bytes + _COPIES * unseen_bytes <= 0.9 * target.safe_cap_bytes
    )
    kind = Reason.LEAK if planned and planned >= oom_step else Note.LEAK if is_harmless else Doubt.LEAK
    return kind(
        growth.source,
        step_bytes=per_step,
        steps_planned=planned,
        oom_step=0 if target.card is ENDLESS_CARD else oom_step,
        in_evaluation=bool(growth.evaluation_bytes_per_step),
    )
