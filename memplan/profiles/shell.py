"""Shell and sbatch scripts: every command that launches a training program is an entry."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from memplan.files.text_file import Spot, TextFile
from memplan.findings import Doubt
from memplan.profiles.arguments import pair_words, split_word
from memplan.profiles.flags import Meaning, is_harmless, is_unresolved, meaning_of
from memplan.profiles.invocation import MOST_RUNS, Argument, Edits, Invocation, Word
from memplan.profiles.launchers import Launch, asks_for_several_gpus, find_launch
from memplan.profiles.shell_variables import Choices, Variables, either, unknown
from memplan.profiles.tree import DEEPEST_NESTING

_SPARE_STEPS = 50_000
"""For loops and calls, beyond one step for each character of the script."""
_ENVIRONMENT_SETUP = re.compile(r"activate|conda|mamba|bashrc|profile|modules?\b|/init/")


def read(source: TextFile) -> list[Invocation]:
    """A command is named after its model, and the second command of a name gets `#2`."""
    commands: dict[tuple[str, object], list[Invocation]] = {}
    for run in _Script(source).runs():
        commands.setdefault((run.name, run.anchor), []).append(run)
    counts: Counter[str] = Counter()
    named = []
    for (name, _), runs in commands.items():
        counts[name] += 1
        common = set.intersection(*({str(argument) for argument in run.arguments} for run in runs))
        for run in runs:
            variant = " ".join(str(argument) for argument in _telling(run.arguments) if str(argument) not in common)
            named.append(replace(run, name=name + f"#{counts[name]}" * (counts[name] > 1), variant=variant))
    return named


def rewrite(source: TextFile, edits: Edits, output: Path) -> bytes:
    replacements = dict(edits.replacements)
    for command, argument in edits.additions.items():
        assert isinstance(command, Spot)
        replacements[Spot(command.end, command.end)] = f" {argument}"
    for command in edits.drops:
        assert isinstance(command, Spot)
        # Unlike a comment, the command that does nothing leaves a loop, a pipe or a continued line intact.
        replacements[Spot(command.start, command.start)] = ": dropped by memplan: "
    return source.edited(replacements)


class _Script:
    """Follows the script in order. Where it can take several paths, a variable gets the values of all of them."""

    def __init__(self, source: TextFile) -> None:
        self._source, self._variables = source, Variables(source)
        self._runs: dict[tuple[Spot, tuple[Argument, ...]], Invocation] = {}
        self._functions: dict[str, Node] = {}
        self._called: set[str] = set()
        self._steps = self._depth = 0
        directives = re.findall(r"^#SBATCH\s([^#\n]*)", source.text, re.MULTILINE)
        self._has_several_gpus = asks_for_several_gpus(pair_words(split_word(Word(" ".join(directives)))))

    def runs(self) -> list[Invocation]:
        # One byte for each character, so that the parser's offsets are those of the text.
        data = re.sub(r"[^\x00-\x7f]", lambda match: " " if match[0].isspace() else "_", self._source.text).encode()
        root = Parser(Language(tree_sitter_bash.language())).parse(data + b"\n").root_node
        if root.has_error:
            broken = _first_error(root)
            excerpt = self._variables.text_of(broken).strip().partition("\n")[0][:40]
            cause = f"a {broken.type} is missing" if broken.is_missing else f"cannot make sense of {excerpt!r}"
            raise self._source.error(min(broken.start_byte, len(data) - 1), f"not valid shell: {cause}")
        self._visit(root)
        for name, body in list(self._functions.items()):
            if name not in self._called:  # xargs or another file may still call it
                self._call(body, unknown("@"))
        return list(self._runs.values())

    def _visit(self, node: Node) -> None:
        """By the method named after the node's type, as `ast.NodeVisitor` does."""
        self._steps, self._depth = self._steps + 1, self._depth + 1
        if self._depth > 2 * DEEPEST_NESTING:  # a block is a statement and its body
            raise self._source.error(node.start_byte, f"blocks or calls are nested more than {DEEPEST_NESTING} deep")
        if self._steps > len(self._source.text) + _SPARE_STEPS or len(self._runs) > MOST_RUNS:
            raise self._source.error(node.start_byte, "the script's loops and calls are too many to follow")
        getattr(self, f"_visit_{node.type}", self._children)(node)
        self._depth -= 1

    def _children(self, node: Node) -> None:
        if node.type == "unset_command" or (node.children[:1] and node.children[0].type == "(("):
            self._forget(node)
        for child in node.named_children:
            self._visit(child)

    def _forget(self, node: Node) -> None:
        for name in re.findall(r"[A-Za-z_]\w*", self._variables.text_of(node)):
            if name in self._variables.values:
                self._variables.values[name] = unknown(name)

    def _visit_variable_assignment(self, node: Node) -> None:
        self._children(node)  # a command may hide in $(...)
        self._variables.assign(node)

    def _visit_function_definition(self, node: Node) -> None:
        name, *_, body = (child for child in node.named_children if not child.type.endswith("redirect"))
        self._functions[self._variables.text_of(name)] = body

    def _one_of(self, paths: Sequence[Sequence[Node]]) -> None:
        before, states = self._variables.values, []
        for path in paths:
            self._variables.values = dict(before)
            for node in path:
                self._visit(node)
            states.append(self._variables.values)
        self._steps += len(paths) * len(before) // 10
        self._variables.values = either(states)

    def _visit_if_statement(self, node: Node) -> None:
        others = [child for child in node.named_children if child.type in ("elif_clause", "else_clause")]
        first = [child for child in node.named_children if child not in others]
        has_else = any(clause.type == "else_clause" for clause in others)
        self._one_of([first, *([clause] for clause in others), *([] if has_else else [[]])])

    def _visit_case_statement(self, node: Node) -> None:
        subject, *items = (child for child in node.named_children if child.type != "comment")
        texts = ["".join(word.text for word in words) for words in self._variables.fields([subject])]
        paths: list[list[Node]] = []
        for item in items:
            patterns = [self._variables.text_of(part).strip("\"'") for part in item.children_by_field_name("value")]
            matched = [text for text in texts if any(fnmatchcase(text, pattern) for pattern in patterns)]
            if texts and (matched or any(map(is_unresolved, [*texts, *patterns]))):
                paths.append([item])
            texts = [text for text in texts if text not in matched]
        self._one_of([*paths, []] if texts else paths)

    def _visit_list(self, node: Node) -> None:
        """Of `a && b && c`, only the first is sure to run."""
        optional: list[Node] = []
        while node.type == "list":
            node, *rest = node.named_children
            optional += reversed(rest)
        self._visit(node)
        for statement in reversed(optional):
            self._one_of([[statement], []])

    def _visit_subshell(self, node: Node) -> None:
        before = dict(self._variables.values)
        self._children(node)
        self._variables.values = before

    def _visit_for_statement(self, node: Node) -> None:
        variable, *_, body = node.named_children
        name = self._variables.text_of(variable)
        words = [word for words in self._variables.fields(node.children_by_field_name("value")) for word in words]
        if not words or any(is_unresolved(word.text) for word in words):  # the number of rounds is not known
            self._variables.values[name] = [(word,) for word in words] or unknown(name)
            self._visit_while_statement(body)
            return
        for word in words:
            self._variables.values[name] = [(word,)]
            self._visit(body)

    def _visit_while_statement(self, node: Node) -> None:
        """Two rounds, so that the second sees what the first assigned."""
        before = self._variables.values
        self._one_of([node.named_children, []])
        if counter := node.child_by_field_name("initializer"):
            self._forget(counter)
        if self._variables.values != before:
            self._one_of([node.named_children, []])

    _visit_c_style_for_statement = _visit_while_statement

    def _visit_heredoc_body(self, node: Node) -> None:
        if match := re.search(r"\b(python[0-9.]*|torchrun) +\S", self._variables.text_of(node)):
            start = node.start_byte + match.start()
            self._add(Spot(start, start), Launch("here-document", (), doubts=(Doubt.HERE_DOCUMENT(),)))

    def _visit_command(self, node: Node) -> None:
        variables, nodes = self._variables, [*node.children_by_field_name("name"), *_argument_nodes(node)]
        for child in nodes:
            self._children(child)
        expansions = list(dict.fromkeys(variables.fields(nodes))) if nodes else []
        environment = self._environment(node)
        for words in filter(None, expansions):
            self._steps += len(words)
            self._run(node, nodes[-1].end_byte, words, environment)
        variables.notes.clear()

    def _run(self, node: Node, end: int, words: Sequence[Word], environment: list[Word]) -> None:
        name, variables = words[0].text, self._variables
        if re.match(r"--?\w", variables.text_of(node)):
            cause = f"{name} starts a command; the line before it should end with a backslash, and nothing after that"
            raise self._source.error(node.start_byte, cause)
        if name in self._functions:
            self._called.add(name)
            self._call(self._functions[name], [tuple(words[1:])])
        elif name in ("read", "let", "getopts", "mapfile"):
            self._forget(node)
        elif name == "shift":
            variables.values |= {key: unknown(key) for key in variables.values if key.isdecimal() or key == "@"}
        elif name in ("source", ".") and not _ENVIRONMENT_SETUP.search(variables.text_of(node)):
            variables.values, variables.trusts_defaults = {key: unknown(key) for key in variables.values}, False
        elif find_launch(words) and (launch := find_launch([Word("env"), *environment, *words])):
            self._add(Spot(node.start_byte, end), launch)

    def _environment(self, command: Node) -> list[Word]:
        """The variables that PyTorch itself reads, as `NAME=value`."""
        before = dict(self._variables.values)
        for child in command.named_children:
            if child.type == "variable_assignment":
                self._variables.assign(child)
        values, self._variables.values = self._variables.values, before
        names = [name for name in values if re.fullmatch(r"PYTORCH_\w*ALLOC_CONF|CUDA_VISIBLE_DEVICES", name)]
        return [Word(f"{name}={value[0].text}") for name in names for value in values[name] if value]

    def _call(self, body: Node, arguments: Choices) -> None:
        def is_argument(name: str) -> bool:
            return name.isdecimal() or name == "@"

        outer = self._variables.values
        numbered: dict[str, Choices] = {str(number): [(word,)] for number, word in enumerate(arguments[0], start=1)}
        self._variables.values = {k: v for k, v in outer.items() if not is_argument(k)} | numbered | {"@": arguments}
        self._visit(body)
        # What it assigned may or may not have been local.
        inner = {k: v for k, v in self._variables.values.items() if not is_argument(k)}
        self._variables.values = either([outer, outer | inner])

    def _add(self, command: Spot, launch: Launch) -> None:
        models = [value.text for flag, value in launch.arguments if value and meaning_of(flag) is Meaning.MODEL]
        self._runs[command, _telling(launch.arguments)] = Invocation(
            name=models[-1] if models else PurePosixPath(launch.program).name,
            location=self._source.locate(command.start),
            anchor=command,
            arguments=launch.arguments,
            program=launch.program,
            settings=launch.settings,
            spans_gpus=launch.is_parallel or self._has_several_gpus,
            findings=(*dict.fromkeys(self._variables.notes), *launch.doubts),
        )


def _argument_nodes(command: Node) -> Iterator[Node]:
    """The grammar takes the arguments after `> log` for more destinations."""
    yield from command.children_by_field_name("argument")
    outer = command.parent
    while outer is not None and outer.type in ("list", "pipeline") and outer.end_byte == command.end_byte:
        outer = outer.parent
    if outer is not None and outer.type == "redirected_statement":
        for redirect in outer.children_by_field_name("redirect"):
            yield from redirect.children_by_field_name("destination")[1:]


def _telling(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    """Runs that differ only in something like a seed need the same memory, and count as one."""
    return tuple(argument for argument in arguments if meaning_of(argument.flag) or not is_harmless(argument.flag))


def _first_error(node: Node) -> Node:
    while child := next((child for child in node.children if child.has_error), None):
        node = child
    return node
