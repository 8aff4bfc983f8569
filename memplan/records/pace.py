"""How much of a program is run."""

from dataclasses import dataclass

STEADY_STEPS = 3
"""The first step makes an optimizer's state, and in the second DDP rebuilds its buckets."""


@dataclass(frozen=True, kw_only=True)
class Pace:
    seconds: float | None
    """The work that the program may do once it has started, at a fixed rate. None for no limit."""
    skips_turns: bool = True
    steps: int | None = None
    """If given, it is stopped after so many optimizer steps instead, and nothing is said about the rest."""
    batches: int | None = None
    """With `steps`, what each pass over a loader is shortened to."""
