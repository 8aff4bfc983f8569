"""The GPUs on which many probes run, each lent to one question at a time."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from gpu_catalog import Card, load_catalog
from memplan.cards.local_gpu import LocalGpu, find_local_gpus
from memplan.cards.targets import Target
from memplan.errors import BadInputError
from memplan.measuring.prober import NO_GPU_HERE, OnProgress, Prober, RunProbe, check_timeout, run_in_child
from memplan.measuring.store import ProbeStore
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe
from memplan.records.workload import Workload


@dataclass(frozen=True, eq=False)
class ProbeGpu:
    """One local GPU, or one kind of card on a cluster."""

    gpu: LocalGpu
    card: Card
    launch: RunProbe
    slots: int = 1


def local_probe_gpus() -> list[ProbeGpu]:
    catalog, gpus = load_catalog(), find_local_gpus()
    if not gpus:
        raise BadInputError(NO_GPU_HERE)
    return [ProbeGpu(gpu, gpu.card_in(catalog), partial(run_in_child, selection=gpu.selection)) for gpu in gpus]


class GpuPool:
    def __init__(self, stations: Sequence[ProbeGpu], store: ProbeStore, timeout_s: float) -> None:
        check_timeout(timeout_s)
        self._stations, self._store, self._timeout_s = stations, store, timeout_s
        self._lent: Counter[ProbeGpu] = Counter()
        self._changed = threading.Condition()

    @property
    def slots(self) -> int:
        return sum(station.slots for station in self._stations)

    @contextmanager
    def lend(self, workload: Workload, target: Target, on_progress: OnProgress) -> Iterator[Prober]:
        """Waits for a GPU of the target's own kind or, if there is none at all, for one that can stand in."""
        probers = {station: self._prober(station, workload, on_progress) for station in self._stations}
        ranks = {
            station: (
                bool(prober.obstacle(target, target.cap_bytes)),
                prober.imitates(target),
                station.card.id != target.card.id,
            )
            for station, prober in probers.items()
        }
        suitable = [station for station, rank in ranks.items() if rank == min(ranks.values())]
        with self._changed:
            station = self._changed.wait_for(lambda: next((s for s in suitable if self._lent[s] < s.slots), None))
            assert station is not None
            self._lent[station] += 1
        try:
            yield probers[station]
        finally:
            with self._changed:
                self._lent[station] -= 1
                self._changed.notify_all()

    def _prober(self, station: ProbeGpu, workload: Workload, on_progress: OnProgress) -> Prober:
        launch = partial(self._launch_once, station)
        return Prober(workload, station.gpu, station.card, True, self._timeout_s, on_progress, launch)

    def _launch_once(
        self, station: ProbeGpu, request: ProbeRequest, timeout_s: float, on_step: Callable[[int], None]
    ) -> Probe:
        probe = self._store.get(station.gpu, request)
        if probe is None:
            probe = station.launch(request, timeout_s, on_step)
            self._store.put(station.gpu, request, probe)
        return probe
