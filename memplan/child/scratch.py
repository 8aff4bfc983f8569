"""A child is ended by a signal, so it cannot tidy up. Its temporary files go in a folder that is removed with it."""

import shutil
from tempfile import TemporaryDirectory

_folder: str | None = None


def adopt(folder: str) -> None:
    global _folder
    _folder = folder


def temporary_folder(purpose: str) -> TemporaryDirectory[str]:
    """Return a new folder. Behind the guard it is in the run's own TMPDIR, which is removed too."""
    return TemporaryDirectory(prefix=f"memplan-{purpose}-", dir=_folder)


def remove() -> None:
    if _folder:
        shutil.rmtree(_folder, ignore_errors=True)
