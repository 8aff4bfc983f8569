"""Finds memory that each turn of a loop leaves behind, which a shortened loop would hide."""

from collections import Counter
from itertools import accumulate

from memplan.allocator import block_size
from memplan.scripts.inside.pacing import LoopRecord
from memplan.trace import Growth
from memplan.virtual.recorder import Recorder

# A tensor that is appended to grows while the number of tensors stays the same.
_APPENDING = ("aten.cat.default", "aten.stack.default")


def find_growths(recorder: Recorder, loops: list[LoopRecord]) -> tuple[Growth, ...]:
    """One for each line that keeps tensors. An outer loop multiplies the turns of an inner one that kept them too."""
    found: dict[str, tuple[Growth, LoopRecord]] = {}
    alive_bytes: list[int] = []
    for loop in sorted(
        (loop for loop in loops if len(loop.marks) >= 3), key=lambda loop: loop.marks[-1] - loop.marks[0]
    ):
        kept = _kept_by_each_turn(recorder, loop.marks[-3:])
        if not kept:
            continue
        alive_bytes = alive_bytes or [0, *accumulate(_change(recorder, event) for event in recorder.events)]
        source, highest_bytes = kept.most_common(1)[0][0], max(alive_bytes[loop.marks[-2] : loop.marks[-1] + 1])
        growth = Growth(kept.total(), len(loop.marks) - 1, loop.planned, highest_bytes, source)
        if source in found:
            inner, inner_loop = found[source]
            if growth.bytes_per_step < 2 * inner.bytes_per_step:  # another pass of the same loop
                if loop.planned is not None or inner_loop.planned is None or not _spans(loop, inner_loop):
                    continue
                growth = growth._replace(steps_seen=inner.steps_seen)
            else:
                planned = inner.steps_planned and loop.planned and inner.steps_planned * loop.planned
                growth = inner._replace(steps_planned=planned, highest_bytes=highest_bytes)
        found[source] = growth, loop
    return tuple(growth for growth, _ in found.values())


def _spans(outer: LoopRecord, inner: LoopRecord) -> bool:
    return outer.marks[-3] < inner.marks[0] and inner.marks[-1] <= outer.marks[-1]


def _kept_by_each_turn(recorder: Recorder, marks: list[int]) -> Counter[str]:
    """Bytes by line. What only one of the last two turns left, such as an optimizer's state, does not count."""
    earlier, later = (_left_behind(recorder, recorder.events[marks[i] : marks[i + 1]]) for i in (0, 1))
    kept: Counter[str] = Counter()
    for (line, _), size_bytes in (earlier & later).items():
        kept[line] += size_bytes
    net_bytes = sum(_change(recorder, event) for event in recorder.events[marks[1] : marks[2]])
    return kept if net_bytes > 0 else Counter()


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
