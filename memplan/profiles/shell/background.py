"""What a script has left running, so that two tasks on one GPU are not each given all of it.

That is kept among the script's variables, so that each path through the script has its own.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tree_sitter import Node

from memplan.profiles.flags.spellings import is_unresolved
from memplan.profiles.invocation import Word
from memplan.profiles.shell.placement import ALLOCATED_GPU, CONTAINER_ENGINES, PLACES_ELSEWHERE
from memplan.profiles.shell.values import Choices
from memplan.profiles.shell.variables import Variables
from memplan.records.server_line import ServerLine

_ENDS_PROCESSES = re.compile(r"(kill|pkill|killall|fuser|wait)\b|(docker|podman) (stop|kill|rm|wait)\b")
# These return at once, and leave their command running.
_DETACHES = re.compile(rb"(tmux|screen)\s|(docker|podman)\s+run\s(.*?\s)?(-[it]*d[it]*|--detach)\s", re.DOTALL)
# No variable of the script's own can have a space in its name.
_RUNNING = "running "
_SERVERS = f"{_RUNNING}servers on GPU "
_TASKS = f"{_RUNNING}tasks on GPU "
_PROCESS_ID = "process-at-"


class _Started(NamedTuple):
    variable: str
    """The one that lists what runs on its GPU."""
    name: str
    """A server's model, or a task's number."""
    is_in_background: bool = False


class Background:
    def __init__(self) -> None:
        self._started: list[_Started] = []
        self._lines: dict[Hashable, str] = {}
        """How each process was started."""
        self.unsure_neighbours: set[int] = set()
        """Tasks that count as running, though they may take turns or be on another GPU."""
        self.piling_up: set[int] = set()
        """Tasks of which each round of a loop leaves one more on a GPU, where the rounds are not counted."""

    def beside_servers(self, line: ServerLine, program: str, variables: Variables) -> ServerLine:
        """Note that a server starts, and return its line with any other that is on its GPUs already."""
        if program in (*PLACES_ELSEWHERE, *CONTAINER_ENGINES):
            return line
        devices = dict(line.environment).get("CUDA_VISIBLE_DEVICES", "0").split(",")
        others = self._start(line.model, [_SERVERS + device.strip() for device in devices], variables)
        return replace(line, beside=others[0]) if others else line

    def beside_tasks(self, task: int, gpus: Sequence[str], variables: Variables) -> tuple[int, ...]:
        """Note that a task starts, and return those that are on its GPUs already."""
        return tuple(map(int, self._start(str(task), [_TASKS + gpu for gpu in gpus], variables)))

    def _start(self, name: str, lists: Sequence[str], variables: Variables) -> list[str]:
        """Return all that runs on the busiest of its GPUs, and whatever else runs on another."""
        self._started += [_Started(variable, name) for variable in lists]
        others: Counter[str] = Counter()
        for variable in lists:
            others |= Counter(word.text for word in _running(variable, variables))
        return list(others.elements())

    @contextmanager
    def statement(self, node: Node, variables: Variables) -> Iterator[None]:
        """Follow a statement that nothing waits for. It has its own shell, and all that it starts keeps running."""
        first = len(self._started)
        before = dict(variables.values)
        yield
        process_id = f"{_PROCESS_ID}{node.start_byte}"
        self._lines[process_id] = variables.text_of(node)
        variables.values = before | {"!": [(Word(process_id),)]}
        # What it runs again and again counts once, unless that is in the background too.
        started = [each for each in self._started[first:] if each.is_in_background]
        started += dict.fromkeys(each for each in self._started[first:] if not each.is_in_background)
        self._started[first:] = [each._replace(is_in_background=True) for each in started]
        on_each_gpu = Counter(each.variable for each in started)
        for variable, name, _ in started:
            variables.values[variable] = [(*_running(variable, variables), Word(name, holder=process_id))]
            is_sure = on_each_gpu[variable] == 1 and not is_unresolved(variable) and ALLOCATED_GPU not in variable
            if variable.startswith(_TASKS) and not is_sure:
                self.unsure_neighbours.add(int(name))

    def follow_ending(self, words: Sequence[Word], variables: Variables) -> None:
        """Take off the lists what this command ends, if it is `wait`, `kill` or their like."""
        texts = [word.text for word in words]
        only_asks = "-0" in texts
        waits_for_any_one = texts[0] == "wait" and "-n" in texts
        if not _ENDS_PROCESSES.match(" ".join(texts[:2])) or only_asks or waits_for_any_one:
            return
        named = [text for text in texts[1:] if not text.startswith("-")]
        for variable in _still_running(variables.values):
            left = [word for word in _running(variable, variables) if not self._is_ended(word.holder, texts[0], named)]
            variables.values[variable] = [tuple(left)]
            if variable.startswith(_TASKS) and not all(text.startswith(_PROCESS_ID) for text in named):
                self.unsure_neighbours.update(int(word.text) for word in left)

    def _is_ended(self, process_id: Hashable, command: str, named: Sequence[str]) -> bool:
        """A command that names no process, or one that cannot be told, is taken to end them all."""
        if command in ("pkill", "killall") and all(re.fullmatch(r"[\w ./-]+", text) for text in named):
            return any(text.lower() in self._lines[process_id].lower() for text in named)
        if named and all(text.startswith((_PROCESS_ID, "%")) for text in named):
            return process_id in named
        return True

    @contextmanager
    def later_round(self, variables: Variables) -> Iterator[None]:
        """Follow a round that stands for any number of them."""
        before = _running_tasks(variables)
        yield
        added = {task for _, task in _running_tasks(variables) - before}
        self.piling_up |= added
        self.unsure_neighbours |= added


def is_in_background(statement: Node) -> bool:
    following = statement.next_sibling
    if following is not None and following.type == "&":
        return True
    return statement.type == "command" and bool(_DETACHES.match(statement.text or b""))


def is_used_in(script: Node) -> bool:
    waiting = [script]
    while waiting:
        node = waiting.pop()
        if is_in_background(node):
            return True
        waiting += node.named_children
    return False


def take_back(gpus: Sequence[str], earlier: dict[str, Choices], variables: Variables) -> None:
    """Put the tasks on those of these GPUs that only a variable names back to what they were earlier."""
    for gpu in filter(is_unresolved, gpus):
        variables.values[_TASKS + gpu] = earlier.get(_TASKS + gpu, [()])


def with_running(values: dict[str, Choices], latest: dict[str, Choices]) -> dict[str, Choices]:
    """Return these variables, with what is running taken from `latest`. A process outlives a variable's scope."""
    return values | _still_running(latest)


def _still_running(values: dict[str, Choices]) -> dict[str, Choices]:
    return {name: choices for name, choices in values.items() if name.startswith(_RUNNING)}


def _running_tasks(variables: Variables) -> Counter[tuple[str, int]]:
    """Count the copies of each task on each GPU."""
    lists = [name for name in variables.values if name.startswith(_TASKS)]
    return Counter((name, int(word.text)) for name in lists for word in _running(name, variables))


def _running(variable: str, variables: Variables) -> list[Word]:
    """Return the list on the path with the most. Each word's holder is its process, and on other paths it has none."""
    paths = ([word for word in words if word.holder] for words in variables.values.get(variable, []))
    return max(paths, key=len, default=[])
