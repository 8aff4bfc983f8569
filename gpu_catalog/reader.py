"""Reads a catalog file: TOML with one table for each card."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_catalog.architecture import Architecture
from gpu_catalog.card import Card, CatalogError, Evidence
from gpu_catalog.sizes import MIB, parse_bytes

FORMAT_VERSION = 1
LARGEST_FILE_BYTES = MIB
CAUTIOUS_OVERHEAD_BYTES = 800 * MIB
_PRECISIONS = ("fp32", "fp16", "bf16")


def read_cards(path: Path) -> list[Card]:
    tables = _read_toml(path)
    if tables.pop("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise CatalogError(f"{path}: this release reads only format = {FORMAT_VERSION}.")
    cards = []
    for card_id, table in tables.items():
        try:
            cards.append(_card(card_id, table))
        except ValueError as error:
            raise CatalogError(f"{path}, card {card_id!r}: {str(error).rstrip('.')}.") from None
    return cards


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise CatalogError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE_BYTES:
        raise CatalogError(f"{path} is larger than the {LARGEST_FILE_BYTES // MIB} MiB that a catalog may be.")
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", _decode(data)))
    except (ValueError, RecursionError) as error:
        raise CatalogError(f"{path} is not valid TOML: {error}.") from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _card(card_id: str, table: Any) -> Card:
    if not isinstance(table, dict):
        raise ValueError("each card is a table that starts with its id in brackets, such as [my-card]")
    for key in table.keys() - _READERS.keys():
        near = difflib.get_close_matches(key, _READERS, n=1)
        raise ValueError(
            f"unknown key {key!r}; " + (f"did you mean {near[0]}" if near else f"use {', '.join(_READERS)}")
        )
    if missing := [key for key in ("architecture", "capacity") if key not in table]:
        raise ValueError(f"{' and '.join(missing)} must be given")
    fields = {"name": card_id, "overhead": CAUTIOUS_OVERHEAD_BYTES}
    for key, value in table.items():
        try:
            fields[key] = _READERS[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return _with_room(card_id, **fields)


def _with_room(card_id: str, capacity: Any, overhead: Any, **fields: Any) -> Card:
    if overhead >= capacity:
        raise ValueError("the capacity must be larger than the overhead")
    return Card(id=card_id, capacity_bytes=capacity, overhead_bytes=overhead, **fields)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, not {value!r}")
    return value.strip()


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) else [value]))


def _gigabytes(value: Any) -> int:
    if not str(value).isdecimal() or not int(value):
        raise ValueError(f"expected a whole number of gigabytes, not {value!r}")
    return int(value)


def _one_of(value: Any, choices: tuple[str, ...]) -> str:
    if _text(value).lower() not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, not {value!r}")
    return _text(value).lower()


_READERS: dict[str, Callable[[Any], Any]] = {
    "name": _text,
    "aliases": _texts,
    "architecture": lambda value: Architecture(_text(value).lower()),
    "precisions": lambda value: tuple(_one_of(name, _PRECISIONS) for name in _texts(value)),
    "sold_as_gb": _gigabytes,
    "capacity": parse_bytes,
    "capacity_evidence": lambda value: Evidence(_one_of(value, tuple(Evidence))),
    "overhead": parse_bytes,
    "overhead_evidence": lambda value: Evidence(_one_of(value, tuple(Evidence))),
    "note": _text,
}
