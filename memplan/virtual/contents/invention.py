"""Values for what a job reads back from the GPU, and a record of where they could have changed its memory.

A job can be costly to run twice. So numbers take turns between two values at each place that reads them, and if the
same allocations follow both, the place is settled within one run.
"""

import ast
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from memplan.virtual.contents import values
from memplan.virtual.gpu import process
from memplan.virtual.patching import wrap
from memplan.virtual.recorder import allocation_of
from memplan.virtual.user_code import here, is_user_file

# Like a loss or an accuracy, so that they trip neither a guard against divergence nor an early stop.
_NUMBERS = (0.7, 0.4)
_FAR_NUMBERS = (0.01, 100.0)
_GIVES_POSITIONS = re.compile(r"argm|topk|sort|\.dim$|multinomial|rand|nonzero")
_CLAIMS_AGREEMENT = re.compile(r"\.all\.")
_HARMLESS_CALLS = re.compile(r"print|log|save|write|format|info|warn|exit|join|append|item|float|Error|Exception|dict")
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))

Place = tuple[str, int, int]
"""A file, a line and an instruction."""


@dataclass
class _Reads:
    line: str
    matters: bool
    """Whether it is in the user's code or within a model, and not in a library's bookkeeping."""
    positions: list[int] = field(default_factory=list)
    """How many allocations there had been before each read."""
    is_count: bool = False
    escapes: bool = False
    """A model has the values in a form that cannot tell what they decide, such as a list."""


class Inventor:
    """With `high`, each place starts on its other value, and branches that might allocate go the other way."""

    current: "Inventor"

    def __init__(self, high: bool) -> None:
        self._high = high
        self.is_followed = False
        """Whether the value that is being read will tell when it decides something."""
        self.total = 0
        self.latest: Place = ("", 0, 0)
        self.branches: dict[str, bool] = {}
        """The lines that branch on an invented value, and whether the other way might allocate."""
        self._reads: dict[Place, _Reads] = {}
        self._turns: dict[Place, int] = defaultdict(lambda: int(high))

    def read(self, tensor: Tensor) -> Tensor:
        known = values.contents(tensor)
        if known is not None:
            return known
        allocation, recorder, (place, matters) = allocation_of(tensor), process.gpu.recorder, _caller()
        source = recorder.operators[allocation.number] if allocation else ""
        reads = self._reads.setdefault(place, _Reads(here(), matters))
        reads.positions.append(len(recorder.sizes))
        turn, self.latest = self._turns[place] % 2, place
        self._turns[place] += 1
        self.total += 1
        is_in_model, is_number = _is_in_model(), tensor.is_floating_point() or tensor.is_complex()
        reads.escapes |= is_in_model and not self.is_followed
        if is_in_model and not is_number:
            process.gpu.uses(invented=True)
        if tensor.dtype == torch.bool:
            value: float = bool(_CLAIMS_AGREEMENT.search(source)) != (self._high and reads.escapes)
        elif is_number:
            value = _FAR_NUMBERS[self._high] if reads.escapes else _NUMBERS[turn]
        else:
            # A position must be valid among two classes, and a count may be divided by.
            value, reads.is_count = turn + (not _GIVES_POSITIONS.search(source)), True
        return torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    def count_from(self, place: Place) -> None:
        self._reads[place].is_count = True

    def branch(self, outcome: bool) -> bool:
        place, matters = _caller()
        if not matters:
            return outcome
        might_allocate = self.branches[here()] = _is_in_model() or _might_allocate(*place[:2])
        if might_allocate:
            process.gpu.uses(invented=True)
        return outcome != (self._high and might_allocate)

    def unsettled_counts(self, *, has_crashed: bool) -> list[str]:
        """The lines that read a value which, for all that this run shows, could be a size."""
        sizes = process.gpu.recorder.sizes
        unsettled = []
        for reads in self._reads.values():
            between = [sizes[start:end] for start, end in pairwise([*reads.positions, len(sizes)])]
            is_settled = not any(between) or any(first and first == second for first, second in pairwise(between))
            if reads.escapes or (reads.is_count and reads.matters and (has_crashed or not is_settled)):
                unsettled.append(reads.line)
        return list(dict.fromkeys(unsettled))


class InventedFloat(float):
    """Tells the inventor when it decides a branch or becomes a whole number."""

    __slots__ = ("place",)
    place: Place

    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float.__float__(self),)


def _tainted(number: Any, place: Place) -> Any:
    if type(number) is not float:
        return number
    invented = InventedFloat(number)
    invented.place = place
    return invented


def _caller() -> tuple[Place, bool]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return (file, frame.f_lineno, frame.f_lasti), is_user_file(file) or _is_in_model()


def _is_in_model() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and "metric" not in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


@cache
def _might_allocate(file: str, line: int) -> bool:
    """Whether this line tests for something that goes beyond printing, saving and keeping score."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While) and node.lineno <= line <= (node.test.end_lineno or 0):
            if isinstance(node, ast.IfExp):
                return True
            parts = [part for statement in (*node.body, *node.orelse) for part in ast.walk(statement)]
            return any(isinstance(p, ast.Call) and not _HARMLESS_CALLS.search(ast.unparse(p.func)) for p in parts)
    return False


def _followed(read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    inventor = Inventor.current
    before, inventor.is_followed = inventor.total, True
    try:
        value = read(tensor)
    finally:
        inventor.is_followed = False
    if inventor.total == before:
        return value
    return inventor.branch(value) if isinstance(value, bool) else _tainted(value, inventor.latest)


def install() -> None:
    wrap(Tensor, "item", _followed)
    wrap(Tensor, "__bool__", _followed)

    def override(names: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        for name in names.split():
            setattr(InventedFloat, f"__{name}__", make(getattr(float, f"__{name}__")))

    def counting(method: Any) -> Callable[..., Any]:
        def convert(self: InventedFloat, *digits: Any) -> Any:
            if not digits:
                Inventor.current.count_from(self.place)
            return method(self, *digits)

        return convert

    def comparing(method: Any) -> Callable[..., Any]:
        def compare(self: InventedFloat, other: Any) -> Any:
            outcome = method(self, other)
            return outcome if outcome is NotImplemented else Inventor.current.branch(outcome)

        return compare

    arithmetic = "add radd sub rsub mul rmul truediv rtruediv floordiv pow rpow neg abs"
    override(arithmetic, lambda method: lambda self, *others: _tainted(method(self, *others), self.place))
    override("int trunc floor ceil round", counting)
    override("lt le gt ge", comparing)
