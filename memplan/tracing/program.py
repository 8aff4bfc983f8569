"""Traces a program on the virtual GPU. It runs once, unless that run leaves a question which another can answer."""

from dataclasses import replace
from itertools import pairwise

from gpu_catalog import Card
from memplan.child.process import VIRTUAL_GPU_VARIABLES, describe_exit
from memplan.errors import BadInputError, CouldNotTellError
from memplan.programs.launch import Ending, run_with_memplan
from memplan.programs.protocol import Pace, Report, Request
from memplan.records.command import Command
from memplan.records.trace import Trace

# Enough for three optimizer steps that each accumulate 16 batches.
_LONGER_PACE = Pace(batches=48, is_gentle=True)
_VARIABLES = {**VIRTUAL_GPU_VARIABLES, "HF_DEACTIVATE_ASYNC_LOAD": "1"}


def trace_command(command: Command, batch_size: int, card: Card) -> Trace:
    if command.black_box:
        raise CouldNotTellError("A black box is not traced.")
    pace = Pace.of_exactly(command.steps) if command.steps else Pace()
    request = Request(pace=pace, fake_data=command.fake_data, gpus=command.gpus, batch_size=batch_size, card=card)
    report = _run(command, request)
    quietly = replace(command, output="hidden")
    if report.was_shortened and (report.crash or report.lacks_steps) and not command.steps:
        request = replace(request, pace=_LONGER_PACE)
        report = _run(quietly, request)
    if not report.obstacle and (report.unsettled_counts or report.unsettled_branches):
        report = _reconcile(report, _run(quietly, replace(request, invent_high=True)))
    raise_if_failed(command, report)
    assert report.trace is not None
    return report.trace


def raise_if_failed(command: Command, report: Report) -> None:
    if report.obstacle:
        raise CouldNotTellError(report.obstacle)
    if report.crash:
        error = BadInputError(f"{command} failed: {report.crash}")
        if report.traceback:
            error.add_note(report.traceback)
        raise error


def failure_among(reports: list[Report], ending: Ending) -> Report | None:
    """The first process that failed, or else the command itself if it did."""
    failed = next((report for report in reports if report.crash or report.obstacle), None)
    if failed or not ending.exit_code:
        return failed
    if ending.exit_code < 0:
        return Report(obstacle=f"The program {describe_exit(ending.exit_code)}.")
    last_lines = "\n".join(ending.output.splitlines()[-20:])
    last = reports[-1] if reports else Report()
    if last.trace and last.trace.doubts and not last.lacks_steps:
        return Report(obstacle=" ".join(last.trace.doubts))
    return replace(last, crash=f"it {describe_exit(ending.exit_code)}.", traceback=last_lines)


def _run(command: Command, request: Request) -> Report:
    ending, reports = run_with_memplan(command, request, _VARIABLES)
    if ending.exit_code is None:
        return Report(obstacle=f"It was still running after {command.timeout:g} seconds; --timeout allows more.")
    if failed := failure_among(reports, ending):
        return failed
    on_gpu = [report for report in reports if report.trace]
    if not on_gpu:
        advice = (
            "Does it need a flag such as --cuda?"
            if reports
            else "It did not import torch, or ended abruptly. Other frameworks need `fit --probe --black-box`."
        )
        return Report(obstacle=f"The program never used the GPU. {advice}")
    largest = max(on_gpu, key=_highest_bytes)
    if len(on_gpu) == 1:
        return largest
    doubts = [doubt for report in on_gpu if report.trace for doubt in report.trace.doubts]
    if any(later.started < earlier.ended for earlier, later in pairwise(on_gpu)):
        doubts.append("Several processes use the GPU at once, and memplan sizes only one.")
    return _amended(largest, f"{len(on_gpu)} processes used the GPU, and the largest is shown.", *doubts)


def _reconcile(first: Report, second: Report) -> Report:
    """Choose between two runs that were given different values for what the program read back."""
    counts, branches = (", ".join(lines) for lines in (first.unsettled_counts, first.unsettled_branches))
    finished = [report for report in (first, second) if report.trace and not report.crash and not report.obstacle]
    if not finished:
        if first.crash == second.crash:
            return first
        return Report(obstacle=f"It fails on invented values, read at {counts or branches}: {first.crash}")
    largest = max(finished, key=_highest_bytes)
    if len(finished) == 2 and _allocate_alike(first, second):
        return first
    if counts:
        return _amended(largest, "", f"Its memory depends on numbers in the data, which were invented at {counts}.")
    return _amended(largest, f"Both ways were tried at {branches}, and the larger that runs is shown.")


def _allocate_alike(first: Report, second: Report) -> bool:
    """As far as both got: a run can be stopped by the clock."""
    assert first.trace and second.trace
    return all(one == other for one, other in zip(first.trace.sizes, second.trace.sizes, strict=False)) and (
        _highest_bytes(first) == _highest_bytes(second)
    )


def _highest_bytes(report: Report) -> int:
    return report.trace.highest_tensor_bytes() if report.trace else 0


def _amended(report: Report, note: str, *doubts: str) -> Report:
    assert report.trace is not None
    notes = (*report.trace.notes, note) if note else report.trace.notes
    return replace(report, trace=replace(report.trace, notes=notes, doubts=(*report.trace.doubts, *doubts)))
