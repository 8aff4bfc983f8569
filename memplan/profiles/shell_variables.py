"""Expands the words of a shell script as far as the script itself decides them. Nothing is run."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, product

from tree_sitter import Node

from memplan.files.text_file import Spot, TextFile
from memplan.findings import Finding, Note
from memplan.profiles.arguments import split_word
from memplan.profiles.invocation import Word

Value = tuple[Word, ...]
"""The elements of an array, or the one word of a plain variable."""
Choices = list[Value]
"""Every value that something can have, since a loop or a branch leaves several possible."""

_MOST_CHOICES = 256
_LONGEST_VALUE = 20_000
_NAME = r"(?P<name>\w+|[@*])"
_REFERENCE = re.compile(rf"\$\{{?{_NAME}(?:\[(?P<index>[^]]*)\])?(?:(?P<operator>:?[-=?]).*)?\}}?", re.DOTALL)
_NOT_IN_FILE = -1


class Variables:
    def __init__(self, source: TextFile) -> None:
        self._source = source
        self.values: dict[str, Choices] = {}
        self.trusts_defaults = True
        """False once another file was sourced, which may have set anything."""
        self.notes: list[Finding] = []
        """What the expansions so far took for granted."""

    def text_of(self, node: Node) -> str:
        return self._source.text[node.start_byte : node.end_byte]

    def assign(self, node: Node) -> None:
        target, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        assert target is not None
        name, is_array = self.text_of(target).partition("[")[0], value is not None and value.type == "array"
        choices: Choices = [(Word(""),)]
        if value is not None:
            choices = self.fields(value.named_children) if is_array else self._joined([value], is_quoted=True)
            choices = choices if is_array else [(_join(words, " "),) for words in choices]
        if target.type == "subscript":
            choices = unknown(name)
        elif node.children[1].type == "+=":
            pairs = _combinations([self.values.get(name, [()]), choices])
            choices = [(*old, *new) if is_array else (_join([*old, *new]),) for old, new in pairs]
        if any(sum(len(word.text) + 1 for word in words) > _LONGEST_VALUE for words in choices):
            raise self._source.error(node.start_byte, f"{name} grows past {_LONGEST_VALUE:,} characters")
        self.values[name] = choices

    def fields(self, nodes: Sequence[Node]) -> Choices:
        """The words that these nodes become."""
        parts = [self._joined([node], is_quoted=False) for node in nodes if node.type != "comment"]
        return [tuple(chain(*values)) for values in _combinations(parts)] if parts else [()]

    def _joined(self, nodes: Sequence[Node], *, is_quoted: bool) -> Choices:
        return [_run_together(pieces) for pieces in _combinations([self._piece(n, is_quoted) for n in nodes])]

    def _piece(self, node: Node, is_quoted: bool) -> Choices:
        start, end = node.start_byte, node.end_byte
        if node.type in ("concatenation", "command_name"):
            return self._joined(node.children, is_quoted=is_quoted)
        if node.type == "string":
            return self._quoted(node)
        if node.type == "raw_string":
            return [(self._literal(start + 1, end - 1, has_escapes=False),)]
        if node.type in ("simple_expansion", "expansion"):
            return [value if is_quoted else tuple(chain(*map(split_word, value))) for value in self._reference(node)]
        if node.type in ("word", "number"):
            return [(self._literal(start, end),)]
        return [(Word(re.sub(r"\s", "", self.text_of(node))),)]  # such as $(nproc), which stays unresolved

    def _quoted(self, node: Node) -> Choices:
        """The grammar leaves space out of a string's children, so the text between expansions is taken directly."""
        parts: list[Choices] = []
        done = node.start_byte + 1
        for child in node.named_children:
            if child.type != "string_content":
                start = self._source.text.find(self.text_of(child).lstrip()[:1], child.start_byte)
                parts += [[(self._literal(done, start),)], self._piece(child, is_quoted=True)]
                done = child.end_byte
        parts.append([(self._literal(done, node.end_byte - 1),)])
        return [_run_together(pieces) for pieces in _combinations(parts)]

    def _literal(self, start: int, end: int, *, has_escapes: bool = True) -> Word:
        text = self._source.text[start:end]
        escapes = re.finditer(r"\\\n|\\(?=[^\w])", text) if has_escapes else ()
        hidden = {index for escape in escapes for index in range(*escape.span())}
        kept = [index for index in range(len(text)) if index not in hidden]
        return Word("".join(text[index] for index in kept), tuple(start + index for index in kept))

    def _reference(self, node: Node) -> Choices:
        text = self.text_of(node).lstrip()
        match = _REFERENCE.fullmatch(text)
        choices = self._look_up(node, match) if match else None
        if choices is None:
            return [(Word(re.sub(r"\s", "", text)),)]
        here = Spot(node.end_byte - len(text), node.end_byte)
        # A reference that stands for several words cannot be replaced by one.
        references = [(here, value[0].text) if len(value) == 1 else None for value in choices]
        return [
            tuple(replace(word, reference=reference) for word in value)
            for value, reference in zip(choices, references, strict=True)
        ]

    def _look_up(self, node: Node, match: re.Match[str]) -> Choices | None:
        name, index = match["name"].replace("*", "@"), match["index"]
        choices = self.values.get(name)
        if match["operator"] in (":-", ":=", "-", "="):
            return self._or_default(node, name, choices, assigns=match["operator"].endswith("="))
        if choices is None and name == "@":
            self.notes.append(Note.NO_SHELL_ARGUMENTS())
            return [()]
        if choices is None or name == "@" or index in ("@", "*"):
            return choices
        if index is None or re.fullmatch("[0-9]{1,9}", index):
            return [value[int(index or 0) :][:1] for value in choices]
        return [(word,) for value in choices for word in value]  # as with $SLURM_ARRAY_TASK_ID, it may be any

    def _or_default(self, node: Node, name: str, choices: Choices | None, *, assigns: bool) -> Choices | None:
        if choices is None and not self.trusts_defaults:
            return None
        default = self._joined(node.named_children[1:], is_quoted=True) if node.named_child_count > 1 else [()]
        given = [value for value in choices or () if value and value[0].text not in ("", f"${name}")]
        if choices is None or len(given) < len(choices):
            self.notes.append(Note.SHELL_DEFAULT(name=name))
            given += default
        if assigns:
            self.values[name] = given
        return given


def unknown(name: str) -> Choices:
    return [(Word(f"${name}"),)]


def either(states: Sequence[dict[str, Choices]]) -> dict[str, Choices]:
    """The variables after any one of several paths was taken."""
    merged = {}
    for name in dict.fromkeys(chain(*states)):
        paths = [state.get(name) or unknown(name) for state in states]
        is_same = all(choices is paths[0] for choices in paths)
        merged[name] = paths[0] if is_same else list(dict.fromkeys(chain(*paths)))
    return merged


def _combinations(parts: Sequence[Choices]) -> list[tuple[Value, ...]]:
    """When they are too many to follow, the parts that vary count as unknown."""
    if math.prod(map(len, parts)) > _MOST_CHOICES:
        parts = [choices if len(choices) == 1 else unknown("(too many values)") for choices in parts]
    return list(product(*parts))


def _run_together(pieces: Iterable[Value]) -> Value:
    """Pieces with no space between them: the last word of each runs into the first of the next."""
    words: list[Word] = []
    for piece in filter(None, pieces):
        words[-1:] = [_join([*words[-1:], piece[0]]), *piece[1:]]
    return tuple(words)


def _join(words: Iterable[Word], separator: str = "") -> Word:
    text, offsets, references = "", [], []
    for word in words:
        gap = separator if text else ""
        text += gap + word.text
        offsets += [_NOT_IN_FILE] * len(gap) + list(word.offsets or [_NOT_IN_FILE] * len(word.text))
        references += [word.reference] if word.reference else []
    return Word(text, tuple(offsets), reference=references[0] if len(references) == 1 else None)
