"""Marks the span in which a question is answered, which may take many runs of the user's code."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


class _Open:
    """Questions that overlap in one process count as one."""

    lock = threading.RLock()
    count = 0
    at_the_end = ExitStack()


@contextmanager
def one_question() -> Iterator[None]:
    with _Open.lock:
        _Open.count += 1
    try:
        yield
    finally:
        with _Open.lock:
            _Open.count -= 1
            if not _Open.count:
                _Open.at_the_end.close()


def when_answered(action: Callable[[], object]) -> None:
    """Run the action when the question ends, or at once if none is open."""
    with one_question():
        _Open.at_the_end.callback(action)
