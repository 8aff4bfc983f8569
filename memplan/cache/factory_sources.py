"""The files that a factory is made of, if it plainly depends on nothing else. They are read and never run."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = frozenset({"einops", "numpy", "peft", "timm", "torch", "torchvision", "transformers"})
_STANDARD = "__future__ abc collections contextlib copy dataclasses enum functools itertools logging math numbers"
_SELF_CONTAINED = frozenset(f"{_STANDARD} operator random re types typing typing_extensions warnings memplan".split())
# Ways out that the worker would not see: the environment, native readers of files, and code that is made up.
_READERS = {"datasets", "hub", "io", "load", "load_library", "from_pretrained", "from_file", "fromfile", "memmap"}
_WAYS_OUT = frozenset({"os", "sys", "environ", "getenv", *_READERS})
_BUILTIN_WAYS_OUT = frozenset({"open", "eval", "exec", "__import__", "__builtins__", "__file__"})


class NotSelfContainedError(Exception):
    """The factory may depend on something that no key would show."""


class FactorySources:
    def __init__(self, reference: str) -> None:
        self.contents: dict[Path, bytes] = {}
        self.libraries: set[str] = set()
        location = reference.rpartition(":")[0]
        if location.endswith(".py"):
            file = Path(location).expanduser().resolve()
            self._root = file.parent
            self._add_file(file)
        else:
            self._root = Path.cwd()
            self._add_import(location.split("."))

    def _add_file(self, file: Path) -> None:
        if file in self.contents:
            return
        if not file.is_file():
            raise NotSelfContainedError
        self.contents[file] = file.read_bytes()
        for node in _nodes_that_run(ast.parse(self.contents[file])):
            if _leads_outside(node):
                raise NotSelfContainedError
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_import(alias.name.split("."))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    parts = [*(node.module.split(".") if node.module else ()), alias.name]
                    self._add_below(file.parents[node.level - 1], parts) if node.level else self._add_import(parts)

    def _add_import(self, parts: list[str]) -> None:
        top = parts[0]
        is_local = _source_of(self._root / top) is not None
        if top == "memplan" or (top in LIBRARIES | _SELF_CONTAINED and not is_local):
            if _WAYS_OUT.intersection(parts):
                raise NotSelfContainedError
            self.libraries |= LIBRARIES & {top}
        elif top in sys.stdlib_module_names or top in LIBRARIES:
            raise NotSelfContainedError
        else:
            self._add_below(self._root if is_local else self._folder_with(top), parts)

    def _folder_with(self, top: str) -> Path:
        """For a module on the search path, such as an editable install, or a local folder with no `__init__.py`."""
        spec = find_spec(top)
        if spec and spec.origin and spec.origin.endswith(".py") and "-packages" not in spec.origin:
            return Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        if not (spec and spec.origin) and (self._root / top).is_dir():
            return self._root
        raise NotSelfContainedError

    def _add_below(self, folder: Path, parts: list[str]) -> None:
        """The last of the parts may be a name within a module, but no other may be missing or compiled."""
        path = folder
        for part in parts:
            if part == "*":  # `__all__` can list modules
                for file in sorted(path.glob("*")):
                    if source := _source_of(file.with_suffix("")):
                        self._add_file(source)
                return
            if source := _source_of(path / part):
                self._add_file(source)
            elif not (path / part).is_dir() and (part != parts[-1] or any(path.glob(f"{part}.*"))):
                raise NotSelfContainedError
            path /= part


def _source_of(module: Path) -> Path | None:
    return next((file for file in (module / "__init__.py", Path(f"{module}.py")) if file.is_file()), None)


def _nodes_that_run(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    is_main_block = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    for child in node.orelse if is_main_block else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _nodes_that_run(child)


def _leads_outside(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in _BUILTIN_WAYS_OUT
    return isinstance(node, ast.Attribute) and node.attr in _WAYS_OUT
