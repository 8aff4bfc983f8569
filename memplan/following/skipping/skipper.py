"""Runs between two turns: learns the one that has ended, and moves the program as far ahead as is safe."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from io import StringIO
from types import FrameType
from typing import Any

from memplan.following import work
from memplan.following.progress import Progress
from memplan.following.skipping.learning import logs, registers
from memplan.following.skipping.learning.turns import Turn, Turns
from memplan.following.skipping.recording.recording import Recording, Refusal
from memplan.following.skipping.recording.tracer import Tracer
from memplan.following.skipping.simulating import endless
from memplan.following.skipping.simulating.machine import Machine, was_restarted
from memplan.following.skipping.simulating.simulation import Jump, Simulation
from memplan.following.skipping.state.marks import Marks
from memplan.following.skipping.state.paths import Paths
from memplan.following.skipping.state.snapshot import Snapshot
from memplan.following.skipping.state.terms import Expressions, Source, Term, is_register
from memplan.following.skipping.state.walk import take_snapshot
from memplan.following.territory import is_watched
from memplan.following.work import Work
from memplan.virtual.gpu import process
from memplan.virtual.state import thread
from memplan.virtual.user_code import here, short_line

# Shares of the work allowed. Tracing stops when it has cost this much more than it has saved, and earns the right to
# start again by waiting.
_GRANT = 0.5
_LATER_GRANT = 0.075
_MOST_CREDIT = 1.5
_EARNED_BY_WAITING = 0.2
_FIRST_HORIZON_SHARE = 0.01
_HORIZON_GROWTH = 3
_FIRST_MOST_TURNS = 10**7
_MOST_UNCOUNTED = 200_000
A_DRAW = "a random draw"
"""Is blamed where no variable is."""


@dataclass
class _Start:
    """The state of things when the running turn began."""

    shape: int
    allocation: int
    live_bytes: int
    tally: Counter[Hashable]
    work: float
    call: int


class Skipper:
    """Drives the skipping of turns, and limits how much work goes into tracing.

    `on_unknown` hears of a branch on a value that is not exact. `on_endless` hears of a loop that will do nothing new,
    with the streams that it reads, its file and its line.
    """

    def __init__(
        self,
        progress: Progress,
        budget: Work,
        on_unknown: Callable[[Source], None],
        on_endless: Callable[[list[Any], str, str], None],
    ) -> None:
        self._progress = progress
        self._budget = budget
        self._on_unknown = on_unknown
        self._on_endless = on_endless
        self._paths = Paths()
        self._expressions = Expressions()
        self._stale_items = Marks()
        self._turns = Turns(self._paths)
        self.tracer = Tracer(self._new_recording(is_active=False), self._end_turn)
        self.refusal: Refusal | None = None
        """Why the latest turns were not left out."""
        self.has_stood_in: Callable[[], bool] = lambda: False
        self.on_jump: Callable[[list[Any]], None] = lambda files: None
        """Is told which files the program has open for writing."""
        self._start: _Start | None = None
        self._credit = _GRANT * budget.allowed
        """The work that tracing may still cost."""
        self._waiting_since: float | None = None
        """The work that had been spent when the credit ran out."""
        self._instructions = 0
        self._horizons = 0
        """How many jumps in a row have met nothing new."""
        self._tokens_at: dict[int, dict[int, object]] = {}
        """The latest shape at each loop, to name what keeps changing."""
        self._fruitless: Counter[int] = Counter()
        """How often in a row no jump was made from each shape."""
        self._thread = threading.get_ident()
        self._file = ""
        self._where = ""
        """Of the loop that has come round."""

    def beat(self, frame: FrameType) -> None:
        """Start tracing if there is credit for it, and note that the loops on the stack have had a beat."""
        self._charge_for_tracing()
        if not self.tracer.is_on and self._may_record():
            self._thread = threading.get_ident()
            self.tracer.start(frame)
        if self._thread != threading.get_ident():
            self.tracer.recording.refuse("hidden", "another thread or process")
        elif self.tracer.is_on:
            self.tracer.note_beat(frame)

    def count_instructions(self) -> None:
        """Charge for tracing in the middle of a long stretch that has no beat."""
        if len(self.tracer.path) > _MOST_UNCOUNTED:
            self._charge_for_tracing()

    def depends_on(self, values: list[Any]) -> None:
        """Pin these values, because code of memplan's own, which is not traced, goes by them."""
        recording = self.tracer.recording
        if self.tracer.is_on and not self.tracer.muted:
            recording.pin_all(use for use in recording.marks.uses_in(values, depth=4) if not use.term.source)

    def _charge_for_tracing(self) -> None:
        self.tracer.fold_path()
        self._spend(work.INSTRUCTION * (self.tracer.instructions - self._instructions))
        self._instructions = self.tracer.instructions

    def _spend(self, cost: float) -> None:
        self._budget.spent += cost
        self._budget.watching += cost
        if self._waiting_since is None:
            self._credit -= cost

    def _may_record(self) -> bool:
        """Return whether tracing has credit. Once that ran out, it gets a little more after a wait."""
        if self._waiting_since is not None:
            if _EARNED_BY_WAITING * (self._budget.spent - self._waiting_since) < _LATER_GRANT * self._budget.allowed:
                return False
            self._credit = _LATER_GRANT * self._budget.allowed
            self._waiting_since = None
            self._turns.era += 1
        return self._credit > 0

    def _new_recording(self, *, is_active: bool) -> Recording:
        recording = Recording(self._expressions, self._stale_items, self._on_unknown)
        recording.is_active = is_active
        return recording

    def _end_turn(self, frame: FrameType, line: int) -> None:
        """Take a snapshot, learn the turn that has ended, jump if that is possible, and begin the next turn."""
        ended = self.tracer.recording
        self._charge_for_tracing()
        if self._progress.is_inside or thread.is_generating or not (self._start or self._may_record()):
            self.tracer.turn += 1
            return
        self._file = frame.f_code.co_filename
        self._where = short_line(self._file, line) if is_watched(self._file) else here()
        snapshot = take_snapshot(frame, self._paths, ended.marks, self.tracer.code_run)
        self._spend(work.OBJECT_SEEN * len(snapshot.tokens))
        shape = snapshot.shape
        self._learn(snapshot, shape, frame)
        values = registers.values_in(snapshot, self._paths)
        stale = registers.stale_in(snapshot, ended, self._paths)
        if self._turns.reliable_from(shape) and self._budget.left > 0:
            self._jump(snapshot, shape, values, stale)
        self._begin_turn(snapshot, shape, values, stale, frame)

    def _learn(self, snapshot: Snapshot, shape: int, frame: FrameType) -> None:
        """Add the turn that has ended to those seen, and note why it cannot be left out yet."""
        start = self._start
        ended = self.tracer.recording
        tracer = self.tracer
        recorder = process.gpu.recorder
        changes = registers.changes_in(ended, snapshot, self._paths, start.allocation if start else 0)
        if start is None:
            return
        if tracer.has_run_new_code:
            self._turns.era += 1
        recorder.log.note_height()
        path = tracer.fold_path()
        turn = Turn(
            start=start.shape,
            end=shape,
            where=self._where,
            guards=ended.guards,
            choice=path if ended.has_choices else 0,
            changes=changes,
            effects=(path, ended.loose_numbers, hash(tuple(recorder.sizes[start.allocation :]))),
            live_bytes=start.live_bytes,
            highest_bytes=recorder.log.recent_highest_bytes,
            kept_bytes=recorder.log.live_bytes - start.live_bytes,
            rise_bytes=recorder.log.recent_highest_bytes - start.live_bytes,
            asks_about_memory=process.gpu.memory_queries > 0,
            tally=self._progress.tally - start.tally,
            work=self._budget.spent - start.work,
            calls=process.gpu.work.since(start.call),
        )
        novelty = self._novelty(turn, snapshot, frame)
        if ended.refusal:
            self._turns.guarded.update(turn.guards)
        self.refusal = ended.refusal or self._turns.learn(turn) or novelty or self.refusal

    def _novelty(self, turn: Turn, snapshot: Snapshot, frame: FrameType) -> Refusal | None:
        """Return what sets this turn apart from the one before it."""
        position = hash((id(frame.f_code), frame.f_lasti))
        earlier_tokens = self._tokens_at.get(position, snapshot.tokens)
        self._tokens_at[position] = snapshot.tokens
        if earlier := self._turns.latest_from(turn.start):
            name = next((name for name, value in turn.guards.items() if earlier.guards.get(name, value) != value), None)
            return self._moves(name) if name else None
        changed = (path for path, token in snapshot.tokens.items() if earlier_tokens.get(path) != token)
        path = next(changed, None)
        return None if path is None else Refusal(turn.where, "changes", self._paths.variable(path))

    def _moves(self, name: str, cause: str = "moves") -> Refusal:
        """Return a refusal that blames the program's variable behind this guard."""
        behind = sorted(filter(is_register, self._expressions.behind(name)))
        written = self._turns.written
        moving = [register for register in behind if register in written] or behind
        variable = self._paths.variable(registers.path_of(moving[0])) if moving else A_DRAW
        return Refusal(self._expressions.places.get(name, here()), cause, variable)

    def _jump(self, snapshot: Snapshot, shape: int, values: dict[str, Any], stale: dict[str, str]) -> None:
        if self._fruitless[shape].bit_count() > 1:  # after failures it is tried ever more rarely, at powers of two
            self._fruitless[shape] += 1
            return
        live_bytes = process.gpu.recorder.log.live_bytes
        with closing(Machine(self._turns, self._expressions, shape, values, live_bytes)) as machine:
            self._jump_with(machine, snapshot, shape, values, stale)

    def _jump_with(
        self, machine: Machine, snapshot: Snapshot, shape: int, values: dict[str, Any], stale: dict[str, str]
    ) -> None:
        """Simulate as far as the allowance goes, which grows while jumps meet nothing new, and land there."""
        log = process.gpu.recorder.log
        lengths = {found.path: registers.length_register(self._paths, found.path) for found in snapshot.bulks}
        # A peak outside these turns may have been on other GPUs, and one within them in an attempt that ran out.
        highest_bytes = min(log.highest_bytes, machine.highest_bytes)
        simulation = Simulation(machine, shape, values, lengths, highest_bytes - log.live_bytes)
        reach = _HORIZON_GROWTH**self._horizons
        allowance = min(self._budget.left, _FIRST_HORIZON_SHARE * self._budget.allowed * reach)
        jump = simulation.furthest_jump(allowance, _FIRST_MOST_TURNS * reach**3)
        self._budget.spent += machine.cost + simulation.cost
        self._horizons = 0 if simulation.has_met_something_new or not jump.turns else self._horizons + 1
        if machine.blocked_by:
            self.refusal = self._blocked_by(machine.blocked_by)
            self._paths.note_deciding(registers.path_of(machine.blocked_by))
        if not jump.turns:
            if not simulation.has_met_something_new:
                self._fruitless[shape] += 1
                self.refusal = Refusal(self._where, "collects")
            return
        self._fruitless[shape] = 0
        if self._horizons > 1:
            self._look_ahead(machine, values, jump)
        self._land(snapshot, machine, jump, values, stale)
        self.on_jump(snapshot.files)

    def _blocked_by(self, register: str) -> Refusal:
        """Return a refusal that blames a register which decides something but cannot be worked out."""
        deciding = (name for name in self._turns.guarded if register in self._expressions.behind(name))
        where = self._expressions.places.get(min(deciding, default=""), here())
        return Refusal(where, "lost", self._paths.variable(registers.path_of(register)))

    def _look_ahead(self, machine: Machine, values: dict[str, Any], jump: Jump) -> None:
        """After several jumps that met nothing new, blame a condition that lies ahead, or else end the loop."""
        if name := endless.condition_ahead(machine, values, jump):
            self.refusal = self._moves(name, "far")
        else:
            self._horizons = 0
            self._on_endless(endless.endless_streams(machine, jump), self._file, self._where)

    def _land(
        self, snapshot: Snapshot, machine: Machine, jump: Jump, values: dict[str, Any], stale: dict[str, str]
    ) -> None:
        """Bring `values`, `stale`, the logs and all counts to where the jump ends. `_begin_turn` writes the values."""
        blamed = next(iter(stale.values()), "")
        lost = machine.lost_by(jump.uses)
        written = {register for turn in jump.uses for register in turn.changes.writes}
        for register in sorted(machine.lost_by(jump.uses, stale) | (written & machine.lost)):
            is_own_fault = register in lost or not blamed
            stale.setdefault(register, self._paths.variable(registers.path_of(register)) if is_own_fault else blamed)
        values |= {register: jump.registers[register] for register in (written & values.keys()) - machine.lost}
        containers = {found.path: found.value for found in snapshot.bulks}
        self._mark_touched(snapshot, jump)
        process.gpu.recorder.note_turns_left_out()
        for turn, count in jump.uses.items():
            for path, additions in turn.changes.additions.items():
                if path in containers and not jump.registers[was_restarted(path)]:
                    as_stale = partial(self._stale_items.marked, term=Term(stale=self._paths.variable(path)))
                    logs.extend(containers[path], additions, count, as_stale)
            self._paths.stale_throughout |= turn.changes.reworked
            self._progress.skip(turn.where, turn.tally, count)
            process.gpu.work.skip(turn.calls, count)
            self._budget.saved += count * turn.work
            self._credit = min(self._credit + count * turn.work, _MOST_CREDIT * self._budget.allowed)

    def _mark_touched(self, snapshot: Snapshot, jump: Jump) -> None:
        """Mark as stale the opaque objects that the turns which were left out may have changed."""
        touched = set().union(*(turn.changes.touched for turn in jump.uses))
        for found in (*snapshot.opaque, *snapshot.hidden):
            is_touched = found.path in touched or isinstance(found.value, StringIO)  # anything may write to one
            if is_touched and id(found.value) not in self._stale_items.by_id:
                self._stale_items.mark_opaque(found.value, Term(stale=self._paths.variable(found.path)))

    def _begin_turn(
        self, snapshot: Snapshot, shape: int, values: dict[str, Any], stale: dict[str, str], frame: FrameType
    ) -> None:
        """Write the registers into the program, and start a recording. With no credit, only watch for stale values."""
        gpu = process.gpu
        is_active = self._credit > 0
        recording = self._new_recording(is_active=is_active)
        registers.mark_registers(recording, snapshot, self._paths, values, stale)
        self.tracer.begin_turn(recording)
        must_watch = bool(stale or self._stale_items.by_id) or self.has_stood_in()
        gpu.sensed = [] if is_active or must_watch else None
        gpu.memory_queries = 0
        gpu.recorder.before_allocating = recording.marks.release_orphans if recording.marks.bulks else None
        self._start = None
        if is_active:
            log = gpu.recorder.log
            log.recent_highest_bytes = log.live_bytes
            tally = Counter(self._progress.tally)
            allocation = len(gpu.recorder.sizes)
            self._start = _Start(shape, allocation, log.live_bytes, tally, self._budget.spent, gpu.work.position)
            return
        self._waiting_since = self._budget.spent
        if not must_watch:
            self.tracer.stop(frame)
