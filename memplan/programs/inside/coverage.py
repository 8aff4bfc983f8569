"""Says what a short run of the program reached, what it left out, and when that leaves the answer in doubt."""

import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from memplan.programs.inside.pacing import Pacer
from memplan.programs.inside.session import Session
from memplan.programs.protocol import STEADY_STEPS
from memplan.records.trace import Reach
from memplan.virtual.contents.invention import ScriptInventor

_TRAINS = re.compile(r"\.backward\(|\boptim\.|Trainer\(")
_MOST_LISTED = 4


def reach(session: Session) -> Reach:
    pacer = session.pacer
    return Reach(pacer.most_steps(), pacer.evaluations, pacer.was_shortened, session.stopped_at or None)


def lacks_steps(pacer: Pacer, *, needs: int = STEADY_STEPS) -> bool:
    """A step needs the most once the optimizer has its state, and DDP has rebuilt its buckets."""
    fewest = pacer.fewest_steps()
    is_training = pacer.backward_passes > 0 or pacer.was_stopped
    return fewest is not None and is_training and fewest < needs


def doubts(session: Session) -> Iterator[str]:
    pacer = session.pacer
    yield from pacer.doubts
    is_cut = pacer.was_shortened or pacer.was_stopped
    if is_cut and lacks_steps(pacer, needs=2):
        yield f"An optimizer took {pacer.fewest_steps()} steps, and its second needs the most. Raise --steps."
    elif session.stands_for_a_long_run and lacks_steps(pacer, needs=2):
        yield "An optimizer's second step needs more than its first. Take two, or return the function that takes one."
    if pacer.was_stopped and not pacer.backward_passes and _TRAINS.search(_main_source()):
        yield f"It was stopped at {session.stopped_at}, before any training."
    for batch_size, line in pacer.loaders_never_read() if is_cut else ():
        if batch_size > pacer.largest_read_batch:
            yield f"The loader made at {line}, with its larger batch of {batch_size}, was not reached. Raise --steps."


def notes(session: Session, inventor: ScriptInventor) -> Iterator[str]:
    pacer, overlay = session.pacer, session.overlay
    if unread := [line for _, line in pacer.loaders_never_read()]:
        yield f"No batch was read from the loader made at {_listed(unread)}."
    if inventor.branches:
        yield f"Branches at {_listed(inventor.branches)} were decided by invented values."
    if inventor.total:
        yield "The losses and metrics that the program printed or logged are invented."
    if overlay.ever_diverted:
        yield f"Written to a scratch folder and discarded: {_listed(map(_short, overlay.ever_diverted))}."
    if overlay.ever_spared:
        yield f"Left in place, though the program deletes or renames it: {_listed(map(_short, overlay.ever_spared))}."
    if session.dropped:
        yield f"Skipped, so that no invented weights are saved: {_listed(session.dropped)}."
    yield from dict.fromkeys(session.notes)


def _main_source() -> str:
    return "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))


def _short(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}{os.sep}")


def _listed(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    more = f" and {len(unique) - _MOST_LISTED} more" if len(unique) > _MOST_LISTED else ""
    return ", ".join(unique[:_MOST_LISTED]) + more
