"""Finding cards by name and by size."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from gpu_catalog.architecture import Architecture
from gpu_catalog.card import Card, CatalogError
from gpu_catalog.reader import CAUTIOUS_OVERHEAD_BYTES, read_cards
from gpu_catalog.sizes import format_bytes

_BRAND_WORDS = re.compile(r"\b(nvidia|amd|geforce|tesla|quadro|radeon|instinct)\b")


class Catalog:
    """Of two cards with one id, name or alias, the later one wins. An id outranks another card's alias."""

    def __init__(self, cards: Iterable[Card]) -> None:
        self._cards = {_key(card.id): card for card in cards}
        by_alias = {_key(alias): card for card in self._cards.values() for alias in (card.name, *card.aliases)}
        self._by_key = by_alias | self._cards

    def __iter__(self) -> Iterator[Card]:
        return iter(self._cards.values())

    def get(self, name: str) -> Card | None:
        """Look up an id, an alias or a name as nvidia-smi prints it."""
        return self._by_key.get(_key(name))

    def find(self, name: str) -> Card:
        if card := self.get(name):
            return card
        near = dict.fromkeys(self._by_key[key].id for key in difflib.get_close_matches(_key(name), self._by_key, n=4))
        raise CatalogError(f"Unknown GPU {name!r}." + (f" Did you mean {', '.join(near)}?" if near else ""))

    def sold_as(self, gigabytes: float) -> list[Card]:
        return [card for card in self if card.sold_as_gb == gigabytes]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _BRAND_WORDS.sub("", name.lower())) or name


def user_catalog_path() -> Path:
    """The file in which users add cards, or correct the built-in ones."""
    import platformdirs  # not at the top: this package is also loaded in interpreters that lack it

    chosen = os.environ.get("GPU_CATALOG_FILE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_config_path("gpu_catalog") / "cards.toml"


def load_catalog() -> Catalog:
    path = user_catalog_path()
    # A file that was asked for by name must exist: without it, a card of the same id could be judged in its place.
    if not (os.environ.get("GPU_CATALOG_FILE") or path.exists()):
        return _built_in_catalog()
    return Catalog([*_built_in_catalog(), *read_cards(path, _built_in_catalog().get)])


@cache
def _built_in_catalog() -> Catalog:
    return Catalog(read_cards(Path(__file__).with_name("cards.toml")))


def generic_card(capacity_bytes: int) -> Card:
    """A recent card with a cautious overhead, for a capacity that no catalogued card stands for."""
    return Card(
        id="generic",
        name=f"generic {format_bytes(capacity_bytes)} card",
        architecture=Architecture("sm_89"),
        capacity_bytes=capacity_bytes,
        overhead_bytes=CAUTIOUS_OVERHEAD_BYTES,
    )
