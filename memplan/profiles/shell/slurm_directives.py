"""What the `#SBATCH` lines of a script ask for."""

import re
from dataclasses import dataclass
from typing import Self

from memplan.profiles.flags.arguments import pair_words, split_word
from memplan.profiles.flags.spellings import squeeze
from memplan.profiles.invocation import Word
from memplan.profiles.shell.launchers import asks_for_several_gpus

TASK_VARIABLE = "SLURM_ARRAY_TASK_ID"
_MOST_TASKS = 1024


@dataclass(frozen=True)
class Directives:
    has_several_gpus: bool
    has_tasks: bool
    """Whether srun starts more than one process."""
    tasks: tuple[int, ...]
    """The indexes of a job array. Empty if the script does not use them, or they are too many to follow one by one."""

    @classmethod
    def of(cls, script: str) -> Self:
        lines = re.findall(r"^#SBATCH\s([^#\n]*)", script, re.MULTILINE)
        options = pair_words(split_word(Word(" ".join(lines))))
        arrays = [value.text for flag, value in options if value and flag in ("-a", "--array")]
        tasks = _indexes(arrays[-1]) if arrays and TASK_VARIABLE in script else ()
        processes = [option for option in options if re.fullmatch("n|nodes|ntasks.*", squeeze(option.flag))]
        return cls(asks_for_several_gpus(options), asks_for_several_gpus(processes), tasks)


def _indexes(text: str) -> tuple[int, ...]:
    """As in `0-15:4,20%2`, where the last number limits how many run at once."""
    ranges = []
    for part in text.partition("%")[0].split(","):
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", part)):
            return ()
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(index for indexes in ranges for index in indexes) if sum(map(len, ranges)) <= _MOST_TASKS else ()
