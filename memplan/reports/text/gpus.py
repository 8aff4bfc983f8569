"""The list that `memplan gpus` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gpu_catalog import Card, instances_with, user_catalog_path
from memplan.records.results import SCHEMA
from memplan.reports.text.layout import paragraph, sections, size, table


def gpus_to_dict(cards: Sequence[Card], local_id: str | None) -> dict[str, Any]:
    entries = [
        {
            **asdict(card),
            "architecture": card.architecture.name,
            "vendor": card.vendor,
            "local": card.id == local_id,
            "instances": [asdict(instance) for instance in instances_with(card.id)],
        }
        for card in cards
    ]
    return {"schema": SCHEMA, "gpus": entries}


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
