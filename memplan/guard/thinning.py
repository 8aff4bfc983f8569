"""Keeps the scratch folder small while a program saves checkpoint after checkpoint."""

import os
import re
import stat
from collections import Counter, defaultdict
from contextlib import suppress

from memplan.guard import layout

BUDGET_BYTES = 2**29
_SMALLEST_BYTES = 2**16
_NEWEST_KEPT = 2
_MOST_UNIQUE = 16
_NUMBER = re.compile(r"[0-9a-f-]*[0-9][0-9a-f-]*")


def thin(folder: str, trees: list[tuple[str, str]], caches: list[str], since: float) -> bool:
    """Past the budget, older files of a series become links to one of them, so that each still loads.

    `trees` has each folder of changes, with the path under which to change it. Returns whether any was replaced.
    """
    files = {}
    for upper, seen_at in trees:
        for file in layout.files_in(upper):
            with suppress(OSError):
                status, path = os.lstat(file), os.path.join(seen_at, file[len(upper) + 1 :])
                is_output = status.st_mtime >= since and not layout.is_within(path, caches)
                if is_output and stat.S_ISREG(status.st_mode) and status.st_size >= _SMALLEST_BYTES:
                    files[path] = upper, status
    if sum({status.st_ino: status.st_size for _, status in files.values()}.values()) <= BUDGET_BYTES:
        return False
    series, alike = defaultdict(list), Counter(_NUMBER.sub("", path) for path in files)
    are_many_unique = list(alike.values()).count(1) > _MOST_UNIQUE  # as random names are
    for path, (upper, status) in sorted(files.items(), key=lambda item: -item[1][1].st_mtime):
        name = _NUMBER.sub("", path)
        name = "" if are_many_unique and alike[name] == 1 else name
        series[upper, name, f"{status.st_size:.1e}"].append(path)
    has_replaced = False
    # Under Python's guard, the first files of the size of one that was read may be its only backup.
    read = Counter(size_bytes for _, size_bytes, _ in layout.logged(folder, layout.READ))
    for paths in series.values():
        backups = sum(read[size] for size in {files[path][1].st_size for path in paths})
        older = paths[_NEWEST_KEPT : max(0, len(paths) - backups)]
        shared = max(older, key=lambda path: files[path][1].st_nlink, default="")
        for path in older:
            if files[path][1].st_ino != files[shared][1].st_ino:
                has_replaced |= _replace_by_link(path, shared)
    return has_replaced


def _replace_by_link(path: str, shared: str) -> bool:
    draft = os.path.join(os.path.dirname(shared), ".memplan-link")
    try:
        os.link(shared, draft)
        os.lstat(path)  # the program may have deleted it meanwhile
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            os.remove(draft)
        return False
    return True
