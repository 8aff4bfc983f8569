"""Attempts at a whole program on the virtual GPU."""

from dataclasses import replace
from itertools import pairwise

from gpu_catalog import Card
from memplan.child.worker import VIRTUAL_GPU_VARIABLES
from memplan.errors import CouldNotTellError
from memplan.findings import Doubt, Note, Obstacle
from memplan.guard.blame import with_aftermath
from memplan.programs.hooks import REWRITE_VARIABLE
from memplan.programs.launch import failure_among, run_with_memplan
from memplan.programs.protocol import Pace, Request
from memplan.records.attempt import Attempt, Run
from memplan.records.command import DEFAULT_TIMEOUT_S, Command

_MOST_OTHER_RANKS = 7
# Of the time allowed, for each run after the first.
_LEAST_SHARE = 1 / 3
_VARIABLES = {**VIRTUAL_GPU_VARIABLES, "HF_DEACTIVATE_ASYNC_LOAD": "1", REWRITE_VARIABLE: "1"}


class ProgramAttempts:
    """Each call runs the program. What it prints is shown only the first time."""

    def __init__(self, command: Command, batch_size: int, card: Card) -> None:
        if command.black_box:
            raise CouldNotTellError(Obstacle.BLACK_BOX())
        pace = Pace(seconds=command.follow, steps=command.steps, batches=command.steps)
        if command.timeout == DEFAULT_TIMEOUT_S:
            command = replace(command, timeout=max(command.timeout, 2 * command.follow))
        self._command = command
        self._request = Request(
            pace=pace, fake_data=command.fake_data, gpus=command.gpus, batch_size=batch_size, card=card
        )

    def __call__(self, run: Run) -> Attempt:
        """The fullest of its ranks."""
        first = self._as_rank(replace(self._request, run=run))
        if run is Run.FIRST:
            allowed_s = self._request.pace.seconds
            left_s = max(allowed_s - first.seconds_followed, _LEAST_SHARE * allowed_s)
            pace = replace(self._request.pace, seconds=left_s, grace_seconds=allowed_s - left_s)
            self._request = replace(self._request, pace=pace)
        if first.has_failed or not first.other_ranks or run is Run.OTHER_WAY:
            return first
        ranks = sorted({*first.other_ranks[: _MOST_OTHER_RANKS - 1], first.other_ranks[-1]})
        request = replace(self._request, run=run, broadcasts=tuple(first.broadcasts))
        attempts = {0: first} | {rank: self._as_rank(replace(request, rank=rank)) for rank in ranks}
        fullest = max(attempts, key=lambda rank: attempts[rank].highest_bytes)
        doubts = [doubt for attempt in attempts.values() for doubt in attempt.doubts]
        doubts += [
            Doubt.RANK_FAILED(rank=rank, error=a.crash)
            for rank, a in attempts.items()
            if a.has_failed and not a.is_idle
        ]
        if unseen := len(first.other_ranks) - len(ranks):
            doubts.append(Doubt.RANKS_UNSEEN(count=unseen))
        chosen = replace(first, trace=attempts[fullest].trace)
        return chosen.adding(Note.FULLEST_RANK(rank=fullest, ranks=tuple(map(str, attempts))), *doubts)

    def _as_rank(self, request: Request) -> Attempt:
        attempt = self._run(request)
        if attempt.needs_full_tracing:
            self._request = replace(self._request, repeats_calls=False)
            return self._run(replace(request, repeats_calls=False))
        return attempt

    def _run(self, request: Request) -> Attempt:
        command = self._command
        self._command = replace(command, output="hidden")
        ending, attempts = run_with_memplan(command, request, _VARIABLES)
        if ending.exit_code is None:
            attempt = Attempt(obstacles=(Obstacle.PROGRAM_TIMED_OUT(seconds=command.timeout),))
        else:
            attempt = failure_among(attempts, ending, command) or _largest(attempts)
        return with_aftermath(attempt, ending.aftermath, ending.last_line)


def _largest(attempts: list[Attempt]) -> Attempt:
    """Of the processes of one run."""
    on_gpu = [attempt for attempt in attempts if attempt.trace]
    if not on_gpu:
        return Attempt(obstacles=(Obstacle.NEVER_USED_GPU() if attempts else Obstacle.NO_TORCH(),))
    largest = max(on_gpu, key=lambda attempt: attempt.highest_bytes)
    if len(on_gpu) == 1:
        return largest
    doubts = [doubt for attempt in on_gpu for doubt in attempt.doubts]
    if any(later.started < earlier.ended for earlier, later in pairwise(on_gpu)):
        doubts.append(Doubt.SEVERAL_PROCESSES())
    return largest.adding(Note.LARGEST_PROCESS(processes=len(on_gpu)), *doubts)
