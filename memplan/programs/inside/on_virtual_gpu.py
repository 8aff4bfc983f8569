"""A program's process on the virtual GPU, and how its log becomes a trace."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from memplan.child.blame import describe_exception
from memplan.findings import Doubt, Obstacle
from memplan.guard.layout import has_interfered
from memplan.patching import wrap
from memplan.programs.inside import coverage
from memplan.programs.inside.following import Follower
from memplan.programs.inside.loaders import follow_loaders
from memplan.programs.inside.missing_data import is_missing_data
from memplan.programs.inside.rewriting import IdleHooks, rewritten, use_hooks
from memplan.programs.inside.saving import has_model
from memplan.programs.inside.session import Session
from memplan.programs.protocol import STEADY_STEPS, Request
from memplan.records.attempt import Attempt, Run
from memplan.records.trace import Role
from memplan.virtual.log.steady_state import SteadyStep, match_steps
from memplan.virtual.recording import Recording
from memplan.virtual.repeats.memory import Repeats
from memplan.virtual.state import findings
from memplan.virtual.values.host import is_in_a_constructor

_ALLOC_CONF_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class VirtualSession(Session):
    def __init__(self, folder: Path, request: Request) -> None:
        assert request.card is not None
        device_count = max(request.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self._recording = Recording(request.card, run=request.run, device_count=device_count)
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
        repeats = Repeats(self.pacer.count_forward, is_on=self.request.repeats_calls)
        repeats.install()
        self._follower = follower = Follower(self.pacer, repeats, other_way=self.request.run is Run.OTHER_WAY)
        self.pacer.on_begun, self.pacer.on_late = follower.conditions.end_set_up, follower.conditions.give_up_on_all
        recorder.on_tracked = lambda *made: (
            None if self.pacer.is_inside or recorder.role is Role.WORKSPACE else follower.saw(*made)
        )
        follow_loaders(self.pacer, follower)
        use_hooks(follower)
        os.register_at_fork(after_in_child=lambda: use_hooks(IdleHooks()))

    def has_used_gpu(self) -> bool:
        return bool(self._gpu.recorder.sizes)

    def clock(self) -> int | None:
        log = self._gpu.recorder.log
        return None if log.was_quiet else len(log.events)

    def joined_world(self, ranks: int) -> None:
        self._gpu.uses(ranks=ranks)

    def attempt(self, error: BaseException | None) -> Attempt:
        use_hooks(IdleHooks())
        if error is not None:
            attempt = self._failed(error)
        else:
            attempt = self._succeeded() if any(self._gpu.recorder.sizes) else Attempt()
        attempt.needs_full_tracing = any(finding.kind is Doubt.REPEAT_DIFFERENTIATED for finding in findings)
        attempt.unsettled_branches += self._follower.conditions.unsettled()
        attempt.other_ranks = self.world.other_ranks(rewritten.values(), self._follower.conditions.ranks_named)
        attempt.broadcasts = self.world.sent
        return attempt

    def _failed(self, error: BaseException) -> Attempt:
        """Once turns were left out or a branch was forced, a crash may be memplan's doing."""
        if where := self._follower.conditions.forced_line or next(iter(self.pacer.cut_at), "") * (
            not self.request.pace.steps
        ):
            return self._succeeded().adding(Doubt.BROKE_WHEN_HURRIED(where, error=describe_exception(error)))
        if is_missing_data(error):
            missing = Obstacle.MISSING_DATA(error=describe_exception(error), is_faked=self.request.fake_data)
            failed = Attempt(obstacles=(missing,))
        else:
            failed = self._recording.failed(error)
        if any(self._gpu.recorder.sizes) and has_interfered(str(self._folder)):
            # The guard may turn out to be the cause, and then running out of memory before it still counts.
            return replace(failed, trace=self._succeeded().trace)
        return failed

    def _succeeded(self) -> Attempt:
        self._follower.close()
        growths, reach = tuple(self._follower.growths.values()), coverage.reach(self)
        attempt = self._recording.succeeded(self.request.batch_size, self._steady_step(), growths=growths, reach=reach)
        return attempt.adding(*coverage.doubts(self, self._follower), *coverage.notes(self, self._recording.inventor))

    def _first_allocation(self, allocate: Callable[..., int], *args: Any) -> int:
        del self._gpu.recorder.allocate
        has_model()
        if self._gpu.usage.alloc_conf is None:
            # torch takes the first that is set, even if it is empty.
            first = next((os.environ[name] for name in _ALLOC_CONF_VARIABLES if name in os.environ), None)
            self._gpu.uses(alloc_conf=first or None)
        return allocate(*args)

    def _steady_step(self) -> SteadyStep:
        """A span between two steps of the slowest optimizer that leaves memory as it found it, if there is one."""
        stepped = [record.marks for record in self.pacer.optimizers if len(record.marks) >= STEADY_STEPS]
        for start, stop in pairwise(min(stepped, key=len, default=[])[1:]):
            match = match_steps(self._gpu.recorder, start, stop)
            if not match.growth_bytes:
                return SteadyStep(start, stop, match.handovers)
        return SteadyStep(0, 0, [])
