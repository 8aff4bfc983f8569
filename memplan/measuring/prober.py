"""Runs probes on one GPU, which stands in for another card when its allocator is capped."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from gpu_catalog import Card, format_bytes, load_catalog
from memplan.cards.local_gpu import LocalGpu, find_local_gpu
from memplan.cards.targets import NCCL_ALONE_BYTES, Target
from memplan.child.pool import borrowed, start_ahead
from memplan.child.process import Child, ChildDiedError, OnMessage
from memplan.errors import BadInputError
from memplan.findings import Finding, Note
from memplan.measuring.guarded_probes import behind_guard, stopped_by_guard, wake_driver
from memplan.records.activity import Activity, OnActivity, unheard
from memplan.records.attempt import Attempt
from memplan.records.counts import LARGEST_COUNT
from memplan.records.permissions import Permissions
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe, ProbeOutcome
from memplan.records.workload import Workload
from memplan.replay.replay import GENERATIONS, SURVIVAL_STEPS

DEFAULT_TIMEOUT_S = 600.0
ENTRY_POINT = "memplan.measuring.on_gpu:measure"
_COMPILE_S = 3600
_PREPARATION = "memplan.measuring.on_gpu:prepare"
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
    if request.workload.runs_users_code:
        wake_driver()
    if request.workload.command:
        from memplan.measuring.program_probes import probe_program

        return probe_program(request.workload.command, request, timeout_s, selection or {})
    steps_done, compiles = 0, request.workload.compile

    def count(step: int) -> float | None:
        nonlocal steps_done
        steps_done = step
        on_step(step)
        return timeout_s if compiles and step == 1 else None  # the first step compiles, and is not counted

    environment = {**_environment(request.workload), **(selection or {})}
    try:
        with borrowed(environment, _permissions(request.workload), once=True) as child:
            return _measure_in(child, request, timeout_s + compiles * _COMPILE_S, count)
    except ChildDiedError as error:
        outcome, detail = ProbeOutcome.KILLED, str(error)
    except TimeoutError:
        outcome, detail = ProbeOutcome.TIMED_OUT, f"ran past its {timeout_s:g} s; --probe-timeout allows more"
    return Probe(batch_size=request.batch_size, outcome=outcome, steps=steps_done, detail=detail)


def _measure_in(child: Child, request: ProbeRequest, timeout_s: float, on_progress: OnMessage) -> Probe:
    if child.permissions is None:
        return child.call(ENTRY_POINT, request, timeout_s=timeout_s, on_progress=on_progress)
    try:
        probe = child.call(ENTRY_POINT, request, timeout_s=timeout_s, on_progress=on_progress)
    except BadInputError as error:
        probe = stopped_by_guard(request.batch_size, Attempt(crash=str(error)), child.aftermath())
        return behind_guard(probe, child.permissions, ())
    return behind_guard(probe, child.permissions, child.aftermath())


def _permissions(workload: Workload) -> Permissions | None:
    return workload.permissions if workload.runs_users_code else None


def _environment(workload: Workload) -> dict[str, str]:
    """The workload's allocator settings replace any in the environment, so that probe and prediction agree."""
    variables = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
    return {**dict.fromkeys(variables, workload.alloc_conf or ""), "USE_HUB_KERNELS": "NO"}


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
        if gpu is None and probe:
            raise BadInputError(NO_GPU_HERE)
        if gpu and not workload.command:
            to_build = None if workload.runs_users_code else workload
            wake_driver()
            start_ahead(_environment(workload), _permissions(workload), _PREPARATION, to_build)
        return cls(workload, gpu, gpu.card_in(load_catalog()), bool(probe), timeout_s, on_activity) if gpu else None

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
