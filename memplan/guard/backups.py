"""Python's guard can hold back a backup and then miss the overwrite that follows. The backup is then all there is."""

import os
from itertools import count

from memplan.guard import layout
from memplan.guard.placing import place


def rescue_backups(folder: str) -> list[str]:
    """If a file that the program read has really changed, let through all that may be its backup, and list those."""
    lost_sizes = {
        size_bytes
        for path, size_bytes, modified_ns in layout.logged(folder, layout.READ)
        if layout.signature(path) != (size_bytes, modified_ns)
    }
    if not lost_sizes:
        return []
    invented_sizes = set(layout.logged(folder, layout.SAVED)) - lost_sizes
    upper = layout.redirected_tree(folder)
    backups = []
    for copy in layout.files_in(upper):
        path = layout.unmirrored(upper, copy)
        if os.lstat(copy).st_size in invented_sizes or layout.signature(path) == layout.signature(copy):
            continue
        goal = _free_name(path)
        if place(copy, goal):
            os.remove(copy)
            backups.append(goal)
    return backups


def _free_name(path: str) -> str:
    if not os.path.lexists(path):
        return path
    numbered = (f"{path}.memplan-{number}" for number in count(1))
    return next(name for name in numbered if not os.path.lexists(name))
