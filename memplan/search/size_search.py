"""The largest length, image or other size. A recommendation is always traced, and each trace betters the next guess."""

import math
from functools import cache, partial

from memplan.cards.targets import Hardware, Target
from memplan.errors import BadInputError
from memplan.findings import Finding, Findings, Reason
from memplan.search.bisection import largest_passing
from memplan.search.limits import Bar, Limits, LimitSearch
from memplan.search.search import GoOn, Stop, search
from memplan.search.size_axis import SizeAxis
from memplan.search.size_range import PRECISION, SizeRange
from memplan.verdict.assess import as_used
from memplan.verdict.trial import Trial, size_limit


class SizeSearch(LimitSearch):
    def __init__(self, axis: SizeAxis, hardware: Hardware, multiple_of: int) -> None:
        self._axis = axis
        self.range = SizeRange(axis, hardware.targets[0].card, multiple_of)
        self.hardware = as_used(hardware, partial(axis.true, value=min(self.range.taken)))
        self._trial = cache(self._new_trial)
        self._ceiling = self.range.top
        """Of the latest guess."""
        self._share_usable = 1.0
        """Of what the tensors alone allow, in the latest guess. Fragmentation takes the rest."""

    def run(self) -> Limits:
        recommended, _ = self._largest_on_all(Bar.SAFE, self.range.top)
        limit, target = self._largest_on_all(Bar.LIMIT, self.range.top)
        limit = max(limit, recommended)  # fitting is not monotonic
        return Limits(limit, recommended, target, recommended or limit or self._smallest(target))

    def trial(self, target: Target, value: int) -> Trial:
        self._axis.true(target.card, value)
        return self._trial(target, value, ())

    def what_sets(self, limits: Limits) -> Findings:
        beyond = self._axis.guessed(limits.target.card, limits.limit + self.range.grain(limits.limit))
        return *self.range.what_sets(limits.limit), *size_limit(Reason.SIZE_LIMIT, beyond)

    def why_none_is_safe(self, limits: Limits, needed_bytes: int, available_bytes: int) -> Finding:
        return Reason.NO_SAFE_SIZE(
            find=str(self._axis.size), value=limits.shown, needed_bytes=needed_bytes, available_bytes=available_bytes
        )

    def _holds(self, bar: Bar, target: Target, value: int) -> bool:
        return bar.is_cleared_by(self.trial(target, value))

    def _largest(self, bar: Bar, target: Target, ceiling: int) -> int:
        guess = partial(self._guess, bar, target)
        return search(self.range, guess, partial(self._verify, bar, target), ceiling)

    def _guess(self, bar: Bar, target: Target, ceiling: int) -> int:
        self._ceiling = min(ceiling, self.range.top)
        value = self.range.at_most(self._largest_by_replay(bar, target, self._ceiling))
        lower = self.range.below_all_tried()
        if value or not 0 < lower <= ceiling:
            return value
        # That none passes is not proven by a guess from far larger values.
        self.range.try_out(target.card, lower)
        return self._guess(bar, target, ceiling)

    def _verify(self, bar: Bar, target: Target, value: int) -> Stop | GoOn:
        card = target.card
        guess = self._axis.guessed(card, value)
        is_on_the_way = value == self.range.at_most(2 * value) < self._ceiling  # it is as far as one jump goes
        is_near_a_trace = value <= 2 * self._axis.known(card)[-1]
        if bar is Bar.LIMIT and is_near_a_trace and not is_on_the_way and self._axis.is_settled(card, value):
            return Stop(value)
        self.range.try_out(card, value)
        if value not in self._axis.known(card):
            return GoOn()
        if not self._holds(bar, target, value):
            return GoOn(value - 1)
        true_bytes = self._axis.true(card, value).highest_tensor_bytes()
        was_guessed_well = math.isclose(guess.highest_tensor_bytes(), true_bytes, rel_tol=PRECISION)
        return Stop(value) if was_guessed_well and not is_on_the_way else GoOn()

    def _largest_by_replay(self, bar: Bar, target: Target, ceiling: int) -> int:
        known = tuple(self._axis.known(target.card))
        cap_bytes = bar.cap_bytes(target)
        ceiling = self._where_tensors_fill(target, cap_bytes, ceiling)
        says_too_little = len(known) == 1 and self._axis.job.workload.generates  # of how a cache grows
        if not ceiling or (says_too_little and ceiling not in known):
            return ceiling
        grain = self.range.grain(ceiling)
        most = math.ceil(ceiling / grain) if ceiling == self.range.top else ceiling // grain

        def trial_at(count: int) -> Trial:
            value = min(count * grain, ceiling)
            return self._trial(target, value, () if value in known else known)

        def survives(count: int) -> bool:
            return trial_at(count).replay.survives(cap_bytes, is_long=bar is Bar.SAFE)

        # The whole test takes several replays, and mostly passes where its first one does.
        count = largest_passing(survives, round(most * self._share_usable), most, 3)
        if count:
            count = largest_passing(lambda count: bar.is_cleared_by(trial_at(count)), count, count, 2)
        self._share_usable = count / most
        return min(count * grain, ceiling)

    def _where_tensors_fill(self, target: Target, cap_bytes: int, ceiling: int) -> int:
        """No larger value can pass, and this needs no replay."""
        step = self.range.step
        start = self._axis.known(target.card)[-1] // step

        def has_room(count: int) -> bool:
            return self._axis.guessed(target.card, count * step).highest_tensor_bytes() <= cap_bytes

        return step * largest_passing(has_room, start, ceiling // step, 1 + start // 16)

    def _smallest(self, target: Target) -> int:
        try:
            self._axis.true(target.card, self.range.step)
        except BadInputError:
            return min(self.range.taken)
        return self.range.step

    def _new_trial(self, target: Target, value: int, guessed_from: tuple[int, ...]) -> Trial:
        """`guessed_from` only keeps a trial from being reused once there is a better guess."""
        return Trial(self._axis.job_at(value), self._axis.guessed(target.card, value), target)
