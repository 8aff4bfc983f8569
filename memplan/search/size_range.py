"""The values that a job takes for a size. Those that it refuses show its step, or its limit."""

import math

from gpu_catalog import Card
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Finding, Obstacle, Reason
from memplan.records.counts import LARGEST_COUNT
from memplan.tracing.size_traces import SizeTraces

# A script builds its data on the host, so a wild guess could bring the machine down.
_LARGEST_JUMP = 8


class SizeRange:
    def __init__(self, traces: SizeTraces, card: Card, multiple_of: int) -> None:
        self._traces, self._asked_step = traces, multiple_of
        self.taken = {traces.begin(card, multiple_of)}
        self.step, self.limit = multiple_of, traces.own_limit or LARGEST_COUNT
        self._refusal, self._too_small = "", 0

    @property
    def top(self) -> int:
        return self.limit // self.step * self.step

    def towards(self, value: int) -> int:
        """The next one to try on the way to this. Below a refusal, the search bisects."""
        highest = max(self.taken)
        if self._refusal:
            value = min(value, max((highest + self.limit + 1) // 2, highest + self.step))
        elif self.limit == LARGEST_COUNT:
            value = min(value, _LARGEST_JUMP * highest)
        value = value // self.step * self.step
        return value if value > self._too_small else 0

    def below_all_tried(self) -> int:
        """0 if there is none."""
        lowest = min(self.taken)
        return self.towards(max(lowest // _LARGEST_JUMP, self.step)) if lowest > self.step else 0

    def try_out(self, card: Card, value: int) -> None:
        """Afterwards the value is traced, or else it is no longer in the range."""
        if not (refusal := self._refusal_of(card, value)):
            return self._check_growth(card)
        common = math.gcd(*self.taken)
        unit = math.lcm(common, self.step)
        if value % unit and not self._refusal_of(card, min(value // unit * unit + unit, LARGEST_COUNT)):
            self.step = next(n for n in range(self.step, unit + 1, self.step) if not unit % n and value % n)
        elif value < min(self.taken):
            self._too_small = max(self._too_small, value)
        else:
            self.limit, self._refusal = min(self.limit, value - 1), refusal
        return None

    def what_decides(self, limit: int) -> list[Finding]:
        axis = str(self._traces.axis)
        if limit == self.top and self.limit < LARGEST_COUNT:
            return [Reason.OWN_LIMIT(find=axis, limit=limit if self._refusal else self.limit, error=self._refusal)]
        return [Reason.OWN_STEP(find=axis, step=self.step)] * (self.step != self._asked_step)

    def _refusal_of(self, card: Card, value: int) -> str:
        try:
            self._traces.traced(card, value)
        except BadInputError as error:
            return str(error)
        self.taken.add(value)
        return ""

    def _check_growth(self, card: Card) -> None:
        known = self._traces.known(card)
        low, high = (self._traces.traced(card, value).highest_tensor_bytes() for value in (known[0], known[-1]))
        if self.limit == LARGEST_COUNT and known[-1] >= _LARGEST_JUMP**2 * known[0] and high <= low:
            raise CouldNotTellError(Obstacle.SIZE_HAS_NO_EFFECT(find=str(self._traces.axis)))
