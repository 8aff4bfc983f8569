"""Puts the parts together in the program's process, and says in the end what they leave open."""

import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memplan.child.blame import describe_exception
from memplan.findings import Doubt, Finding, Note, Reason
from memplan.following import adapters, environments, swept_draws, threads, work
from memplan.following.conditions.clock import Clock
from memplan.following.conditions.listener import Listener
from memplan.following.conditions.timers import Timers
from memplan.following.data.loaders import follow_loaders
from memplan.following.data.reader import Loaders
from memplan.following.files import SkippedFiles
from memplan.following.growth import Growths
from memplan.following.handlers import FullCard, may_have_cut_work_short
from memplan.following.interpreter.slots import Untraced, are_frames_readable
from memplan.following.progress import Progress
from memplan.following.scorers import Scorers
from memplan.following.skipping.skipper import A_DRAW, Skipper
from memplan.following.skipping.state.marks import INVENTED
from memplan.following.skipping.state.terms import Source
from memplan.following.territory import is_known, is_watched
from memplan.following.work import Work
from memplan.patching import when_imported, wrap
from memplan.records.conditions import Dependence, Plan
from memplan.records.trace import Growth
from memplan.virtual.crashes import may_stem_from_values, obstacle_in_work
from memplan.virtual.dispatch.mode import VirtualDispatch
from memplan.virtual.gpu import VirtualGpu
from memplan.virtual.state import findings as found_so_far
from memplan.virtual.state import found
from memplan.virtual.user_code import here, short_line, user_lines
from memplan.virtual.values.invention import Inventor

# A short program is simply run, and the allocator sees the first steps of a long one as they come.
_SHARE_BEFORE_SKIPPING = 0.02
_BEATS_BEFORE_SKIPPING = 6
_SHARE_BEFORE_BOUNDING = 0.1
# A model that is very large may take more than all that is allowed for its first steps.
_FEWEST_BEATS = 40
_MOST_SHARE = 3
# So many operators count as a beat. The first time it takes more than any optimizer's step has.
_OPERATORS_FOR_A_FIRST_BEAT = 30_000
_OPERATORS_FOR_A_BEAT = 1000
_MOST_EVENTS = 150_000
_BEATS_BETWEEN_WRITES = 64
_BEAT_TO_CHECK_SHARING = 4
_SEED = 0


class Follower:
    """Follows one run of the program: it hears each operator and beat, charges for them, and drives the shortcuts."""

    def __init__(
        self,
        gpu: VirtualGpu,
        inventor: Inventor,
        progress: Progress,
        budget: Work,
        plan: Plan,
        *,
        raises_when_full: bool,
    ) -> None:
        self._gpu = gpu
        self._inventor = inventor
        self._progress = progress
        self._budget = budget
        pace = progress.pace
        self._may_skip = pace.skips_turns and not pace.steps and are_frames_readable()
        self._is_bounded = pace.seconds is not None and not pace.steps
        self._clock = Clock(is_fast=plan.has_other_values)
        self.listener = Listener(plan, progress, self._has_read_unknown, self._spend, self._caught)
        self._timers = Timers(self.listener.happens)
        self._skipper = Skipper(progress, budget, self._heard_unknown, self._meet_endless_loop)
        self.listener.as_invented = lambda number: self._skipper.tracer.recording.marks.marked(number, INVENTED)
        self._loaders = Loaders(budget, self._refuse)
        self._loaders.may_stand_in = lambda: self._skipper.tracer.is_on
        self._skipper.has_stood_in = lambda: self._loaders.has_stood_in
        self._files = SkippedFiles(progress, self.listener.may_count_files)
        self._skipper.on_jump = self._files.note_jump
        self._growths = Growths(gpu.recorder)
        self.full_card = FullCard(gpu)
        if not raises_when_full:
            self.full_card.limit_bytes = math.inf
        inventor.follow_program(has_other_values=plan.has_other_values, is_of_interest=lambda file: not is_known(file))
        inventor.is_heard_elsewhere = self.listener.hears_branch
        self.endless_at = ""
        self.was_interrupted = False
        self._has_begun = False
        self._must_interrupt = False
        self._operators_since_beat = 0
        self._most_operators_without_a_beat = _OPERATORS_FOR_A_FIRST_BEAT

    def install(self) -> None:
        self._progress.on_beat = self._beat
        self._progress.on_done = lambda: self.full_card.pass_is_done(sys._getframe(1))
        self._gpu.untraced = Untraced
        self._gpu.on_compiled_call = self._beat_for_a_graph
        self._gpu.sweeps.on_trying = lambda: self._refuse("sweep")
        self._gpu.on_exact_statistic = lambda: self._refuse("statistic")
        self._gpu.depends_on = self._skipper.depends_on
        wrap(VirtualDispatch, "__torch_dispatch__", self._dispatch)
        # No profiler listens, and the marks that optimizers leave for one would be a sixth of a small step.
        wrap(torch.autograd.profiler.record_function, "__enter__", lambda _, mark: mark)
        wrap(torch.autograd.profiler.record_function, "__exit__", lambda *_: None)
        self._clock.install()
        self._timers.install()
        # Whatever the program does not seed itself goes alike in every run.
        random.seed(_SEED)
        torch.default_generator.manual_seed(_SEED)
        when_imported("numpy.random", lambda module: module.seed(_SEED), is_required=False)
        when_imported("tqdm.std", lambda module: setattr(module.tqdm, "monitor_interval", 0), is_required=False)
        if self._may_skip:
            adapters.install()
            environments.install(self.listener.happens)
            Scorers(self._progress, self._refuse, self.listener.as_invented).install()
            threads.install()
            self._files.install()
        follow_loaders(self._progress, self._loaders if self._may_skip else None, is_virtual=True)

    def close(self) -> None:
        self._progress.on_beat = lambda: None
        self._is_bounded = False
        self.full_card.forget_doomed()
        if self._skipper.tracer.is_on:
            self._skipper.tracer.stop(sys._getframe())

    @property
    def has_skipped(self) -> bool:
        """Whether any shortcut was taken, which could be to blame for a crash."""
        gpu = self._gpu
        has_bounded = gpu.varying_selections.was_any_bounded or (swept_draws.is_installed() and bool(gpu.sweeps))
        return bool(self._budget.saved) or self._loaders.has_stood_in or has_bounded

    @property
    def could_run_whole(self) -> bool:
        """Whether shortcuts were taken, though the work allowed would do for a run without them."""
        return self.has_skipped and self._budget.spent + self._budget.saved < self._budget.allowed

    def growths(self, *, was_stopped: bool) -> tuple[Growth, ...]:
        return self._growths.found(self._progress.beats, is_endless=bool(self.endless_at), was_stopped=was_stopped)

    def findings(self, stopped_at: str) -> Iterator[Finding]:
        """Yield what limits the answer of this run. `stopped_at` is empty if the program got to its end."""
        progress = self._progress
        if progress.pace.steps and (progress.cut_at or stopped_at):
            yield Reason.ONLY_SOME_STEPS(steps=progress.pace.steps)
        elif progress.cut_at:
            yield Note.TURNS_LEFT_OUT(lines=tuple(progress.cut_at))
        if stopped_at and not progress.pace.steps and not self.was_interrupted:
            yield self._why_stopped(stopped_at)
        if self.full_card.unrecovered:
            yield Doubt.RAN_OUT_AND_GAVE_UP(self.full_card.raised_at)
        if any(finding.kind is Note.BATCHES_SAMPLED for finding in found_so_far):
            for site in self.listener.counts_in_data.waiting():
                yield Doubt.DATA_WAITS_FOR_A_COUNT(short_line(site.file, site.lines[0]), code=site.code)
        yield from self._files.doubts()
        yield from map(Doubt.VALUES_UNTRIED, self._gpu.sweeps.cut_short())
        if self._gpu.sweeps:
            yield Note.VALUES_SWEPT()
        if self.endless_at:
            yield Note.ENDLESS(self.endless_at)
        if unread := progress.loaders_never_read():
            yield Note.LOADERS_UNREAD(lines=unread)
        if self._inventor.total:
            yield Note.METRICS_INVENTED()

    def _why_stopped(self, stopped_at: str) -> Finding:
        if refusal := self._skipper.refusal:
            return Doubt.STOPPED(refusal.where, cause=refusal.cause, subject=refusal.subject)
        is_python_at_fault = self._progress.pace.skips_turns and not self._may_skip
        return Doubt.STOPPED(stopped_at, cause="python" if is_python_at_fault else "none", subject=None)

    @property
    def _is_time_to_skip(self) -> bool:
        return self._budget.share_spent > _SHARE_BEFORE_SKIPPING and self._progress.beats >= _BEATS_BEFORE_SKIPPING

    def _refuse(self, cause: str, subject: str = "") -> None:
        self._skipper.tracer.recording.refuse(cause, subject)

    def _has_read_unknown(self) -> bool:
        """Return whether the program has read an invented value or the clock."""
        return bool(self._inventor.total or self._clock.was_read_by_program)

    def _heard_unknown(self, source: Source) -> None:
        self.listener.depends(Dependence.INVENTED if source is Source.INVENTED else Dependence.CHANCE)

    def _dispatch(
        self, original: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run one operator, raise the error of a full card if a handler waits for it, and charge for the work."""
        if self._skipper.tracer.is_on:
            with Untraced():
                result = original(mode, func, types, args, kwargs)
        else:
            result = original(mode, func, types, args, kwargs)
        is_full = self._gpu.recorder.log.live_bytes > self.full_card.limit_bytes
        if is_full and (error := self.full_card.error_to_raise(sys._getframe())):
            del result
            raise error.pop()
        self._operators_since_beat += 1
        if self._operators_since_beat > self._most_operators_without_a_beat:
            self._beat_without_a_model()
        self._spend(work.OPERATOR + work.HOST_ELEMENT * self._gpu.take_host_elements())
        return result

    def _beat_for_a_graph(self) -> None:
        """Count the call of a compiled function as a model's, since its graph calls no module."""
        if not self._progress.is_inside:
            self._progress.count_pass()

    def _beat_without_a_model(self) -> None:
        """Count a long run of operators as a beat, so that a loop over bare tensors is followed too."""
        gpu = self._gpu
        if self._progress.is_inside or gpu.is_reading_data or self._skipper.tracer.muted or gpu.is_building():
            self._operators_since_beat = 0
        elif any(gpu.recorder.sizes):
            self._progress.beat()
            self._most_operators_without_a_beat = _OPERATORS_FOR_A_BEAT

    def _spend(self, cost: float) -> None:
        """Charge for work, and stop the program if it has used up what is allowed."""
        budget = self._budget
        budget.spent += cost
        self._skipper.count_instructions()
        if budget.spent > budget.allowed and budget.left < 0 and self._may_be_stopped():
            self._progress.stop()

    def _may_be_stopped(self) -> bool:
        if not (self._is_bounded and self._has_begun) or self._gpu.is_reading_data:
            return False
        return self._progress.beats > _FEWEST_BEATS or self._budget.share_spent > _MOST_SHARE

    def _beat(self) -> None:
        """Pass a beat on to every part. The budget starts at the first, so that start-up is free."""
        progress = self._progress
        self._operators_since_beat = 0
        self._most_operators_without_a_beat = _OPERATORS_FOR_A_FIRST_BEAT
        if not self._has_begun:
            self._has_begun = True
            self._budget.spent = 0
        with Untraced():
            self._gpu.work.cut()
            self.listener.beat()
            self._gpu.sweeps.beat()
            self.full_card.forget_doomed()
            place = user_lines()
            self._growths.note(place, progress.tally[place], progress.beats)
            progress.tally[place] += 1
            self._keep_log_short()
        if progress.beats == _BEAT_TO_CHECK_SHARING and not self._gpu.partitions.were_treated_alike():
            progress.stop()  # it is to be run again with no rows shared, so the rest would be wasted
        self._timers.beat()
        if self._must_interrupt:
            self._interrupt()
        if self._may_skip and self._is_time_to_skip:
            self._skipper.beat(sys._getframe())
            self._bound_what_is_in_the_way()
        self._spend(work.BEAT)

    def _bound_what_is_in_the_way(self) -> None:
        """If turns cannot be left out, start to bound selections, invent the allocator's figures and sweep draws."""
        refusal = self._skipper.refusal
        if refusal is None:
            return
        # What is exact first gets its chance.
        is_late = self._budget.share_spent > _SHARE_BEFORE_BOUNDING
        self._gpu.varying_selections.may_be_bounded = is_late
        if refusal.cause == "statistic" and is_late:
            self._gpu.invents_statistics = True
        if refusal.cause == "draw" or (refusal.subject == A_DRAW and is_late):
            with Untraced():
                swept_draws.install()

    def _keep_log_short(self) -> None:
        """Have the log keep only what lasts and the way to the peak, once it is long and only one GPU is in use."""
        recorder = self._gpu.recorder
        log = recorder.log
        if len(recorder.used_devices) > 1:
            log.be_complete()
        elif not log.is_quiet and len(log.events) > _MOST_EVENTS:
            log.be_quiet()
        elif log.is_quiet and self._progress.beats % _BEATS_BETWEEN_WRITES == 0:
            log.write_what_lasts(len(recorder.sizes))

    def _meet_endless_loop(self, streams: list[Any], file: str, where: str) -> None:
        """End a loop as it would end in life: its data runs out, its condition is met, or it is interrupted."""
        self.endless_at = where
        for stream in streams:
            stream.end_now()
        if streams or self.listener.leave_loop():
            return
        if not is_watched(file):
            found(Doubt.STOPPED(where, cause="endless", subject=""))
        self._must_interrupt = True

    def _interrupt(self) -> None:
        self._must_interrupt = False
        if self.was_interrupted:
            self._progress.stop()
        self.was_interrupted = True
        raise KeyboardInterrupt

    def _caught(self, error: BaseException) -> None:
        """Raise a doubt if the program has caught an error of memplan's making, and so may leave work undone."""
        if obstacle := obstacle_in_work(error):
            found(obstacle)
        elif self.listener.has_forced_a_failure:  # another run does the work that this one misses
            return
        elif self._inventor.total and may_stem_from_values(error) and may_have_cut_work_short(error):
            found(Doubt.SWALLOWED(here(), error=describe_exception(error)))
        elif self._files.are_missing and isinstance(error, FileNotFoundError) and may_have_cut_work_short(error):
            found(Doubt.FILES_UNWRITTEN(here()))
