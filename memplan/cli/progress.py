"""Progress on stderr: a spinner in a terminal, and one line for each probe in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from memplan.measuring.prober import OnProgress
from memplan.reports.text import printable


@contextmanager
def progress(first_line: str) -> Iterator[OnProgress]:
    if not sys.stderr.isatty():
        yield _Log()
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(first_line))) as status:
        yield lambda line: status.update(Text(printable(line)))


class _Log:
    _activity = ""

    def __call__(self, line: str) -> None:
        activity = line.rpartition(": ")[0]
        if activity != self._activity:
            self._activity = activity
            print(printable(activity), file=sys.stderr, flush=True)
