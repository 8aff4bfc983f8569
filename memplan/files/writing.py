"""Writing a file so that it is whole or untouched."""

import os
import secrets
import shutil
from pathlib import Path

from memplan.errors import BadInputError


def holds(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    except OSError:
        return False


def refuse_to_overwrite(path: Path, content: bytes) -> None:
    if os.path.lexists(path) and not holds(path, content):
        raise BadInputError(f"{path} exists, with other content. Use --force to replace it, or -o for another name.")


def write_atomically(path: Path, content: bytes, like: Path | None = None) -> None:
    """A file that exists keeps its permissions. A new one can be run if `like` can."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content, 0o777 if like and like.stat().st_mode & 0o100 else 0o666)
    except OSError as error:
        raise BadInputError(f"Cannot write {path}: {error.strerror}.") from None


def _replace(path: Path, content: bytes, mode: int) -> None:
    draft = path.with_name(f".memplan-{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
