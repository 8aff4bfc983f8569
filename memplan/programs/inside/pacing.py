"""Counts what the program does, and keeps the time that it may take."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from memplan.patching import wrap
from memplan.programs.protocol import STEADY_STEPS, Pace
from memplan.virtual.libraries import lightning, transformers
from memplan.virtual.operators.schema import is_in_backward
from memplan.virtual.user_code import here

# Shares of the time allowed. A run is hurried by leaving out turns; when late, its branches are forced and its
# trainer is asked to finish; when overdue, it is stopped.
_EARLIEST_HURRY, _HURRY, _LATE, _OVERDUE, _STOP = 0.15, 0.55, 0.85, 1.0, 1.5
# A loop that would take this many times the time allowed is not worth waiting for.
_HOPELESS = 10
_FEWEST_BEATS = 40


@dataclass
class _Optimizer:
    optimizer: ref[torch.optim.Optimizer]
    first_parameter: int
    steps: int = 0
    marks: list[int] = field(default_factory=list)
    """The clock after each of its steps, for as long as there is one."""


class Pacer:
    def __init__(self, pace: Pace, clock: Callable[[], int | None], stop: Callable[[], None]) -> None:
        self.pace, self._clock, self._stop = pace, clock, stop
        self.steps = self.backward_passes = self.evaluations = 0
        self.beats = 0
        """Forward passes, backward passes and replays of a graph."""
        self.has_replayed = self.is_hurried = self.is_late = self.is_overdue = False
        self.cut_at: dict[str, None] = {}
        """The loops of which turns were left out."""
        self.on_begun: Callable[[], None] = lambda: None
        self.on_late: Callable[[], None] = lambda: None
        self.optimizers: list[_Optimizer] = []
        self.unread_loaders: dict[int, tuple[ref[Any], str]] = {}
        self._depth = 0
        self._began: float | None = None

    def install(self) -> None:
        wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_step(optimizer))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._after_step(optimizer))
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)

    @property
    def is_inside(self) -> bool:
        """Of a model or a backward pass, whose loops are part of one step."""
        return bool(self._depth) or is_in_backward()

    @property
    def seconds(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.pace.seconds - self.seconds)

    def is_overdue_now(self) -> bool:
        self.look_at_the_clock()
        return self.is_overdue

    def expect(self, seconds: float) -> None:
        if seconds > _HOPELESS * self.pace.seconds and self.seconds > _EARLIEST_HURRY * self.pace.seconds:
            self.is_hurried = not self.pace.steps

    def look_at_the_clock(self, has_begun: bool = True) -> None:
        if self._began is None and has_begun:
            self._began = time.monotonic()
            self.on_begun()
        share = self.seconds / self.pace.seconds
        if self.pace.steps:
            if not self.backward_passes and self.evaluations > self.pace.steps and share > _HURRY:
                self._stop()
            return
        self.is_hurried |= share > _HURRY
        if share > _LATE and not self.is_late:
            self.is_late = True
            self.on_late()
        self.is_overdue = share > _OVERDUE
        if self.seconds > _STOP * (self.pace.seconds + self.pace.grace_seconds) and self.beats > _FEWEST_BEATS:
            self._stop()

    def count_forward(self) -> None:
        self.beats += 1
        self.evaluations += not torch.is_grad_enabled()
        self.look_at_the_clock()

    def fewest_steps(self) -> int | None:
        """Among the optimizers in use. One that only wraps another, as SAM does, never steps itself."""
        stepping = {record.first_parameter for record in self.optimizers if record.steps}
        in_use = [o for o in self.optimizers if o.steps or (o.optimizer() and o.first_parameter not in stepping)]
        least = STEADY_STEPS * self.has_replayed  # a captured step is as steady as it will ever be
        return min((max(least, record.steps) for record in in_use), default=None)

    def most_steps(self) -> int:
        return max((record.steps for record in self.optimizers), default=0)

    def loaders_never_read(self) -> tuple[str, ...]:
        return tuple(line for loader, line in self.unread_loaders.values() if loader() is not None)

    def _new_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._record_of(optimizer)

    def _record_of(self, optimizer: torch.optim.Optimizer) -> _Optimizer:
        record = next((record for record in self.optimizers if record.optimizer() is optimizer), None)
        if record is None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"][:1]]
            self.optimizers.append(record := _Optimizer(ref(optimizer), id(parameters[0]) if parameters else 0))
        return record

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepping = [
            self._record_of(optimizer),
            *(record for record in self.optimizers if record.steps and record.optimizer()),
        ]
        if self.pace.steps and min(record.steps for record in stepping) >= self.pace.steps:
            self._stop()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        record = self._record_of(optimizer)
        record.steps += 1
        self.steps += 1
        if (mark := self._clock()) is not None:
            record.marks.append(mark)
        if self.is_overdue and record.steps >= STEADY_STEPS and (lightning.finish_soon() or transformers.finish_soon()):
            self.cut_at[here()] = None

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        is_outermost = not is_in_backward()
        original(*args, **kwargs)
        if is_outermost:
            self.backward_passes += 1
            self._count_by_hand(not self.optimizers)

    def _replay(self, original: Callable[..., None], graph: Any) -> None:
        """A captured step calls no hook, so each replay counts as one."""
        original(graph)
        self.has_replayed = True
        self._count_by_hand(True)

    def _count_by_hand(self, is_step: bool) -> None:
        self.beats += 1
        self.steps += is_step
        if is_step and self.pace.steps and self.steps > self.pace.steps:
            self._stop()
        self.look_at_the_clock()

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1 and not is_in_backward() and next(module.parameters(), None) is not None:
            self.count_forward()

    def _leave(self, *_: Any) -> None:
        self._depth = max(0, self._depth - 1)
