"""What is alive after each turn of a loop, and whether that grows."""

# It has stopped growing once it has gone this many times longer without a new height than it ever did before.
_PATIENCE = 8


class HeldBytes:
    def __init__(self) -> None:
        self._held: list[int] = []
        self._highest_at, self._longest_pause = 0, 1
        self._skipped_bytes = 0

    def __len__(self) -> int:
        return len(self._held)

    def add(self, size_bytes: int) -> None:
        self._held.append(size_bytes - self._skipped_bytes)
        if self._held[-1] > self._held[self._highest_at]:
            self._longest_pause = max(self._longest_pause, len(self._held) - 1 - self._highest_at)
            self._highest_at = len(self._held) - 1

    def rate(self) -> int:
        """By the least held in each of the last three quarters, so that what is let go in time counts nothing."""
        span = len(self._held) // 4
        if not span or self._has_levelled_off:
            return 0
        early, middle, late = (min(self._held[-n * span :][:span]) for n in (3, 2, 1))
        return (late - middle) // span if early < middle < late else 0

    @property
    def _has_levelled_off(self) -> bool:
        is_at_its_height = self._held[-1] == self._held[self._highest_at]
        return is_at_its_height and len(self._held) - self._highest_at > _PATIENCE * self._longest_pause

    def raise_by(self, size_bytes: int) -> None:
        """What turns that were left out would have added is no sign of a faster growth."""
        self._skipped_bytes += size_bytes
