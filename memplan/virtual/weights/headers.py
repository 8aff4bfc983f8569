"""The header of a safetensors file, and stand-ins that hold nothing else. It does not import torch."""

import json
import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from memplan.child.scratch import temporary_folder
from memplan.guard.layout import FOLDER_VARIABLE, STAND_INS

Header = dict[str, Any]
METADATA = "__metadata__"
LENGTH_BYTES = 8
_LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit


@cache
def _own_folder() -> TemporaryDirectory[str]:
    return temporary_folder("weights")


def stand_ins() -> Path:
    """Outside every download cache, where a real run would take one for the weights. A program's processes share it."""
    return Path(os.environ.get(FOLDER_VARIABLE) or _own_folder().name, STAND_INS)


def header_length(start: bytes) -> int:
    return int.from_bytes(start[:LENGTH_BYTES], "little")


def read_header(path: str | os.PathLike[str]) -> Header | None:
    """None for a file that is missing or of another kind, such as a pointer of Git LFS."""
    try:
        with Path(path).open("rb") as file:
            length = header_length(file.read(LENGTH_BYTES))
            header = json.loads(file.read(length)) if length <= _LARGEST_HEADER_BYTES else None
    except (OSError, ValueError):
        return None
    return header if isinstance(header, dict) else None


def write_header(path: Path, header: Header) -> str:
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    return str(path)


def entries(header: Header) -> Header:
    return {name: entry for name, entry in header.items() if name != METADATA}


def size_bytes(entry: Header) -> int:
    return entry["data_offsets"][1] - entry["data_offsets"][0]


def is_float(entry: Header) -> bool:
    return entry["dtype"].startswith(("F", "BF"))
