"""Memory sizes as people write them."""

import re
from decimal import Decimal

from gpu_catalog.card import CatalogError

MIB = 2**20
GIB = 2**30
LARGEST_BYTES = 2**46

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z]*)")
# Memory is sold and reported in powers of two, whichever way its unit is spelled. "Go" and "Mo" are French.
_UNIT_BYTES = {"b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "o", "i", "ib", "io")
}
_SOLD_UNITS = ("", "g", "gb", "go")


def parse_bytes(text: str) -> int:
    """Read an amount such as `1.5GiB` or `512MB`. Only zero needs no unit."""
    number, unit = _split(text)
    if not unit and number:
        raise CatalogError(f"{text!r} needs a unit, such as {number}GiB or {number}MiB.")
    return _checked(text, int(number * _UNIT_BYTES[unit or "b"]))


def parse_sold_size(text: str) -> float | None:
    """The gigabytes on the box for `16GB`, `16G`, `16go` or `16`. None for an exact size such as `16GiB`."""
    number, unit = _split(text)
    _checked(text, int(number * _UNIT_BYTES[unit or "g"]))
    return float(number) if unit in _SOLD_UNITS else None


def format_bytes(size_bytes: int) -> str:
    if abs(size_bytes) >= GIB:
        return f"{size_bytes / GIB:,.2f} GiB"
    return f"{size_bytes / MIB:.{0 if abs(size_bytes) >= 10 * MIB or not size_bytes else 1}f} MiB"


def _split(text: str) -> tuple[Decimal, str]:
    match = _SIZE.fullmatch(str(text).strip().lower())
    if not match or (match[2] and match[2] not in _UNIT_BYTES):
        raise CatalogError(f"{text!r} is not a memory size. Write it like 16GB, 14.5GiB or 512MiB.")
    return Decimal(match[1]), match[2]


def _checked(text: str, size_bytes: int) -> int:
    if size_bytes > LARGEST_BYTES:
        raise CatalogError(f"{text!r} is more than the {LARGEST_BYTES // 2**40} TiB that a size may be.")
    return size_bytes
