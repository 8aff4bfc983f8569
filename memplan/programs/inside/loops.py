"""Shortens the user's `for ... in range(...)` loops that train or evaluate, so that the code after them is reached.

Such a loop takes its first few turns, then each turn at which an `if` on its variable first changes, then its last.
"""

import ast
import builtins
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from memplan.programs.inside.pacing import LoopRecord, Pacer
from memplan.programs.protocol import STEADY_STEPS
from memplan.virtual.contents.invention import InventedFloat
from memplan.virtual.patching import wrap
from memplan.virtual.user_code import here, is_user_file

_STARTS_A_LOOP = re.compile(r"^\s*for\b|tqdm\w*\(")
_MOST_TURNS_SEARCHED = 200_000

Repeats = Callable[[list[int]], bool]
"""Whether the last two turns between these marks did the same work."""


def shorten_loops(pacer: Pacer, repeats: Repeats) -> None:
    class Range(metaclass=_ActsAsRange):
        def __new__(cls, *bounds: Any) -> Any:
            turns, caller = range(*bounds), sys._getframe(1)
            is_long = len(turns[: pacer.pace.batches + 1]) > pacer.pace.batches
            is_loop = is_long and _starts_a_loop(caller.f_code.co_filename, caller.f_lineno)
            return _Turns(turns, pacer, repeats) if is_loop else turns

    seen: set[str] = set()

    def shadow_range(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(sys.modules) != len(seen):
            for name in sys.modules.keys() - seen:
                names = getattr(sys.modules.get(name), "__dict__", {})
                if is_user_file(str(names.get("__file__") or "<")) or name.startswith("tqdm."):
                    names.setdefault("range", Range)
            seen.update(sys.modules)
        return original(*args, **kwargs)

    # One of these comes after the user's modules are loaded, and before their loops begin.
    for owner, name in ((torch.optim.Optimizer, "__init__"), (DataLoader, "__init__"), (torch.nn.Module, "train")):
        wrap(owner, name, shadow_range)


class _ActsAsRange(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, builtins.range)


@cache
def _starts_a_loop(file: str, line: int) -> bool:
    return bool(_STARTS_A_LOOP.search(linecache.getline(file, line)))


class _Turns:
    def __init__(self, turns: range, pacer: Pacer, repeats: Repeats) -> None:
        self._turns, self._pacer, self._repeats = turns, pacer, repeats

    def __getattr__(self, name: str) -> Any:
        return getattr(self._turns, name)

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, index: Any) -> Any:
        return self._turns[index]

    def __reversed__(self) -> Iterator[int]:
        return iter(_Turns(self._turns[::-1], self._pacer, self._repeats))

    def __iter__(self) -> Iterator[int]:
        pacer, record = self._pacer, LoopRecord(len(self._turns))
        steps, passes, evaluations = pacer.steps, pacer.backward_passes, pacer.evaluations
        for done, turn in enumerate(self._turns):
            record.marks.append(pacer.clock())
            is_steady = (pacer.fewest_steps() or STEADY_STEPS) >= STEADY_STEPS
            trains = is_steady and pacer.steps - steps >= pacer.pace.batches
            evaluates = pacer.evaluations - evaluations >= pacer.pace.batches and pacer.backward_passes == passes
            if done >= 2 and (trains or (evaluates and not pacer.pace.is_gentle and self._repeats(record.marks))):
                record.trains = trains
                yield from self._the_rest(self._turns[done - 1 :], record, pacer.steps - steps)
                return
            yield turn

    def _the_rest(self, turns: range, record: LoopRecord, steps_so_far: int) -> Iterator[int]:
        """`turns` begins with the one that has just been taken."""
        self._pacer.loops.append(record)
        self._pacer.was_shortened |= len(turns) > 2
        chosen = sorted({*_turning_points(turns), turns[-1]}, key=turns.index)
        self._pacer.extend(steps_so_far * len(chosen), here())
        for turn in chosen:
            yield turn
            record.marks.append(self._pacer.clock())


def _turning_points(turns: range) -> Iterator[int]:
    """Such as the first turn at which `epoch % 10 == 9` holds, or `step >= args.unfreeze_at`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return
    variable, tests = _tests_in_loop(frame.f_code.co_filename, frame.f_lineno)
    names = {**frame.f_globals, **frame.f_locals}
    for test in tests:
        if any(isinstance(names.get(name), torch.Tensor | InventedFloat) for name in test.co_names):
            continue
        outcomes = (bool(eval(test, names, {variable: turn})) for turn in turns[:_MOST_TURNS_SEARCHED])
        try:
            first = next(outcomes)
            yield next(turn for turn, outcome in zip(turns[1:], outcomes, strict=False) if outcome != first)
        except Exception:  # it never changes, or uses a name that only later turns define
            continue


@cache
def _tests_in_loop(file: str, line: int) -> tuple[str, list[Any]]:
    """The loop's variable, and the compiled conditions that use it and call nothing."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return "", []
    loop = next((node for node in ast.walk(tree) if isinstance(node, ast.For) and node.lineno == line), None)
    if loop is None or not isinstance(loop.target, ast.Name):
        return "", []
    tests = []
    for test in (node.test for node in ast.walk(loop) if isinstance(node, ast.If | ast.IfExp)):
        parts = list(ast.walk(test))
        uses_variable = any(isinstance(part, ast.Name) and part.id == loop.target.id for part in parts)
        if uses_variable and not any(isinstance(part, ast.Call | ast.NamedExpr) for part in parts):
            tests.append(compile(ast.Expression(test), "<condition>", "eval"))
    return loop.target.id, tests
