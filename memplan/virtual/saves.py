"""Tells the guard which files hold weights, and leads those that native code opens to where Python's guard has them."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from memplan.guard import layout
from memplan.guard.python.files import path_for
from memplan.patching import wrap
from memplan.virtual.libraries import safetensors


@cache
def install() -> None:
    for owner in (torch, torch.serialization):
        wrap(owner, "save", lambda save, obj, f, *args, **kwargs: _save(lambda to: save(obj, to, *args, **kwargs), f))
        wrap(owner, "load", lambda load, f, *args, **kwargs: load(path_for(f), *args, **kwargs))
    safetensors.redirect_files(path_for, _save)


def _save(write: Callable[[Any], None], file: Any) -> None:
    file = path_for(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    write(file)
    with suppress(OSError, ValueError, TypeError):
        size_bytes = file.tell() if hasattr(file, "tell") else os.stat(file).st_size  # noqa: PTH116
        layout.log_if_guarded(layout.SAVED, size_bytes)
