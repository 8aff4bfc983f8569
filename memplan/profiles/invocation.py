"""What every format is read into: a program's arguments, each knowing where in the file it was written."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memplan.files.text_file import Location, Spot
from memplan.findings import Finding, Findings

MOST_RUNS = 20_000
"""In one file, once its lists and loops are expanded."""


@dataclass(frozen=True)
class Word:
    text: str
    offsets: Sequence[int] = ()
    """Where each character was written. Empty or negative if it is not in the file as such."""
    holder: Hashable = None
    reference: tuple[Spot, str] | None = None
    """The `$VARIABLE` in the word, and the text that it stands for."""

    def __getitem__(self, part: slice) -> "Word":
        return Word(self.text[part], self.offsets[part], self.holder, self.reference)

    def spots(self) -> tuple[Spot, ...]:
        """The places at which this word can be changed. Each overrides the one before it."""
        start = self.offsets[0] if self.offsets else -1
        is_in_one_piece = start >= 0 and list(self.offsets) == list(range(start, start + len(self.text)))
        written = [Spot(start, start + len(self.text), self.holder)] if is_in_one_piece else []
        return (*written, self.reference[0]) if self.reference and self.reference[1] == self.text else tuple(written)


class Argument(NamedTuple):
    flag: str
    """Empty for a positional argument."""
    value: Word | None = None

    def __str__(self) -> str:
        return f"{self.flag} {self.value.text if self.value else ''}".strip()


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """One run of a program. An entry with a list or a loop in it makes several."""

    name: str
    location: Location
    anchor: Hashable
    """Names the entry to its format's writer. The runs of one entry share it."""
    arguments: tuple[Argument, ...] = ()
    variant: str = ""
    """What sets this run apart from the others of its entry."""
    program: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of a workload that follow from the program or its launcher. Arguments override them."""
    library: str = ""
    """`torchvision` or `timm`, if the program takes its models from one of them."""
    spans_gpus: bool = False
    """It is one job on several GPUs, in a number that the file need not give."""
    fp16_flag: str = ""
    """What switches the program to fp16, where that is known from the program alone."""
    skip: Finding | None = None
    findings: Findings = ()


@dataclass
class Edits:
    """What a writer is to do. Entries are named by their anchors."""

    replacements: dict[Spot, str] = field(default_factory=dict)
    additions: dict[Hashable, Argument] = field(default_factory=dict)
    drops: set[Hashable] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.replacements or self.additions or self.drops)
