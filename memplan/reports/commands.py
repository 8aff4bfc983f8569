"""Commands to run next, quoted so that they can be pasted into a shell."""

import shlex
from collections.abc import Sequence

from memplan.records.flags import flag, workload_flags
from memplan.records.workload import Workload
from memplan.reports.text import WIDTH, printable


def advise_command(workload: Workload, batch_size: int, **options: object) -> str:
    """The command that looks for fixes. `options` are its other flags, such as `gpu="t4"`; None leaves one out."""
    others = [
        word for name, value in options.items() if (name, value) != ("reserve", "0") for word in flag(name, value)
    ]
    words = [workload.name, *workload_flags(workload), *flag("batch_size", batch_size), *others]
    return shell_line(["memplan", "advise", *words])


def next_step(command: str) -> str:
    return f"For fixes that are proven to fit, run:\n{command}"


def shell_line(words: Sequence[str], indent: str = "  ") -> str:
    """Continued with backslashes where it is too long, and never between a flag and its value."""
    phrases: list[str] = []
    for word in words:
        quoted = printable(shlex.quote(word))
        if phrases and not word.startswith("--"):
            phrases[-1] += f" {quoted}"
        else:
            phrases.append(quoted)
    lines = [indent + phrases[0]]
    for phrase in phrases[1:]:
        if len(f"{lines[-1]} {phrase} \\") > WIDTH:
            lines.append(f"{indent}  {phrase}")
        else:
            lines[-1] += f" {phrase}"
    return " \\\n".join(lines)
