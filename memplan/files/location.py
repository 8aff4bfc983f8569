"""Places in a text file."""

from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from memplan.errors import BadInputError


class Location(NamedTuple):
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, cause: str) -> BadInputError:
        return BadInputError(f"{self}: {cause.rstrip('.')}{'' if cause.endswith('?') else '.'}")


class Spot(NamedTuple):
    """A run of characters that can be replaced: of the file's text, or else of the value that `holder` names."""

    start: int
    end: int
    holder: Hashable = None
