"""Whole-number arithmetic and comparisons as a shell does them. Only numbers and operators are ever evaluated."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: abs(left) // abs(right) * (1 if left * right > 0 else -1),
    ast.Mod: lambda left, right: abs(left) % abs(right) * (1 if left > 0 else -1),
}
_NUMERIC_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def calculate(expression: str) -> int | None:
    """None unless it has only decimal numbers, `+ - * / %` and brackets."""
    if len(expression) <= _LONGEST_EXPRESSION and re.fullmatch(r"[0-9+*/%()\s-]+", expression):
        with suppress(SyntaxError, ValueError, KeyError, ZeroDivisionError):
            return _value(ast.parse(expression.strip(), mode="eval").body)
    return None


def _value(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[ast.Sub if isinstance(node.op, ast.USub) else ast.Add](0, _value(node.operand))
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    raise ValueError


def compare(left: str, test: str, right: str, *, is_pattern: bool) -> bool | None:
    """None for a test that is not known here."""
    if test in ("=", "==", "!="):
        return (fnmatchcase(left, right) if is_pattern else left == right) == (test != "!=")
    numbers: Sequence[int | None] = calculate(left), calculate(right)
    return _NUMERIC_TESTS[test](*numbers) if test in _NUMERIC_TESTS and None not in numbers else None
