"""Selections that could be worked out, but that keep another number of rows in each batch.

No turn would be like the last, so in a long run they are taken at their bound, as those by an invented mask are.
"""

from memplan.virtual.user_code import Place, calling_place


class VaryingSelections:
    def __init__(self) -> None:
        self.may_be_bounded = False
        """Exact figures have had their chance."""
        self.is_next_bounded = False
        """Is set for as long as a call runs whose operands vary."""
        self.was_any_bounded = False
        self._most_classes: dict[Place, int] = {}

    def is_bounded_here(self) -> bool:
        self.was_any_bounded |= self.is_next_bounded
        return self.is_next_bounded

    def most_classes(self, in_this_batch: int) -> int:
        place = calling_place()
        self._most_classes[place] = max(in_this_batch, self._most_classes.get(place, 0))
        return self._most_classes[place]
