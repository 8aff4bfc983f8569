"""Run the recorded cases on the virtual GPU, and show where their allocations first part from the real ones.

python -m benchmarks.compare [PATTERN]
"""

import argparse
import re

from benchmarks import cases
from benchmarks.history import Event, comparable, first_difference, load_recordings, peak_bytes
from gpu_catalog import load_catalog
from memplan.virtual.gpu import VirtualGpu
from memplan.workspaces import ConvolutionWorkspace


def virtual_history(name: str) -> list[Event]:
    card = load_catalog().find("h100-80gb")
    with VirtualGpu(card).running() as gpu:
        cases.prepare(name, while_building=gpu.weightless())()
    events = []
    for event in gpu.recorder.events:
        number = max(event, ~event)
        size = gpu.recorder.sizes[number]
        if not isinstance(size, ConvolutionWorkspace):
            size_bytes = size if isinstance(size, int) else size.size_bytes(card.architecture)
            events.append((size_bytes if event >= 0 else -size_bytes, gpu.recorder.operators[number]))
    return comparable(events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="compare the cases whose name matches")
    pattern = parser.parse_args().pattern
    recordings = {name: events for name, events in load_recordings().items() if re.search(pattern, name)}
    identical = 0
    for name, real in recordings.items():
        virtual = virtual_history(name)
        index = first_difference(real, virtual)
        if index is None:
            identical += 1
            continue
        print(f"{name}: the peak is off by {peak_bytes(virtual) / max(peak_bytes(real), 1) - 1:+.1%}")
        for side, events in (("real", real), ("virtual", virtual)):
            print(f"  {side:8}", *(f"{size:+,} {operator};" for size, operator in events[index : index + 4]))
    print(f"{identical} of {len(recordings)} cases are identical")


if __name__ == "__main__":
    main()
