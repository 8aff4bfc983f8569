"""Finds how to make an entry run in fp16, using only flags that its program is known to take."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from memplan.files.text_file import Spot
from memplan.profiles.entries import Entry
from memplan.profiles.flags.arguments import pair_words, split_word
from memplan.profiles.flags.spellings import FP16_FOR_FP32, ON_FOR_OFF, Meaning, meaning_of
from memplan.profiles.invocation import Argument, Invocation, Word

_VALUES = {Meaning.PRECISION: FP16_FOR_FP32, Meaning.HALF: ON_FOR_OFF, Meaning.AMP: ON_FOR_OFF}


class Switch(NamedTuple):
    run: Invocation
    """As it would be afterwards."""
    argument: Argument
    spot: Spot | None
    """Where a value is replaced. None if the argument is added."""


def fp16_flags_by_program(entries: Iterable[Entry]) -> dict[str, str]:
    """An entry that runs in fp16 shows the flag for the other entries of its program."""
    return {
        entry.run.program: str(argument)
        for entry in entries
        if entry.run.program and entry.workload and entry.workload.precision == "fp16"
        for argument in entry.run.arguments
        if meaning_of(argument.flag) in _VALUES
    }


def find_switch(run: Invocation, known_flag: str) -> Switch | None:
    for position, (flag, value) in reversed(list(enumerate(run.arguments))):
        meaning = meaning_of(flag)
        if meaning in _VALUES and value and value.text in _VALUES[meaning] and value.spots():
            switched = Argument(flag, Word(_VALUES[meaning][value.text]))
            arguments = (*run.arguments[:position], switched, *run.arguments[position + 1 :])
            return Switch(replace(run, arguments=arguments), switched, value.spots()[-1])
    added = pair_words(split_word(Word(known_flag)))
    if len(added) != 1 or any(argument.flag == added[0].flag for argument in run.arguments):
        return None
    return Switch(replace(run, arguments=(*run.arguments, added[0])), added[0], None)
