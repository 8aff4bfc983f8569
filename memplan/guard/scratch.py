"""The scratch folder of a run, which a later run removes if memplan was killed."""

import errno
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from memplan.errors import BadInputError
from memplan.guard.backups import rescue_backups

_PREFIX = "memplan-run-"
_WRITABLE = "run"
_LEAST_ROOM_BYTES = 2**19


@contextmanager
def scratch_folder() -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a folder that the program may write in, inside one that it may not, and the lock on both.

    The lock shows them to be in use for as long as any process holds it.
    """
    lock_name = f"{platform.node()}.lock"  # locks need not reach the other machines that share a disk
    _remove_abandoned(lock_name)
    check_room(_temporary_folder())
    top = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_temporary_folder())).resolve()
    try:
        with (top / "unlocked").open("wb") as lock:
            with suppress(OSError):
                _lock(lock)
                (top / "unlocked").rename(top / lock_name)
            (top / _WRITABLE / "tmp").mkdir(parents=True)
            yield top / _WRITABLE, lock
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise full_error() from None
        raise
    finally:
        remove_tree(top)


def check_room(folder: str | Path) -> None:
    if shutil.disk_usage(folder).free < _LEAST_ROOM_BYTES:
        raise full_error()


def full_error() -> BadInputError:
    return BadInputError(f"The temporary folder, {_temporary_folder()}, is full. Point TMPDIR at a disk with room.")


def _temporary_folder() -> str:
    folder = tempfile.gettempdir()
    # That of macOS is so long that no socket's path would fit in it.
    return "/tmp" if folder.startswith("/var/folders/") else folder


def _remove_abandoned(lock_name: str) -> None:
    if sys.platform == "win32":
        return
    for top in Path(_temporary_folder()).glob(f"{_PREFIX}*"):
        with suppress(OSError, ValueError):
            if top.is_symlink() or top.stat().st_uid != os.geteuid():
                continue
            with (top / lock_name).open("r+b") as lock:
                _lock(lock)
                if not (top / _WRITABLE / "ending").exists():
                    rescue_backups(str(top / _WRITABLE))
                remove_tree(top)


def _lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def remove_tree(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)  # an overlay leaves folders that nobody may enter
    shutil.rmtree(folder, ignore_errors=True)
