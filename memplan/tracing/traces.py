"""The traces of one workload, shared between the cards and batch sizes for which they are true."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

from gpu_catalog import MIB, Card
from memplan.cache.model_cache import ModelCache, Value
from memplan.findings import doubts_among
from memplan.kernels.attention import AttentionKernels
from memplan.records.attempt import Run
from memplan.records.command import Command
from memplan.records.trace import Detail, Growth, Portability, Trace
from memplan.records.workload import Workload
from memplan.tracing.scaling import extrapolate, have_same_shape, scale_like
from memplan.tracing.tracer import trace_job

# Batch 1 makes some copies needless, and batch norm can refuse it, so it tells little about other sizes.
FIRST_BATCH_SIZES = (2, 4)
# From the second on, the batches of a step allocate alike. A few more let the allocator settle between them.
_MOST_ACCUMULATED = 4
_STEPS_OF_A_SKETCH = 3


class Traces:
    def __init__(self, workload: Workload, *, with_layers: bool = False, detailed: bool = False) -> None:
        """`detailed` also records where each allocation came from."""
        workload.check_combination()
        self.workload = workload
        self.takes_lines = False
        """Whether a size at which allocations are known to be linear goes untraced, as in a search."""
        self._detail = (Detail.LAYERS if with_layers else Detail.NONE) | (Detail.ORIGINS if detailed else Detail.NONE)
        self._traced: list[tuple[Hashable, Trace]] = []
        self._linear_up_to: dict[Hashable, int] = {}
        self._fetched: dict[tuple[Card, int], Trace] = {}
        self._short: list[tuple[Hashable, list[Trace]]] = []
        self._has_run = False
        self._on_disk = ModelCache(workload)

    def remembered(self, work_out: Callable[[], Value], *question: object) -> Value:
        """What `work_out` makes of these traces, which is kept on disk. `question` is all else that it depends on."""
        return self._on_disk.remembered(work_out, self.workload, self._detail, *question)

    def traced(self, card: Card, batch_size: int) -> Trace:
        """Run the workload at this very size, unless that was done."""
        known = self._known(card)
        if self.takes_lines and batch_size > FIRST_BATCH_SIZES[-1] and self.is_settled(card, batch_size):
            return self.guessed(card, batch_size)
        if batch_size not in known:
            fetched = self._fetched.pop((card, batch_size), None)
            trace = known[batch_size] = fetched or self._new_trace(card, batch_size)
            self._traced.append((_reach(trace, card), trace))
        return known[batch_size]

    def sizes_traced(self, card: Card) -> list[int]:
        return list(self._known(card))

    def least(self, card: Card, batch_size: int) -> Trace:
        """With whatever is bounded taken at its smallest."""
        return self._new_trace(card, batch_size, Run.LEAST)

    def guessed(self, card: Card, batch_size: int) -> Trace:
        """Extrapolate from the nearest traces. An answer that rests on this must pass `confirms_guess`."""
        sketches, known = self._sketches(card), self._known(card)
        if batch_size in known:
            return known[batch_size]
        telling = [trace for size, trace in known.items() if size >= FIRST_BATCH_SIZES[0]] or sketches
        nearest, *others = sorted(telling, key=lambda trace: abs(trace.batch_size - batch_size))
        if other := next((trace for trace in others if have_same_shape(trace, nearest)), None):
            return extrapolate(other, nearest, batch_size)
        return scale_like(nearest, sketches, batch_size)

    def sketch(self, card: Card) -> Trace:
        return self._sketches(card)[0]

    def _sketches(self, card: Card) -> list[Trace]:
        """The first sizes serve only to guess from, so a program is not followed to its end for them."""
        command = self.workload.command
        if command is None or command.steps:
            return [self.traced(card, size) for size in FIRST_BATCH_SIZES]
        if not (short := [pair for scope, pair in self._short if scope == _reach(pair[0], card)]):
            short = [[self._new_trace(card, size, steps=_STEPS_OF_A_SKETCH) for size in FIRST_BATCH_SIZES]]
            self._short.append((_reach(short[0][0], card), short[0]))
        return short[0]

    def confirms_guess(self, card: Card, batch_size: int) -> bool:
        """Check the guess for this size against a real trace. If it was wrong, later guesses are better for it."""
        if self.is_settled(card, batch_size):
            return True
        guess = self.guessed(card, batch_size)
        trace, (first, second) = self.traced(card, batch_size), self._sketches(card)
        if not self._short and have_same_shape(first, second) and _agree(trace, extrapolate(first, second, batch_size)):
            self._linear_up_to[_reach(guess, card)] = batch_size
        return _agree(trace, guess)

    def is_settled(self, card: Card, batch_size: int) -> bool:
        """Whether this size was traced, or lies where sizes are known to be linear."""
        scope = _reach(self.guessed(card, batch_size), card)
        return FIRST_BATCH_SIZES[0] <= batch_size <= self._linear_up_to.get(scope, 0) or batch_size in self._known(card)

    def fetch(self, card: Card, batch_size: int) -> None:
        """Have a trace ready for `traced`. No guess changes until then, so another thread may go on making them."""
        self._fetched[card, batch_size] = self._new_trace(card, batch_size)

    def _new_trace(self, card: Card, batch_size: int, run: Run = Run.FIRST, steps: int | None = None) -> Trace:
        workload = replace(self.workload, accumulate=min(self.workload.accumulate, _MOST_ACCUMULATED))
        if workload.command:
            return self._run_program(
                replace(workload.command, steps=steps or workload.command.steps), card, batch_size, run
            )
        key = replace(workload, alloc_conf=None), batch_size, self._detail, run
        for portability in Portability:
            if trace := self._on_disk.find(*key, _scope(portability, card)):
                return trace
        trace = trace_job(workload, batch_size, card, self._detail, run)
        self._on_disk.keep(trace, *key, _scope(trace.portability, card))
        return trace

    def _run_program(self, command: Command, card: Card, batch_size: int, run: Run) -> Trace:
        if self._has_run:  # only the first run prints
            command = replace(command, output="hidden")
        self._has_run = True
        return trace_job(Workload(command), batch_size, card, self._detail, run)

    def _known(self, card: Card) -> dict[int, Trace]:
        return {trace.batch_size: trace for scope, trace in self._traced if scope == _reach(trace, card)}


def _agree(trace: Trace, guess: Trace) -> bool:
    is_alike = (
        have_same_shape(trace, guess)
        and trace.sizes == guess.sizes
        and doubts_among(trace.findings) == doubts_among(guess.findings)
    )
    return is_alike and all(map(_grow_alike, trace.growths, guess.growths))


def _grow_alike(true: Growth, guess: Growth) -> bool:
    return math.isclose(true.unseen_bytes, guess.unseen_bytes, rel_tol=0.01, abs_tol=MIB)


def _reach(trace: Trace, card: Card) -> Hashable:
    """Equal for two cards if this very trace, made on one, is true for the other."""
    scope = _scope(trace.portability, card)
    return trace.alike_attention if scope in trace.alike_attention else scope


def _scope(portability: Portability, card: Card) -> Hashable:
    """Equal for two cards if such a trace of one is true for the other."""
    if portability is Portability.ANY_CARD:
        return None
    if portability is Portability.SAME_ATTENTION:
        return AttentionKernels.of(card.architecture)
    return card.architecture if portability is Portability.SAME_ARCHITECTURE else card
