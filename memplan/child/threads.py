"""Runs tasks on a few threads. The heavy work is in child processes, so the threads mostly wait."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

# Each worker holds its own copy of torch.
_MOST_DEFAULT_JOBS = 8


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_DEFAULT_JOBS)


def run_all(tasks: Sequence[Callable[[], object]], threads: int) -> None:
    """The first exception, or Ctrl-C, ends the wait at once. An executor would first let its running tasks finish."""
    waiting = deque(tasks)
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        with suppress(IndexError):  # no task is left
            while True:
                endings.put(_ending_of(waiting.popleft()))

    for _ in range(min(threads, len(tasks))):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in tasks:
            if error := endings.get():
                raise error
    finally:
        waiting.clear()


def _ending_of(task: Callable[[], object]) -> BaseException | None:
    try:
        task()
    except BaseException as error:  # raised again in the thread that waits
        return error
    return None
