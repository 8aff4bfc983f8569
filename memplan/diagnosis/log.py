"""A log as a stream of blocks, however it was saved."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from typing import Any

from memplan.errors import BadInputError

BLOCK_BYTES = 2**16

_DECOMPRESSORS: dict[bytes, Callable[[BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_LOGS = {
    b"PK\x03\x04": "a zip archive. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it through zstdcat",
    b"\x89PNG": "a picture. Paste the message as text",
    b"\xff\xd8\xff": "a picture. Paste the message as text",
    b"%PDF": "a PDF. Paste the message as text",
}


class DamagedLogError(BadInputError):
    """The log breaks off. What came before is sound."""


def read_blocks(stream: BufferedReader, name: str) -> Iterator[bytes]:
    """A log has no one encoding to decode it by: programs append UTF-8 and UTF-16 to the same file, and rotation leaves
    runs of zeros. The messages are ASCII, so they are looked for in the bytes that are not zero.
    """
    start = stream.peek(8)
    for magic, complaint in _NOT_LOGS.items():
        if start.startswith(magic):
            raise BadInputError(f"{name} is {complaint}.")
    source = next((unpack(stream) for magic, unpack in _DECOMPRESSORS.items() if start.startswith(magic)), stream)
    pending = b""
    try:
        # read1, because read would lose what it had unpacked when a compressed log breaks off.
        while piece := source.read1(BLOCK_BYTES):
            pending += piece.replace(b"\0", b"")
            if len(pending) >= BLOCK_BYTES:
                yield pending
                pending = b""
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        yield pending
        raise DamagedLogError(f"{name} cannot be read to its end: {error}.") from None
    yield pending
