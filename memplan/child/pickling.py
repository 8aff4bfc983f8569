"""Pickles the user's own functions, closures included, for a child process."""

import sys
from importlib import import_module
from io import BytesIO
from types import ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A module of a class of its own, as `torch.backends.cudnn` is, goes by its name like any other."""
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            name = value.__name__
            if sys.modules.get(name) is value:
                return import_module, (name,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
