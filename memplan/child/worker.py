"""Calls into a worker: a child that sees no real GPU, and can hold the virtual one."""

from collections.abc import Iterator
from contextlib import contextmanager

from memplan.child.pool import borrowed
from memplan.child.process import PRELOAD_VARIABLE, Child, ChildDiedError
from memplan.errors import CouldNotTellError
from memplan.findings import Obstacle
from memplan.records.permissions import Permissions

VIRTUAL_GPU_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "-1",  # not empty: DeepSpeed reads it as a number
    "HIP_VISIBLE_DEVICES": "-1",
    "USE_HUB_KERNELS": "NO",
    "TORCHDYNAMO_DISABLE": "1",
}


TIME_LIMIT_S = 600


@contextmanager
def worker(job: str, *, patched_by: str = "", permissions: Permissions | None = None) -> Iterator[Child]:
    """Patches outlast a job, so a worker serves only jobs that bring the same ones.

    The user's code may bring any. It has workers of its own, which are those with `permissions`.
    """
    environment = {**VIRTUAL_GPU_VARIABLES, "OMP_NUM_THREADS": "1", "MEMPLAN_PATCHED_BY": patched_by}
    if permissions:
        environment[PRELOAD_VARIABLE] = "memplan.jobs.in_worker"
    with lost_as_finding(job), borrowed(environment, permissions) as child:
        yield child


@contextmanager
def lost_as_finding(job: str) -> Iterator[None]:
    try:
        yield
    except ChildDiedError as error:
        raise CouldNotTellError(Obstacle.PROCESS_DIED(job=job, how=str(error))) from None
    except TimeoutError:
        raise CouldNotTellError(Obstacle.WORKER_TIMED_OUT(job=job, seconds=TIME_LIMIT_S)) from None
