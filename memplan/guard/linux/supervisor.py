"""The process that answers the system calls which the filter stops. The keeper is its child."""

import errno
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable
from typing import NoReturn

from memplan.guard import layout
from memplan.guard.linux import seccomp
from memplan.guard.linux.privileges import drop_privileges
from memplan.guard.linux.seccomp import Call, UnreadableError
from memplan.guard.linux.system import number_of

Handler = Callable[..., int | None]
"""Takes the call and its arguments. Returns the call's result, raises its error, or returns None to let it run."""


def fork_supervised(handlers: dict[str, Handler], folder: str) -> None:
    """Return in a child whose calls go to these handlers. This process stays behind to run them.

    It has to be the parent, since many systems let only an ancestor read a process's memory.
    """
    parents_end, childs_end = socket.socketpair()
    child = os.fork()
    if child:
        childs_end.close()
        _supervise(child, parents_end, handlers, folder)
    parents_end.close()
    with childs_end:
        drop_privileges()
        _hand_over_filter(childs_end, handlers)


def _hand_over_filter(channel: socket.socket, handlers: dict[str, Handler]) -> None:
    # Sending the listener is itself a supervised call, so it falls to a thread that is older than the filter.
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
    sender = threading.Thread(target=lambda: socket.send_fds(channel, [b"!"], [listeners.get()]), daemon=True)
    sender.start()
    listener = seccomp.install_filter(handlers)
    listeners.put(listener)
    sender.join()
    os.close(listener)


def _supervise(child: int, channel: socket.socket, handlers: dict[str, Handler], folder: str) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the keeper needs its calls answered while it ends the program
    threading.Thread(target=_exit_with, args=(child,), daemon=True).start()
    _, listeners, _, _ = socket.recv_fds(channel, 1, 1)
    if not listeners:
        _exit_with(child)
    seccomp.hurry(listeners[0])
    by_number = {number_of(name): handler for name, handler in handlers.items()}
    while True:
        try:
            call = Call(listeners[0])
            _answer(call, by_number[call.number], folder)
        except (FileNotFoundError, InterruptedError):
            continue  # the thread that made the call was killed meanwhile


def _answer(call: Call, handler: Handler, folder: str) -> None:
    try:
        result = handler(call, *call.arguments)
    except OSError as error:
        call.answer(None, error.errno or errno.EIO)
    except Exception as error:  # a call that could not be judged must not run, and its failure is not the program's
        cause = "its memory cannot be read" if isinstance(error, UnreadableError) else repr(error)
        layout.log(folder, layout.REFUSED, f"a system call of process {call.pid} ({cause})")
        call.answer(None, errno.EPERM)
    else:
        call.answer(result)


def _exit_with(child: int) -> NoReturn:
    try:
        _, status = os.waitpid(child, 0)
    except ChildProcessError:  # the other thread was first
        os._exit(1)
    os._exit(1 if status else 0)
