"""What is the largest batch that fits, and which is safe?"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache, partial

from memplan.cards.targets import NO_CARD_NAMED, Hardware, Target
from memplan.child.threads import run_all
from memplan.errors import BadInputError, CouldNotTellError
from memplan.findings import Doubt, Finding, Note, Obstacle, Reason
from memplan.measuring.prober import Prober
from memplan.questions.confirmation import confirm_fit
from memplan.records.command import PLACEHOLDER
from memplan.records.counts import LARGEST_COUNT, checked_count
from memplan.records.results import Fit, Grounds, Standing
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.search.bisection import largest_on_all, largest_passing
from memplan.tracing.traces import FIRST_BATCH_SIZES, Traces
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

_SHARES_JUST_BELOW = (0.99, 0.975, 0.96, 0.94)
_FEW_SAMPLES = 16
_NEAR_A_RECOMMENDATION, _NEAR_A_LIMIT = 0.98, 0.85


def fit_on(hardware: Hardware | None, traces: Traces, multiple_of: int, prober: Prober | None = None) -> Fit:
    """Callers that ask about several cards share the traces between them."""
    if hardware is None:
        raise BadInputError(NO_CARD_NAMED)
    multiple_of = checked_count("--multiple-of", multiple_of)
    _check_program(traces.workload, prober)
    search = (_ProgramSearch if traces.workload.command else _ModelSearch)(traces, hardware)
    try:
        predict = partial(search.predict, multiple_of)  # after a probe, `with_peaks` needs the traces that it takes
        target, found = predict() if prober else traces.remembered(predict, "fit", hardware, multiple_of)
    except CouldNotTellError as error:
        target = hardware.targets[0]
        card = card_fields(hardware, target)
        found = judged(Fit(workload=traces.workload, verdict=None, **card), Grounds(error.findings))
    if prober is None:
        return found
    confirmed = confirm_fit(found, target, multiple_of, prober)
    if found.batch_size and confirmed.batch_size not in (0, found.batch_size):
        return search.with_peaks(confirmed, target)
    return confirmed


def _check_program(workload: Workload, prober: Prober | None) -> None:
    if workload.command and not workload.command.takes_batch:
        raise BadInputError(f"Put {PLACEHOLDER} where the batch size goes, as in: python train.py -b {PLACEHOLDER}")
    if workload.command and workload.command.black_box and prober is None:
        raise BadInputError("--black-box runs the program for real, so it needs --probe.")


class _BatchSearch(ABC):
    """Searches on guessed traces, and then has the answer vouched for by as few true ones as the kind of job allows."""

    def __init__(self, traces: Traces, hardware: Hardware) -> None:
        self._traces, self._hardware, self._workload = traces, hardware, traces.workload
        self._smallest_batch = 1
        self._replay, self._passes = cache(self._new_replay), cache(self._try)

    def predict(self, multiple_of: int, traced_size: int | None = None) -> tuple[Target, Fit]:
        self._hardware = adapted(self._hardware, self._traces, traced_size)
        self._begin(multiple_of)
        limit, target = self._largest_on_all(is_within_limit, LARGEST_COUNT, 1)
        if limit == LARGEST_COUNT and self._workload.command:
            raise CouldNotTellError(Obstacle.BATCH_HAS_NO_EFFECT())
        if limit and not traced_size and self._replay(target, limit).trace.usage != target.usage:
            return self.predict(multiple_of, max(limit, self._smallest_batch))  # late in its run, it asks more of CUDA
        recommended, wariest = self._largest_on_all(is_safe, limit, multiple_of)
        notes = list(self._hardware.findings)
        if recommended and wariest is not target:
            notes.append(Note.WARIEST_CARD(card=wariest.card.id, margin=wariest.margin))
        if not recommended and multiple_of > 1:
            recommended, _ = self._largest_on_all(is_safe, limit, 1)
            notes += [Note.NO_SAFE_MULTIPLE(multiple=multiple_of)] * bool(recommended)
        return target, self._answer(target, limit, recommended, notes)

    def _answer(self, target: Target, limit: int, recommended: int, notes: list[Finding]) -> Fit:
        shown, workload = recommended or self._smallest_batch, self._workload
        replay = self._replay(target, shown)
        standing = (
            Standing.SAFE
            if recommended
            else Standing.SURVIVES
            if limit
            else min(standing_of(replay, target), Standing.SURVIVES)
        )
        grounds = grounds_of(replay, target, workload, standing).adding(*notes)
        found = Fit(
            workload=workload,
            sample=str(replay.trace.sample or ""),
            verdict=None,
            **card_fields(self._hardware, target),
        )
        found = replace(found, predicted_max_batch_size=limit)
        doubts = [d for t in self._hardware.targets for d in doubts_about(self._replay(t, shown).trace, workload, t)]
        if limit and doubts:
            return judged(found, grounds.adding(*doubts))
        if recommended:
            stopper = size_limit(Reason.SIZE_LIMIT, self._replay(target, limit + 1).trace)
            grounds = grounds.adding(stopper) if stopper else grounds
            return self.with_peaks(judged(found, grounds, max_batch_size=limit, batch_size=recommended), target)
        grounds = without_unearned_failure(grounds, replay, target, self._traces)
        needed_bytes = least_cap_bytes(replay, target) + target.overhead_bytes
        if not grounds.find(Reason.LEAK, Doubt.LEAK, Doubt.SIZE_LIMIT) and grounds.replayed is standing:
            kind = Reason.SMALLEST_IS_TIGHT if limit else Reason.SMALLEST_FAILS
            grounds = grounds.adding(
                kind(batch_size=shown, needed_bytes=needed_bytes, available_bytes=target.available_bytes)
            )
        return judged(found, grounds, max_batch_size=limit, needed_bytes=needed_bytes)

    def with_peaks(self, found: Fit, target: Target) -> Fit:
        outcome = self._replay(target, found.batch_size).run(target.cap_bytes)
        peaks = outcome.peak_allocated_bytes, outcome.peak_reserved_bytes
        return replace(found, peak_allocated_bytes=peaks[0], peak_reserved_bytes=peaks[1])

    def _largest_on_all(self, test: Test, ceiling: int, multiple_of: int) -> tuple[int, Target]:
        """The largest multiple that passes on every card, and the card that decides."""
        largest = partial(self._largest, test, multiple_of=multiple_of)
        return largest_on_all(self._hardware.targets, largest, partial(self._holds, test), ceiling)

    @abstractmethod
    def _begin(self, multiple_of: int) -> None:
        """Does first whatever makes the rest cheaper."""

    @abstractmethod
    def _vouched_for(self, test: Test, target: Target, guess: int, multiple_of: int) -> int | None:
        """The answer, or None if a true trace has changed the guesses."""

    def _largest(self, test: Test, target: Target, ceiling: int, multiple_of: int) -> int:
        while True:
            guess = self._largest_guessed(test, target, ceiling, multiple_of)
            if not guess:
                return 0
            if failing := self._failing_just_below(target, guess):
                ceiling = failing - 1
            elif answer := self._vouched_for(test, target, guess, multiple_of):
                return answer

    def _failing_just_below(self, target: Target, batch_size: int) -> int:
        """In inference a lucky size can survive among many that do not, and a last, smaller batch would then fail."""
        shares = () if self._workload.is_training or self._workload.generates else _SHARES_JUST_BELOW
        sizes = [size for share in shares if (size := int(share * batch_size)) >= FIRST_BATCH_SIZES[0]]
        failing = [size for size in sizes if not self._passes(is_within_limit, target, size)]
        return min(failing) if 2 * len(failing) >= len(sizes) > 0 else 0

    def _largest_guessed(self, test: Test, target: Target, ceiling: int, multiple_of: int) -> int:
        def passes(count: int) -> bool:
            return self._passes(test, target, count * multiple_of)

        guess = self._first_guess(target, target.safe_cap_bytes if test is is_safe else target.cap_bytes)
        first_step = 1 + guess // multiple_of // 128
        return multiple_of * largest_passing(passes, guess // multiple_of, ceiling // multiple_of, first_step)

    def _holds(self, test: Test, target: Target, batch_size: int) -> bool:
        self._is_true_trace(target, batch_size)
        return self._passes(test, target, batch_size)

    def _try(self, test: Test, target: Target, batch_size: int) -> bool:
        if batch_size == 1 and self._smallest_batch == 1:
            try:
                self._traces.traced(target.card, 1)
            except BadInputError:  # batch norm over one value a channel, say
                self._smallest_batch = 2
        return test(self._replay(target, max(batch_size, self._smallest_batch)), target)

    def _is_true_trace(self, target: Target, batch_size: int) -> bool:
        is_true = self._traces.confirms_guess(target.card, max(batch_size, self._smallest_batch))
        if not is_true:
            self._replay.cache_clear()
            self._passes.cache_clear()
        return is_true

    def _first_guess(self, target: Target, cap_bytes: int) -> int:
        """Where the tensors alone would nearly fill the cap, by the secant method."""
        low, high = 2, 4
        for _ in range(4):
            low_bytes, high_bytes = (self._replay(target, batch_size).least_bytes for batch_size in (low, high))
            slope = (high_bytes - low_bytes) / (high - low)
            guess = high + int((0.98 * cap_bytes - high_bytes) / slope) if slope > 0 else 64 * high
            low, high = high, min(max(guess, 2), LARGEST_COUNT)
            if abs(high - low) <= high // 100:
                break
        return high

    def _new_replay(self, target: Target, batch_size: int) -> Replay:
        return replay_on(target, self._traces.guessed(target.card, batch_size), self._workload)


class _ModelSearch(_BatchSearch):
    """A trace takes a second, so every answer gets one."""

    def _begin(self, multiple_of: int) -> None:
        """While the limit is traced to check the guesses, try the safe batches on them. They nearly always hold."""
        target = self._hardware.targets[0]
        limit = self._largest_guessed(is_within_limit, target, LARGEST_COUNT, 1)
        if limit >= FIRST_BATCH_SIZES[0] and not self._traces.is_settled(target.card, limit):
            search = partial(self._largest_guessed, is_safe, target, limit, multiple_of)
            run_all([partial(self._traces.fetch, target.card, limit), search], threads=2)

    def _vouched_for(self, test: Test, target: Target, guess: int, multiple_of: int) -> int | None:
        if not self._is_true_trace(target, guess):
            return None
        # Where one sample more is much, and only fragmentation is in its way, its failure is checked too.
        is_close = guess < _FEW_SAMPLES and self._replay(target, guess + 1).least_bytes <= target.cap_bytes
        return guess if test is is_safe or not is_close or self._is_true_trace(target, guess + 1) else None


class _ProgramSearch(_BatchSearch):
    """A trace is a whole run, so one that was made at a slightly lower size will do."""

    def _begin(self, multiple_of: int) -> None:
        """The run at the recommended size then vouches for the limit too."""
        self._largest_on_all(is_safe, LARGEST_COUNT, multiple_of)

    def _vouched_for(self, test: Test, target: Target, guess: int, multiple_of: int) -> int | None:
        lowest = guess * (_NEAR_A_RECOMMENDATION if test is is_safe else _NEAR_A_LIMIT)
        ran = [size for size in self._traces.sizes_traced(target.card) if lowest <= size <= guess]
        if passed := [size for size in ran if not size % multiple_of and self._passes(test, target, size)]:
            return max(passed) if test is is_safe else guess
        return guess if self._is_true_trace(target, guess) else None
