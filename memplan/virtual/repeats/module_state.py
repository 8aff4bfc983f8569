"""All that a module's call depends on besides its arguments, as a value that is quick to compare."""

import inspect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from types import CellType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from memplan.patching import wrap
from memplan.virtual.state import is_really_meta
from memplan.virtual.user_code import is_user_file

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MOST_ITEMS, _DEEPEST = 200, 2
_KEEP_THEIR_OWN_BOOKS = ("torch.", "logging", "threading")
_changes = _own_hooks = 0


def install() -> None:
    wrap(nn.Module, "__setattr__", _set_attribute)
    for name in ("add_module", "register_parameter", "register_buffer", "_apply"):
        wrap(nn.Module, name, _change)


def _set_attribute(original: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
    before = vars(module).get(name, module)
    if isinstance(value, _PLAIN) and type(before) is type(value) and before == value:
        return original(module, name, value)
    return _change(original, module, name, value)


def _change(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _changes
    _changes += 1
    return original(*args, **kwargs)


class ModuleState:
    """Looking through a whole model is slow, so that is done only after some module has been changed."""

    def __init__(self) -> None:
        self.parameters: list[nn.Parameter] = []
        self._hooks: list[Any] = []
        self._seen_at: object = None

    @property
    def has_hooks(self) -> bool:
        return any(self._hooks)

    def of(self, model: nn.Module) -> object:
        if self._seen_at != (_changes, RemovableHandle.next_id - _own_hooks):
            self._look_through(model)
        trainable = bytes([parameter.requires_grad for parameter in self.parameters])
        names = tuple(fingerprint(scope.get(name)) for scope, name in self._globals)
        return self._settings, self.has_hooks, trainable, names, tuple(map(fingerprint, self._mutable))

    def _look_through(self, model: nn.Module) -> None:
        parts = list(model.modules())
        self._seen_at, self.parameters = (_changes, RemovableHandle.next_id - _own_hooks), list(model.parameters())
        of_parameters = [hooks for p in self.parameters for hooks in (p._backward_hooks, p._post_accumulate_grad_hooks)]
        self._hooks = list(filter(None, [*(getattr(part, name) for part in parts for name in _HOOKS), *of_parameters]))
        attributes = [value for part in parts for name, value in vars(part).items() if name not in _TORCHS_OWN]
        tensors = [*self.parameters, *model.buffers()]
        plain = [value for value in attributes if isinstance(value, (*_PLAIN, tuple, torch.Tensor))]
        self._settings = hash((*map(type, parts), *map(fingerprint, (*plain, *tensors))))
        others = [value for value in attributes if not isinstance(value, (*_PLAIN, tuple, torch.Tensor))]
        functions = [function for kind in set(map(type, parts)) for function in _users_methods(kind)]
        self._globals = _globals_of(functions)
        cells = [cell for function in functions for cell in function.__closure__ or ()]
        self._mutable = list(
            {id(value): value for value in (*others, *cells) if fingerprint(value) is not None}.values()
        )


def fingerprint(value: Any, depth: int = 0) -> object:
    """Equal for two values that are alike in all that could decide a size. None for one that says nothing."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        is_setting = value.numel() == 1 and not is_really_meta(value)
        return value.item() if is_setting else (value.shape, value.dtype)
    if depth == _DEEPEST or isinstance(value, nn.Module | ModuleType | type) or inspect.isroutine(value):
        return None
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is still empty
            return "cell", fingerprint(value.cell_contents, depth)
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple | set | deque):
        if not hasattr(value, "__dict__") or type(value).__module__.startswith(_KEEP_THEIR_OWN_BOOKS):
            return None
        items = vars(value).values()
    return len(items), *(fingerprint(item, depth + 1) for item in islice(items, _MOST_ITEMS))


def _users_methods(kind: type) -> list[Any]:
    functions = (
        inspect.unwrap(member) for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)
    )
    return [
        f
        for f in functions
        if inspect.isfunction(f) and f.__name__ != "__init__" and is_user_file(f.__code__.co_filename)
    ]


def _globals_of(functions: list[Any]) -> list[tuple[dict[str, Any], str]]:
    """Those that hold data, and those of the user's functions that these call."""
    names: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        for name in function.__code__.co_names:
            value = (scope := function.__globals__).get(name, nn)
            if (
                (id(scope), name) not in names
                and inspect.isfunction(value)
                and is_user_file(value.__code__.co_filename)
            ):
                waiting.append(value)
            names[id(scope), name] = scope, name
    return [
        (scope, name)
        for scope, name in names.values()
        if name in scope and not (callable(scope[name]) or inspect.ismodule(scope[name]))
    ]


def own_hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """One of memplan's, which is no sign that a module has changed."""
    global _own_hooks
    tensor.register_hook(hook)
    _own_hooks += 1
