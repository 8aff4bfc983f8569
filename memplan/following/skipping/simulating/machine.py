"""Compiles the turns that can be relied on into small functions over the registers, with no tensor in them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from memplan.following import work
from memplan.following.skipping.learning.registers import LOST
from memplan.following.skipping.learning.turns import Turn, Turns
from memplan.following.skipping.recording.recording import DRAW
from memplan.following.skipping.state.terms import Expressions, is_register

Registers = dict[str, Any]
KEPT = "kept"
HIGHEST = "highest"
HIGHEST_AT = "highest at"
COUNT = "count"
"""Registers of the machine's own: the bytes that the turns have kept, and the highest point that they reach."""
_LONGEST_INNER_LOOP = 10_000


def added_bytes(path: int) -> str:
    """Return the name of the register that adds up the bytes appended to the log at this path."""
    return f"bytes added to {path}"


def was_restarted(path: int) -> str:
    """Return the name of the register that says whether the log at this path was begun anew."""
    return f"{path} was restarted"


@dataclass(eq=False, slots=True)
class Move:
    """A turn as bare arithmetic. `run` returns False, and changes nothing, if the turn's guards do not hold."""

    turn: Turn
    run: Callable[[Registers], bool]
    guards: dict[str, str]
    """Those of the turn's that hang on registers which move."""
    writes: dict[str, str]
    cost: float
    end: int
    turns: int = 1
    failed_leaps: int = 0


class Machine:
    """The moves that can be reached from one shape, with `live_bytes` alive, by the shape that each starts from."""

    def __init__(self, turns: Turns, expressions: Expressions, shape: int, values: Registers, live_bytes: int) -> None:
        self.expressions = expressions
        self._live_bytes = live_bytes
        self.draws: list[Any] = []
        """Those of the turn that is being tried."""
        self.blocked_by = ""
        """A register that decides something, and that some turn changes in a way that cannot be worked out."""
        self._names: dict[str, Any] = {**expressions.constants, **values, "D": self.draws, "keep": _keep}
        self._turns = self._usable(turns, shape)
        self.moving = {register for turn in self._turns for register in turn.changes.writes}
        self.lost = self.lost_by(self._turns)
        self.keeps_memory = any(turn.kept_bytes for turn in self._turns)
        self.highest_bytes = max((turn.highest_bytes for turn in self._turns), default=0)
        """The most that was alive in any of the turns."""
        self.generators = self._generators_that_matter()
        self.moves: dict[int, list[Move]] = defaultdict(list)
        self.cost = 0.0
        for turn in self._turns:
            self.cost += work.SIMULATED_TURN * len(turn.guards)
            if not self._needs_a_new_sighting(turn) and (move := self._compiled(turn)):
                self.moves[turn.start].append(move)
        self._add_whole_inner_loops()

    def close(self) -> None:
        """Let go of the program's lists, whose tensors would otherwise live until the next collection of garbage."""
        self._names.clear()

    def lost_by(self, turns: Iterable[Turn], already: Iterable[str] = ()) -> set[str]:
        """Return the registers whose values are not known after these turns."""
        writes = {write for turn in turns for write in turn.changes.writes.items()}
        lost = {*already, *(register for register, value in writes if value == LOST)}
        while more := {register for register, value in writes if lost & self._behind(value)} - lost:
            lost |= more
        return lost

    def value(self, name: str, registers: Registers, known: Registers | None = None) -> Any:
        """Work out one variable or literal from these registers. This is slow, and makes no draw."""
        known = {} if known is None else known
        if name in registers:
            return registers[name]
        if name not in known:
            inputs = {part: self.value(part, registers, known) for part in self.expressions.inputs.get(name, ())}
            known[name] = eval(_expression(self.expressions.code.get(name, name)), self._names, inputs)
        return known[name]

    def moves_with_turns(self, name: str) -> bool:
        """Return whether a variable can differ from one turn to another."""
        return any(part in self.moving or not is_register(part) for part in self._behind(name))

    def _needs_a_new_sighting(self, turn: Turn) -> bool:
        """Return whether the turn would go higher than it ever has. Where turns keep memory, the moves see to that."""
        return not self.keeps_memory and self._live_bytes + turn.rise_bytes > turn.highest_bytes

    def _add_whole_inner_loops(self) -> None:
        """Make a single move of each loop that always starts from the same numbers, as one over micro-batches does."""
        for entry in [move for moves in self.moves.values() for move in moves]:
            start = {r: self._fixed(value) for r, value in entry.writes.items() if not self.moves_with_turns(value)}
            for inner in list(self.moves[entry.end]):
                if inner.turn.start == inner.end and inner.turns == 1 and (whole := self._whole_loop(inner, start)):
                    self.moves[entry.end].insert(0, whole)

    def _whole_loop(self, move: Move, start: Registers) -> Move | None:
        """Return a move that takes this one for as long as it runs from `start`, if it does nothing but count."""
        read = set().union(*map(self._behind, (*move.guards, *move.writes.values())))
        read = {name for name in read if self.moves_with_turns(name)}
        turn = move.turn
        only_counts = not (
            turn.changes.restarted or turn.changes.additions or turn.kept_bytes or turn.asks_about_memory
        )
        if not read or not read <= start.keys() or not only_counts or DRAW in move.guards.values():
            return None
        first = tuple((register, start[register]) for register in sorted(read))
        registers: Registers = {**dict(first), KEPT: 0, HIGHEST: 0, COUNT: 0}
        turns = 0
        with suppress(Exception):  # the turn that fails is left to fail again
            while turns < _LONGEST_INNER_LOOP and move.run(registers):
                turns += 1
        self.cost += turns * move.cost
        last = {register: registers[register] for register in move.writes if turns}

        def run(now: Registers) -> bool:
            for register, value in first:
                if now[register] != value:
                    return False
            move.run(now)
            now.update(last)
            now[COUNT] += turns - 1
            return True

        return replace(move, run=run, turns=turns, cost=2 * move.cost) if turns > 1 else None

    def _behind(self, value: str) -> frozenset[str]:
        return self.expressions.behind(value) if value[0] in "rv" else frozenset()

    def _usable(self, turns: Turns, shape: int) -> list[Turn]:
        """Return the reliable turns from this shape on, less those that lose a register on which a guard hangs."""
        reached = _reachable(turns.reliable_from, shape)
        writes = {write for turn in reached for write in turn.changes.writes.items()}
        deciding = set().union(*map(self._behind, turns.guarded))
        while more := {part for r, value in writes if r in deciding for part in self._behind(value)} - deciding:
            deciding |= more
        blocking = {register for register, value in writes if value == LOST and register in deciding}
        self.blocked_by = min(blocking, default="")
        usable = {turn for turn in reached if not any(turn.changes.writes.get(r) == LOST for r in blocking)}
        return _reachable(lambda start: [turn for turn in turns.reliable_from(start) if turn in usable], shape)

    def _generators_that_matter(self) -> list[Any]:
        """Return the generators that the turns draw from, or none if no draw decides anything."""
        needed = {name for turn in self._turns for name, expected in turn.guards.items() if expected != DRAW}
        needed |= {value for turn in self._turns for r, value in turn.changes.writes.items() if r not in self.lost}
        generators = self.expressions.generators
        if not any(part in generators for name in needed for part in self._behind(name)):
            return []
        draws = (name for turn in self._turns for name, expected in turn.guards.items() if expected == DRAW)
        return list({id(generators[name]): generators[name] for name in draws}.values())

    def _compiled(self, turn: Turn) -> Move | None:
        """Return the move for a turn, or None if its guards cannot hold whatever values the moving registers take."""
        try:
            guards = self._guards_that_move(turn)
            writes = {register: value for register, value in turn.changes.writes.items() if register not in self.lost}
            lines = self._lines(turn, guards, writes)
        except Exception:  # as the program's own arithmetic would have failed
            return None
        source = "\n    ".join(["def run(R):", *lines, "return True"])
        exec(_statements(source), self._names)
        cost = work.SIMULATED_TURN + work.SIMULATED_LINE * len(lines) + work.DRAW * source.count("keep(")
        return Move(turn, self._names.pop("run"), guards, writes, cost, turn.end)

    def _guards_that_move(self, turn: Turn) -> dict[str, str]:
        """Return the guards that must be checked in each turn. Raise LookupError if one of the others fails."""
        guards = {}
        for name, expected in turn.guards.items():
            if expected == DRAW and not self.generators:
                continue
            if self.moves_with_turns(name):
                guards[name] = expected
            elif self._fixed(name) != self._fixed(expected):
                raise LookupError(name)
        return guards

    def _fixed(self, name: str) -> Any:
        """Return the value of a variable that does not move, and keep it for the moves to use."""
        return self.value(name, self._names, self._names)

    def _lines(self, turn: Turn, guards: dict[str, str], writes: dict[str, str]) -> list[str]:
        """Return the body of a move: first its guards, then its writes."""
        lines = []
        if turn.asks_about_memory:  # it gets the answer that it got only if as much is alive as then
            lines.append(f"if R[{KEPT!r}] != {turn.live_bytes - self._live_bytes}: return False")
        ready: set[str] = set()
        for name, expected in guards.items():
            self._work_out(name, lines, ready)
            if expected != DRAW:
                lines.append(f"if {name} != {expected}: return False")
        for value in writes.values():
            self._work_out(value, lines, ready)
        lines += [f"R[{register!r}] = {value}" for register, value in writes.items()]
        lines += [f"R[{was_restarted(path)!r}] = True" for path in sorted(turn.changes.restarted)]
        if self.keeps_memory:
            lines += _memory_lines(turn)
        return [*lines, "D.clear()"] if self.generators else lines

    def _work_out(self, name: str, lines: list[str], ready: set[str]) -> None:
        """Add the lines that compute a variable, after those of its inputs."""
        if name in ready or name[0] not in "rv":
            return
        ready.add(name)
        if not self.moves_with_turns(name):
            self._fixed(name)
        elif is_register(name):
            lines.append(f"{name} = R[{name!r}]")
        else:
            for part in self.expressions.inputs[name]:
                self._work_out(part, lines, ready)
            lines.append(f"{name} = {self.expressions.code[name]}")


def _memory_lines(turn: Turn) -> list[str]:
    """Return the lines that keep count of a turn's peak, and of the memory that it keeps."""
    height = f"R[{KEPT!r}] + {turn.rise_bytes}"
    lines = [
        f"if {height} > R[{HIGHEST!r}]: R[{HIGHEST!r}] = {height}; R[{HIGHEST_AT!r}] = R[{COUNT!r}]",
        f"R[{KEPT!r}] += {turn.kept_bytes}",
        f"R[{COUNT!r}] += 1",
    ]
    for path, additions in turn.changes.additions.items():
        lines.append(f"R[{added_bytes(path)!r}] += {sum(addition.size_bytes for addition in additions)}")
    return lines


def _reachable(turns_from: Callable[[int], list[Turn]], shape: int) -> list[Turn]:
    """Return all the turns that can follow from this shape."""
    shapes = [shape]
    turns = []
    for start in shapes:
        for turn in turns_from(start):
            turns.append(turn)
            if turn.end not in shapes:
                shapes.append(turn.end)
    return turns


def _keep(draws: list[Any], draw: Any) -> Any:
    draws.append(draw)
    return draw


@lru_cache(maxsize=50_000)
def _expression(code: str) -> Any:
    return compile(code, "<a turn>", "eval")


@lru_cache(maxsize=1000)
def _statements(source: str) -> Any:
    return compile(source, "<a turn>", "exec")
