"""Downloads that have no cache to stay in, such as a data set in the working folder, kept for the next run.

An entry is a line of JSON with the response's headers, and then its body. It is used only if the server says that it
has not changed.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import IO

from memplan.files.cache_folder import cache_folder, drop_least_recently_used
from memplan.guard.relay.messages import CHUNK_BYTES, Headers

MOST_BYTES = 8 * 2**30
_CONDITIONS = {b"etag": b"If-None-Match", b"last-modified": b"If-Modified-Since"}
_PART_OF_KEY = (b"authorization", b"cookie", b"accept")


class Entry:
    def __init__(self, url: str, request_headers: Headers) -> None:
        asked = [(name, value) for name, value in request_headers if name in _PART_OF_KEY]
        self.path = cache_folder() / "downloads" / hashlib.sha256(ascii((url, asked)).encode()).hexdigest()
        self.headers: Headers = []
        self._file: IO[bytes] | None = None
        with suppress(OSError, ValueError, TypeError):  # a damaged entry is as good as none
            self._file = self.path.open("rb")  # it stays open, as another run may replace it
            stored = json.loads(self._file.readline())
            self.headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in stored]

    def conditions(self) -> Headers:
        """Return the headers that ask the server to send the body only if it is not this one."""
        return [(_CONDITIONS[name], value) for name, value in self.headers if name in _CONDITIONS]

    def body(self) -> Iterator[bytes]:
        assert self._file is not None
        with suppress(OSError):
            os.utime(self.path)
        while chunk := self._file.read(CHUNK_BYTES):
            yield chunk

    def storing(self, headers: Headers, body: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the body, and keep it if it all arrives. A full or read-only disk must not cost the download."""
        draft = self._begin_draft(headers) if _can_be_checked(dict(headers)) else None
        try:
            for chunk in body:
                draft = draft and _written(draft, chunk)
                yield chunk
            if draft:
                self._finish(draft)
        finally:
            if draft:
                _discard(draft)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _begin_draft(self, headers: Headers) -> IO[bytes] | None:
        stored = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers if name != b"set-cookie"]
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = tempfile.NamedTemporaryFile(dir=self.path.parent, prefix=".memplan-", delete=False)  # noqa: SIM115
        except OSError:
            return None
        return _written(draft, json.dumps(stored).encode() + b"\n")

    def _finish(self, draft: IO[bytes]) -> None:
        with suppress(OSError):
            draft.flush()
            os.fsync(draft.fileno())
            draft.close()
            Path(draft.name).replace(self.path)
            drop_least_recently_used(self.path.parent, MOST_BYTES)


def _can_be_checked(headers: dict[bytes, bytes]) -> bool:
    if b"no-store" in headers.get(b"cache-control", b""):
        return False
    if b"etag" in headers:
        return True
    try:
        modified, sent = (parsedate_to_datetime(headers[name].decode()) for name in (b"last-modified", b"date"))
        return sent - modified > timedelta(seconds=1)  # or it could change again within the same second
    except (KeyError, ValueError, TypeError):
        return False


def _written(draft: IO[bytes], chunk: bytes) -> IO[bytes] | None:
    """Return the draft with this chunk added, or None once it had to be given up."""
    with suppress(OSError):
        draft.write(chunk)
        if draft.tell() <= MOST_BYTES:
            return draft
    _discard(draft)
    return None


def _discard(draft: IO[bytes]) -> None:
    with suppress(OSError):
        draft.close()
    Path(draft.name).unlink(missing_ok=True)
