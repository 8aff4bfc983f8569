"""The machine types of cloud providers, and the cards in them."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Instance:
    name: str
    cloud: str
    """`aws`, `gcp` or `azure`."""
    card: str
    """The id of a card."""
    gpus: int


def instances_with(card_id: str) -> list[Instance]:
    """Those with the fewest GPUs first."""
    return sorted((found for found in all_instances() if found.card == card_id), key=lambda found: found.gpus)


def instance_named(name: str) -> Instance | None:
    return next((found for found in all_instances() if instance_key(found.name) == instance_key(name)), None)


def instance_key(name: str) -> str:
    """SageMaker puts `ml.` before a name, and people leave out Azure's `Standard_`."""
    return re.sub(r"^(ml\.|standard[\W_])|[\W_]", "", name.strip().lower())


@cache
def all_instances() -> tuple[Instance, ...]:
    clouds = tomllib.loads(Path(__file__).with_name("instances.toml").read_text(encoding="utf-8"))
    return tuple(
        Instance(name, cloud, card, gpus)
        for cloud, cards in clouds.items()
        for card, types in cards.items()
        for name, gpus in types.items()
    )
