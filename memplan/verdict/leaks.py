"""What memory that grows with every step means on one card."""

from memplan.cards.targets import ENDLESS_CARD, Target
from memplan.findings import Doubt, Finding, Note, Reason
from memplan.records.trace import Growth
from memplan.replay.replay import Replay

# What is collected is usually concatenated in the end, and then exists twice.
_COPIES = 2
_HARMLESS_SHARE = 0.005
_WORST_FIRST = (Reason.LEAK, Doubt.LEAK, Note.LEAK)


def leak_in(replay: Replay, target: Target) -> Finding | None:
    """The worst: a reason if it fills the card, a doubt if it may, and else a note."""
    leaks = [_leak(growth, target, replay.least_bytes) for growth in replay.trace.growths]
    return min(leaks, key=lambda leak: (_WORST_FIRST.index(leak.kind), leak["oom_step"]), default=None)


def _leak(growth: Growth, target: Target, least_bytes: int) -> Finding:
    """Only growth that was seen can fill the card: a buffer that is still filling may have a bound."""
    oom_step = max(1, growth.steps_seen + (target.cap_bytes - growth.highest_bytes) // growth.bytes_per_step + 1)
    is_harmless = (
        growth.unseen_bytes <= _HARMLESS_SHARE * target.cap_bytes
        or least_bytes + _COPIES * growth.unseen_bytes <= 0.9 * target.safe_cap_bytes
    )
    has_filled_it = (
        growth.highest_bytes > target.cap_bytes > growth.highest_bytes - growth.steps_seen * growth.bytes_per_step
    )
    kind = Reason.LEAK if has_filled_it else Note.LEAK if is_harmless else Doubt.LEAK
    oom_step = (
        0
        if target.card is ENDLESS_CARD or (growth.highest_bytes > target.cap_bytes and not has_filled_it)
        else oom_step
    )
    return kind(growth.source, step_bytes=growth.bytes_per_step, steps_planned=growth.steps_planned, oom_step=oom_step)
