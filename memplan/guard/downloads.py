"""Which of a program's new files are true downloads in a cache, and so stay."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from memplan.guard import layout
from memplan.guard.placing import place
from memplan.guard.relay.reads import Downloads

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TORCH_HOME")
_CACHES_AT_HOME = ("~/.cache", "~/Library/Caches")
# A program may take an archive for a sign that it has been unpacked, and what was unpacked does not stay.
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")


def cache_folders(directory: str, environment: Mapping[str, str]) -> list[str]:
    """A folder that holds the program itself is no cache, whatever a variable says."""
    named = [*filter(None, map(environment.get, _CACHE_VARIABLES)), *_CACHES_AT_HOME]
    paths = (os.path.realpath(os.path.join(directory, os.path.expanduser(name))) for name in named)
    return [path for path in paths if not layout.is_within(directory, [path])]


def keep_downloads(in_caches: dict[str, str], downloads: Downloads) -> set[str]:
    """Take the downloads among these new files out of the scratch folder, and return their paths."""
    kept = set()
    for path, copy in in_caches.items():
        entry = None if path.endswith(_ARCHIVES) else _entry_of(copy, downloads)
        if entry and place(copy, path):
            kept.add(path)
            with suppress(OSError):
                entry.unlink()  # the relay need not keep it too
    # The Hub's cache names each download by a link in a snapshot, and each snapshot by a branch's file.
    for belongs in (_is_link_to_blob, _is_branch_of_snapshot):
        kept |= {path for path, copy in in_caches.items() if belongs(path, copy, downloads) and place(copy, path)}
    return kept


def _entry_of(copy: str, downloads: Downloads) -> Path | None:
    size_bytes = os.lstat(copy).st_size
    if os.path.islink(copy) or not any(size_bytes == size > 0 for size, _ in downloads.entries):
        return None
    with suppress(OSError), open(copy, "rb") as file:
        return downloads.entries.get((size_bytes, hashlib.file_digest(file, "sha256").hexdigest()))
    return None


def _is_link_to_blob(path: str, copy: str, downloads: Downloads) -> bool:
    repository, _, in_snapshots = path.rpartition(f"{os.sep}snapshots{os.sep}")
    if not os.path.islink(copy) or in_snapshots.partition(os.sep)[0] not in downloads.commits:
        return False
    target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(copy)))
    return os.path.dirname(target) == os.path.join(repository, "blobs") and os.path.isfile(target)


def _is_branch_of_snapshot(path: str, copy: str, downloads: Downloads) -> bool:
    repository, is_in_refs, _ = path.rpartition(f"{os.sep}refs{os.sep}")
    if not is_in_refs or os.path.islink(copy):
        return False
    with open(copy, errors="replace") as file:
        commit = file.read(100)
    return commit in downloads.commits and os.path.isdir(os.path.join(repository, "snapshots", commit))
