"""Runs probes on one GPU, which stands in for another card when its allocator is capped."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from gpu_catalog import Card, format_bytes, load_catalog
from memplan.cards.local_gpu import LocalGpu, find_local_gpu
from memplan.cards.targets import NCCL_ALONE_BYTES, Target
from memplan.child import ChildDiedError
from memplan.child.libraries import libraries_for
from memplan.child.spares import fresh_child, start_spares
from memplan.errors import BadInputError
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe, ProbeOutcome
from memplan.records.workload import Workload
from memplan.replay.replay import SURVIVAL_STEPS

DEFAULT_TIMEOUT_S = 600.0
ENTRY_POINT = "memplan.measuring.on_gpu:measure"
_COMPILE_S = 3600
NO_GPU_HERE = "--probe needs a GPU, and this machine has none. Leave it out to get a prediction."
OnProgress = Callable[[str], None]
"""Receives a line that says what is being done."""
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
    if request.workload.command:
        from memplan.measuring.program_probes import probe_program

        return probe_program(request.workload.command, request, timeout_s, selection or {})
    steps_done, compiles = 0, request.workload.compile

    def count(step: int) -> float | None:
        nonlocal steps_done
        steps_done = step
        on_step(step)
        return timeout_s if compiles and step == 1 else None  # the first step compiles, and is not counted

    try:
        with fresh_child({**_environment(request.workload), **(selection or {})}) as child:
            return child.call(ENTRY_POINT, request, timeout_s=timeout_s + compiles * _COMPILE_S, on_progress=count)
    except ChildDiedError as error:
        outcome, detail = ProbeOutcome.KILLED, str(error)
    except TimeoutError:
        outcome, detail = ProbeOutcome.TIMED_OUT, f"ran past its {timeout_s:g} s; --probe-timeout allows more"
    return Probe(batch_size=request.batch_size, outcome=outcome, steps=steps_done, detail=detail)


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
    on_progress: OnProgress | None = None
    launch: RunProbe = run_in_child

    @classmethod
    def if_wanted(
        cls, probe: bool | None, workload: Workload, timeout_s: float, on_progress: OnProgress | None
    ) -> Self | None:
        """`probe` is True to insist on a GPU, None to use one if it is there, and False for none."""
        check_timeout(timeout_s)
        gpu = None if probe is False else find_local_gpu()
        if gpu is None and probe:
            raise BadInputError(NO_GPU_HERE)
        if gpu and not workload.command:
            start_spares(_environment(workload), ENTRY_POINT.partition(":")[0], *libraries_for(workload.model))
        return cls(workload, gpu, gpu.card_in(load_catalog()), bool(probe), timeout_s, on_progress) if gpu else None

    @property
    def _local_target(self) -> Target:
        """A probe runs one rank alone, however many the job has."""
        return Target(self.card, communication_bytes=NCCL_ALONE_BYTES if self.workload.strategy == "ddp" else 0)

    def imitates(self, target: Target) -> bool:
        return target.card.id == "generic" or not self.gpu.is_a(target.card)

    def obstacle(self, target: Target, needed_cap_bytes: int) -> str:
        """Why the local GPU cannot stand in for the target, if it cannot."""
        if self.workload.number_format not in self.card.precisions:
            return f"the local {self.gpu.name} does not support {self.workload.number_format}"
        if self.imitates(target) and needed_cap_bytes > self._local_target.cap_bytes:
            return (
                f"{target.card.name} is bigger than the local {self.gpu.name} ({format_bytes(self.gpu.capacity_bytes)})"
            )
        return ""

    def run(self, target: Target, batch_size: int) -> Probe:
        # On the target card itself, the real context takes its own share, which beats the catalog's figure.
        is_same_size = target.card.capacity_bytes >= self.gpu.capacity_bytes * 0.995
        is_itself = not self.imitates(target) and is_same_size and not target.communication_bytes
        request = ProbeRequest(
            workload=self.workload,
            batch_size=batch_size,
            steps=SURVIVAL_STEPS,
            cap_bytes=target.allocator_cap_bytes if is_itself else target.cap_bytes,
            reserve_bytes=target.reserve_bytes if is_itself else 0,
            context_bytes=self._local_target.overhead_bytes,
            capacity_bytes=self.gpu.capacity_bytes,
        )
        activity = f"Probing batch {batch_size} on {self.gpu.name}"
        self._say(f"{activity}: starting")
        return self.launch(
            request, self.timeout_s, lambda step: self._say(f"{activity}: step {step + 1} of {request.steps}")
        )

    def _say(self, text: str) -> None:
        if self.on_progress:
            self.on_progress(text)
