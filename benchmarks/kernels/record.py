"""Record the cases on a real GPU, for the tests and for `compare`.

python -m benchmarks.kernels.record [PATTERN] [--output FILE]
"""

import argparse
import gc
import multiprocessing
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.kernels import cases
from benchmarks.kernels.history import RECORDINGS, Event, comparable, save_recordings

_ALLOCATING_HELPERS = re.compile(r"empty|empty_strided|empty_like|resize_")
# The size of these workspaces is cuDNN's choice, and is tested apart.
_CUDNN_CALLERS = re.compile(r".*(cudnn_convolution(_transpose)?|convolution_backward|batch_norm(_backward)?)")


def record(name: str) -> tuple[str, list[Event]]:
    """A dispatch mode would change what autograd does, so the profiler names the operators."""
    program = cases.prepare(name)
    gc.collect(1)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        program()
    roots = profile.kineto_results.experimental_event_tree()
    operators = [operator for _, operator in sorted(found for root in roots for found in _allocations(root, []))]
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    return name, comparable(_events(history, operators))


def _allocations(event: Any, path: list[str]) -> Iterator[tuple[int, str]]:
    if event.name != "[memory]":
        name = event.name.rpartition("::")[2].rpartition(": ")[2]
        for child in event.children:
            yield from _allocations(child, path if _ALLOCATING_HELPERS.fullmatch(name) else [*path, name])
    elif event.extra_fields.device.type == "cuda" and event.extra_fields.alloc_size > 0:
        yield event.start_time_ns, " > ".join(path[-3:])


def _events(history: list[dict[str, Any]], operators: list[str]) -> list[Event]:
    names = iter(operators)
    events: list[Event] = []
    born_at: dict[int, int] = {}
    for entry in history:
        if entry["action"] == "alloc":
            born_at[entry["addr"]] = len(events)
            events.append((entry["size"], next(names)))
        elif entry["action"] == "free_completed" and entry["addr"] in born_at:
            index = born_at.pop(entry["addr"])
            is_brief = all(abs(size) < 4096 for size, _ in events[index + 1 : index + 4]) and len(events) <= index + 3
            follows_output = events[index - 1][1] == events[index][1] or events[index - 1][1].endswith("clone")
            if is_brief and follows_output and _CUDNN_CALLERS.fullmatch(events[index][1]):
                events[index] = 0, ""
            else:
                events.append((-entry["size"], ""))
    return events


def record_all(names: list[str]) -> dict[str, list[Event]]:
    with multiprocessing.get_context("spawn").Pool(min(6, os.cpu_count() or 1, len(names))) as pool:
        return dict(pool.imap(record, names, chunksize=1 + len(names) // 128))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RECORDINGS)
    parser.add_argument("pattern", nargs="?", default="", help="record the cases whose name matches, and keep the rest")
    options = parser.parse_args()
    names = [name for name in reversed(cases.NAMES) if re.search(options.pattern, name)]
    save_recordings(options.output, record_all(names), torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
