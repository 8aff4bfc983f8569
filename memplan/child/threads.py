"""Runs tasks on a few threads. The heavy work is in child processes, so the threads mostly wait."""

import operator
import os
from collections.abc import Callable, Sequence

# Each worker holds its own copy of torch.
_MOST_DEFAULT_JOBS = 8


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_DEFAULT_JOBS)


def run_all(tasks: Sequence[Callable[[], object]], threads: int) -> None:
    """The first exception, or Ctrl-C, ends the wait at once. An executor would first let its running tasks finish."""
    if tasks:
        from multiprocessing.pool import ThreadPool  # which a cached answer need not load

        with ThreadPool(min(threads, len(tasks))) as pool:
            list(pool.imap_unordered(operator.call, tasks))
