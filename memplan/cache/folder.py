"""The cache's files. Processes share them with no lock, since each is replaced whole and any may vanish."""

import gzip
import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from memplan.errors import BadInputError
from memplan.files.writing import write_atomically

SWITCH = "MEMPLAN_NO_CACHE"
MOST_BYTES = 256 * 2**20
_SUFFIX = ".json.gz"


def cache_folder() -> Path:
    return Path(os.environ.get("MEMPLAN_CACHE_DIR") or platformdirs.user_cache_path("memplan")).expanduser()


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("", "0", "false", "no")


def digest(*parts: object) -> str:
    """Of plain data, whose repr says everything about it."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


def load(key: str) -> bytes | None:
    """gzip's checksum finds damage, and the key within finds a file under the wrong name."""
    path = _path(key)
    try:
        stored_key, _, content = gzip.decompress(path.read_bytes() if path.is_file() else b"").partition(b"\n")
    except (OSError, EOFError, zlib.error):
        return None
    if stored_key != key.encode():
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
        write_atomically(path, gzip.compress(f"{key}\n".encode() + content, compresslevel=3))
        _drop_least_recently_used(path.parent)


def _path(key: str) -> Path:
    return cache_folder() / "predictions" / f"{key}{_SUFFIX}"


def _drop_least_recently_used(folder: Path) -> None:
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith(_SUFFIX) or entry.name.startswith(".memplan-"):  # or the draft of a killed writer
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
    total_bytes = 0
    for _, size_bytes, name in sorted(entries, reverse=True):
        total_bytes += size_bytes
        if total_bytes > MOST_BYTES:
            (folder / name).unlink(missing_ok=True)
