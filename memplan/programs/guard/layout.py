"""What a run's scratch folder holds. Must be valid in any Python 3.

plan        what the keeper is to run, and how
layers/N/   `upper` has what was written below the folder that `path` names
model       made when the program first has a model. What is older cannot hold invented values
saved       the size of each file of weights, by which it is known even after a move or a copy
own/ gone/  Python's guard marks there what the program really made, and what it believes deleted
read        and lists there the files that it read, since it may have backed them up
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable

FOLDER_VARIABLE = "MEMPLAN_RUN_FOLDER"
MARK = "~"
"""Ends the name of a mark, so that a folder can have one and hold others."""
NUMBERED_CHECKPOINT = re.compile(r"(checkpoint|ckpt|snapshot|step|epoch|iter|iteration)[-_=]?\d+", re.I)
CHECKPOINT_POINTER = re.compile(r"(latest|last|((latest|last|best)[-_])?(checkpoint(ed_iteration)?|ckpt))(\.txt)?")


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)


def mirrored(root: str, path: str) -> str:
    """Where an absolute path goes in a tree under `root`. Windows allows no colon there."""
    return root + os.sep + (path.replace(":", "%", 1) if os.sep == "\\" else path[1:])


def unmirrored(root: str, path: str) -> str:
    return path[len(root) + 1 :].replace("%", ":", 1) if os.sep == "\\" else path[len(root) :]


def append(folder: str, name: str, line: object) -> None:
    with open(os.path.join(folder, name), "a", encoding="utf-8", errors="surrogateescape") as file:
        file.write(f"{line}\n")


def lines(folder: str, name: str) -> list[str]:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="surrogateescape") as file:
            return file.read().split("\n")[:-1]
    except FileNotFoundError:
        return []


def mark_model(folder: str) -> None:
    if model_time(folder) is None:
        time.sleep(0.02)  # the times of files are coarse, and one that was just finished must be older
        append(folder, "model", "")


def model_time(folder: str) -> float | None:
    try:
        return os.stat(os.path.join(folder, "model")).st_mtime
    except FileNotFoundError:
        return None


def layers(root: str) -> list[tuple[str, str]]:
    """Each folder of changes, with the real folder that it lies over."""
    found = [(os.path.join(root, name), lines(os.path.join(root, name), "path")) for name in sorted(os.listdir(root))]
    return [(os.path.join(layer, "upper"), "\n".join(path)) for layer, path in found if path]


def drives(folder: str) -> list[tuple[str, str]]:
    """As `layers`, for Python's guard."""
    upper = os.path.join(folder, "layers", "python", "upper")
    if os.name != "nt":
        return [(upper, os.sep)]
    return [(os.path.join(upper, name), f"{name[0]}:\\") for name in os.listdir(upper) if name[1:] == "%"]


def files_in(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def marked(folder: str, kind: str) -> list[str]:
    root = os.path.join(folder, kind)
    return sorted(unmirrored(root, mark)[: -len(MARK)] for mark in files_in(root))
