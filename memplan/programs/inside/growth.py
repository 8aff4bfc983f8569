"""Finds memory that each turn of a loop leaves behind, which a shortened loop would hide."""

from collections import Counter
from itertools import accumulate

from memplan.allocator import block_size
from memplan.programs.inside.pacing import LoopRecord
from memplan.records.trace import Growth
from memplan.virtual.recorder import Recorder

# A tensor that is appended to grows while the number of tensors stays the same.
_APPENDING = ("aten.cat.default", "aten.stack.default")


def find_growths(recorder: Recorder, loops: list[LoopRecord]) -> tuple[Growth, ...]:
    """One for each line that keeps tensors."""
    found: dict[str, tuple[Growth, LoopRecord]] = {}
    alive_bytes: list[int] = []
    repeated = [loop for loop in loops if len(loop.marks) >= 3]
    for loop in sorted(repeated, key=lambda loop: loop.marks[-1] - loop.marks[0]):
        kept = _kept_by_each_turn(recorder, loop.marks[-3:])
        if not kept:
            continue
        alive_bytes = alive_bytes or [0, *accumulate(_change(recorder, event) for event in recorder.events)]
        source, highest_bytes = kept.most_common(1)[0][0], max(alive_bytes[loop.marks[-2] : loop.marks[-1] + 1])
        growth = Growth(kept.total(), len(loop.marks) - 1, loop.planned, highest_bytes, source)
        if not loop.trains:
            copies = 2 if _is_joined(recorder, loop, growth) else 1
            growth = growth._replace(evaluation_bytes_per_step=copies * growth.bytes_per_step)
        found[source] = _combined(*found[source], growth, loop) if source in found else (growth, loop)
    return tuple(growth for growth, _ in found.values())


def _combined(inner: Growth, inner_loop: LoopRecord, growth: Growth, loop: LoopRecord) -> tuple[Growth, LoopRecord]:
    """Two loops kept tensors of one line. An outer loop multiplies the turns; of two passes, the longer counts."""
    if growth.bytes_per_step >= 2 * inner.bytes_per_step:
        planned = inner.steps_planned and loop.planned and inner.steps_planned * loop.planned
        return inner._replace(steps_planned=planned, highest_bytes=growth.highest_bytes), loop
    if inner.steps_planned is None:
        return inner, inner_loop
    if loop.planned is None and _spans(loop, inner_loop):
        return growth._replace(steps_seen=inner.steps_seen), loop
    return (growth, loop) if (loop.planned or 0) > inner.steps_planned else (inner, inner_loop)


def net_bytes(recorder: Recorder, start: int, end: int) -> int:
    return sum(_change(recorder, event) for event in recorder.events[start:end])


def _is_joined(recorder: Recorder, loop: LoopRecord, growth: Growth) -> bool:
    """Whether what was collected is concatenated, in the last turn or afterwards, and so exists twice."""
    collected_bytes = growth.bytes_per_step * growth.steps_seen
    later = (event for event in recorder.events[loop.marks[-2] :] if event >= 0)
    joins = (_change(recorder, event) for event in later if recorder.operators[event] in _APPENDING)
    return any(collected_bytes / 2 < size_bytes < collected_bytes * 1.5 for size_bytes in joins)


def _spans(outer: LoopRecord, inner: LoopRecord) -> bool:
    return outer.marks[-3] < inner.marks[0] and inner.marks[-1] <= outer.marks[-1]


def _kept_by_each_turn(recorder: Recorder, marks: list[int]) -> Counter[str]:
    """Bytes by line. What only one of the last two turns left, such as an optimizer's state, does not count."""
    earlier, later = (_left_behind(recorder, recorder.events[marks[i] : marks[i + 1]]) for i in (0, 1))
    kept: Counter[str] = Counter()
    for (line, _), size_bytes in (earlier & later).items():
        kept[line] += size_bytes
    return kept if net_bytes(recorder, *marks[1:]) > 0 else Counter()


def _left_behind(recorder: Recorder, events: list[int]) -> Counter[tuple[str, str]]:
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    # A turn that frees nothing has only fetched a batch ahead of its time.
    for event in events if any(event < 0 for event in events) else ():
        origin = recorder.origins[max(event, ~event)]
        maker = str(origin.lines[-1]) if origin.lines else "a library", origin.operator
        sizes[maker] += _change(recorder, event)
        counts[maker] += 1 if event >= 0 else -1
    return +Counter({maker: size for maker, size in sizes.items() if counts[maker] > 0 or maker[1] in _APPENDING})


def _change(recorder: Recorder, event: int) -> int:
    size = recorder.sizes[max(event, ~event)]
    return 0 if not isinstance(size, int) else block_size(size) if event >= 0 else -block_size(size)
