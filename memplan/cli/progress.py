"""Progress on stderr: a spinner or a bar in a terminal, and one line for each probe in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from memplan.records.activity import Activity, OnActivity
from memplan.reports.text import printable
from memplan.reports.wording import activity_line


@contextmanager
def progress(first_line: str) -> Iterator[OnActivity]:
    if not sys.stderr.isatty():
        yield _log
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(first_line))) as status:
        yield lambda activity: status.update(Text(printable(activity_line(activity))))


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, Activity], None]]:
    if not sys.stderr.isatty():
        yield lambda done, total, activity: _log(activity, f"[{done}/{total}] ")
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda done, total, activity: bar.update(
            task, completed=done, total=total, description=printable(activity_line(activity))
        )


def _log(activity: Activity, count: str = "") -> None:
    if activity.gpu and not activity.step:
        print(count + printable(activity_line(activity)), file=sys.stderr, flush=True)
