"""Replaces built-in functions, and lets the guard's own code reach the real ones."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

_thread = threading.local()


class StandIn:
    """Calls `wrapper(original, *arguments)`. Like a built-in function, it is no method of a class that holds it."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._original = getattr(owner, name)
        self._wrapper = wrapper
        self._name = name
        update_wrapper(self, self._original)
        self.__module__ = owner.__name__
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if self._original in able:
                able.add(self)
        setattr(owner, name, self)
        self._replace_earlier_imports()

    def _replace_earlier_imports(self) -> None:
        """A module such as bz2 keeps the function under a name of its own."""
        for module_name, module in list(sys.modules.items()):
            if type(module) is type(sys) and module_name not in sys.builtin_module_names:
                names = vars(module)
                names.update({name: self for name, value in names.items() if value is self._original})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_inside():
            return self._original(*args, **kwargs)
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def on_real_files(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    was_inside = _is_inside()
    _thread.is_inside = True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_inside = was_inside


def _is_inside() -> bool:
    return getattr(_thread, "is_inside", False)
