"""A program's process as a probe: real kernels under the target's cap, with the same pace and guards."""

import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch

from memplan.errors import BadInputError
from memplan.measuring.on_gpu import Measurement, unusable_because
from memplan.programs.inside.crashes import traceback_without_memplan
from memplan.programs.inside.session import Session
from memplan.programs.protocol import Request
from memplan.records.results import Probe, ProbeOutcome


class RealSession(Session):
    def __init__(self, folder: Path, request: Request) -> None:
        assert request.probe is not None
        self._probe, self._measurement = request.probe, Measurement(request.probe)
        super().__init__(folder, request)

    def install(self) -> None:
        # Not at once: the program may yet choose its allocator's settings, or fork.
        torch.cuda._lazy_call(self._measurement.cap_allocator)
        super().install()

    def has_used_gpu(self) -> bool:
        return torch.cuda.is_initialized()

    def clock(self) -> int:
        return time.monotonic_ns()

    def fill_report(self, error: BaseException | None) -> None:
        if error is None and not self.has_used_gpu():
            return
        if problem := unusable_because(self._probe):
            self.report.probe = Probe(batch_size=self._probe.batch_size, outcome=ProbeOutcome.NO_GPU, detail=problem)
            return
        marks = max((found.marks for found in self.pacer.optimizers), key=len, default=[])
        seconds = [(end - start) / 1e9 for start, end in pairwise(marks)]
        self._measurement.step_seconds = [statistics.median(seconds or [0])] * len(marks)
        try:
            self.report.probe = (
                self._measurement.after_failure(error) if error else self._measurement.result(ProbeOutcome.FITS)
            )
        except BadInputError as bug:
            self.report.crash, self.report.traceback = str(bug), traceback_without_memplan(error or bug)
