"""Which card prints this capacity?"""

from gpu_catalog import GIB, Card, load_catalog
from memplan.diagnosis.figures import Figures

# The catalog has the lowest capacity seen for each card. Other drivers report a little more.
_LEAST_RATIO, _MOST_RATIO = 0.99, 1.035
_AS_NEAR = 0.002


def likely_cards(figures: Figures) -> list[Card]:
    """The nearest first. Several cards can have one capacity."""
    capacity = figures.capacity_bytes
    if not capacity or figures.backend not in ("cuda", "hip", None):
        return []
    is_amd = figures.backend == "hip"
    near = [
        card
        for card in load_catalog()
        if card.architecture.is_amd == is_amd and _LEAST_RATIO <= capacity / (card.capacity_bytes or 1) <= _MOST_RATIO
    ]

    def distance(card: Card) -> float:
        return abs(capacity / card.capacity_bytes - 1)

    def shows_size_as_sold(card: Card) -> bool:
        """As every card does on Windows."""
        return card.sold_as_gb is not None and abs(capacity / (card.sold_as_gb * GIB) - 1) < _AS_NEAR

    near.sort(key=distance)
    return [card for card in near if distance(card) <= distance(near[0]) + _AS_NEAR or shows_size_as_sold(card)]
