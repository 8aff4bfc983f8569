"""A probe of a named model or a factory, in a child of its own."""

from collections.abc import Mapping

from memplan.child.pool import borrowed, start_ahead
from memplan.child.process import Child, ChildDiedError, OnMessage
from memplan.errors import BadInputError
from memplan.jobs.guarded_probes import behind_guard, stopped_by_guard, wake_driver
from memplan.jobs.job import OnStep
from memplan.records.attempt import Attempt
from memplan.records.permissions import Permissions
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe, ProbeOutcome
from memplan.records.workload import Workload

ENTRY_POINT = "memplan.measuring.on_gpu:measure"
_PREPARATION = "memplan.measuring.on_gpu:prepare"
_COMPILE_S = 3600


def guard_for(workload: Workload) -> Permissions | None:
    """Return None for a named model, which runs none of the user's code."""
    return workload.permissions if workload.runs_users_code else None


def start_children(workload: Workload) -> None:
    wake_driver()
    to_build = None if workload.runs_users_code else workload
    start_ahead(_environment(workload), guard_for(workload), _PREPARATION, to_build)


def probe_model(request: ProbeRequest, timeout_s: float, on_step: OnStep, selection: Mapping[str, str]) -> Probe:
    workload = request.workload
    steps_done = 0

    def count(step: int) -> float | None:
        nonlocal steps_done
        steps_done = step
        on_step(step)
        has_just_compiled = workload.compile and step == 1
        return timeout_s if has_just_compiled else None

    wake_driver()
    first_limit_s = timeout_s + _COMPILE_S if workload.compile else timeout_s
    try:
        with borrowed({**_environment(workload), **selection}, guard_for(workload), once=True) as child:
            return _measure_in(child, request, first_limit_s, count)
    except ChildDiedError as error:
        return Probe(batch_size=request.batch_size, outcome=ProbeOutcome.KILLED, steps=steps_done, detail=str(error))
    except TimeoutError:
        detail = f"ran past its {timeout_s:g} s; --probe-timeout allows more"
        return Probe(batch_size=request.batch_size, outcome=ProbeOutcome.TIMED_OUT, steps=steps_done, detail=detail)


def _measure_in(child: Child, request: ProbeRequest, timeout_s: float, on_progress: OnMessage) -> Probe:
    if child.permissions is None:
        return child.call(ENTRY_POINT, request, timeout_s=timeout_s, on_progress=on_progress)
    try:
        probe = child.call(ENTRY_POINT, request, timeout_s=timeout_s, on_progress=on_progress)
    except BadInputError as error:
        probe = stopped_by_guard(request.batch_size, Attempt(crash=str(error)), child.aftermath())
        return behind_guard(probe, child.permissions, ())
    return behind_guard(probe, child.permissions, child.aftermath())


def _environment(workload: Workload) -> dict[str, str]:
    """The workload's allocator settings replace any in the environment, so that probe and prediction agree."""
    variables = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
    return {**dict.fromkeys(variables, workload.alloc_conf or ""), "USE_HUB_KERNELS": "NO"}
