"""Patches a library if, and as soon as, the program imports it. Must be valid in any Python 3."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import _lru_cache_wrapper, wraps
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}
_required: set[str] = set()
_missing: list[str] = []
_lost_aids: list[str] = []


def when_imported(name: str, patch: Callable[[Any], object], is_required: bool = True) -> None:
    """Unless it is not required, a module that its package turns out to lack counts as missing."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec and getattr(spec, "_initializing", False):
        spec.__class__ = _HalfImported
    elif name in sys.modules:
        patch(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(patch)
    _required.update([name] if is_required else [])
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _HalfImported(ModuleSpec):
    """The spec of a module whose own import of torch has started memplan. Python tells it when the module is whole."""

    def __setattr__(self, attribute: str, value: Any) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value and self.name in sys.modules:
            _apply_patches(self.name)


def _apply_patches(name: str) -> None:
    for patch in _waiting.pop(name, []):
        patch(sys.modules[name])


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
        _apply_patches(name)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method by `wrapper(original, *its_arguments)`."""
    original = getattr(owner, name, None)
    if original is None:
        _missing.append(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    else:
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def replace(owner: Any, /, **replacements: Any) -> None:
    """Put these in place of attributes that the owner must have."""
    for name, replacement in replacements.items():
        if hasattr(owner, name):
            setattr(owner, name, replacement)
        else:
            _missing.append(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def replace_if_there(owner: Any, /, **replacements: Any) -> None:
    """For attributes that only some releases have. A program must not find one that its release lacks."""
    replace(owner, **{name: replacement for name, replacement in replacements.items() if hasattr(owner, name)})


def supply(owner: Any, /, **attributes: Any) -> None:
    """For attributes that a build with CUDA has, and that one without it lacks."""
    for name, attribute in attributes.items():
        setattr(owner, name, attribute)


def wrap_static(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For a static method, or a class method that does not mind which class it is called on."""
    wrap(owner, name, wrapper)
    if name in vars(owner):
        setattr(owner, name, staticmethod(vars(owner)[name]))


def patch(owner: str, names: str, wrapper: Callable[..., Any]) -> None:
    """`wrap` each of the names in `module` or `module:Class`, once that is imported."""
    module_name, _, class_name = owner.partition(":")

    def wrap_all(module: Any) -> None:
        if class_name and not hasattr(module, class_name):
            return _missing.append(f"{module_name}.{class_name}")
        for name in names.split():
            wrap(getattr(module, class_name, module), name, wrapper)
        return None

    when_imported(module_name, wrap_all)


def aid(module_name: str, targets: str, install: Callable[[Any], None]) -> None:
    """For patches that guard nothing, and work only together. A release that lacks one target runs without them all."""

    def install_if_whole(module: Any) -> None:
        try:
            attrgetter(*targets.split())(module)
        except AttributeError as error:
            _lost_aids.append(f"{module_name}.{error.name}")
        else:
            install(module)

    when_imported(module_name, install_if_whole, is_required=False)


def forget_results(module: ModuleType) -> None:
    """Empty the caches of its functions."""
    for member in list(vars(module).values()):
        if isinstance(member, _lru_cache_wrapper):
            member.cache_clear()


def lost_aids() -> list[str]:
    return _lost_aids


def missing_targets() -> list[str]:
    """A new release that moves or renames a target would otherwise switch its guard off in silence."""
    return [*_missing, *sorted(name for name in _required & _waiting.keys() if _is_lacking(name))]


def _is_lacking(name: str) -> bool:
    package = name.rpartition(".")[0]
    if package not in sys.modules:
        return bool(package) and _is_lacking(package)
    return PathFinder.find_spec(name, getattr(sys.modules[package], "__path__", [])) is None
