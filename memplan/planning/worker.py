"""The child processes that hold the virtual GPU. One is started when no other is idle, and then reused."""

import atexit
import os
import threading
from typing import Any

from gpu_catalog import Card
from memplan.child import Child, ChildDiedError
from memplan.child.process import VIRTUAL_GPU_VARIABLES
from memplan.errors import CouldNotTellError
from memplan.trace import Detail, Trace
from memplan.workload import Workload

TIME_LIMIT_S = 600
_ENVIRONMENT = {**VIRTUAL_GPU_VARIABLES, "OMP_NUM_THREADS": "1"}

_lock = threading.Lock()
_workers: dict[int, Child] = {}
"""Those that are idle, by their pid."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)  # a forked copy of this process must not share their pipes


def request_trace(workload: Workload, batch_size: int, card: Card, detail: Detail = Detail.NONE) -> Trace:
    arguments = workload, batch_size, card, detail
    return ask_worker(f"Tracing {workload.name}", "memplan.virtual.tracer:trace_workload", *arguments)


def ask_worker(activity: str, function: str, *arguments: Any) -> Any:
    """Call `module:function` in a worker. Threads that ask at the same time each get their own."""
    worker = _take_idle() or Child(_ENVIRONMENT)
    try:
        return worker.call(function, *arguments, timeout_s=TIME_LIMIT_S)
    except ChildDiedError as error:
        raise CouldNotTellError(f"{activity} failed: its process {error}") from None
    except TimeoutError:
        raise CouldNotTellError(f"{activity} took more than {TIME_LIMIT_S} seconds.") from None
    finally:
        with _lock:
            _workers[worker.pid] = worker


def _take_idle() -> Child | None:
    with _lock:
        while _workers:
            if (worker := _workers.popitem()[1]).is_alive:
                return worker
            worker.close()
    return None


@atexit.register
def stop_worker() -> None:
    """Stop those that are idle. A busy one ends by itself when this process does."""
    while worker := _take_idle():
        worker.close()
