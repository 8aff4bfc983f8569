"""tqdm's progress bars."""

from typing import Any


def range_behind(items: Any) -> Any:
    """The range that a bar only counts through, or else the items as they are."""
    is_bar = type(items).__module__.partition(".")[0] == "tqdm"
    return items.iterable if is_bar and type(getattr(items, "iterable", None)) is range else items
