"""Takes from the scratch folder the little that stays: downloads, libraries' bytecode, and what was asked for."""

import os
import sysconfig
from dataclasses import dataclass
from importlib.util import source_from_cache
from pathlib import Path

from memplan.guard import layout
from memplan.guard.changes import Changes
from memplan.guard.downloads import keep_downloads
from memplan.guard.kept_files import keep_at_the_end
from memplan.guard.placing import place
from memplan.guard.relay.reads import Downloads

_INSTALLATIONS = {"site-packages", "dist-packages"}
# Half of an installed package, or git's references without their objects, would break what is there.
_NEVER_ADDED_TO = {*_INSTALLATIONS, ".git", "conda-meta"}
_OTHER_LIBRARIES = [os.path.realpath(sysconfig.get_path("stdlib")), str(Path(__file__).resolve().parents[1])]


@dataclass(frozen=True)
class Leftovers:
    """As the report lists them. Caches and bytecode are left out, since they would bury the rest."""

    kept: list[str]
    discarded: list[str]
    spared: list[str]


def take_leftovers(
    folder: str, changes: Changes, caches: list[str], downloads: Downloads, *, keeps_files: bool
) -> Leftovers:
    incomplete = layout.logged(folder, layout.INCOMPLETE)
    whole = {path: copy for path, copy in changes.new.items() if not layout.is_within(path, incomplete)}
    for path, copy in whole.items():
        if _is_bytecode_of_library(path):
            place(copy, path)
    downloaded = keep_downloads(
        {path: copy for path, copy in whole.items() if layout.is_within(path, caches)}, downloads
    )
    kept: list[str] = []
    if keeps_files:
        invented_sizes = set(layout.logged(folder, layout.SAVED))
        wanted = {path: copy for path, copy in whole.items() if _may_stay(path, copy, invented_sizes)}
        kept = keep_at_the_end({path: copy for path, copy in wanted.items() if path not in downloaded})

    def listed(paths: list[str]) -> list[str]:
        return [path for path in paths if "__pycache__" not in path and not layout.is_within(path, [*caches, "/dev"])]

    return Leftovers(listed(kept), listed(sorted(changes.new.keys() - kept)), listed(changes.spared))


def _is_bytecode_of_library(path: str) -> bool:
    """Where an install has compiled nothing, each run would otherwise take three times as long to import torch."""
    try:
        source = source_from_cache(path)
    except ValueError:
        return False
    is_library = _INSTALLATIONS.intersection(Path(source).parts) or layout.is_within(source, _OTHER_LIBRARIES)
    return bool(is_library) and path.endswith(".pyc") and os.path.isfile(source)


def _may_stay(path: str, copy: str, invented_sizes: set[int]) -> bool:
    """Weights never do, since a real run could resume from them."""
    if _NEVER_ADDED_TO.intersection(Path(path).parts) or layout.is_within(path, ["/dev"]):
        return False
    return os.path.islink(copy) or os.lstat(copy).st_size not in invented_sizes
