"""How the need grows with the batch size, and which cards it passes on the way."""

from dataclasses import dataclass

from gpu_catalog import GIB, Card, load_catalog
from memplan.cards.targets import Target
from memplan.errors import BadInputError, CouldNotTellError
from memplan.jobs.kinds import job_for
from memplan.records.counts import LARGEST_COUNT
from memplan.records.results import Estimate
from memplan.replay.replay import Replay
from memplan.search.batch_axis import BatchAxis
from memplan.tracing.traces import Traces
from memplan.verdict.trial import Trial, least_cap_bytes

_POINTS = 5
_COMMON_CARD_BYTES = 16 * GIB
_REACH = 1.7
"""How far the curve goes, as a multiple of the need or of the largest card asked about."""


@dataclass(frozen=True)
class NeedCurve:
    needs: dict[int, int]
    """Bytes by batch size. All but the estimate's own are extrapolated."""
    other_cards: list[Card]


def need_curve(estimate: Estimate, target: Target, traces: Traces, largest_card_bytes: int) -> NeedCurve | None:
    """None for a job that runs at no other batch size."""
    assert estimate.needed_bytes is not None
    workload = estimate.workload
    batch_size = estimate.batch_size
    if not workload.takes_batch:
        return None
    axis = BatchAxis(job_for(workload), traces)

    def replay_at(size: int) -> Replay:
        return Trial(axis.job_at(size), axis.guessed(target.card, size), target).replay

    top_bytes = _REACH * max(estimate.needed_bytes, largest_card_bytes or _COMMON_CARD_BYTES)
    try:
        growth_bytes = replay_at(2 * batch_size + 2).least_bytes - replay_at(batch_size + 1).least_bytes
        slope = max(1.0, growth_bytes / (batch_size + 1))
        last = min(LARGEST_COUNT, batch_size + max(2, int((top_bytes - estimate.needed_bytes) / slope)))
        sizes = {max(2, last * point // _POINTS) for point in range(_POINTS + 1)} - {batch_size}
        needs = {size: least_cap_bytes(replay_at(size)) + target.overhead_bytes for size in sizes}
    except (BadInputError, CouldNotTellError):
        return None
    needs = dict(sorted((needs | {batch_size: estimate.needed_bytes}).items()))
    return NeedCurve(needs, _one_card_of_each_size(target.card, workload.number_format, max(needs.values())))


def _one_card_of_each_size(like: Card, number_format: str, most_bytes: int) -> list[Card]:
    """The one with least memory, so that the line holds for the others."""
    cards = [
        card
        for card in load_catalog()
        if card.vendor == like.vendor and number_format in card.precisions and card.capacity_bytes <= most_bytes
        if not (card.is_slice or card.is_laptop)
    ]
    return list({card.sold_as_gb: card for card in sorted(cards, key=lambda card: -card.capacity_bytes)}.values())
