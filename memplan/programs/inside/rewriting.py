"""Rewrites the user's own source as it is loaded, so that memplan hears of its loops, comparisons and errors.

Lines and meanings stay as they are, and nothing is written to disk. This runs before torch is imported.
"""

import ast
import builtins
import operator
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from memplan.patching import wrap
from memplan.virtual.user_code import is_user_file

Site = tuple[str, int, int]
"""A file, a line and a column."""
HOOKS = "__memplan__"
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda item, group: item in group,
    "NotIn": lambda item, group: item not in group,
}
# These read a function's bytecode, and would not know what to make of a hook.
_COMPILERS = re.compile(r"jit|vectorize|kernel|stencil|cfunc")
rewritten: dict[str, str] = {}
"""The source of each file."""


class IdleHooks:
    """Until the program has a GPU to work on, and in any process that it forks."""

    def over(self, site: Site, items: Any) -> Any:
        return items

    def repeating(self, site: Site) -> Any:
        return nullcontext(lambda: True)

    def compare(self, site: Site, name: str, left: Any, right: Any) -> Any:
        return OPERATORS[name](left, right)

    def compare_remainder(self, site: Site, name: str, number: Any, modulus: Any, right: Any) -> Any:
        return OPERATORS[name](number % modulus, right)

    def added(self, site: Site, total: Any, amount: Any) -> Any:
        return amount

    def caught(self, site: Site) -> None:
        return None


def use_hooks(hooks: object) -> None:
    setattr(builtins, HOOKS, hooks)


def install() -> None:
    use_hooks(IdleHooks())
    wrap(SourceFileLoader, "get_code", _get_code)
    script = Path(sys.argv[0])
    if script.suffix == ".py" and script.is_file():
        # Python runs a path that has an importer, as a zip file does, by asking that for `__main__`.
        for spelling in (str(script.absolute()), f"{Path.cwd()}/{sys.argv[0]}"):
            sys.path_importer_cache[spelling] = _Script(spelling)


class _Script(NamedTuple):
    path: str

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        sys.path[:1] = [] if sys.flags.safe_path else [str(Path(self.path).resolve().parent)]
        spec = ModuleSpec(name, SourceFileLoader(name, self.path), origin=self.path)
        spec.has_location = True
        return spec


def _get_code(original: Callable[..., Any], loader: SourceFileLoader, name: str) -> CodeType | None:
    file = str(loader.path)
    if not is_user_file(file):
        return original(loader, name)
    source = loader.get_source(name) or ""
    tree = ast.parse(source, file)
    rewrite(tree, file, source)
    if name == "__main__":  # a script has none, and multiprocessing goes by that
        start = next((i for i, node in enumerate(tree.body) if not _must_lead(node)), len(tree.body))
        tree.body[start:start] = ast.parse("__spec__ = __package__ = None").body
    return compile(tree, file, "exec", dont_inherit=True)


def rewrite(tree: ast.AST, file: str, source: str) -> None:
    rewritten[file] = source
    _Rewriter(file).rewrite(tree)


def _must_lead(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


class _Rewriter:
    def __init__(self, file: str) -> None:
        self._file = file

    def rewrite(self, node: Any) -> None:
        if isinstance(node, ast.FunctionDef) and any(_COMPILERS.search(ast.unparse(d)) for d in node.decorator_list):
            return
        for part in ("body", "orelse", "finalbody", "handlers", "cases"):
            for child in (children := getattr(node, part, [])):
                self.rewrite(child)
            children[:] = map(self._statement, children)

    def _statement(self, node: Any) -> Any:
        if isinstance(node, ast.If | ast.While):
            node.test = self._condition(node.test, is_test=True)
        if isinstance(node, ast.ExceptHandler):
            node.body.insert(0, _at(node, ast.Expr(self._hook("caught", node))))
        elif isinstance(node, ast.For) and not _yields(node):
            node.iter = self._hook("over", node, node.iter)
        elif isinstance(node, ast.While) and not _yields(node):
            name = f"_memplan_goes_on_{node.lineno}"
            node.test = _at(node.test, ast.BoolOp(ast.And(), [ast.Call(ast.Name(name, ast.Load()), [], []), node.test]))
            return _at(
                node, ast.With([ast.withitem(self._hook("repeating", node), ast.Name(name, ast.Store()))], [node])
            )
        elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and _is_plain(node.target):
            node.value = self._hook("added", node, _at(node, _loaded(node.target)), node.value)
        elif isinstance(node, ast.Assign) and _adds_to(node.value, node.targets[0]):
            total: Any = node.value
            total.right = self._hook("added", node, total.left, total.right)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr) and node.value:
            node.value = self._condition(node.value)
        return node

    def _condition(self, node: Any, *, is_test: bool = False) -> Any:
        if isinstance(node, ast.BoolOp):
            node.values = [self._condition(value, is_test=is_test) for value in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._condition(node.operand, is_test=True)
        elif isinstance(node, ast.IfExp):
            node.test, node.orelse = self._condition(node.test, is_test=True), self._condition(node.orelse)
        elif isinstance(node, ast.Yield) and node.value:
            node.value = self._condition(node.value)
        elif isinstance(node, ast.Lambda):
            node.body = self._condition(node.body)
        elif isinstance(node, ast.List | ast.Tuple):
            node.elts = list(map(self._condition, node.elts))
        elif isinstance(node, ast.GeneratorExp):
            node.elt = self._condition(node.elt)
        elif isinstance(node, ast.ListComp) and not node.generators[0].is_async:
            node.generators[0].iter = self._hook("over", node, node.generators[0].iter)
        elif isinstance(node, ast.Call):
            node.args = list(map(self._condition, node.args))
            for keyword in node.keywords:
                keyword.value = self._condition(keyword.value)
        elif is_test and _is_remainder(node):
            return self._comparison(node, ast.NotEq(), _at(node, ast.Constant(0)))
        elif isinstance(node, ast.Compare) and all(map(_is_plain, node.comparators[:-1])):
            operands = [node.left, *node.comparators]
            parts = list(map(self._comparison, operands, node.ops, operands[1:]))
            return parts[0] if len(parts) == 1 else _at(node, ast.BoolOp(ast.And(), parts))
        return node

    def _comparison(self, left: Any, comparison: ast.cmpop, right: Any) -> ast.expr:
        name = type(comparison).__name__
        if name not in OPERATORS or any(
            isinstance(side, ast.Constant) and isinstance(side.value, str) for side in (left, right)
        ):
            return _at(left, ast.Compare(left, [comparison], [right]))
        if _is_remainder(left):
            return self._hook("compare_remainder", left, ast.Constant(name), left.left, left.right, right)
        return self._hook("compare", left, ast.Constant(name), left, right)

    def _hook(self, name: str, node: Any, *arguments: ast.expr) -> ast.expr:
        site: Any = self._file, node.lineno, node.col_offset
        function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
        call = ast.Call(function, [ast.Constant(site), *arguments], [])
        return _at(arguments[-1] if name == "over" else node.test if name == "repeating" else node, call)


def _at(place: Any, node: Any) -> Any:
    """New nodes get the position of the old one, and old ones among them keep their own."""
    if not hasattr(node, "lineno"):
        ast.copy_location(node, place)
        for child in ast.iter_child_nodes(node):
            _at(place, child)
    return node


def _is_plain(node: ast.expr) -> bool:
    """It can be evaluated twice."""
    if isinstance(node, ast.Subscript):
        return _is_plain(node.value) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
    return _is_plain(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name | ast.Constant)


def _loaded(target: Any) -> ast.expr:
    return type(target)(**{**dict(ast.iter_fields(target)), "ctx": ast.Load()})


def _adds_to(value: ast.expr, target: ast.expr) -> bool:
    is_sum = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add) and isinstance(value.right, ast.Constant)
    return is_sum and _is_plain(target) and ast.dump(_loaded(target)) == ast.dump(value.left)  # type: ignore[attr-defined]


def _is_remainder(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not isinstance(node.left, ast.Constant)


def _yields(loop: ast.stmt) -> bool:
    """Such a loop is a source of data, and runs at the pace of whoever reads it."""
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(loop))
