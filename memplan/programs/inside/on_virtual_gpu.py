"""A program's process on the virtual GPU, and how its log becomes a trace."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from memplan.child.blame import describe_exception
from memplan.findings import Obstacle
from memplan.programs.inside import coverage
from memplan.programs.inside.growth import find_growths, net_bytes
from memplan.programs.inside.missing_data import is_missing_data
from memplan.programs.inside.pacing import LoopRecord
from memplan.programs.inside.saving import has_model
from memplan.programs.inside.session import Session
from memplan.programs.protocol import STEADY_STEPS, Request
from memplan.records.attempt import Attempt
from memplan.virtual.contents.host import is_in_a_constructor
from memplan.virtual.patching import wrap
from memplan.virtual.recording import Recording
from memplan.virtual.steady_state import SteadyStep, match_steps

_ALLOC_CONF_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class VirtualSession(Session):
    def __init__(self, folder: Path, request: Request) -> None:
        assert request.card is not None
        device_count = max(request.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self._recording = Recording(request.card, invent_high=request.invent_high, device_count=device_count)
        self._gpu = self._recording.gpu
        self._gpu.is_building, self._gpu.draws_are_data = is_in_a_constructor, True
        self._for_ever = ExitStack()
        super().__init__(folder, request)

    def install(self) -> None:
        recorder = self._gpu.recorder
        self._for_ever.enter_context(self._recording.running())
        self._for_ever.enter_context(self._recording.origins.watching())
        # As in torch, the allocator's settings are those of the environment at its first use.
        wrap(recorder, "allocate", self._first_allocation)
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

    def attempt(self, error: BaseException | None) -> Attempt:
        recording, recorder = self._recording, self._gpu.recorder
        if error is not None and is_missing_data(error):
            missing = Obstacle.MISSING_DATA(error=describe_exception(error), is_faked=self.request.fake_data)
            return Attempt(obstacles=(missing,))
        if error is not None:
            return recording.failed(error)
        if not any(recorder.sizes):
            return Attempt()
        attempt = recording.succeeded(
            self.request.batch_size,
            self._steady_step(),
            origins=tuple(recorder.origins),
            growths=find_growths(recorder, [*self.pacer.loops, *self._whole_run()]),
            reach=coverage.reach(self),
        )
        attempt.lacks_steps = coverage.lacks_steps(self.pacer)
        return attempt.adding(*coverage.doubts(self), *coverage.notes(self, recording.inventor))

    def _first_allocation(self, allocate: Callable[..., int], *args: Any) -> int:
        del self._gpu.recorder.allocate
        has_model()
        if self._gpu.usage.alloc_conf is None:
            self._gpu.uses(alloc_conf=next(filter(None, map(os.environ.get, _ALLOC_CONF_VARIABLES)), None))
        return allocate(*args)

    def _steady_step(self) -> SteadyStep:
        """A span between two steps of the slowest optimizer that leaves memory as it found it, if there is one."""
        stepped = [record.marks for record in self.pacer.optimizers if len(record.marks) >= STEADY_STEPS]
        for start, stop in pairwise(min(stepped, key=len, default=[])[1:]):
            match = match_steps(self._gpu.recorder, start, stop)
            if not match.growth_bytes:
                return SteadyStep(start, stop, match.handovers)
        return SteadyStep(self.clock(), self.clock(), [])

    def _whole_run(self) -> Iterator[LoopRecord]:
        """For growth in a loop that was not shortened."""
        pacer = self.pacer
        marks = max((record.marks for record in pacer.optimizers), key=len, default=[]) or pacer.forward_marks
        yield LoopRecord(None if pacer.was_stopped or self.stands_for_a_long_run else len(marks) - 1, marks)
        if pacer.was_stopped:  # perhaps in an evaluation, long after the last step
            yield LoopRecord(None, [mark for mark in pacer.forward_marks if mark > max(marks, default=0)])
