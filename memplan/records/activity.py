"""What memplan is busy with, for whoever waits."""

from collections.abc import Callable
from typing import Literal, NamedTuple


class Activity(NamedTuple):
    doing: Literal["Tracing", "Probing", "Running", "Simulating fixes:"]
    subject: str
    gpu: str = ""
    """The real one that it runs on, if any."""
    step: int = 0
    steps: int = 0


OnActivity = Callable[[Activity], None]


def unheard(activity: Activity) -> None:
    return None
