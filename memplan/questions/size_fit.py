"""At one batch size, what is the largest length, image or other size that fits, and which is safe?"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, partial

from memplan.cards.targets import NO_CARD_NAMED, Hardware, Target
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Reason
from memplan.measuring.prober import Prober
from memplan.questions.confirmation import confirm_fit
from memplan.questions.run import batch_size_for
from memplan.records.counts import checked_count
from memplan.records.results import Fit, Grounds, Probe, Standing
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.search.bisection import largest_on_all, largest_passing
from memplan.search.size_range import SizeRange
from memplan.tracing.size_traces import SizeTraces
from memplan.tracing.traces import Traces
from memplan.verdict.ends import without_unearned_failure
from memplan.verdict.judge import judged
from memplan.verdict.trial import (
    Test,
    adapted,
    card_fields,
    doubts_about,
    grounds_of,
    is_safe,
    is_within_limit,
    least_cap_bytes,
    replay_on,
    size_limit,
    standing_of,
)

# An answer is within one part in this many, since a finer one would be lost in the noise of fragmentation.
_PARTS = 128


def sizes_to_search(
    workload: Workload, find: str | None, batch_size: int | None, *, detailed: bool = False
) -> SizeTraces | None:
    """None if it is the batch size that is to be searched."""
    if find in (None, "batch", "batch-size"):
        if batch_size is not None:
            raise BadInputError("`fit` searches the batch size. To fix that and search another size, add --find.")
        return None
    if batch_size is None and not workload.command:
        batch_size = 1
    return SizeTraces(workload, str(find), batch_size_for(workload, batch_size), detailed=detailed)


def fit_size_on(hardware: Hardware | None, traces: SizeTraces, multiple_of: int, prober: Prober | None = None) -> Fit:
    if hardware is None:
        raise BadInputError(NO_CARD_NAMED)
    multiple_of = checked_count("--multiple-of", multiple_of)

    def answer() -> Fit:
        search = _SizeSearch(traces, hardware, multiple_of)
        target, found = search.predict()
        return search.described(search.confirmed(found, target, prober) if prober else found, target)

    try:
        question = traces.axis.value, traces.batch_size, hardware, multiple_of
        return answer() if prober else Traces(traces.workload).remembered(answer, *question)
    except CouldNotTellError as error:
        unknown = Fit(workload=traces.workload, verdict=None, **card_fields(hardware, hardware.targets[0]))
        return judged(unknown, Grounds(error.findings), find=str(traces.axis), max_value=0, value=0)


class _SizeSearch:
    def __init__(self, traces: SizeTraces, hardware: Hardware, multiple_of: int) -> None:
        self._traces, self._range = traces, SizeRange(traces, hardware.targets[0].card, multiple_of)
        self._hardware = adapted(hardware, traces.at(min(self._range.taken)), traces.batch_size)
        self._replay = cache(self._new_replay)
        self._share_usable = 1.0
        """Of what the tensors alone allow, in the latest search. Fragmentation takes the rest."""

    def predict(self) -> tuple[Target, Fit]:
        recommended, _ = self._largest_on_all(is_safe)
        limit, target = self._largest_on_all(is_within_limit)
        limit = max(limit, recommended)  # fitting is not monotonic
        shown = recommended or limit or self._smallest(target)
        replays = {each: self._true_replay(each, shown) for each in self._hardware.targets}
        replay, workload = replays[target], self._traces.workload_at(shown)
        standing = Standing.SAFE if recommended else min(standing_of(replay, target), Standing.SURVIVES)
        grounds = grounds_of(replay, target, workload, standing).adding(*self._hardware.findings)
        found = Fit(workload=workload, verdict=None, find=str(self._traces.axis), **card_fields(self._hardware, target))
        found = replace(found, sample=str(replay.trace.sample or ""))
        if limit and (doubts := [d for t, each in replays.items() for d in doubts_about(each.trace, workload, t)]):
            return target, judged(found, grounds.adding(*doubts), max_value=0, value=0)
        if recommended:
            beyond = self._traces.guessed(target.card, limit + self._grain(limit))
            deciding = [*self._range.what_decides(limit), *filter(None, [size_limit(Reason.SIZE_LIMIT, beyond)])]
            return target, judged(found, grounds.adding(*deciding), max_value=limit, value=recommended)
        grounds = without_unearned_failure(grounds, replay, target, self._traces.at(shown))
        needed_bytes = least_cap_bytes(replay, target) + target.overhead_bytes
        grounds = grounds.adding(
            Reason.NO_SAFE_SIZE(
                find=found.find, value=shown, needed_bytes=needed_bytes, available_bytes=target.available_bytes
            )
        )
        return target, judged(found, grounds, max_value=limit, value=0, needed_bytes=needed_bytes)

    def confirmed(self, found: Fit, target: Target, prober: Prober) -> Fit:
        """Probes search as they do for a batch, in units that are coarse enough to need few of them."""
        top = self._range.top
        grain = self._grain(found.recommendation)

        def value_of(units: int) -> int:
            return min(units * grain, top)

        limit, recommended = (
            value // grain + (value == top and top % grain > 0) for value in (found.limit, found.recommendation)
        )
        in_units = replace(found, max_batch_size=limit, predicted_max_batch_size=limit, batch_size=recommended)
        options = {field.name: getattr(prober, field.name) for field in fields(prober)}
        stand_in = _SizeProber(**options, plain=prober, traces=self._traces, value_of=value_of)
        probed = confirm_fit(in_units, target, 1, replace(stand_in, largest=-(-top // grain)))
        measured = probed.measured_max_batch_size
        return replace(
            probed,
            max_value=value_of(probed.max_batch_size),
            value=value_of(probed.batch_size),
            measured_max_value=measured and value_of(measured),
            measured_max_batch_size=None,
        )

    def described(self, found: Fit, target: Target) -> Fit:
        """The fields on the batch say whether that fits at all, and the others are for the recommended value."""
        runs, safe = (self._traces.batch_size * bool(value) for value in (found.max_value, found.value))
        found = replace(found, max_batch_size=runs, predicted_max_batch_size=runs, batch_size=safe)
        if not found.value:
            return found
        replay = self._true_replay(target, found.value)
        outcome = replay.run(target.cap_bytes)
        return replace(
            found,
            workload=self._traces.workload_at(found.value),
            sample=str(replay.trace.sample or ""),
            peak_allocated_bytes=outcome.peak_allocated_bytes,
            peak_reserved_bytes=outcome.peak_reserved_bytes,
        )

    def _largest_on_all(self, test: Test) -> tuple[int, Target]:
        def holds(target: Target, value: int) -> bool:
            return test(self._true_replay(target, value), target)

        return largest_on_all(self._hardware.targets, partial(self._largest, test), holds, self._range.top)

    def _largest(self, test: Test, target: Target, ceiling: int) -> int:
        """A recommendation is always traced. Each trace makes the next guess better."""
        card, traces = target.card, self._traces
        while True:
            value = self._range.towards(self._largest_guessed(test, target, min(ceiling, self._range.top)))
            if not value:  # which a guess from far larger values does not prove
                if not (lower := self._range.below_all_tried()) or lower > ceiling:
                    return 0
                self._range.try_out(card, lower)
                continue
            known, guess = traces.known(card), traces.guessed(card, value)
            is_open = value == self._range.towards(2 * value) < min(ceiling, self._range.top)
            if test is is_within_limit and traces.is_settled(card, value) and not is_open and value <= 2 * known[-1]:
                return value
            self._range.try_out(card, value)
            if value not in traces.known(card):
                continue
            is_close = math.isclose(
                *(t.highest_tensor_bytes() for t in (guess, traces.traced(card, value))), rel_tol=1 / _PARTS
            )
            if not test(self._true_replay(target, value), target):
                ceiling = value - 1
            elif is_close and not is_open:
                return value

    def _largest_guessed(self, test: Test, target: Target, ceiling: int) -> int:
        cap_bytes, step = target.safe_cap_bytes if test is is_safe else target.cap_bytes, self._range.step
        known = tuple(self._traces.known(target.card))

        def has_room(count: int) -> bool:
            return self._traces.guessed(target.card, count * step).highest_tensor_bytes() <= cap_bytes

        # Where the tensors alone fill the cap is quick to find, and no larger value can pass.
        ceiling = step * largest_passing(has_room, known[-1] // step, ceiling // step, 1 + known[-1] // step // 16)
        if not ceiling or (len(known) == 1 and self._traces.workload.generates and ceiling not in known):
            return ceiling  # one trace says too little of a cache for replays to be worth their time
        grain = self._grain(ceiling)
        most = -(-ceiling // grain) if ceiling == self._range.top else ceiling // grain

        def replay_at(count: int) -> Replay:
            value = min(count * grain, ceiling)
            return self._replay(target, value, () if value in known else known)

        def survives(count: int) -> bool:
            return replay_at(count).survives(cap_bytes, is_long=test is is_safe)

        # The whole test takes several replays, and mostly passes where its first one does.
        count = largest_passing(survives, round(most * self._share_usable), most, 3)
        count = count and largest_passing(lambda count: test(replay_at(count), target), count, count, 2)
        self._share_usable = count / most
        return min(count * grain, ceiling)

    def _grain(self, value: int) -> int:
        return self._range.step << max(0, (value // self._range.step // _PARTS).bit_length() - 1)

    def _smallest(self, target: Target) -> int:
        """Of those that the job takes."""
        try:
            self._traces.traced(target.card, self._range.step)
        except BadInputError:
            return min(self._range.taken)
        return self._range.step

    def _true_replay(self, target: Target, value: int) -> Replay:
        self._traces.traced(target.card, value)
        return self._replay(target, value, ())

    def _new_replay(self, target: Target, value: int, guessed_from: tuple[int, ...]) -> Replay:
        return replay_on(target, self._traces.guessed(target.card, value), self._traces.workload)


@dataclass(frozen=True, kw_only=True)
class _SizeProber(Prober):
    plain: Prober
    traces: SizeTraces
    value_of: Callable[[int], int]

    def run(self, target: Target, batch_size: int) -> Probe:
        """What it is given as a batch size is a number of units."""
        value = self.value_of(batch_size)
        prober = replace(self.plain, workload=self.traces.workload_at(value))
        return replace(prober.run(target, self.traces.batch_size), value=value)
