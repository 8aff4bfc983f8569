"""JSON or YAML, with the place of every value."""

from dataclasses import dataclass, field

from memplan.files.location import Location

DEEPEST_NESTING = 32


@dataclass(frozen=True, eq=False)
class Node:
    value: "dict[str, Node] | list[Node] | str | bool | None"
    """A number is kept as its text."""
    location: Location
    """Of its key, if it has one."""
    start: int = 0
    end: int = 0
    tag: str = field(default="", kw_only=True)

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def items(self) -> list["Node"]:
        """The elements of a list. Any other value is a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def get(self, key: str) -> "Node":
        found = self.value.get(key) if isinstance(self.value, dict) else None
        return found or Node(None, self.location)
