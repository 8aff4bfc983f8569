"""Runs probes on one GPU, which stands in for another card when its allocator is capped."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from gpu_catalog import Card, format_bytes, load_catalog
from memplan.cards.local_gpu import LocalGpu, find_local_gpu
from memplan.cards.targets import NCCL_ALONE_BYTES, Target
from memplan.errors import BadInputError
from memplan.findings import Finding, Note
from memplan.jobs.kinds import job_for
from memplan.records.activity import Activity, OnActivity, unheard
from memplan.records.counts import LARGEST_COUNT
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe
from memplan.records.workload import Workload
from memplan.replay.replay import GENERATIONS, SURVIVAL_STEPS

DEFAULT_TIMEOUT_S = 600.0
NO_GPU_HERE = "--probe needs a GPU, and this machine has none. Leave it out to get a prediction."
RunProbe = Callable[[ProbeRequest, float, Callable[[int], None]], Probe]
"""Runs one probe within a time limit in seconds, and reports each step that it starts."""


def run_in_child(
    request: ProbeRequest,
    timeout_s: float,
    on_step: Callable[[int], None],
    *,
    selection: Mapping[str, str] | None = None,
) -> Probe:
    """`selection` is the environment that picks the GPU."""
    return job_for(request.workload, request.batch_size).probe(request, timeout_s, on_step, selection or {})


def check_timeout(timeout_s: float) -> None:
    if not 0 < timeout_s < math.inf:
        raise BadInputError(f"--probe-timeout must be a positive number of seconds, not {timeout_s}.")


@dataclass(frozen=True)
class Prober:
    workload: Workload
    gpu: LocalGpu
    card: Card
    insists: bool
    """The caller asked for a probe, so an answer without one is not good enough."""
    timeout_s: float = DEFAULT_TIMEOUT_S
    on_activity: OnActivity = unheard
    launch: RunProbe = run_in_child
    largest: int = LARGEST_COUNT
    """That a search may ask for."""

    @classmethod
    def if_wanted(
        cls, probe: bool | None, workload: Workload, timeout_s: float, on_activity: OnActivity = unheard
    ) -> Self | None:
        """`probe` is True to insist on a GPU, None to use one if it is there, and False for none."""
        check_timeout(timeout_s)
        gpu = None if probe is False else find_local_gpu()
        if gpu is None:
            if probe:
                raise BadInputError(NO_GPU_HERE)
            return None
        job_for(workload).expect_probes()
        return cls(workload, gpu, gpu.card_in(load_catalog()), bool(probe), timeout_s, on_activity)

    @property
    def _local_target(self) -> Target:
        """A probe runs one rank alone, however many the job has."""
        return Target(self.card, communication_bytes=NCCL_ALONE_BYTES if self.workload.spread.probes_with_nccl else 0)

    def imitates(self, target: Target) -> bool:
        return target.card.id == "generic" or not self.gpu.is_a(target.card)

    def cannot_stand_in(self, target: Target, needed_cap_bytes: int) -> Finding | None:
        if self.workload.number_format not in self.card.precisions:
            return self.unconfirmed("precision", detail=self.workload.number_format)
        if self.imitates(target) and needed_cap_bytes > self._local_target.cap_bytes:
            return self.unconfirmed("size", target.card.name, format_bytes(self.gpu.capacity_bytes))
        return None

    def unconfirmed(self, cause: str, subject: object = "", detail: str = "") -> Finding:
        return Note.UNCONFIRMED(cause=cause, gpu=self.gpu.name, subject=subject, detail=detail)

    def run(self, target: Target, batch_size: int) -> Probe:
        # On the target card itself, the real context takes its own share, which beats the catalog's figure.
        is_same_size = target.card.capacity_bytes >= self.gpu.capacity_bytes * 0.995
        is_itself = not self.imitates(target) and is_same_size and not target.communication_bytes
        request = ProbeRequest(
            workload=self.workload,
            batch_size=batch_size,
            steps=GENERATIONS if self.workload.generates else SURVIVAL_STEPS,
            cap_bytes=target.allocator_cap_bytes if is_itself else target.cap_bytes,
            reserve_bytes=target.reserve_bytes if is_itself else 0,
            context_bytes=self._local_target.overhead_bytes,
            capacity_bytes=self.gpu.capacity_bytes,
        )
        activity = Activity("Probing", f"batch {batch_size}", self.gpu.name, steps=request.steps)
        self.on_activity(activity)
        return self.launch(request, self.timeout_s, lambda step: self.on_activity(activity._replace(step=step + 1)))
