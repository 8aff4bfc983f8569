"""The cache's files. Processes share them with no lock, since each is replaced whole and any may vanish."""

import gzip
import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

from memplan.errors import BadInputError
from memplan.files.cache_folder import cache_folder, drop_least_recently_used
from memplan.files.writing import write_atomically

SWITCH = "MEMPLAN_NO_CACHE"
MOST_BYTES = 256 * 2**20
_SUFFIX = ".json.gz"


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("", "0", "false", "no")


def digest(*parts: object) -> str:
    """Of plain data, whose repr says everything about it."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


def load(key: str) -> bytes | None:
    """Return None for anything but the very content that was saved under this key."""
    path = _path(key)
    try:
        seal, _, content = gzip.decompress(path.read_bytes() if path.is_file() else b"").partition(b"\n")
    except (OSError, EOFError, zlib.error):
        return None
    if seal != _seal(key, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def save(key: str, content: bytes) -> None:
    """A full or read-only disk must not cost the answer."""
    path = _path(key)
    with suppress(OSError, BadInputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a link in its place is not to be followed
        write_atomically(path, gzip.compress(_seal(key, content) + b"\n" + content, compresslevel=3))
        drop_least_recently_used(path.parent, MOST_BYTES)


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest()[:40].encode()


def _path(key: str) -> Path:
    return cache_folder() / "predictions" / f"{key}{_SUFFIX}"
