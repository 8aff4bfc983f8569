"""A program's large allocations and frees, in a form in which real and virtual runs can be compared."""

import gzip
import json
from collections.abc import Iterable
from importlib.metadata import version
from itertools import accumulate, groupby
from pathlib import Path

RECORDINGS = Path(__file__).parents[2] / "tests" / "data" / "kernels.json.gz"
SMALLEST_BYTES = 300_000

Event = tuple[int, str]
"""Bytes, negative for a free, and the operator that allocated them."""


def comparable(events: Iterable[Event]) -> list[Event]:
    """Drop small events, and sort each run of frees, whose order makes no difference to the allocator."""
    large = [(size, operator if size > 0 else "") for size, operator in events if abs(size) >= SMALLEST_BYTES]
    runs = [(is_free, list(run)) for is_free, run in groupby(large, key=lambda event: event[0] < 0)]
    # What is freed after the last allocation depends on who still holds the program's results.
    if runs and runs[-1][0]:
        runs.pop()
    return [event for is_free, run in runs for event in (sorted(run) if is_free else run)]


def peak_bytes(events: list[Event]) -> int:
    return max(accumulate(size for size, _ in events), default=0)


def first_difference(real: list[Event], virtual: list[Event]) -> int | None:
    index = next((i for i, (a, b) in enumerate(zip(real, virtual, strict=False)) if a[0] != b[0]), None)
    return min(len(real), len(virtual)) if index is None and len(real) != len(virtual) else index


def describe_difference(name: str, real: list[Event], virtual: list[Event]) -> str:
    """Empty if there is none."""
    index = first_difference(real, virtual)
    if index is None:
        return ""
    lines = [f"{name}: the peak is off by {peak_bytes(virtual) / max(peak_bytes(real), 1) - 1:+.1%}"]
    for side, events in (("real", real), ("virtual", virtual)):
        lines.append(
            f"  {side:8} " + " ".join(f"{size:+,} {operator};" for size, operator in events[index : index + 4])
        )
    return "\n".join(lines)


def load_recordings(path: Path = RECORDINGS) -> dict[str, list[Event]]:
    recorded = json.loads(gzip.decompress(path.read_bytes()))["cases"]
    return {name: [(size, operator) for size, operator in events] for name, events in recorded.items()}


def save_recordings(path: Path, recorded: dict[str, list[Event]], gpu_name: str) -> None:
    """Cases that the file has and `recorded` lacks are kept."""
    cases = (load_recordings(path) if path.exists() else {}) | recorded
    path.write_bytes(
        gzip.compress(json.dumps({"gpu": gpu_name, "torch": version("torch"), "cases": cases}).encode(), mtime=0)
    )
