"""Writes out the steps of a generation that a trace leapt over, because fragmentation builds up token by token."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from gpu_catalog import MIB
from memplan.records.trace import Leap, Trace

_MOST_EVENTS, _FEWEST_STEPS = 200_000, 16


def with_leaps_filled(trace: Trace) -> Trace:
    if not trace.leaps:
        return trace
    parts = [list(trace.warm_up), list(trace.steady_step), list(trace.ending)]
    filler = _Filler(trace)
    for leap in trace.leaps:
        for events in (part for part in parts if all(mark in part for mark in leap.marks)):
            filler.fill(events, leap)
    return replace(
        trace,
        warm_up=parts[0],
        steady_step=parts[1],
        ending=parts[2],
        sizes=filler.sizes,
        roles=[trace.roles[model] for model in filler.models],
        origins=tuple(trace.origins[model] for model in filler.models) if trace.origins else (),
        placements={n: trace.placements[model] for n, model in enumerate(filler.models) if model in trace.placements},
        leaps=(),
    )


class _Filler:
    def __init__(self, trace: Trace) -> None:
        self.sizes: list[Any] = list(trace.sizes)
        self.models = list(range(len(self.sizes)))
        """For each allocation, the traced one that it is a copy of."""
        self._most_events = _MOST_EVENTS // len(trace.leaps)

    def fill(self, events: list[int], leap: Leap) -> None:
        """The last step is the pattern, and sizes go in a line from the step before the leap to the one after."""
        bounds = [events.index(mark) for mark in leap.marks]
        before, skipped, after, last = (events[start:stop] for start, stop in pairwise(bounds))
        first, final, model = (self._made_in(step) for step in (before, after, last))
        if len(final) != len(model):
            return
        starts = first if len(first) == len(final) else final
        pattern = self._pattern(last, model, final, starts)
        gone = {~event for event in skipped + after if event < 0}
        held = {place: number for place, number in enumerate(first) if number in gone and starts is first}
        steps: list[int] = []
        for position in _positions(leap.steps + 1, self._most_events // max(1, len(pattern))):
            share, made = position / (leap.steps + 1), {}
            for place, is_free, is_inherited in pattern:
                if not is_free:
                    made[place] = final[place] if share == 1 else self._between(starts[place], final[place], share)
                    steps.append(made[place])
                elif (number := (held if is_inherited else made).pop(place, None)) is not None:
                    steps.append(~number)
            held = made
        events[bounds[1] : bounds[3]] = steps + _what_is_owed(steps, skipped + after)

    def _made_in(self, step: list[int]) -> list[int]:
        return [event for event in step if event >= 0 and self.sizes[event]]

    def _pattern(
        self, step: list[int], made: list[int], inherited: list[int], starts: list[int]
    ) -> list[tuple[int, bool, bool]]:
        """Small temporaries of a constant size are left out: they have long had all the segments that they need."""
        places = {number: place for numbers in (made, inherited) for place, number in enumerate(numbers)}
        old, freed = set(inherited), {~event for event in step if event < 0}
        pattern = []
        for event in step:
            if (place := places.get(number := max(event, ~event))) is not None:
                size = self.sizes[made[place]]
                is_small = isinstance(size, int) and size <= MIB and size == self.sizes[starts[place]]
                if not (is_small and made[place] in freed):
                    pattern.append((place, event < 0, number in old))
        return pattern

    def _between(self, start: int, end: int, share: float) -> int:
        low, high = self.sizes[start], self.sizes[end]
        self.sizes.append(round(low + (high - low) * share) if type(low) is type(high) is int else high)
        self.models.append(end)
        return len(self.sizes) - 1


def _positions(steps: int, affordable: int) -> list[int]:
    """Of a generation too long to replay, the end is kept whole, since memory is fullest there."""
    half = max(affordable, _FEWEST_STEPS) // 2
    if steps <= 2 * half:
        return list(range(1, steps + 1))
    return [*(1 + index * (steps - half) // half for index in range(half)), *range(steps - half + 1, steps + 1)]


def _what_is_owed(written: list[int], traced: list[int]) -> list[int]:
    """The events after which the same is alive as after the traced ones."""
    wanted, done = _net(traced), _net(written)
    owed = [~event for event in done if event not in wanted] + [event for event in wanted if event not in done]
    return sorted(owed, key=lambda event: event >= 0)


def _net(events: list[int]) -> dict[int, None]:
    present = set(events)
    return dict.fromkeys(event for event in events if ~event not in present)
