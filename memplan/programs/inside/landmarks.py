"""Turns of a loop that the program's own data marks out, although no comparison names them.

They are the keys of a table of sizes, a list of milestones, and the place of the largest sample in a list.
"""

import math
import sys
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from itertools import chain, islice
from numbers import Real
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from memplan.virtual.state import is_really_meta
from memplan.virtual.user_code import is_user_file

# A longer list of numbers is data.
_MOST_MILESTONES = 32
_DEEPEST, _MOST_OBJECTS, _LONGEST = 4, 5_000, 1_000_000


def landmarks(length: int | None) -> list[int]:
    """Among what the running code of the user's can see, for a loop of this many turns."""
    marks: set[int] = set()
    for holder in islice(_within_reach(), _MOST_OBJECTS):
        if isinstance(holder, dict | set | frozenset | list | tuple) and len(holder) <= _MOST_MILESTONES:
            marks.update(item for item in holder if type(item) is int)
        is_indexed = isinstance(holder, list | tuple) or (_is_readable_array(holder) and holder.ndim == 1)
        if is_indexed and length and len(holder) == length <= _LONGEST:
            sizes = list(map(_size, holder)) if isinstance(holder, list | tuple) else holder.tolist()
            marks.add(sizes.index(max(sizes)))
    return sorted(marks)


def _within_reach() -> Iterator[Any]:
    level = list(chain.from_iterable(map(_names_in, _user_frames())))
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        level = list({id(held): held for held in level if id(held) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        level = list(islice(chain.from_iterable(map(_parts, level)), _MOST_OBJECTS))


def _user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _names_in(frame: FrameType) -> list[Any]:
    snapshot = frame.f_locals
    names = frame.f_globals | dict(snapshot)
    if frame.f_code.co_flags & CO_OPTIMIZED and isinstance(snapshot, dict):
        snapshot.clear()  # before Python 3.13 it is a copy, which would keep the program's tensors alive
    return [held for name, held in names.items() if not name.startswith("__")]


def _parts(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return list(islice(dict.values(holder), 4 * _MOST_MILESTONES))
    if isinstance(holder, list | tuple):
        return list(holder[:_MOST_MILESTONES])
    is_settings = not isinstance(holder, ModuleType | type | Tensor | nn.Module) and type(holder).__dictoffset__
    return list(object.__getattribute__(holder, "__dict__").values()) if is_settings else []


def _is_readable_array(holder: Any) -> bool:
    if isinstance(holder, Tensor):
        return not (is_really_meta(holder) or holder.is_floating_point() or holder.is_complex())
    return type(holder).__name__ == "ndarray" and holder.dtype.kind in "iu"


def _size(sample: Any) -> float:
    if isinstance(sample, Real):
        return float(sample)
    if isinstance(shape := getattr(sample, "shape", None), tuple):
        return math.prod(shape)
    if isinstance(sample, dict | tuple):
        return max(map(_size, sample.values() if isinstance(sample, dict) else sample), default=0)
    return len(sample) if isinstance(sample, list | str | bytes) else 0
