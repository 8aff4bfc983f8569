"""`--html` and `--snapshot`, for the commands that have a run to show."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpu_catalog import GIB
from memplan.cards.targets import Hardware
from memplan.errors import BadInputError
from memplan.files.writing import write_atomically
from memplan.jobs.kinds import job_for
from memplan.questions.estimate import estimate_on
from memplan.records.results import Estimate, Fit
from memplan.records.trace import Detail
from memplan.reports.pictures.playback import Playback
from memplan.reports.pictures.snapshot import render_snapshot
from memplan.reports.text.layout import printable, size
from memplan.search.axis import Axis
from memplan.tracing.traces import Traces
from memplan.verdict.judge import judged

# Past this, the allocator's addresses no longer fit the viewer's numbers.
_LARGEST_SNAPSHOT_BYTES = 4096 * GIB


@dataclass(frozen=True)
class Pictures:
    html: Path | None
    snapshot: Path | None

    @property
    def are_wanted(self) -> bool:
        return bool(self.html or self.snapshot)

    @property
    def detail(self) -> Detail:
        """What the traces have to record for them."""
        return Detail.ORIGINS if self.are_wanted else Detail.NONE

    def write(self, estimate: Estimate, hardware: Hardware | None, traces: Traces, fits: Sequence[Fit] = ()) -> None:
        playback = Playback.of(estimate, hardware, traces) if self.are_wanted else None
        if self.html:
            from memplan.reports.pictures.page import render_page  # matplotlib is slow to import

            _save(self.html, render_page(estimate, playback, traces, fits).encode())
        if not self.snapshot:
            return
        if playback is None:
            typer.echo("No snapshot was written, since memplan could not follow the job.", err=True)
        elif (estimate.peak_reserved_bytes or 0) > _LARGEST_SNAPSHOT_BYTES:
            typer.echo(f"No snapshot was written: one can hold at most {size(_LARGEST_SNAPSHOT_BYTES)}.", err=True)
        else:
            _save(self.snapshot, render_snapshot(playback, estimate.workload))

    def write_for_fits(self, fits: Sequence[Fit], rows: Sequence[Hardware | None], axis: Axis) -> None:
        """Show the row with the smallest recommendation, at that value."""
        if not self.are_wanted:
            return
        fit, hardware = min(zip(fits, rows, strict=True), key=lambda row: row[0].recommendation)
        job = job_for(fit.workload, fit.batch_size or axis.job.batch_size)
        try:
            estimate = estimate_on(job, hardware, axis.traces)
        except BadInputError:  # batch norm can refuse a batch of one
            estimate = estimate_on(job.at_batch(2), hardware, axis.traces)
        if not fit.fits:  # a probe may have overruled the prediction
            estimate = judged(estimate, fit.grounds)
        self.write(estimate, hardware, axis.traces, fits)


def picture_options(
    html: Annotated[str | None, Option(metavar="FILE", help="Write a page of charts that needs no network.")] = None,
    snapshot: Annotated[
        str | None, Option(metavar="FILE", help="Write a memory snapshot for PyTorch's own viewer.")
    ] = None,
) -> Pictures:
    """Checks the places now, so that a typing error does not cost a whole run."""
    page = None if html is None else _checked("--html", html, (".html", ".htm"), b"<!DOCTYPE html")
    pickled = None if snapshot is None else _checked("--snapshot", snapshot, (".pickle", ".pkl"), b"\x80\x04")
    if page and pickled and page.resolve() == pickled.resolve():
        raise BadInputError("--html and --snapshot name the same file.")
    return Pictures(page, pickled)


def _checked(flag: str, name: str, suffixes: tuple[str, ...], beginning: bytes) -> Path:
    """A forgotten file name must not turn the next argument, such as a script, into the output."""
    path = Path(name).expanduser()
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise BadInputError(f"{flag} needs a file in a folder that exists, not {name!r}.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadInputError(f"{flag}: there is no permission to write {name}.")
        if path.is_file() and path.suffix.lower() not in suffixes:
            with path.open("rb") as old:
                if old.read(len(beginning)) not in (b"", beginning):
                    raise BadInputError(f"{flag} would overwrite {name}, which is some other kind of file.")
    except OSError as error:
        raise BadInputError(f"{flag}: cannot write {name}: {error.strerror}.") from None
    return path


def _save(path: Path, content: bytes) -> None:
    write_atomically(path, content)
    typer.echo(f"Wrote {printable(str(path))}", err=True)
