"""Tells the guard which files hold weights, and leads those that native code opens past Python's guard."""

import gc
import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from memplan.patching import wrap
from memplan.programs.guard import layout
from memplan.programs.guard.in_python import path_for
from memplan.virtual.libraries import safetensors

_FOLDER = os.environ.get(layout.FOLDER_VARIABLE, "")


@cache
def has_model() -> None:
    """From now on, what the program writes may hold invented values."""
    layout.mark_model(_FOLDER)


def guard_saves() -> None:
    for owner in (torch, torch.serialization):
        wrap(owner, "save", lambda save, obj, f, *args, **kwargs: _save(lambda to: save(obj, to, *args, **kwargs), f))
        wrap(owner, "load", lambda load, f, *args, **kwargs: load(path_for(f), *args, **kwargs))
    safetensors.redirect_files(path_for, _save)


def flush_files() -> None:
    """For a program that is stopped, whose logs would lose their last lines."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()


def _save(write: Callable[[Any], None], file: Any) -> None:
    write(file := path_for(file, saves_weights=True))
    with suppress(OSError, ValueError, TypeError):
        _note_size(file.tell() if hasattr(file, "tell") else os.stat(file).st_size)  # noqa: PTH116


@cache
def _note_size(size_bytes: int) -> None:
    layout.append(_FOLDER, "saved", size_bytes)
