"""Selections that could be worked out, but that keep another number of rows in each batch.

No turn would be like the last, so in a long run they are taken at their bound, as those by an invented mask are.
"""

from collections.abc import Hashable

from memplan.virtual.user_code import calling_place


class VaryingSelections:
    def __init__(self) -> None:
        self.are_bounded = False
        self.was_any_bounded = False
        self._places: set[Hashable] = set()
        self._latest: Hashable = None
        self._most_classes: dict[Hashable, int] = {}

    def note_selection(self) -> None:
        self._latest = calling_place()

    def note_that_latest_varies(self) -> None:
        self._places.add(self._latest)

    def is_bounded_here(self) -> bool:
        is_bounded = self.are_bounded and bool(self._places) and calling_place() in self._places
        self.was_any_bounded |= is_bounded
        return is_bounded

    def most_classes(self, in_this_batch: int) -> int:
        place = calling_place()
        self._most_classes[place] = max(in_this_batch, self._most_classes.get(place, 0))
        return self._most_classes[place]
