"""What a program wrote, as the scratch folder holds it afterwards."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field

from memplan.guard import layout
from memplan.guard.overlay import deleted_paths, is_folder


@dataclass
class Changes:
    new: dict[str, str] = field(default_factory=dict)
    """For the path of each new file or link, where it lies in the scratch folder."""
    spared: list[str] = field(default_factory=list)
    """What exists, and the program changed, replaced or deleted."""


def changes_in(folder: str, layers: list[tuple[str, str]]) -> Changes:
    changes = Changes(spared=deleted_paths(folder))
    for upper, real in layers:
        _visit(upper, real, changes)
    beside_scratch = [os.path.dirname(folder)]  # where the canary is
    return Changes(
        {path: copy for path, copy in changes.new.items() if not layout.is_within(path, beside_scratch)},
        sorted({path for path in changes.spared if not layout.is_within(path, beside_scratch)}),
    )


def _visit(upper: str, real: str, changes: Changes) -> None:
    with suppress(OSError):
        for entry in sorted(os.scandir(upper), key=lambda entry: entry.name):
            path = os.path.join(real, entry.name)
            if entry.is_dir(follow_symlinks=False):
                if os.path.lexists(path) and (not is_folder(path) or _was_made_afresh(entry.path)):
                    changes.spared.append(path)
                _visit(entry.path, path, changes)
            elif os.path.lexists(path):
                if layout.signature(path) != layout.signature(entry.path):
                    changes.spared.append(path)
            elif stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode) in (stat.S_IFREG, stat.S_IFLNK):
                changes.new[path] = entry.path


def _was_made_afresh(upper: str) -> bool:
    """The kernel's overlay marks a folder that took the place of a deleted one."""
    with suppress(OSError, AttributeError):
        return any(name.endswith(".overlay.opaque") for name in os.listxattr(upper))
    return False
