"""Parses JSON as people write it, with comments and trailing commas. The standard parser gives no offsets."""

import json
import re
from collections.abc import Iterator

from memplan.errors import BadInputError
from memplan.files.location import Location
from memplan.files.source import Source
from memplan.profiles.tree import DEEPEST_NESTING, Node

_GAP = re.compile(r"(?:\s+|(?://|#)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|Infinity|NaN)")
_CONSTANTS = {"true": True, "false": False, "null": None}


def parse_json(source: Source) -> Node:
    return _Parser(source).document()


def skip_gap(text: str, offset: int) -> int:
    """The offset of the next character that is neither space nor comment."""
    gap = _GAP.match(text, offset)
    assert gap is not None
    return gap.end()


class _Parser:
    def __init__(self, source: Source) -> None:
        self._source, self._text, self._at = source, source.text, 0

    def document(self) -> Node:
        root = self._value(0, None)
        if self._peek():
            raise self._expected("the end of the file")
        return root

    def _value(self, depth: int, key_location: Location | None) -> Node:
        first, start = self._peek(), self._at
        if depth > DEEPEST_NESTING:
            raise self._source.error(start, f"values are nested more than {DEEPEST_NESTING} deep")
        value: dict[str, Node] | list[Node] | str | bool | None
        if first == "[":
            value = [self._value(depth + 1, None) for _ in self._members("]")]
        elif first == "{":
            value = dict(self._pair(depth + 1) for _ in self._members("}"))
        else:
            value = self._string() if first == '"' else self._literal()
        return Node(value, key_location or self._source.locate(start), start, self._at)

    def _members(self, closer: str) -> Iterator[None]:
        """Yields each time that a member is next to be read."""
        self._at += 1
        while self._peek() != closer:
            yield
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != closer:
                raise self._expected(f"a comma or {closer}")
        self._at += 1

    def _pair(self, depth: int) -> tuple[str, Node]:
        location, key = self._source.locate(self._at), self._string()
        if self._peek() != ":":
            raise self._expected("a colon")
        self._at += 1
        return key, self._value(depth, location)

    def _string(self) -> str:
        match = _STRING.match(self._text, self._at)
        if match is None:
            raise self._expected("text in straight double quotes, on one line")
        try:
            text: str = json.loads(match[0], strict=False)
        except ValueError:
            raise self._source.error(self._at, r"a backslash in text must be written twice, as \\") from None
        self._at = match.end()
        return text

    def _literal(self) -> str | bool | None:
        if number := _NUMBER.match(self._text, self._at):
            self._at = number.end()
            return number[0]
        for spelling, constant in _CONSTANTS.items():
            if self._text.startswith(spelling, self._at):
                self._at += len(spelling)
                return constant
        raise self._expected("a JSON value")

    def _peek(self) -> str:
        self._at = skip_gap(self._text, self._at)
        return self._text[self._at : self._at + 1]

    def _expected(self, what: str) -> BadInputError:
        found = self._text[self._at : self._at + 20].partition("\n")[0]
        return self._source.error(self._at, f"expected {what}, but {f'found {found!r}' if found else 'the file ends'}")
