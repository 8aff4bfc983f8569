"""Patches a library if, and as soon as, the program imports it. Must be valid in any Python 3."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(patch)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in _waiting.pop(name, []):
            patch(sys.modules[name])


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method, if this release has it, by `wrapper(original, *its_arguments)`."""
    original = getattr(owner, name, None)
    if original is not None:
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
