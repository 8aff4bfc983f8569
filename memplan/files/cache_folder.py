"""Where memplan keeps what it could work out or download again."""

import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

# An entry, or the draft of a writer that was killed. The folder is the user's to choose, so nothing else is touched.
_OWN_FILE = re.compile(r".*\.json\.gz|[0-9a-f]{64}|\.memplan-.*")


def cache_folder() -> Path:
    return Path(os.environ.get("MEMPLAN_CACHE_DIR") or platformdirs.user_cache_path("memplan")).expanduser()


def drop_least_recently_used(folder: Path, most_bytes: int) -> None:
    entries = []
    for entry in os.scandir(folder):
        if _OWN_FILE.fullmatch(entry.name):
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
    total_bytes = 0
    for _, size_bytes, name in sorted(entries, reverse=True):
        total_bytes += size_bytes
        if total_bytes > most_bytes:
            (folder / name).unlink(missing_ok=True)
