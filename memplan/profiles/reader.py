"""Which reader and writer a file needs. A new format is a file in `formats/`, and a row here."""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from memplan.config.reader import Config
from memplan.errors import BadInputError
from memplan.files.text_file import TextFile
from memplan.findings import Doubt
from memplan.profiles.entries import Entry, interpret
from memplan.profiles.invocation import Edits, Invocation
from memplan.profiles.trees.node import skip_gap
from memplan.records.command import Command


class Format(NamedTuple):
    """Its modules are imported on first use, since their parsers would slow down every other command."""

    suffixes: tuple[str, ...]
    reader: str
    writer: str
    lacking: str
    """What to say of a file with no entries."""

    def read(self, source: TextFile) -> list[Invocation]:
        return import_module(f"memplan.profiles.{self.reader}").read(source)

    def rewrite(self, source: TextFile, edits: Edits, output: Path) -> bytes:
        """The content for a file at `output` that reads as the source would with the edits."""
        return import_module(f"memplan.profiles.{self.writer}").rewrite(source, edits, output)


JSON = Format((".json", ".jsonc"), "formats.mila", "formats.mila", "lists no entries")
YAML = Format((".yaml", ".yml"), "formats.yaml_kinds", "formats.yaml_kinds", "defines no benchmarks")
SHELL = Format((".sh", ".bash", ".sbatch", ".slurm"), "shell.script", "shell.script", "has no training command")
TOML = Format((".toml",), "formats.own_workloads", "formats.own_workloads", "has no [workloads]")


@dataclass(frozen=True)
class Profile:
    source: TextFile
    format: Format
    entries: tuple[Entry, ...]


def read_profile(
    source: TextFile, config: Config, run_like: Command | None = None, *, goes_on: bool = False
) -> Profile:
    """With `goes_on`, a mistake in one entry is kept in that entry, so that the others can be checked first."""
    if not source.text.strip():
        raise source.error(0, "the file is empty")
    found = format_of(source)
    runs = found.read(source)
    if not runs:
        raise source.error(0, f"the file {found.lacking}")
    entries = []
    for run in runs:
        try:
            entries.append(interpret(run, config.describe(run.name), run_like))
        except BadInputError as error:
            if not goes_on:
                raise
            entries.append(Entry(run=run, findings=(Doubt.REFUSED(error=str(error)),), mistake=error))
    return Profile(source, found, tuple(entries))


def format_of(source: TextFile) -> Format:
    """By the file's suffix or, failing that, by how it starts."""
    for known in (JSON, YAML, SHELL, TOML):
        if source.path.suffix.lower() in known.suffixes:
            return known
    if source.path.suffix == ".py":
        raise BadInputError(f"{source.path} is a program. A profile is JSON, YAML, or a shell script that runs one.")
    start = source.text[skip_gap(source.text, 0) :]
    if re.match(r'\[\s*([]{]|/[/*])|\{\s*"', start):
        return JSON
    return YAML if re.match(r"---|[\w.*\"'-]+:\s", start) else SHELL
