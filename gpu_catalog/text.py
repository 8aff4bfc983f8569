"""Turns a file's bytes into text, and back with no byte changed."""

import codecs
import json

ESCAPES_AS_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
"""For `str.translate`, where text is to be shown and need not turn back into the same bytes."""


def decode(data: bytes) -> str:
    """Reads UTF-8, UTF-16 and UTF-32. A byte of some code page stays in the text, as a surrogate escape."""
    return data.decode(*_codec(data))


def encode_like(original: bytes, text: str) -> bytes:
    encoding, errors = _codec(original)
    if original.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):  # Python would write its own byte order
        return f"\ufeff{text}".encode(f"{encoding}-be", errors)
    return text.encode(encoding, errors)


def _codec(data: bytes) -> tuple[str, str]:
    encoding = json.detect_encoding(data)
    return encoding, "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
