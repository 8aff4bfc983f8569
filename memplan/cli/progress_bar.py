"""Progress through many questions, on stderr: a bar in a terminal, and one line for each probe in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from memplan.reports.text import printable
from memplan.suites.survey import OnCount


@contextmanager
def progress_bar() -> Iterator[OnCount]:
    if not sys.stderr.isatty():
        yield _log
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda done, total, line: bar.update(task, completed=done, total=total, description=printable(line))


def _log(done: int, total: int, line: str) -> None:
    if line.endswith(": starting"):
        sys.stderr.write(f"[{done}/{total}] {printable(line.removesuffix(': starting'))}\n")
