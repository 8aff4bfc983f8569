"""The child process that holds the virtual GPU. It is started on first use and then reused."""

import atexit
import os
import threading

from gpu_catalog import Card
from memplan.child import Child, ChildDiedError
from memplan.errors import CouldNotTellError
from memplan.trace import Detail, Trace
from memplan.workload import Workload

TIME_LIMIT_S = 600
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "USE_HUB_KERNELS": "NO",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}

_lock = threading.Lock()
# By the pid of the parent, because a forked copy of this process must not share its pipes.
_workers: dict[int, Child] = {}


def request_trace(workload: Workload, batch_size: int, card: Card, detail: Detail = Detail.NONE) -> Trace:
    with _lock:
        worker = _workers.get(os.getpid())
        if worker is None or not worker.is_alive:
            worker = _workers[os.getpid()] = Child(_ENVIRONMENT)
        try:
            arguments = workload, batch_size, card, detail
            return worker.call("memplan.virtual.tracer:trace_workload", *arguments, timeout_s=TIME_LIMIT_S)
        except ChildDiedError as error:
            raise CouldNotTellError(f"The process that traced {workload.name} {error}") from None
        except TimeoutError:
            raise CouldNotTellError(f"Tracing {workload.name} took more than {TIME_LIMIT_S} seconds.") from None


@atexit.register
def stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.close()
