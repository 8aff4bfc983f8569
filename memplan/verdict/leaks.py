"""What memory that grows with every step means on one card."""

from memplan.cards.targets import ENDLESS_CARD, Target
from memplan.findings import Doubt, Finding, Kind, Note, Reason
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
    # Only growth that was seen can fill the card: a buffer that is still filling may have a bound.
    is_over = growth.highest_bytes > target.cap_bytes
    before_bytes = growth.highest_bytes - growth.steps_seen * growth.bytes_per_step
    has_filled_it = is_over and before_bytes < target.cap_bytes
    kind: Kind = Doubt.LEAK
    if has_filled_it:
        kind = Reason.LEAK
    elif _is_harmless(growth, target, least_bytes):
        kind = Note.LEAK
    steps_left = (target.cap_bytes - growth.highest_bytes) // growth.bytes_per_step + 1
    oom_step = max(1, growth.steps_seen + steps_left)
    if target.card is ENDLESS_CARD or (is_over and not has_filled_it):
        oom_step = 0
    return kind(growth.source, step_bytes=growth.bytes_per_step, steps_planned=growth.steps_planned, oom_step=oom_step)


def _is_harmless(growth: Growth, target: Target, least_bytes: int) -> bool:
    if growth.unseen_bytes <= _HARMLESS_SHARE * target.cap_bytes:
        return True
    return least_bytes + _COPIES * growth.unseen_bytes <= 0.9 * target.safe_cap_bytes
