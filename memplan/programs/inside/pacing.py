"""Counts what the program does, and decides when enough has been seen."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from memplan.programs.protocol import STEADY_STEPS, Pace
from memplan.virtual.operators import is_in_backward
from memplan.virtual.patching import wrap

PATIENCE_S = 20
"""How long a program may go on, once it is steady, in the hope of something new."""


@dataclass
class LoopRecord:
    planned: int | None
    """How many turns it would really take, if that is known."""
    marks: list[int] = field(default_factory=list)
    """The clock as each turn began, and as the last one ended."""
    trains: bool = True


@dataclass
class _Optimizer:
    optimizer: ref[torch.optim.Optimizer]
    first_parameter: int
    marks: list[int] = field(default_factory=list)
    """The clock after each of its steps."""


class Pacer:
    def __init__(self, pace: Pace, clock: Callable[[], int], stop: Callable[[], None]) -> None:
        self.pace, self.clock, self._stop = pace, clock, stop
        self.steps = self.backward_passes = self.evaluations = 0
        self.was_shortened = self.was_stopped = self.has_replayed = False
        self.optimizers: list[_Optimizer] = []
        self.loops: list[LoopRecord] = []
        self.forward_marks: list[int] = []
        self.unread_loaders: dict[int, tuple[ref[Any], str]] = {}
        self.largest_read_batch = 0
        self._depth = self._rounds = 0
        self._phase_start = 0
        """The index of the first optimizer of the training that is under way."""
        self._trainer_was_asked = False
        self._step_limit = pace.steps
        self._extended_at: set[str] = set()
        self._first_work_time = self._last_step_time = 0.0

    def install(self) -> None:
        wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_step(optimizer))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._after_step(optimizer))
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)

    def fewest_steps(self) -> int | None:
        """Among the optimizers in use. One that only wraps another, as SAM does, never steps itself."""
        stepping = {record.first_parameter for record in self.optimizers if record.marks}
        in_use = [o for o in self.optimizers if o.marks or (o.optimizer() and o.first_parameter not in stepping)]
        least = STEADY_STEPS * self.has_replayed  # a captured step is as steady as it will ever be
        return min((max(least, len(record.marks)) for record in in_use), default=None)

    def most_steps(self) -> int:
        return max((len(record.marks) for record in self.optimizers), default=0)

    def loaders_never_read(self) -> list[tuple[int, str]]:
        """Their batch sizes, and the lines that made them."""
        loaders = [(loader(), line) for loader, line in self.unread_loaders.values()]
        return [(batch_size_of(loader), line) for loader, line in loaders if loader is not None]

    def extend(self, steps: int, line: str) -> None:
        """Let a loop that is known to end take its last turns. Only once, as it may lie within an endless one."""
        if line not in self._extended_at:
            self._extended_at.add(line)
            self._step_limit = max(self._step_limit, self.most_steps() + steps)

    def _new_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if any(record.marks for record in self.optimizers[self._phase_start :]) and self._trainer_was_asked:
            self._phase_start, self._trainer_was_asked = len(self.optimizers), False
        self._record_of(optimizer)

    def _record_of(self, optimizer: torch.optim.Optimizer) -> _Optimizer:
        record = next((record for record in self.optimizers if record.optimizer() is optimizer), None)
        if record is None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"][:1]]
            self.optimizers.append(record := _Optimizer(ref(optimizer), id(parameters[0]) if parameters else 0))
        return record

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.pace.is_exact:
            if min(len(record.marks) for record in [self._record_of(optimizer), *self._stepping()]) >= self.pace.steps:
                self._halt()
        elif self._has_seen_enough():
            # A trainer that is asked to stop takes this one step more, and then the script carries on.
            if self._trainer_was_asked or not _ask_trainer_to_stop():
                self._halt()
            self._trainer_was_asked = True

    def _stepping(self) -> list[_Optimizer]:
        return [record for record in self.optimizers[self._phase_start :] if record.marks]

    def _has_seen_enough(self) -> bool:
        if max((len(record.marks) for record in self._stepping()), default=0) < self._step_limit:
            # Such as a sweep, which makes new optimizers for ever.
            return self.steps >= 8 * self.pace.steps and self._seconds_at_work() > PATIENCE_S
        has_more_to_show = (self.fewest_steps() or 0) < STEADY_STEPS or bool(self.loaders_never_read())
        is_trainer_ready = (self.fewest_steps() or 0) >= STEADY_STEPS and _running_trainer() is not None
        return not has_more_to_show or is_trainer_ready or self._seconds_at_work() > PATIENCE_S

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._record_of(optimizer).marks.append(self.clock())
        self.steps += 1
        self._last_step_time, self._rounds = time.monotonic(), 0

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        is_outermost = not is_in_backward()
        original(*args, **kwargs)
        if is_outermost:
            self.backward_passes += 1
            # With no optimizer, the program updates its weights by hand.
            self.steps += not self.optimizers
            if not self.optimizers and self.steps > self._step_limit:
                self._halt()

    def _replay(self, original: Callable[..., None], graph: Any) -> None:
        """A captured step calls no hook, so each replay counts as one."""
        original(graph)
        self.steps, self.has_replayed = self.steps + 1, True
        self._count_round()

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1 and next(module.parameters(), None) is not None:
            if is_in_backward():  # a checkpoint recomputes
                return
            self.forward_marks.append(self.clock())
            self.evaluations += not torch.is_grad_enabled()
            self._count_round()

    def _leave(self, *_: Any) -> None:
        self._depth = max(0, self._depth - 1)

    def _count_round(self) -> None:
        """Ends a program that goes on and on without an optimizer step."""
        self._first_work_time = self._first_work_time or time.monotonic()
        self._rounds += 1
        patience_s = PATIENCE_S * (6 if self.backward_passes and (self.fewest_steps() or 0) < STEADY_STEPS else 1)
        waited_s = time.monotonic() - max(self._first_work_time, self._last_step_time)
        if self._rounds > self.pace.steps and waited_s > patience_s:
            self._halt()

    def _seconds_at_work(self) -> float:
        self._first_work_time = self._first_work_time or time.monotonic()
        return time.monotonic() - self._first_work_time

    def _halt(self) -> None:
        self.was_stopped = True
        self._stop()


def batch_size_of(loader: Any) -> int:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else 0


def _running_trainer() -> Any:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in ("fit", "train"):
            owner = frame.f_locals.get("self")
            if hasattr(owner, "should_stop") or hasattr(getattr(owner, "control", None), "should_training_stop"):
                return owner
        frame = frame.f_back
    return None


def _ask_trainer_to_stop() -> bool:
    """Lightning's and transformers' trainers have public switches for it, and evaluate on their way out."""
    trainer = _running_trainer()
    if hasattr(trainer, "control"):
        trainer.control.should_training_stop = True
        trainer.control.should_evaluate = trainer.eval_dataset is not None and trainer.args.eval_strategy != "no"
    elif trainer is not None:
        trainer.should_stop = True
    return trainer is not None
