"""Finds the statements of a file that can change no memory, so that their conditions need not be tried both ways.

A statement is harmless if it only prints or saves, or keeps a number under a name that only such statements read.
"""

import ast
from collections.abc import Iterator

from memplan.virtual.values.branches import has_plain_calls, only_tells


def harmless_statements(tree: ast.AST, *, is_imported: bool) -> set[ast.AST]:
    """Other files can read the globals of one that is imported."""
    inert = {name for node in ast.walk(tree) for name in _names_set_by(node)}
    if is_imported:
        inert -= {name for node in getattr(tree, "body", ()) for name in _names_set_by(node)}
        inert -= {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    while True:
        harmless = {node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _is_harmless(node, inert, None)}
        read_elsewhere = inert.intersection(_names_read_outside(tree, harmless))
        if not read_elsewhere:
            return set(harmless)
        inert -= read_elsewhere


def _is_harmless(statement: ast.stmt, inert: set[str], tests: str | None) -> bool:
    """`tests` has the conditions that it is under."""
    if isinstance(statement, ast.If):
        inner = (*statement.body, *statement.orelse)
        if not all(isinstance(part, ast.If | ast.Expr | ast.Pass) or _names_set_by(part) for part in inner):
            return False
        tests = f"{tests or ''} {ast.unparse(statement.test)}"
        return has_plain_calls(statement.test) and all(_is_harmless(part, inert, tests) for part in inner)
    if isinstance(statement, ast.Assign | ast.AugAssign):
        names = _names_set_by(statement)
        if not names or not inert.issuperset(names) or not has_plain_calls(statement.value):
            return False
        return tests is None or _keeps_no_tensor(statement.value, tests)
    return only_tells(statement)


def _keeps_no_tensor(value: ast.expr, tests: str) -> bool:
    """What the condition itself looks at is a single number, and a checkpoint only refers to what is there anyway."""
    text = ast.unparse(value)
    if isinstance(value, ast.Constant) or text in tests or text.endswith((".item()", "time()")):
        return True
    return isinstance(value, ast.Dict) and ".state_dict()" in text


def _names_set_by(node: ast.AST) -> list[str]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AugAssign) else []
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names if len(names) == len(targets) else []


def _names_read_outside(tree: ast.AST, harmless: set[ast.stmt]) -> Iterator[str]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id
        elif node not in harmless:
            waiting += ast.iter_child_nodes(node)
