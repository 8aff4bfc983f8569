"""The JSON of `memplan gpus`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gpu_catalog import Card, instances_with
from memplan.records.results import SCHEMA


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
