"""A job as its batch size varies. Nearly every allocation is linear in that."""

import math

from gpu_catalog import MIB, Card
from memplan.findings import doubts_among
from memplan.jobs.job import Job
from memplan.records.trace import Growth, Trace
from memplan.search.axis import Axis
from memplan.search.scaling import extrapolate, have_same_shape, scale_like
from memplan.tracing.traces import reach

# Batch 1 makes some copies needless, and batch norm can refuse it, so it tells little about other sizes.
FIRST_BATCH_SIZES = (2, 4)


class BatchAxis(Axis):
    def job_at(self, value: int) -> Job:
        return self.job.at_batch(value)

    def guessed(self, card: Card, value: int) -> Trace:
        """An answer that rests on this must pass `confirms_guess`."""
        sketches = self.sketches(card)
        known = self.traces.by_batch(self.job, card)
        if value in known:
            return known[value]
        telling = [trace for size, trace in known.items() if size >= FIRST_BATCH_SIZES[0]] or sketches
        nearest, *others = sorted(telling, key=lambda trace: abs(trace.batch_size - value))
        for other in others:
            if have_same_shape(other, nearest):
                return extrapolate(other, nearest, value)
        return scale_like(nearest, sketches, value)

    def sketches(self, card: Card) -> list[Trace]:
        sketch = self.job.sketch()
        return [self.traces.true(sketch.at_batch(size), card) for size in FIRST_BATCH_SIZES]

    def sizes_traced(self, card: Card) -> list[int]:
        return list(self.traces.by_batch(self.job, card))

    def is_settled(self, card: Card, value: int) -> bool:
        """Return whether this size was traced, or lies where sizes are shown to be linear."""
        guess = self.guessed(card, value)
        linear_up_to = self.traces.linear_up_to(self.job).get(reach(guess, card), 0)
        return not guess.is_scaled or FIRST_BATCH_SIZES[0] <= value <= linear_up_to

    def settled(self, card: Card, value: int) -> Trace:
        """Return a trace to rely on, making a true one only off the line."""
        if value > FIRST_BATCH_SIZES[-1] and self.is_settled(card, value):
            return self.guessed(card, value)
        return self.true(card, value)

    def confirms_guess(self, card: Card, value: int) -> bool:
        """Check the guess for this size against a true trace. If it was wrong, later guesses are better for it."""
        if self.is_settled(card, value):
            return True
        guess = self.guessed(card, value)
        trace = self.true(card, value)
        if self._is_on_the_line(card, trace):
            self.traces.linear_up_to(self.job)[reach(guess, card)] = value
        return _agree(trace, guess)

    def _is_on_the_line(self, card: Card, trace: Trace) -> bool:
        first, second = self.sketches(card)
        are_whole_traces = self.job.sketch() == self.job
        if not (are_whole_traces and have_same_shape(first, second)):
            return False
        return _agree(trace, extrapolate(first, second, trace.batch_size))


def _agree(trace: Trace, guess: Trace) -> bool:
    return (
        have_same_shape(trace, guess)
        and trace.sizes == guess.sizes
        and doubts_among(trace.findings) == doubts_among(guess.findings)
        and all(map(_grow_alike, trace.growths, guess.growths))
    )


def _grow_alike(true: Growth, guess: Growth) -> bool:
    return math.isclose(true.unseen_bytes, guess.unseen_bytes, rel_tol=0.01, abs_tol=MIB)
