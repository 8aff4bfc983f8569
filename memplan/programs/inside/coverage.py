"""Says what the run of a program reached, what it left out, and when that leaves the answer in doubt."""

from collections.abc import Iterator

from memplan.findings import Doubt, Finding, Note, Reason
from memplan.programs.inside.following import Follower
from memplan.programs.inside.session import Session
from memplan.records.trace import Reach
from memplan.virtual.values.invention import Inventor


def reach(session: Session) -> Reach:
    pacer = session.pacer
    return Reach(pacer.most_steps(), pacer.evaluations, bool(pacer.cut_at), session.stopped_at or None)


def doubts(session: Session, follower: Follower) -> Iterator[Finding]:
    pacer, pace = session.pacer, session.request.pace
    is_cut = bool(pacer.cut_at or session.stopped_at)
    # A step needs the most once the optimizer has its state.
    lacks_steps = pacer.backward_passes and (fewest := pacer.fewest_steps()) is not None and fewest < 2
    if is_cut and lacks_steps:
        yield Doubt.TOO_FEW_STEPS(steps=fewest)
    elif session.stands_for_a_long_run and lacks_steps:
        yield Doubt.ONLY_ONE_STEP()
    if pace.steps or not is_cut:
        return
    if session.stopped_at:
        yield Doubt.STOPPED(session.stopped_at)
    if lines := tuple(follower.conditions.unreached()):
        yield Doubt.BRANCH_UNREACHED(lines=lines)


def notes(session: Session, inventor: Inventor) -> Iterator[Finding]:
    pacer = session.pacer
    if pacer.pace.steps and (pacer.cut_at or session.stopped_at):
        yield Reason.ONLY_SOME_STEPS(steps=pacer.pace.steps)
    elif pacer.cut_at:
        yield Note.TURNS_LEFT_OUT(lines=tuple(pacer.cut_at))
    if unread := pacer.loaders_never_read():
        yield Note.LOADERS_UNREAD(lines=unread)
    if inventor.total:
        yield Note.METRICS_INVENTED()
