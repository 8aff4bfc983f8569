"""Runs programs that need no torch behind a chosen guard."""

import sys
import textwrap
from unittest import mock

import pytest

from memplan import Command
from memplan.guard.enclosure import Enclosure
from memplan.guard.layout import LANDLOCK, NAMESPACE, PYTHON
from memplan.programs.launch import run_as_it_is

every_guard = pytest.mark.parametrize("guard", [NAMESPACE, LANDLOCK, PYTHON])
kernel_guards = pytest.mark.parametrize("guard", [NAMESPACE, LANDLOCK])
HEAD = """
import json, os, pathlib, shutil, socket, subprocess, sys, time
from memplan.guard import layout
scratch = os.environ[layout.FOLDER_VARIABLE]
def save(name, content=b"\\0invented"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb" if isinstance(content, bytes) else "w") as file:
        file.write(content)
"""


def ending_of(words, guard, look=lambda _: True, **options):
    command = Command(words, guard="python" if guard == PYTHON else "auto", timeout=60, **options)
    with mock.patch.object(Enclosure, "_guards_to_try", return_value=[guard]):
        return run_as_it_is(command, command.words(1), {}, look)


def run(body, guard, look=lambda _: True, **options):
    """Returns what each kind of finding lists."""
    ending = ending_of([sys.executable, "-c", HEAD + textwrap.dedent(body)], guard, look, **options)
    assert ending.exit_code == 0, ending.output
    return listed(ending)


def listed(ending):
    return {finding.kind: next(iter(dict(finding.figures).values()), None) for finding in ending.aftermath}


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
