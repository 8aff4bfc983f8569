"""Run workloads on a real GPU and on the virtual one, and show the first operator at which their allocations part.

python -m benchmarks.kernels.diverge resnet50,precision=fp16,batch_size=8 [MORE...] [--save FILE]
"""

import argparse
from pathlib import Path

from benchmarks.kernels.history import describe_difference, save_recordings
from benchmarks.kernels.record import record_all
from memplan.cards.local_gpu import find_local_gpu
from memplan.child.process import Child
from memplan.child.worker import VIRTUAL_GPU_VARIABLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help="a model, then fields of memplan.Workload and batch_size")
    parser.add_argument("--save", type=Path, help="add the real runs to these recordings, for `compare` and the tests")
    options = parser.parse_args()
    gpu = find_local_gpu()
    if gpu is None:
        raise SystemExit("This needs a GPU. `python -m benchmarks.kernels.compare` works from recordings.")
    recorded = record_all(options.workloads)
    if options.save:
        save_recordings(options.save, recorded, gpu.name)
    with Child(VIRTUAL_GPU_VARIABLES) as child:
        for name, real in recorded.items():
            virtual = child.call(
                "benchmarks.kernels.compare:virtual_history", name, gpu.architecture.name, timeout_s=600
            )
            print(describe_difference(name, real, virtual) or f"{name}: identical", flush=True)


if __name__ == "__main__":
    main()
