"""A job under FSDP, as the number of GPUs varies. Two traces will do, since shards go by that number."""

from dataclasses import replace

from gpu_catalog import Card
from memplan.jobs.job import Job
from memplan.jobs.kinds import job_for
from memplan.records.trace import Trace
from memplan.search.axis import Axis
from memplan.search.scaling import blend, have_same_shape
from memplan.tracing.traces import Traces

GPUS_IN_A_NODE = 8
MOST_GPUS = 1024
WORLD_SIZES = (*range(1, GPUS_IN_A_NODE), *range(GPUS_IN_A_NODE, MOST_GPUS + 1, GPUS_IN_A_NODE))
"""Past one node, worlds are whole nodes."""
# Below this share of the card, all that more GPUs do is split the batch, which accumulation does on one.
LEAST_SHARE_TO_SHARD = 0.2
_FEW = 8
_MANY = 64


class WorldAxis(Axis):
    def __init__(self, job: Job, traces: Traces) -> None:
        super().__init__(job, traces)
        self._among_many: dict[tuple[object, ...], object] = {}
        """What each size, by its role, becomes with many GPUs in place of few."""

    def job_at(self, value: int) -> Job:
        return job_for(replace(self.job.workload, strategy="fsdp", gpus=value), self.job.batch_size)

    def among_few(self, card: Card) -> Trace:
        return self.true(card, _FEW)

    def guessed(self, card: Card, value: int) -> Trace:
        """A scaled trace is off by at most the row that pads each shard."""
        few = self.among_few(card)
        if value == _FEW:
            return few
        many = self._like_among_many(few) or self.true(card, _MANY)
        if not have_same_shape(few, many):
            return self.true(card, value)
        if not self._among_many:  # of two that look alike, the larger counts
            self._among_many = dict(sorted(zip(_keys(few), many.sizes, strict=True), key=lambda pair: _bytes(pair[1])))

        def between(with_few: int, with_many: int) -> int:
            # size(n) = fixed + shard / n, through both traces
            return with_many + (with_few - with_many) * (_MANY - value) * _FEW // (value * (_MANY - _FEW))

        return replace(blend(few, many, between), usage=few.usage._replace(ranks=value))

    def _like_among_many(self, few: Trace) -> Trace | None:
        """Another card's kernels have temporaries of their own, which no number of GPUs changes."""
        if not self._among_many:
            return None
        return replace(few, sizes=[self._among_many.get(key, key[0]) for key in _keys(few)])  # type: ignore[misc]


def _bytes(size: object) -> int:
    return size if isinstance(size, int) else 0


def _keys(trace: Trace) -> list[tuple[object, ...]]:
    return list(zip(trace.sizes, trace.roles, strict=True))
