"""Says what a short run of the program reached, what it left out, and when that leaves the answer in doubt."""

import linecache
import re
import sys
from collections.abc import Iterator

from memplan.findings import Doubt, Finding, Note
from memplan.programs.inside.pacing import Pacer
from memplan.programs.inside.session import Session
from memplan.programs.protocol import STEADY_STEPS
from memplan.records.trace import Reach
from memplan.virtual.contents.invention import Inventor

_TRAINS = re.compile(r"\.backward\(|\boptim\.|Trainer\(")


def reach(session: Session) -> Reach:
    pacer = session.pacer
    return Reach(pacer.most_steps(), pacer.evaluations, pacer.was_shortened, session.stopped_at or None)


def lacks_steps(pacer: Pacer, *, needs: int = STEADY_STEPS) -> bool:
    """A step needs the most once the optimizer has its state, and DDP has rebuilt its buckets."""
    fewest = pacer.fewest_steps()
    is_training = pacer.backward_passes > 0 or pacer.was_stopped
    return fewest is not None and is_training and fewest < needs


def doubts(session: Session) -> Iterator[Finding]:
    pacer = session.pacer
    is_cut = pacer.was_shortened or pacer.was_stopped
    if is_cut and lacks_steps(pacer, needs=2):
        yield Doubt.TOO_FEW_STEPS(steps=pacer.fewest_steps())
    elif session.stands_for_a_long_run and lacks_steps(pacer, needs=2):
        yield Doubt.ONLY_ONE_STEP()
    if pacer.was_stopped and not pacer.backward_passes and _TRAINS.search(_main_source()):
        yield Doubt.STOPPED_BEFORE_TRAINING(session.stopped_at)
    for batch_size, line in pacer.loaders_never_read() if is_cut else ():
        if batch_size > pacer.largest_read_batch:
            yield Doubt.LARGER_LOADER_UNREAD(line, batch_size=batch_size)


def notes(session: Session, inventor: Inventor) -> Iterator[Finding]:
    pacer = session.pacer
    if unread := tuple(line for _, line in pacer.loaders_never_read()):
        yield Note.LOADERS_UNREAD(lines=unread)
    if inventor.total:
        yield Note.METRICS_INVENTED()


def _main_source() -> str:
    return "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))
