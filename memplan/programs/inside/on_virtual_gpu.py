"""A program's process on the virtual GPU, and how its log becomes a trace."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from memplan.programs.inside import coverage
from memplan.programs.inside.crashes import record_crash
from memplan.programs.inside.growth import find_growths, net_bytes
from memplan.programs.inside.pacing import LoopRecord
from memplan.programs.inside.session import Session
from memplan.programs.protocol import STEADY_STEPS, Request
from memplan.records.trace import Trace
from memplan.virtual.contents import invention
from memplan.virtual.gpu import VirtualGpu
from memplan.virtual.origins import OriginTracker
from memplan.virtual.patching import wrap
from memplan.virtual.shims import modules
from memplan.virtual.shims.foreign_kernels import refuse_foreign_kernels
from memplan.virtual.steady_state import match_steps

_ALLOC_CONF_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class VirtualSession(Session):
    def __init__(self, folder: Path, request: Request) -> None:
        assert request.card is not None
        self._inventor = invention.ScriptInventor(request.invent_high)
        device_count = max(request.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self._gpu = VirtualGpu(request.card, self._inventor, device_count)
        self._for_ever = ExitStack()
        super().__init__(folder, request)

    def install(self) -> None:
        recorder = self._gpu.recorder
        self._for_ever.enter_context(self._gpu.running())
        self._for_ever.enter_context(OriginTracker(recorder).watching())
        # As in torch, the allocator's settings are those of the environment at its first use.
        wrap(recorder, "allocate", self._first_allocation)
        invention.install(self._inventor)
        modules.install(self._gpu)
        refuse_foreign_kernels(self._gpu.doubts)
        super().install()

    def has_used_gpu(self) -> bool:
        return bool(self._gpu.recorder.events)

    def clock(self) -> int:
        return len(self._gpu.recorder.events)

    def repeats(self, marks: list[int]) -> bool:
        recorder = self._gpu.recorder
        earlier, later = (
            [recorder.sizes[event] for event in recorder.events[start:end] if event >= 0]
            for start, end in pairwise(marks[-3:])
        )
        return earlier == later

    def is_growing(self, marks: list[int]) -> bool:
        return len(marks) >= 2 and net_bytes(self._gpu.recorder, *marks[-2:]) > 0

    def joined_world(self, ranks: int) -> None:
        self._gpu.uses(ranks=ranks)

    def fill_report(self, error: BaseException | None) -> None:
        report = self.report
        report.unsettled_counts = self._inventor.unsettled_counts(has_crashed=error is not None)
        report.unsettled_branches = [line for line, matters in self._inventor.branches.items() if matters or error]
        if error is not None:
            record_crash(report, error, fake_data=self.request.fake_data)
            if report.crash and self._gpu.doubts:  # a library may have caught the first error and raised another
                report.obstacle = self._gpu.doubts[0]
        elif any(self._gpu.recorder.sizes):
            report.lacks_steps = coverage.lacks_steps(self.pacer)
            report.trace = self._trace()

    def _first_allocation(self, allocate: Callable[..., int], *args: Any) -> int:
        del self._gpu.recorder.allocate
        if self._gpu.usage.alloc_conf is None:
            self._gpu.uses(alloc_conf=next(filter(None, map(os.environ.get, _ALLOC_CONF_VARIABLES)), None))
        return allocate(*args)

    def _trace(self) -> Trace:
        gpu, recorder, end = self._gpu, self._gpu.recorder, self.clock()
        start, stop, handovers = self._steady_step()
        gpu.uses(cudnn_benchmark=torch.backends.cudnn.benchmark)
        return gpu.trace(
            self.request.batch_size,
            warm_up=recorder.events[:start],
            steady_step=recorder.events[start:stop],
            ending=recorder.events[stop:end],
            handovers=handovers,
            notes=(*coverage.notes(self, self._inventor), *gpu.notes),
            doubts=(*gpu.doubts, *coverage.doubts(self)),
            origins=tuple(recorder.origins),
            growths=find_growths(recorder, [*self.pacer.loops, *self._whole_run()]),
            reach=coverage.reach(self),
        )

    def _steady_step(self) -> tuple[int, int, list[tuple[int, int]]]:
        """A span between two steps of the slowest optimizer that leaves memory as it found it, if there is one."""
        stepped = [found.marks for found in self.pacer.optimizers if len(found.marks) >= STEADY_STEPS]
        for start, stop in pairwise(min(stepped, key=len, default=[])[1:]):
            match = match_steps(self._gpu.recorder, start, stop)
            if not match.growth_bytes:
                return start, stop, match.handovers
        return self.clock(), self.clock(), []

    def _whole_run(self) -> Iterator[LoopRecord]:
        """For growth in a loop that was not shortened."""
        pacer = self.pacer
        marks = max((found.marks for found in pacer.optimizers), key=len, default=[]) or pacer.forward_marks
        yield LoopRecord(None if pacer.was_stopped or self.stands_for_a_long_run else len(marks) - 1, marks)
        if pacer.was_stopped:  # perhaps in an evaluation, long after the last step
            yield LoopRecord(None, [mark for mark in pacer.forward_marks if mark > max(marks, default=0)])
