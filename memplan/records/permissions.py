"""What the user lets their own code do while memplan runs it."""

from dataclasses import dataclass, fields

from memplan.errors import BadInputError

GUARDS = ("auto", "kernel", "python")


@dataclass(frozen=True)
class Permissions:
    guard: str = "auto"
    """It is "python" for Python's guard alone. The other two both stand for the best guard that the kernel offers."""
    allow_network: bool = False
    keep_files: bool = False


PERMISSION_NAMES = tuple(field.name for field in fields(Permissions))


def check_guard(guard: str) -> None:
    if guard not in GUARDS:
        raise BadInputError(f"--guard must be auto, kernel or python, not {guard!r}.")
