"""The pieces that a snapshot finds of the program's state."""

from types import (
    CellType,
    CodeType,
    MemberDescriptorType,
)
from typing import Any, NamedTuple

from memplan.following.interpreter.slots import items_of
from memplan.following.skipping.terms import Source, Term
from memplan.following.territory import (
    is_known,
)


class Cell(NamedTuple):
    """Where a value is kept."""

    owner: Any
    key: Any

    def write(self, value: Any) -> None:
        owner, key = self
        if isinstance(owner, dict):
            dict.__setitem__(owner, key, value)
        elif isinstance(key, MemberDescriptorType):
            key.__set__(owner, value)
        elif isinstance(owner, CellType):
            owner.cell_contents = value
        elif isinstance(owner, type):
            type.__setattr__(owner, key, value)
        elif isinstance(owner, tuple):
            items_of(owner)[key] = value
        else:
            owner[key] = value


class Found(NamedTuple):
    path: int
    value: Any
    term: Term | None
    """That the turn which has just ended gave it."""
    source: Source = Source.EXACT
    cell: Cell | None = None


class CodeRun:
    """The code that was followed, outside the libraries that memplan knows. It shows which globals are in use."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.names: set[str] = set()

    def add(self, code: CodeType) -> None:
        if not is_known(code.co_filename):
            self.files.add(code.co_filename)
            self.names.update(code.co_names, (constant for constant in code.co_consts if type(constant) is str))
