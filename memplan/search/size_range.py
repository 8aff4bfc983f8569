"""The values that a job takes for a size. Those that it refuses show its step, or its limit."""

import math

from gpu_catalog import Card
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Findings, Obstacle, Reason
from memplan.records.counts import LARGEST_COUNT
from memplan.search.size_axis import SizeAxis

# A script builds its data on the host, so a wild guess could bring the machine down.
_LARGEST_JUMP = 8
# An answer is within one part in this many, since a finer one would be lost in the noise of fragmentation.
_PARTS = 128
PRECISION = 1 / _PARTS


class SizeRange:
    def __init__(self, axis: SizeAxis, card: Card, multiple_of: int) -> None:
        self._axis = axis
        self._asked_step = multiple_of
        self.taken = {axis.begin(card, multiple_of)}
        self.step = multiple_of
        self._limit = axis.own_limit or LARGEST_COUNT
        self._refusal = ""
        self._too_small = 0

    @property
    def top(self) -> int:
        return self._limit // self.step * self.step

    def grain(self, value: int) -> int:
        """Return how far apart the values that are worth trying lie, around this one."""
        doublings = max(0, (value // self.step // _PARTS).bit_length() - 1)
        return self.step << doublings

    def at_most(self, value: int) -> int:
        """Return the next one to try on the way to this. Below a refusal, the search bisects."""
        highest = max(self.taken)
        if self._refusal:
            value = min(value, max((highest + self._limit + 1) // 2, highest + self.step))
        elif self._limit == LARGEST_COUNT:
            value = min(value, _LARGEST_JUMP * highest)
        value = value // self.step * self.step
        return value if value > self._too_small else 0

    def below_all_tried(self) -> int:
        """Return 0 if there is no such value."""
        lowest = min(self.taken)
        return self.at_most(max(lowest // _LARGEST_JUMP, self.step)) if lowest > self.step else 0

    def try_out(self, card: Card, value: int) -> None:
        """Afterwards the value is traced, or else it is no longer in the range."""
        refusal = self._refusal_of(card, value)
        if not refusal:
            self._check_growth(card)
        elif step := self._step_that_rules_out(card, value):
            self.step = step
        elif value < min(self.taken):
            self._too_small = max(self._too_small, value)
        else:
            self._limit = min(self._limit, value - 1)
            self._refusal = refusal

    def what_sets(self, limit: int) -> Findings:
        find = str(self._axis.size)
        if limit == self.top and self._limit < LARGEST_COUNT:
            return (Reason.OWN_LIMIT(find=find, limit=limit if self._refusal else self._limit, error=self._refusal),)
        if self.step != self._asked_step:
            return (Reason.OWN_STEP(find=find, step=self.step),)
        return ()

    def _step_that_rules_out(self, card: Card, refused: int) -> int:
        """If the job takes the next multiple of what all its values share, it has a step. Return 0 if it has none."""
        unit = math.lcm(math.gcd(*self.taken), self.step)
        next_multiple = min(refused // unit * unit + unit, LARGEST_COUNT)
        if refused % unit == 0 or self._refusal_of(card, next_multiple):
            return 0
        return next(step for step in range(self.step, unit + 1, self.step) if unit % step == 0 and refused % step)

    def _refusal_of(self, card: Card, value: int) -> str:
        try:
            self._axis.true(card, value)
        except BadInputError as error:
            return str(error)
        self.taken.add(value)
        return ""

    def _check_growth(self, card: Card) -> None:
        known = self._axis.known(card)
        low_bytes = self._axis.true(card, known[0]).highest_tensor_bytes()
        high_bytes = self._axis.true(card, known[-1]).highest_tensor_bytes()
        has_gone_far = self._limit == LARGEST_COUNT and known[-1] >= _LARGEST_JUMP**2 * known[0]
        if has_gone_far and high_bytes <= low_bytes:
            raise CouldNotTellError(Obstacle.SIZE_HAS_NO_EFFECT(find=str(self._axis.size)))
