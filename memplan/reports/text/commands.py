"""Commands to run next, quoted so that they can be pasted into a shell."""

import shlex
from collections.abc import Sequence
from dataclasses import fields

from memplan.cards.targets import CardChoice
from memplan.findings import Note, Reason
from memplan.questions.default_length import with_length
from memplan.records.command import Command
from memplan.records.flags import flag, workload_flags
from memplan.records.results import Estimate, Fit, Verdict
from memplan.records.workload import Workload
from memplan.reports.text.layout import WIDTH, printable

_USUAL_LENGTH = 2048


def next_step(found: Estimate | Fit, card: CardChoice) -> str:
    """The command to type after this answer about a model, if there is one."""
    workload = found.workload
    is_a_search = isinstance(found, Fit)
    if shorter := found.grounds.find(Reason.DEFAULT_LENGTH_DECIDES):
        workload = with_length(workload, shorter["size"], shorter["longest"])
        words = _question(workload, None if is_a_search else found.batch_size, card)
        return f"Give your own length, as in:\n{shell_line(['memplan', 'fit' if is_a_search else 'estimate', *words])}"
    if too_long := found.grounds.find(Reason.NO_LENGTH_FITS):
        workload = with_length(workload, too_long["size"], min(too_long["tokens"], _USUAL_LENGTH))
    if found.verdict in (Verdict.OOM, Verdict.TIGHT):
        return advise_hint(workload, found.batch_size or 1, card)
    is_a_plain_step = workload.is_training and not (workload.recipe or workload.trainer)
    if isinstance(found, Fit) and found.fits and not found.find and is_a_plain_step:
        line = shlex.join(["memplan", "fit", *_chosen_flags(card)]) + " -- python train.py -b {batch}"
        hint = f"For all that your script does, run:\n  {printable(line)}"
        is_said_above = found.grounds.find(Note.OWN_STEP_OF_TEXT)
        return hint if is_said_above else f"This is a plain step, with no evaluation. {hint}"
    return ""


def advise_hint(workload: Workload, batch_size: int, card: CardChoice) -> str:
    """The command that looks for fixes."""
    words = _question(workload, batch_size, card)
    return f"For fixes that are proven to fit, run:\n{shell_line(['memplan', 'advise', *words])}"


def advise_hint_for_script(workload: Workload, card: CardChoice) -> str:
    """The command that looks for fixes to a script, and runs it in the same way."""
    script = workload.command
    assert script is not None
    options = _chosen_flags(script, but=("program", "output"))
    words = ["memplan", "advise", *_chosen_flags(card), *options, *flag("accept", workload.accept or None), "--"]
    return f"For fixes that are proven to fit, run:\n{shell_line(words)} {printable(workload.name)}"


def _question(workload: Workload, batch_size: int | None, card: CardChoice) -> list[str]:
    if workload.recipe and workload.recipe.read_from:
        question = [workload.recipe.read_from.path, *flag("trainer", workload.trainer)]
    else:
        question = [workload.name, *workload_flags(workload)]
    return [*question, *flag("batch_size", batch_size), *_chosen_flags(card)]


def _chosen_flags(record: CardChoice | Command, but: tuple[str, ...] = ()) -> list[str]:
    """Return a flag for each field that is not at its default."""
    chosen = [field.name for field in fields(record) if getattr(record, field.name) != field.default]
    return [word for name in chosen if name not in but for word in flag(name, getattr(record, name))]


def shell_line(words: Sequence[str]) -> str:
    """Continued with backslashes where it is too long, and never between a flag and its value."""
    phrases: list[str] = []
    for word in words:
        quoted = printable(shlex.quote(word))
        if phrases and not word.startswith("--"):
            phrases[-1] += f" {quoted}"
        else:
            phrases.append(quoted)
    lines = [f"  {phrases[0]}"]
    for phrase in phrases[1:]:
        if len(f"{lines[-1]} {phrase} \\") > WIDTH:
            lines.append(f"    {phrase}")
        else:
            lines[-1] += f" {phrase}"
    return " \\\n".join(lines)
