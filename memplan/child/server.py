"""The child's side: run each request, and die with the parent."""

import gc
import importlib
import inspect
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, BinaryIO

from memplan.child import scratch
from memplan.errors import BadInputError, CouldNotTellError
from memplan.patching import wrap

_replies: BinaryIO


def serve() -> None:
    global _replies
    requests = os.fdopen(os.dup(0), "rb")
    _replies = os.fdopen(os.dup(1), "wb")
    # A model that prints, or reads its input, must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pending: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests, pending), daemon=True).start()
    while True:
        try:
            _reply("result", _run(*pending.get()))
        except (BadInputError, CouldNotTellError) as error:
            _reply("error", error)


def serve_in(scratch_folder: str) -> None:
    scratch.adopt(scratch_folder)
    serve()


def serve_guarded(module: str, search_path: list[str], folder: str) -> None:
    """Import one of memplan's own modules, as an unguarded child would, and then serve from behind the guard."""
    from memplan.guard.keeper import keep

    def prepare() -> Callable[[], None]:
        _search_first(search_path)
        _import(module)
        return serve

    keep(folder, prepare)


def report_progress(value: Any) -> None:
    _reply("progress", value)


def _import(module: str) -> None:
    if module in sys.modules:
        return
    # Importing torch makes a million objects that never die; looking through them again and again is slow.
    gc.disable()
    _speed_up_inspect()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


@cache
def _speed_up_inspect() -> None:
    wrap(inspect, "getmodule", _module_of)


def _module_of(search: Callable[..., Any], member: object, *args: Any, **kwargs: Any) -> Any:
    """As it loads, torch asks for the modules of frames. Python's own search for them takes 20,000 system calls."""
    if inspect.isframe(member):
        module = sys.modules.get(member.f_globals.get("__name__", ""))
        if getattr(module, "__file__", None) == member.f_code.co_filename:
            return module
    return search(member, *args, **kwargs)


def _run(function: str, payload: bytes, directory: str, search_path: list[str], environment: dict[str, str]) -> Any:
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    _search_first(search_path)
    module, _, name = function.partition(":")
    _import(module)
    try:
        args = pickle.loads(payload)
    except Exception as error:  # unpickling imports the user's own modules
        raise BadInputError(f"The factory cannot be loaded in a child process: {error!r}") from None
    return getattr(sys.modules[module], name)(*args)


def _search_first(search_path: list[str]) -> None:
    sys.path[:] = [*search_path, *(entry for entry in sys.path if entry not in search_path)]


def _reply(kind: str, value: Any) -> None:
    _replies.write(pickle.dumps((kind, value)))
    _replies.flush()


def _read_requests(requests: BinaryIO, pending: queue.Queue[Any]) -> None:
    """The pipe closes when the parent ends, however it ends."""
    try:
        while True:
            pending.put(pickle.load(requests))
    finally:
        scratch.remove()
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)
