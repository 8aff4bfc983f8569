"""The files that `--keep-files` keeps. They appear only once the question is answered.

An answer can take several runs of a program. If the first left a marker such as `stage-1.done` at once, the later ones
would skip that stage, and its memory with it.
"""

import os
import threading
from contextlib import ExitStack

from memplan.guard.placing import place
from memplan.guard.question import one_question, when_answered
from memplan.guard.scratch import scratch_folder

_lock = threading.Lock()
_promised: list[str] = []


def keep_at_the_end(files: dict[str, str]) -> list[str]:
    """Have each copy put at its path when the question ends, unless an earlier run has already chosen its own.

    Return the paths that will appear.
    """
    with one_question(), _lock:
        if files and not _promised:
            _hold(files)
        return list(_promised)


def _hold(files: dict[str, str]) -> None:
    at_the_end = ExitStack()
    when_answered(at_the_end.close)
    at_the_end.callback(_promised.clear)
    folder, _ = at_the_end.enter_context(scratch_folder())
    for number, (path, copy) in enumerate(files.items()):
        held = os.path.join(folder, str(number))
        if place(copy, held):
            at_the_end.callback(place, held, path)
            _promised.append(path)
