"""The child processes that hold the virtual GPU. One is started when no other is idle, and then reused."""

import atexit
import os
import threading
from functools import partial
from typing import Any

from gpu_catalog import Card
from memplan.cache.entries import Entries
from memplan.cache.installation import library_settings
from memplan.child import Child, ChildDiedError
from memplan.child.process import VIRTUAL_GPU_VARIABLES
from memplan.errors import CouldNotTellError
from memplan.records.trace import Detail, Trace
from memplan.records.workload import Workload

TIME_LIMIT_S = 600
_ENVIRONMENT = {**VIRTUAL_GPU_VARIABLES, "OMP_NUM_THREADS": "1"}

_lock = threading.Lock()
_workers: dict[tuple[int, str], Child] = {}
"""Those that are idle, by their pid and the libraries' settings that they were started with."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)  # a forked copy of this process must not share their pipes


def request_trace(
    workload: Workload, batch_size: int, card: Card, detail: Detail, user_code: str | None
) -> tuple[Trace, bool]:
    """The trace, and whether it may be kept on disk."""
    arguments = workload, batch_size, card, detail, user_code
    return ask_worker(f"Tracing {workload.name}", "memplan.tracing.named_model:trace_and_vouch", *arguments)


def installed_models(library: str) -> dict[str, str]:
    """The names of `torchvision`'s or `timm`'s models, each with its family."""
    ask = partial(ask_worker, f"Listing {library}'s models", f"memplan.jobs.model_lists:{library}_models")
    return Entries(Workload("timm:*" if library == "timm" else "*")).remembered(ask, "models of", library)


def ask_worker(activity: str, function: str, *arguments: Any) -> Any:
    """Call `module:function` in a worker. Threads that ask at the same time each get their own."""
    settings = repr(library_settings())
    worker = _take_idle(settings) or Child(_ENVIRONMENT)
    try:
        return worker.call(function, *arguments, timeout_s=TIME_LIMIT_S)
    except ChildDiedError as error:
        raise CouldNotTellError(f"{activity} failed: its process {error}") from None
    except TimeoutError:
        raise CouldNotTellError(f"{activity} took more than {TIME_LIMIT_S} seconds.") from None
    finally:
        with _lock:
            _workers[worker.pid, settings] = worker


def _take_idle(settings: str | None) -> Child | None:
    """Those that are dead or have other settings are closed on the way."""
    with _lock:
        while _workers:
            (_, its_settings), worker = _workers.popitem()
            if worker.is_alive and its_settings == settings:
                return worker
            worker.close()
    return None


@atexit.register
def stop_worker() -> None:
    """Stop those that are idle. A busy one ends by itself when this process does."""
    _take_idle(None)
