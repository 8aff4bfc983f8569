"""What is the largest batch that fits, and which is safe?"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from gpu_catalog import Card, format_bytes
from memplan.cards.targets import NO_CARD_NAMED, Hardware, Size, Target, resolve_hardware
from memplan.child.threads import run_all
from memplan.errors import BadInputError, CouldNotTellError
from memplan.measuring.prober import DEFAULT_TIMEOUT_S, OnProgress, Prober
from memplan.planning import replays
from memplan.planning.assumptions import assumptions
from memplan.planning.confirmation import confirm_fit
from memplan.planning.search import largest_passing
from memplan.records.command import PLACEHOLDER
from memplan.records.counts import LARGEST_COUNT, checked_count
from memplan.records.results import Fit, Verdict
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import FIRST_BATCH_SIZES, Traces

Test = Callable[[Replay, Target], bool]


def fit(
    workload: Workload,
    gpu: str | Card | None = None,
    *,
    gpu_mem: str | float | None = None,
    allocator_cap: Size | None = None,
    reserve: Size = 0,
    margin: float | None = None,
    multiple_of: int = 1,
    probe: bool | None = False,
    probe_timeout: float = DEFAULT_TIMEOUT_S,
    on_progress: OnProgress | None = None,
) -> Fit:
    """Find the limit on a card, and recommend a batch size that is safe for a long run.

    With neither `gpu` nor `gpu_mem` the card is the local one.
    `probe=True` confirms the answer on the local GPU, and `probe=None` does so if there is one.
    Raises BadInputError for a question that makes no sense, or a model that fails.
    """
    hardware = resolve_hardware(workload, gpu, gpu_mem, allocator_cap, reserve, margin)
    prober = Prober.if_wanted(probe, workload, probe_timeout, on_progress)
    return fit_on(hardware, Traces(workload), multiple_of, prober)


def fit_on(hardware: Hardware | None, traces: Traces, multiple_of: int, prober: Prober | None) -> Fit:
    """`fit`, for callers that ask about several cards and share the traces between them."""
    if hardware is None:
        raise BadInputError(NO_CARD_NAMED)
    multiple_of = checked_count("--multiple-of", multiple_of)
    _check_program(traces.workload, prober)
    search = _Search(traces, hardware)
    try:
        predict = partial(search.predict, multiple_of)  # after a probe, `with_peaks` needs the traces that it takes
        target, found = predict() if prober else traces.remembered(predict, "fit", hardware, multiple_of)
    except CouldNotTellError as error:
        target = hardware.targets[0]
        card = replays.card_fields(hardware, target)
        found = Fit(workload=traces.workload, verdict=Verdict.UNKNOWN, reason=str(error), **card)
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


class _Search:
    def __init__(self, traces: Traces, hardware: Hardware) -> None:
        self._traces, self._hardware, self._workload = traces, hardware, traces.workload
        self._smallest_batch = 1
        self._replay, self._passes = cache(self._new_replay), cache(self._try)

    def predict(self, multiple_of: int) -> tuple[Target, Fit]:
        self._hardware = replays.adapted(self._hardware, self._traces, FIRST_BATCH_SIZES[0])
        if self._workload.command is None:  # a program is stopped on Ctrl-C only by the thread that waits for it
            self._work_ahead(self._hardware.targets[0], multiple_of)
        limit, target = self._largest_on_all(replays.is_within_limit, LARGEST_COUNT, 1)
        if limit == LARGEST_COUNT and self._workload.command:
            raise CouldNotTellError(
                f"Its memory stops growing with {PLACEHOLDER}. Has it enough samples for a large batch?"
            )
        recommended, wariest = self._largest_on_all(replays.is_safe, limit, multiple_of)
        notes = list(self._hardware.notes)
        if recommended and wariest is not target:
            notes.append(f"{wariest.card.id}, with its margin of {wariest.margin:.1%}, decides the recommendation.")
        if not recommended and multiple_of > 1:
            recommended, _ = self._largest_on_all(replays.is_safe, limit, 1)
            notes += [f"No multiple of {multiple_of} is safe, so the recommendation is not one."] * bool(recommended)
        trace = self._replay(target, recommended or limit or self._smallest_batch).trace
        found = Fit(
            workload=self._workload,
            sample=trace.sample,
            verdict=Verdict.FITS,
            max_batch_size=limit,
            predicted_max_batch_size=limit,
            batch_size=recommended,
            reason=replays.size_limit_reason(self._replay(target, limit + 1).trace) if limit else "",
            assumptions=(*notes, *assumptions(trace, target, self._workload)),
            **replays.card_fields(self._hardware, target),
        )
        if limit and (doubt := replays.reason_for_doubt(trace, self._workload, target)):
            return target, replace(found, verdict=Verdict.UNKNOWN, reason=doubt, max_batch_size=0, batch_size=0)
        return target, self.with_peaks(found, target) if recommended else self._with_shortfall(found, target)

    def with_peaks(self, found: Fit, target: Target) -> Fit:
        outcome = self._replay(target, found.batch_size).run(target.cap_bytes)
        peaks = outcome.peak_allocated_bytes, outcome.peak_reserved_bytes
        return replace(found, peak_allocated_bytes=peaks[0], peak_reserved_bytes=peaks[1])

    def _with_shortfall(self, found: Fit, target: Target) -> Fit:
        smallest = self._smallest_batch
        replay = self._replay(target, smallest)
        needed_bytes = replays.least_cap_bytes(replay, target) + target.overhead_bytes
        figures = f"it needs {format_bytes(needed_bytes)} of the {format_bytes(target.available_bytes)} available"
        if (leak := replays.leak_in(replay, target)) and leak.verdict is not Verdict.FITS:
            verdict, reason = leak.verdict, leak.sentence
        elif found.max_batch_size:
            verdict, reason = Verdict.TIGHT, f"Even batch {smallest} is inside the safety margin: {figures}."
        elif replay.survives(target.cap_bytes):
            verdict, reason = Verdict.UNKNOWN, replays.size_limit_reason(replay.trace)
        else:
            verdict, reason = Verdict.OOM, f"Not even batch {smallest} fits: {figures}."
        return replace(found, verdict=verdict, reason=reason, needed_bytes=needed_bytes)

    def _largest_on_all(self, test: Test, ceiling: int, multiple_of: int) -> tuple[int, Target]:
        """The largest multiple that passes on every card, and the card that decides."""
        targets = self._hardware.targets
        batch_size, deciding = self._largest(test, targets[0], ceiling, multiple_of), targets[0]
        # Fitting is not monotonic, so every card has its say again whenever one of them lowers the answer.
        while batch_size:
            failing = next((t for t in targets if t is not deciding and not self._holds(test, t, batch_size)), None)
            if failing is None:
                break
            batch_size, deciding = self._largest(test, failing, batch_size - 1, multiple_of), failing
        return batch_size, deciding

    def _work_ahead(self, target: Target, multiple_of: int) -> None:
        """While the limit is traced to check the guesses, try the safe batches on them. They nearly always hold."""
        limit = self._largest_guessed(replays.is_within_limit, target, LARGEST_COUNT, 1)
        if limit >= FIRST_BATCH_SIZES[0] and not self._traces.is_settled(target.card, limit):
            search = partial(self._largest_guessed, replays.is_safe, target, limit, multiple_of)
            run_all([partial(self._traces.fetch, target.card, limit), search], lanes=2)

    def _largest(self, test: Test, target: Target, ceiling: int, multiple_of: int) -> int:
        while True:
            batch_size = self._largest_guessed(test, target, ceiling, multiple_of)
            if not batch_size or self._is_true_trace(target, batch_size):
                return batch_size

    def _largest_guessed(self, test: Test, target: Target, ceiling: int, multiple_of: int) -> int:
        def passes(count: int) -> bool:
            return self._passes(test, target, count * multiple_of)

        guess = self._first_guess(target, target.safe_cap_bytes if test is replays.is_safe else target.cap_bytes)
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
        return replays.replay_on(target, self._traces.guessed(target.card, batch_size), self._workload)
