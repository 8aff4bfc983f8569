"""Tells whether the guard may have caused a failure, which is then not blamed on the user's code."""

import errno
import os
from dataclasses import replace

from memplan.findings import Doubt, Finding, Findings, Note, Obstacle
from memplan.guard import layout
from memplan.records.attempt import Attempt

# What a program gets from a file that a guard could not give it a copy of.
_GUARD_ERRORS = {
    layout.NAMESPACE: (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV),
    layout.LANDLOCK: (errno.EXDEV, errno.ENOTSUP, errno.EINTR),
    layout.SANDBOX: (errno.EPERM,),
}
_CAUSES = {
    Doubt.GUARD_REFUSED: "file",
    Doubt.UNANSWERED: "network",
    Note.HELD_BACK: "network",
    Note.UNREACHABLE: "server",
}


def guards_share_in(error: str, aftermath: Findings) -> Finding | None:
    """Return the doubt to give in place of a failure that the guard may have caused."""
    if os.strerror(errno.ENOSPC) in error or os.strerror(errno.EDQUOT) in error:
        return Obstacle.SCRATCH_FULL(error=error)
    by_kind = {finding.kind: finding for finding in aftermath}
    for kind, cause in _CAUSES.items():
        if kind in by_kind:
            return Doubt.FAILED_BEHIND_GUARD(cause=cause, what=by_kind[kind]["what"], error=error)
    guard = by_kind[Note.KERNEL_GUARD]["how"] if Note.KERNEL_GUARD in by_kind else layout.PYTHON
    if any(f"[Errno {number}]" in error or os.strerror(number) in error for number in _GUARD_ERRORS.get(guard, ())):
        return Obstacle.GUARD_IN_THE_WAY(error=error)
    return None


def with_aftermath(attempt: Attempt, aftermath: Findings, last_line: str = "") -> Attempt:
    """Add the guard's findings. If the guard may have caused a failure, what ran before it still counts.

    `last_line` is that of the program's errors, which is all that a failed shell line leaves.
    """
    error = _error_of(attempt)
    if attempt.crash and last_line.rpartition(": ")[2] not in error:
        error = f"{error} {last_line}"
    doubt = guards_share_in(error, aftermath) if error else None
    if doubt:
        aftermath = (doubt, *(finding for finding in aftermath if not finding.is_doubt))
        if attempt.trace is None:
            return Attempt(obstacles=aftermath)
        attempt = replace(attempt, crash="", traceback="", obstacles=())
    if attempt.obstacles:
        return replace(attempt, obstacles=(*attempt.obstacles, *aftermath))
    return attempt.adding(*aftermath) if attempt.trace else attempt


def _error_of(attempt: Attempt) -> str:
    for obstacle in attempt.obstacles:
        if obstacle.kind is Obstacle.MISSING_DATA:
            return str(obstacle["error"])
    return attempt.crash
