"""The scratch folder of a run, which a later run removes if memplan was killed."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from memplan.programs.guard.leftovers import tidy_after_python

_PREFIX = "memplan-run-"


@contextmanager
def scratch_folder() -> Iterator[tuple[Path, IO[bytes]]]:
    """With the lock that shows it to be in use, for as long as any process holds that."""
    lock_name = f"{platform.node()}.lock"  # locks need not reach the other machines that share a disk
    for stale in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError, ValueError):
            if sys.platform != "win32" and not stale.is_symlink() and stale.stat().st_uid == os.geteuid():
                with (stale / lock_name).open("r+b") as lock:
                    _lock(lock)
                    if (stale / "plan").exists() and not (stale / "ending").exists():
                        tidy_after_python(str(stale))
                    _remove(stale)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    try:
        with (folder / "unlocked").open("wb") as lock:
            with suppress(OSError):
                _lock(lock)
                (folder / "unlocked").rename(folder / lock_name)
            yield folder, lock
    finally:
        _remove(folder)


def _lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)  # an overlay leaves folders that nobody may enter
    shutil.rmtree(folder, ignore_errors=True)
