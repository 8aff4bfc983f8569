"""The conditions of a script that its own values decide."""

import re

from tree_sitter import Node

from memplan.profiles.invocation import Word
from memplan.profiles.shell.arithmetic import compare
from memplan.profiles.shell.values import is_default
from memplan.profiles.shell.variables import Variables


def outcome_of(test: Node, variables: Variables) -> bool | None:
    """Of one comparison between values that are settled. None for any other condition, which may go either way."""
    parts = test.named_children[0].children if test.type == "test_command" and test.named_child_count == 1 else []
    if len(parts) != 3 or not variables.calculates:
        return None
    sides = [variables.fields([part]) for part in parts[::2]]
    if parts[2].type in ("extglob_pattern", "regex"):
        sides[1] = [(Word(variables.text_of(parts[2])),)]
    if any(len(side) != 1 or len(side[0]) != 1 for side in sides):
        return None
    left, right = (side[0][0] for side in sides)
    if any(is_default(word) or re.search("[$`{(]", word.text) for word in (left, right)):
        return None
    is_pattern = test.children[0].type == "[[" and parts[2].type not in ("string", "raw_string")
    return compare(left.text, variables.text_of(parts[1]), right.text, is_pattern=is_pattern)
