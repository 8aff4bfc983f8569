"""The part of a report that only a user's own program has: where its memory peaks, and how far it ran."""

from memplan.records.results import Estimate
from memplan.records.trace import CodeLine, Reach
from memplan.reports.text.layout import paragraph, printable, sections


def render_program(found: Estimate) -> str:
    places = [_place("It runs out of memory at", found.oom_at)]
    if found.peak_at != found.oom_at:
        places.append(_place("The peak is at", found.peak_at))
    return sections(*places, paragraph(_reach(found.reach)) if found.reach else "")


def _place(title: str, lines: tuple[CodeLine, ...]) -> str:
    return "\n".join([title, *(printable(f"  {line}: {line.code}") for line in lines)]) if lines else ""


def _reach(reach: Reach) -> str:
    steps = _counted(reach.optimizer_steps, "optimizer step")
    work = f"{steps} and {_counted(reach.evaluation_batches, 'evaluation batch', 'es')}"
    if reach.stopped_at:
        return f"It ran {work}. It was stopped at {reach.stopped_at}: nothing after ran."
    return f"It ran {work}, with turns of its loops left out." if reach.shortened else f"It ran to its end: {work}."


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{f'{count:,}' if count else 'no'} {noun}{plural if count > 1 else ''}"
