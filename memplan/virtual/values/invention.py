"""Values for what a job reads back from the GPU, and a record of where they could have changed its memory.

A job can be costly to run twice. So numbers take turns between two values at each place that reads them, and if the
same allocations follow both, the place is settled within one run.
"""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gpu_catalog import MIB
from memplan.patching import wrap
from memplan.records.attempt import Values
from memplan.virtual.gpu import process
from memplan.virtual.log.recorder import allocation_of
from memplan.virtual.log.sweeps import MOST_VALUES
from memplan.virtual.state import Sense
from memplan.virtual.user_code import Place, calling_place, here, is_user_file
from memplan.virtual.values import plausible, values
from memplan.virtual.values.branches import Stakes, is_only_printed, stakes_at
from memplan.virtual.values.positions import positions_in

# Like a loss or an accuracy, so that they trip neither a guard against divergence nor an early stop.
_NUMBERS = (0.7, 0.4)
_LOW_NUMBER = 0.01
_HIGH_NUMBER = 100.0
_FALLING = (0.7, 0.4)
_RISING = (0.01, 0.04)
_READS_TO_DRIFT_HALFWAY = 50
_OTHER_SIZE_FACTOR = 1.125
_MOST_VARIED = 2**20
_MOST_LINES_NAMED = 3
_MOST_SWEPT_AT_ONCE = 16
_GIVES_POSITIONS = re.compile(r"argm|topk|sort|\.dim$|multinomial|rand|nonzero")
# What is gathered into an array of whole numbers is mostly predictions, and a count is mostly read alone.
_GATHERS = re.compile(r"_to_copy|\.cat\.|stack|clone")
_MOST_READS_COMPARED = 200
_MOST_SIZES_COMPARED = 50
# A loop that draws until it is content must end.
_MOST_FLIPS = 5000
_COMPARES_TWO = re.compile(r"aten\.[lg][te]\.Tensor")
_CLAIMS_AGREEMENT = re.compile(r"\.all\.")
# These have a `forward` too.
_HAS_NO_MODELS = re.compile(r"metric|transformers.pipelines.base")
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


@dataclass
class _Reads:
    line: str
    matters: bool
    """Whether it is in the user's code or within a model, and not in a library's bookkeeping."""
    positions: list[int] = field(default_factory=list)
    """How many allocations there had been before each read."""
    is_count: bool = False
    can_be_swept: bool = False
    escapes: bool = False
    """A model has the values in a form that cannot tell what they decide, such as a list."""


@dataclass
class _Branch:
    line: str
    is_open: bool
    """Whether the way that it goes could change what is allocated."""
    taken: set[bool] = field(default_factory=set)
    flips: int = 0


class Inventor:
    """With `high`, each place starts on its other value, and branches that might allocate go the other way."""

    current: "Inventor"

    def __init__(self, high: bool) -> None:
        self._high = high
        self.is_followed = False
        """Whether the value that is being read will tell when it decides something."""
        self.total = 0
        self.latest: Place = ("", 0, 0)
        self.branches: dict[Place, _Branch] = {}
        self.was_used = False
        """Whether code of interest has read a value, and done more than print it."""
        self.is_of_interest: Callable[[str], bool] = is_user_file
        """Says of a file whether what it decides can matter outside a model."""
        self.is_heard_elsewhere: Callable[[Place], bool] | None = None
        """Says of a branch whether someone else will try it both ways."""
        self._drift: tuple[float, float] | None = None
        self.compares_two = False
        """Whether the latest flag that was read says which of two tensors is larger."""
        self.has_swept_to_zero = False
        self._contests: Counter[Place] = Counter()
        self._reads: dict[Place, _Reads] = {}
        self._turns: dict[Place, int] = defaultdict(lambda: int(high))

    def follow_program(self, *, has_other_values: bool, is_of_interest: Callable[[str], bool]) -> None:
        """Its numbers move steadily one way, so that no library stops it early in both of two runs."""
        self._drift = _RISING if has_other_values else _FALLING
        self.is_of_interest = is_of_interest

    def lines_read(self) -> str:
        lines = dict.fromkeys(reads.line for reads in self._reads.values())
        return ", ".join(list(lines)[:_MOST_LINES_NAMED])

    def read(self, tensor: Tensor) -> Tensor:
        """Return the tensor's contents on the host: the true ones if they are known, and else invented ones."""
        known = values.contents(tensor)
        if known is not None:
            return known
        allocation = allocation_of(tensor)
        recorder = process.gpu.recorder
        place, matters = _caller()
        source = recorder.operators[allocation.number] if allocation else ""
        reads = self._note_read(place, matters=matters)
        self.compares_two = bool(_COMPARES_TWO.fullmatch(source))
        turn = self._turns[place] % 2
        self.latest = place
        self._turns[place] += 1
        self.total += 1
        self.was_used |= matters and not is_only_printed(*place[:2])
        process.gpu.sense(Sense.INVENTED)
        is_in_model = _is_in_model()
        is_number = tensor.is_floating_point() or tensor.is_complex()
        reads.escapes |= is_in_model and not self.is_followed
        if is_in_model and not is_number:
            process.gpu.uses(invented=True)
        if tensor.dtype == torch.bool:
            value: float = bool(_CLAIMS_AGREEMENT.search(source)) != (self._high and reads.escapes)
        elif is_number:
            far_number = _HIGH_NUMBER if self._high else _LOW_NUMBER
            value = far_number if reads.escapes else self._number(place)
        else:
            value = _whole_number(tensor, source, turn)
            reads.is_count = True
            reads.can_be_swept |= matters and _can_be_swept(tensor, is_in_model=is_in_model)
        if process.gpu.values is not Values.PLAIN and (likely := self._plausible(tensor, place)) is not None:
            return likely
        if self._drift is _RISING and not reads.escapes:
            return self._varied(tensor, value, is_position=not is_number and bool(_GIVES_POSITIONS.search(source)))
        return torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    def number_from_outside(self) -> float:
        """For one that hangs on the weights without being a tensor, as a reward does."""
        place = calling_place()
        self._turns[place] += 1
        self.total += 1
        self.was_used = True
        return self._number(place)

    def size_near(self, size_bytes: int) -> int:
        """For one that is known only roughly. The run with other values gets a larger one."""
        self._note_read(calling_place(), matters=True)
        self.total += 1
        self.was_used = True
        process.gpu.sense(Sense.INVENTED)
        return round(_OTHER_SIZE_FACTOR * size_bytes) + MIB if self._drift is _RISING else size_bytes

    def _note_read(self, place: Place, *, matters: bool) -> _Reads:
        reads = self._reads.setdefault(place, _Reads(here(), matters))
        if len(reads.positions) < _MOST_READS_COMPARED:
            reads.positions.append(len(process.gpu.recorder.sizes))
        return reads

    def _plausible(self, tensor: Tensor, place: Place) -> Tensor | None:
        """Return likely contents, but None for a single number or flag, whose usual values find conditions out."""
        gpu = process.gpu
        possible = positions_in(tensor)
        if possible and self._reads[place].can_be_swept and len(possible) <= MOST_VALUES:
            if gpu.values is Values.WITHOUT_FIRST_POSITION:
                possible = possible[1:] or possible
            position = gpu.sweeps.value(place, possible, lowest_first=gpu.noise_seed > 0)
            self.has_swept_to_zero |= position == 0
            return torch.full(tensor.shape, position, dtype=tensor.dtype, device="cpu")
        is_single = tensor.numel() == 1 and not possible
        return None if is_single else plausible.contents(tensor)

    def _number(self, place: Place) -> float:
        if self._drift is None:
            return _NUMBERS[(self._turns[place] - 1) % 2]
        first, last = self._drift
        return last + (first - last) / (1 + self._turns[place] / _READS_TO_DRIFT_HALFWAY)

    def _varied(self, tensor: Tensor, value: float, *, is_position: bool) -> Tensor:
        """Whatever is worked out from these should come out otherwise than from the usual values, even an accuracy."""
        if tensor.numel() == 1 or tensor.numel() > _MOST_VARIED:
            is_count = type(value) is int and not is_position
            return torch.full((), value + 2 if is_count else value, dtype=tensor.dtype, device="cpu").expand(
                tensor.shape
            )
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(self.total), device="cpu")
        return (value * (0.5 + noise) if type(value) is float else noise < 0.7).to(tensor.dtype)

    def count_from(self, place: Place) -> None:
        self._reads[place].is_count = True

    def branch(self, outcome: bool, *, is_contest: bool = False) -> bool:
        """Return the way that a branch on an invented value goes, and note it.

        Two invented values in a contest win in turn, so that no run stops early for lack of progress.
        """
        place, matters = _caller()
        if self.is_heard_elsewhere and self.is_heard_elsewhere(place):
            return outcome
        is_in_model = _is_in_model()
        if is_contest and not is_in_model:
            outcome = not self._contests[place] % 2
            self._contests[place] += 1
        if not matters or (not is_in_model and _is_torchs_own_branch()):
            return outcome
        stakes = Stakes.ANYTHING if is_in_model else stakes_at(*place[:2])
        branch = self.branches.setdefault(place, _Branch(here(), stakes is Stakes.ANYTHING))
        if stakes in (Stakes.LEAVES_IF_TRUE, Stakes.LEAVES_IF_FALSE):
            return stakes is Stakes.LEAVES_IF_FALSE
        if branch.is_open:
            process.gpu.uses(invented=True)
            if self._high and branch.flips < _MOST_FLIPS:
                outcome = not outcome
                branch.flips += 1
                process.gpu.recorder.start_guessing()
        branch.taken.add(outcome)
        return outcome

    def unsettled_branches(self, *, has_crashed: bool) -> list[str]:
        lines = (b.line for b in self.branches.values() if has_crashed or (b.is_open and len(b.taken) < 2))
        return list(dict.fromkeys(lines))

    def unsettled_counts(self, *, has_crashed: bool) -> list[str]:
        """The lines that read a value which, for all that this run shows, could be a size."""
        unsettled = []
        for place, reads in self._reads.items():
            may_be_a_size = reads.is_count and reads.matters and (has_crashed or not _is_settled(reads))
            if (reads.escapes or may_be_a_size) and not process.gpu.sweeps.is_complete(place):
                unsettled.append(reads.line)
        return list(dict.fromkeys(unsettled))

    @property
    def has_sized_by_a_position(self) -> bool:
        """Whether other allocations followed each of the few values that an index can have."""
        return any(
            reads.can_be_swept and len(reads.positions) > 3 and not _is_settled(reads) for reads in self._reads.values()
        )

    def sizes_after_counts(self) -> dict[str, list[Any]]:
        """What is allocated right after each line first reads one. Two runs that were cut can still be compared so."""
        sizes = process.gpu.recorder.sizes
        after = {}
        for reads in self._reads.values():
            start, end, *_ = *reads.positions, len(sizes)
            after[reads.line] = sizes[start : min(end, start + _MOST_SIZES_COMPARED)]
        return after


def _whole_number(tensor: Tensor, source: str, turn: int) -> int:
    """Return 0 or 1 for a position, which must be valid among two classes, and 1 or 2 for a count, which may divide."""
    is_position = _GIVES_POSITIONS.search(source) or (tensor.numel() > 1 and _GATHERS.search(source))
    return turn if is_position else turn + 1


def _is_settled(reads: _Reads) -> bool:
    """Return whether nothing was allocated after these reads, or the same after two in a row."""
    sizes = process.gpu.recorder.sizes
    between = [sizes[start:end] for start, end in pairwise([*reads.positions, len(sizes)])]
    return not any(between) or any(first and first == second for first, second in pairwise(between))


def _can_be_swept(tensor: Tensor, *, is_in_model: bool) -> bool:
    """Outside a model, several positions are predictions, of which a metric may need more than one kind."""
    possible = positions_in(tensor)
    most_elements = _MOST_SWEPT_AT_ONCE if is_in_model else 1
    return possible is not None and len(possible) <= MOST_VALUES and tensor.numel() <= most_elements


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
    """Return its place, and whether what it decides can matter."""
    place = calling_place()
    return place, Inventor.current.is_of_interest(place[0]) or _is_in_model()


def _is_torchs_own_branch() -> bool:
    """As when it draws initial weights until all lie within bounds. The line that called it decides nothing."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING[1]):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_PLUMBING[0] + os.sep) and frame.f_code.co_name != "__contains__"


def _is_in_model() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and not _HAS_NO_MODELS.search(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def _followed(read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Read one value. If it is invented, a flag counts as a branch, and a float tells when it decides one."""
    inventor = Inventor.current
    before = inventor.total
    inventor.is_followed = True
    try:
        value = read(tensor)
    finally:
        inventor.is_followed = False
    if inventor.total == before:
        return value
    if isinstance(value, bool):
        return inventor.branch(value, is_contest=inventor.compares_two)
    return _tainted(value, inventor.latest)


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
            if outcome is NotImplemented:
                return outcome
            return Inventor.current.branch(outcome, is_contest=isinstance(other, InventedFloat))

        return compare

    arithmetic = "add radd sub rsub mul rmul truediv rtruediv floordiv pow rpow neg abs"
    override(arithmetic, lambda method: lambda self, *others: _tainted(method(self, *others), self.place))
    override("int trunc floor ceil round", counting)
    override("lt le gt ge", comparing)
