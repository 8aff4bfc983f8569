"""Finds the statements of a file that can change no memory, so that their conditions need not be tried both ways.

A statement is harmless if it only prints or saves, or keeps a number under a name that only such statements read.
"""

import ast
import math
import re
from collections.abc import Iterator

from memplan.virtual.values.branches import has_plain_calls, only_tells

_FALLBACK = re.compile(r"-?([\d.e]+|float\('-?(inf|nan)'\)|\w+\.(inf|nan))")


def harmless_statements(tree: ast.AST, *, is_imported: bool) -> set[ast.AST]:
    """Of one that is imported, other files can read the names, so none is inert."""
    statements = list(_statements_in(tree))
    if is_imported:
        return {statement for statement in statements if _is_harmless(statement, set(), None)}
    inert = {name for statement in statements for name in _names_set_by(statement)}
    first_lines = _first_lines_that_matter(tree)
    while True:
        harmless = {statement for statement in statements if _is_harmless(statement, inert, None)}
        reads = _reads_outside(tree, harmless)
        read_elsewhere = inert.intersection(name for name, line in reads if line >= first_lines.get(name, 0))
        if not read_elsewhere:
            return {node for node in harmless if _is_after(node, first_lines)}
        inert -= read_elsewhere


def only_sets_a_number(statement: ast.stmt) -> bool:
    """Return whether it prints, or falls back on a figure such as `float("inf")`."""
    if isinstance(statement, ast.Assign | ast.Return) and statement.value:
        return bool(_FALLBACK.fullmatch(ast.unparse(statement.value)))
    return isinstance(statement, ast.Continue) or only_tells(statement)


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, block, ()):
            if isinstance(child, ast.stmt):
                yield child
            yield from _statements_in(child)


def _first_lines_that_matter(tree: ast.AST) -> dict[str, int]:
    """What a loop at the top of a script sets cannot be read by the lines above it."""
    lines: dict[str, int] = {}
    for statement in getattr(tree, "body", ()):
        if isinstance(statement, ast.For | ast.While):
            for name in (name for node in ast.walk(statement) for name in _names_set_by(node)):
                lines.setdefault(name, statement.lineno)
    return lines


def _is_after(statement: ast.stmt, first_lines: dict[str, int]) -> bool:
    return all(
        statement.lineno >= first_lines.get(name, 0) for node in ast.walk(statement) for name in _names_set_by(node)
    )


def _is_harmless(statement: ast.stmt, inert: set[str], tests: str | None) -> bool:
    """`tests` has the conditions that it is under."""
    if isinstance(statement, ast.If):
        inner = (*statement.body, *statement.orelse)
        if not all(isinstance(part, ast.If | ast.Expr | ast.Pass) or _names_set_by(part) for part in inner):
            return False
        tests = f"{tests or ''} {ast.unparse(statement.test)}" if inert else ""
        return all(_is_harmless(part, inert, tests) for part in inner) and has_plain_calls(statement.test)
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


def _reads_outside(tree: ast.AST, harmless: set[ast.stmt]) -> Iterator[tuple[str, float]]:
    """Yield each name with its line. A function can run at any time, so its lines count as the last."""
    waiting = [(tree, False)]
    while waiting:
        node, is_in_function = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id, math.inf if is_in_function else node.lineno
        elif node not in harmless:
            is_in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp)
            waiting += ((child, is_in_function) for child in ast.iter_child_nodes(node))
