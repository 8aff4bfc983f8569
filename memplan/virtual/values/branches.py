"""What the source says of a condition: whether its other side is worth a visit."""

import ast
import linecache
import re
from contextlib import suppress
from enum import Enum, auto
from functools import cache

_ONLY_TELLS = re.compile(
    r"print|(self\.)?_?(log|logger|logging)\.(debug|info|warning|error)|warnings\.warn|torch\.save"
)
_ENDS_THE_PROGRAM = re.compile(r"((sys|os)\.)?_?exit|quit")


class Stakes(Enum):
    NONE = auto()
    """Either way it only prints or saves."""
    LEAVES_IF_TRUE = auto()
    LEAVES_IF_FALSE = auto()
    ANYTHING = auto()


@cache
def stakes_at(file: str, line: int) -> Stakes:
    """Whatever is not plainly harmless could allocate, or set a size."""
    return _stakes_by_line(file).get(line, Stakes.ANYTHING)


@cache
def _stakes_by_line(file: str) -> dict[int, Stakes]:
    stakes: dict[int, Stakes] = {}

    def visit(node: ast.AST, is_in_loop: bool) -> None:
        if isinstance(node, ast.If | ast.Assert | ast.While):
            stakes.update(dict.fromkeys(range(node.lineno, (node.test.end_lineno or 0) + 1), _stakes(node, is_in_loop)))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(
                    child,
                    isinstance(node, ast.For | ast.While) or (is_in_loop and not isinstance(node, ast.FunctionDef)),
                )

    with suppress(SyntaxError):
        visit(ast.parse("".join(linecache.getlines(file))), False)
    return stakes


def _stakes(node: ast.If | ast.Assert | ast.While, is_in_loop: bool) -> Stakes:
    is_negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
    if not isinstance(node, ast.If):
        return Stakes.LEAVES_IF_TRUE if is_negated else Stakes.LEAVES_IF_FALSE
    if all(_only_tells(statement) for statement in (*node.body, *node.orelse)):
        return Stakes.NONE
    *before, last = node.body
    leaves = isinstance(last, ast.Break | ast.Raise) or _calls(last, _ENDS_THE_PROGRAM)
    if (leaves or (is_in_loop and isinstance(last, ast.Return))) and all(map(_only_tells, before)):
        return Stakes.LEAVES_IF_FALSE if is_negated else Stakes.LEAVES_IF_TRUE
    return Stakes.ANYTHING


def _only_tells(statement: ast.stmt) -> bool:
    calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)][1:]
    is_plain = all(isinstance(call, ast.Attribute) and call.attr in ("format", "item", "state_dict") for call in calls)
    return isinstance(statement, ast.Pass) or (_calls(statement, _ONLY_TELLS) and is_plain)


def _calls(statement: ast.stmt, names: re.Pattern[str]) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and bool(names.fullmatch(ast.unparse(call.func)))


def forget_branches() -> None:
    stakes_at.cache_clear()
    _stakes_by_line.cache_clear()
