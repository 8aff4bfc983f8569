"""Masks such as `choice == 0` and `choice == 1` share out the same rows, as among experts, so not each can keep all.

If all are treated alike, memory is highest when one of them gets every row. The first does, and the others get a few.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from memplan.records.trace import Role
from memplan.virtual.log.recorder import Recorder

FEW_ROWS = 2
_MULTIPLIES = ("mm", "convolution", "attention")


@dataclass(eq=False)
class Partition:
    rows: int
    starts: dict[object, int] = field(default_factory=dict)
    """For each value that has selected, how many allocations there had been by then."""


class Share(NamedTuple):
    partition: Partition
    value: object


class Partitions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._used: list[Partition] = []

    def most_selected(self, share: Share) -> int:
        partition = share.partition
        if not partition.starts:
            self._used.append(partition)
        partition.starts.setdefault(share.value, len(self._recorder.sizes))
        return partition.rows if share.value == next(iter(partition.starts)) else FEW_ROWS

    def were_treated_alike(self) -> bool:
        return all(map(self._was_treated_alike, self._used))

    def _was_treated_alike(self, partition: Partition) -> bool:
        """What follows each mask must be what follows the first, in proportion to its rows, expert included."""
        first, *others = partition.starts.values()
        if not others:
            return True
        pattern = self._made(first, others[0])[:-1]  # without the making of the next mask
        if not any(word in operator for operator, _ in pattern for word in _MULTIPLIES):
            return False
        ends = [*others[1:], others[-1] + 2 * (others[0] - first)]
        for start, end in zip(others, ends, strict=True):
            made = self._made(start, end)
            if len(made) < len(pattern) or (end != ends[-1] and len(made) > len(pattern) + 1):
                return False
            for (operator, size), (its_operator, its_size) in zip(pattern, made, strict=False):
                if operator != its_operator or size not in (its_size, its_size * partition.rows // FEW_ROWS):
                    return False
        return True

    def _made(self, start: int, stop: int) -> list[tuple[str, int]]:
        recorder = self._recorder
        numbers = (n for n in range(start, min(stop, len(recorder.sizes))) if recorder.roles[n] is not Role.WORKSPACE)
        return [(recorder.operators[n], size) for n in numbers if isinstance(size := recorder.sizes[n], int)]
