"""Attempts at a whole program on the virtual GPU."""

from dataclasses import replace
from itertools import pairwise

from gpu_catalog import Card
from memplan.child.worker import VIRTUAL_GPU_VARIABLES
from memplan.errors import CouldNotTellError
from memplan.findings import Doubt, Findings, Note, Obstacle, doubts_among
from memplan.programs.launch import failure_among, run_with_memplan
from memplan.programs.protocol import Pace, Request
from memplan.records.attempt import Attempt
from memplan.records.command import Command

# Enough for three optimizer steps that each accumulate 16 batches.
_LONGER_PACE = Pace(batches=48, is_gentle=True)
_VARIABLES = {**VIRTUAL_GPU_VARIABLES, "HF_DEACTIVATE_ASYNC_LOAD": "1"}


class ProgramAttempts:
    """Each call runs the program. What it prints is shown only the first time."""

    def __init__(self, command: Command, batch_size: int, card: Card) -> None:
        if command.black_box:
            raise CouldNotTellError(Obstacle.BLACK_BOX())
        pace = Pace.of_exactly(command.steps) if command.steps else Pace()
        self._command = command
        self._notes: Findings = ()
        self._request = Request(
            pace=pace, fake_data=command.fake_data, gpus=command.gpus, batch_size=batch_size, card=card
        )

    def __call__(self, *, invent_high: bool) -> Attempt:
        attempt = self._run(replace(self._request, invent_high=invent_high))
        if (
            attempt.was_shortened
            and (attempt.crash or attempt.lacks_steps)
            and not (self._command.steps or invent_high)
        ):
            self._request = replace(self._request, pace=_LONGER_PACE)
            return self._run(self._request)
        return attempt

    def _run(self, request: Request) -> Attempt:
        command, self._command = self._command, replace(self._command, output="hidden", discard_files=True)
        ending, attempts = run_with_memplan(command, request, _VARIABLES)
        self._notes = self._notes or ending.notes  # only the first run leaves files
        if ending.exit_code is None:
            return Attempt(obstacles=(Obstacle.PROGRAM_TIMED_OUT(seconds=command.timeout), *self._notes))
        attempt = failure_among(attempts, ending, command) or _largest(attempts)
        if attempt.obstacles:
            return replace(attempt, obstacles=(*attempt.obstacles, *self._notes))
        return attempt.adding(*self._notes) if attempt.trace else attempt


def _largest(attempts: list[Attempt]) -> Attempt:
    """Of the processes of one run."""
    on_gpu = [attempt for attempt in attempts if attempt.trace]
    if not on_gpu:
        return Attempt(obstacles=(Obstacle.NEVER_USED_GPU() if attempts else Obstacle.NO_TORCH(),))
    largest = max(on_gpu, key=lambda attempt: attempt.highest_bytes)
    if len(on_gpu) == 1:
        return largest
    doubts = [doubt for attempt in on_gpu if attempt.trace for doubt in doubts_among(attempt.trace.findings)]
    if any(later.started < earlier.ended for earlier, later in pairwise(on_gpu)):
        doubts.append(Doubt.SEVERAL_PROCESSES())
    return largest.adding(Note.LARGEST_PROCESS(processes=len(on_gpu)), *doubts)
