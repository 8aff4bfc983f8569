"""The exit codes of commands that judge."""

from collections.abc import Iterable

from memplan.records.results import Verdict

SUCCESS, DOES_NOT_FIT, BAD_INPUT, COULD_NOT_TELL = 0, 1, 2, 3


def exit_code(verdicts: Iterable[Verdict | None]) -> int:
    found = set(verdicts)
    if Verdict.OOM in found:
        return DOES_NOT_FIT
    return COULD_NOT_TELL if found & {Verdict.TIGHT, Verdict.UNKNOWN} else SUCCESS
