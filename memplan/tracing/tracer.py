"""Traces a job, named or a program. It runs once, unless invented values leave a question that a second run answers."""

import math
from collections.abc import Callable
from functools import partial

from gpu_catalog import Card
from memplan.child.worker import TIME_LIMIT_S, worker
from memplan.errors import BadInputError
from memplan.findings import Doubt, Note, Obstacle
from memplan.guard.blame import with_aftermath
from memplan.records.attempt import Attempt, Run
from memplan.records.trace import Detail, Trace
from memplan.records.workload import Workload


def trace_job(workload: Workload, batch_size: int, card: Card, detail: Detail, first_run: Run = Run.FIRST) -> Trace:
    run: Callable[[Run], Attempt] = partial(_in_worker, workload, batch_size, card, detail)
    if workload.command:
        from memplan.tracing.program import ProgramAttempts  # which would slow down a cached answer

        run = ProgramAttempts(workload.command, batch_size, card)
    attempt = run(first_run)
    if first_run is Run.FIRST and not attempt.obstacles and (attempt.unsettled_counts or attempt.unsettled_branches):
        attempt = _reconcile(attempt, run(Run.OTHER_WAY))
    attempt.raise_if_failed()
    assert attempt.trace is not None
    return attempt.trace


def _in_worker(workload: Workload, batch_size: int, card: Card, detail: Detail, run: Run) -> Attempt:
    permissions = workload.permissions if workload.runs_users_code else None
    with worker(workload.name, patched_by="liger" if workload.liger else "", permissions=permissions) as child:
        arguments = workload, batch_size, card, detail, run
        try:
            attempt = child.call("memplan.tracing.in_worker:attempt_model", *arguments, timeout_s=TIME_LIMIT_S)
        except BadInputError as error:
            attempt = Attempt(crash=str(error))
        attempt = with_aftermath(attempt, child.aftermath())
        if any(doubt.kind is Doubt.OTHER_ALLOCATOR for doubt in attempt.doubts):
            child.close()  # such a library may look for a GPU only once in each process
        return attempt


def _reconcile(first: Attempt, second: Attempt) -> Attempt:
    """Choose between two runs that were given different values for what the job read back."""
    counts, branches = (", ".join(lines) for lines in (first.unsettled_counts, first.unsettled_branches))
    finished = [attempt for attempt in (first, second) if not attempt.has_failed]
    if not finished:
        is_own_bug = first.crash == second.crash
        return (
            first
            if is_own_bug
            else Attempt(obstacles=(Obstacle.FAILS_ON_INVENTED(counts or branches, error=first.crash),))
        )
    if second.has_failed and not second.was_refused:
        return first.adding(*second.doubts, Doubt.OTHER_WAY_FAILED(counts or branches, error=second.crash))
    largest = max(finished, key=lambda attempt: attempt.highest_bytes).adding(*first.doubts, *second.doubts)
    if len(finished) == 2 and _allocate_alike(first, second):
        return largest
    return largest.adding(Doubt.SIZES_INVENTED(counts) if counts else Note.BOTH_WAYS_TRIED(branches))


def _allocate_alike(first: Attempt, second: Attempt) -> bool:
    """Runs that are paced by the clock leave out different turns, so only parts of them can be compared."""
    assert first.trace and second.trace
    if not (first.was_cut or second.was_cut):
        return first.trace.sizes == second.trace.sizes and first.highest_bytes == second.highest_bytes
    return math.isclose(first.highest_bytes, second.highest_bytes, rel_tol=0.001) and all(
        first.sizes_after_counts[line] == second.sizes_after_counts.get(line) for line in first.unsettled_counts
    )
