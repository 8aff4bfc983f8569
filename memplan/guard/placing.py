"""The one way in which a file gets out of the scratch folder."""

import os
import shutil
from contextlib import suppress


def place(file: str, goal: str) -> bool:
    """Put a file or a link at `goal`: whole or not at all, and never over anything. Return whether it is there."""
    parent = os.path.dirname(goal)
    if os.path.realpath(parent) != parent:  # a link has appeared on the way, and may lead anywhere
        return False
    try:
        os.makedirs(parent, exist_ok=True)
        if os.path.islink(file):
            os.symlink(os.readlink(file), goal)
        else:
            _link_or_copy(file, goal)
    except OSError:
        return False
    return True


def _link_or_copy(file: str, goal: str) -> None:
    with suppress(OSError):
        os.link(file, goal)
        return
    draft = os.path.join(os.path.dirname(goal), f".memplan-{os.urandom(6).hex()}")
    try:
        shutil.copy2(file, draft)
        try:
            os.link(draft, goal)
        except OSError:  # some file systems have no links
            os.close(os.open(goal, os.O_CREAT | os.O_EXCL))
            os.replace(draft, goal)
    finally:
        with suppress(OSError):
            os.remove(draft)
