"""The list that `memplan gpus` prints."""

from collections.abc import Sequence

from gpu_catalog import Card, user_catalog_path
from memplan.reports.text.layout import paragraph, sections, size, table


def render_gpus(cards: Sequence[Card], local_id: str | None) -> str:
    rows = [
        (
            card.id + (" (local)" if card.id == local_id else ""),
            card.name,
            f"{card.sold_as_gb} GB" if card.sold_as_gb else "-",
            f"{size(card.capacity_bytes)} {card.capacity_evidence[0]}",
            f"{size(card.overhead_bytes)} {card.overhead_evidence[0]}",
            card.architecture.name,
            " ".join(card.precisions),
        )
        for card in cards
    ]
    return sections(
        table(rows, ["Id", "Name", "Sold as", "Capacity", "Context", "Arch", "Precisions"], "llrrrll"),
        paragraph(
            "Capacity is what PyTorch sees, and context is what a process holds outside its allocator. Each is "
            f"m: measured, r: reported in public logs, or a: assumed. Add your own cards in {user_catalog_path()}"
        ),
    )
