"""The operators whose allocations were compared with a real GPU's, in the recordings that the tests replay."""

from functools import cache
from importlib.resources import files


@cache
def checked_operators() -> frozenset[str]:
    return frozenset(files(__package__).joinpath("checked_operators.txt").read_text(encoding="utf-8").split())
