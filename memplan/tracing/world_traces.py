"""The traces of one workload under FSDP, for any number of GPUs. Two will do, since shards go by that number."""

from dataclasses import replace

from gpu_catalog import Card
from memplan.records.trace import Trace
from memplan.records.workload import Workload
from memplan.tracing.scaling import blend, have_same_shape
from memplan.tracing.traces import Traces

_FEW, _MANY = 8, 64


class WorldTraces:
    def __init__(self, workload: Workload, batch_size: int) -> None:
        self._workload, self._batch_size = workload, batch_size
        self._by_world: dict[int, Traces] = {}
        self._among_many: dict[tuple[object, ...], object] = {}
        """What each size, by its role, becomes with many GPUs in place of few."""

    def workload_on(self, gpus: int) -> Workload:
        return replace(self._workload, strategy="fsdp", gpus=gpus)

    def among_few(self, card: Card) -> Trace:
        return self._traced(card, _FEW)

    def guessed(self, card: Card, gpus: int) -> Trace:
        """Off by at most the row that pads each shard."""
        few = self.among_few(card)
        if gpus == _FEW:
            return few
        many = self._like_among_many(few) or self._traced(card, _MANY)
        if not have_same_shape(few, many):
            return self._traced(card, gpus)
        if not self._among_many:  # of two that look alike, the larger counts
            self._among_many = dict(sorted(zip(_keys(few), many.sizes, strict=True), key=lambda pair: _bytes(pair[1])))

        def between(start: int, end: int) -> int:
            return end + (start - end) * (_MANY - gpus) * _FEW // (gpus * (_MANY - _FEW))

        return replace(blend(few, many, between), usage=few.usage._replace(ranks=gpus))

    def _like_among_many(self, few: Trace) -> Trace | None:
        """Another card's kernels have temporaries of their own, which no number of GPUs changes."""
        if not self._among_many:
            return None
        return replace(few, sizes=[self._among_many.get(key, key[0]) for key in _keys(few)])  # type: ignore[misc]

    def _traced(self, card: Card, gpus: int) -> Trace:
        if gpus not in self._by_world:
            self._by_world[gpus] = Traces(self.workload_on(gpus))
        return self._by_world[gpus].traced(card, self._batch_size)


def _bytes(size: object) -> int:
    return size if isinstance(size, int) else 0


def _keys(trace: Trace) -> list[tuple[object, ...]]:
    return list(zip(trace.sizes, trace.roles, strict=True))
