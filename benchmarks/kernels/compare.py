"""Run the recorded cases on the virtual GPU, and show where their allocations first part from the real ones.

python -m benchmarks.kernels.compare [PATTERN]
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from benchmarks.kernels import cases
from benchmarks.kernels.history import RECORDINGS, Event, comparable, describe_difference, load_recordings
from gpu_catalog import Architecture, load_catalog
from memplan.kernels import ConvolutionWorkspace
from memplan.virtual.recording import Recording


def virtual_history(name: str, architecture: str = "sm_90") -> list[Event]:
    card = replace(load_catalog().find("h100-80gb"), architecture=Architecture(architecture))
    with Recording(card).running() as gpu:
        cases.prepare(name, while_building=gpu.weightless())()
    events = []
    for event in gpu.recorder.events:
        number = max(event, ~event)
        if not isinstance(gpu.recorder.sizes[number], ConvolutionWorkspace):
            size_bytes = gpu.bytes_of(number)
            events.append((size_bytes if event >= 0 else -size_bytes, gpu.recorder.operators[number]))
    return comparable(events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="compare the cases whose name matches")
    parser.add_argument("--recordings", type=Path, default=RECORDINGS)
    options = parser.parse_args()
    recorded = load_recordings(options.recordings)
    recordings = {name: events for name, events in recorded.items() if re.search(options.pattern, name)}
    identical = 0
    for name, real in recordings.items():
        if difference := describe_difference(name, real, virtual_history(name)):
            print(difference)
        identical += not difference
    print(f"{identical} of {len(recordings)} cases are identical")


if __name__ == "__main__":
    main()
