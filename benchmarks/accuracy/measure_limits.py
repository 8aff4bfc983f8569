"""Finds the largest batches that really run, for a new set of searches.

    python -m benchmarks.accuracy.measure_limits predict new.jsonl > predicted.jsonl
    python -m benchmarks.accuracy.measure_limits measure predicted.jsonl > limits-new.jsonl

Each line of new.jsonl has a workload's fields, `gpu`, `cap_bytes` and `steps`. `predict` needs no GPU, and notes what
memplan says before the limit is known. `measure` needs the GPU that the rows name, with room for `--jobs` caps at once.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import Any

import torch

import memplan
from benchmarks.accuracy.rows import Row, read_set
from memplan.measuring.quick_weights import QuickWeights
from memplan.models.feeding import BuiltModel
from memplan.models.measurement import Measurement
from memplan.models.step import Loop, build_model
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import ProbeOutcome
from memplan.search.bisection import largest_passing

# The size that passes and the one that fails are at most this share apart, or neighbours.
_BRACKET = 0.005
_MOST_STRIDES = 10_000
# A fork has a fresh allocator, and need not import torch or build the model again.
_FORK = multiprocessing.get_context("fork")


def predict(row: Row) -> dict[str, Any]:
    fit = memplan.fit(row.workload, row.gpu, allocator_cap=row["cap_bytes"], probe=False)
    if not fit.fits:
        raise ValueError(fit.reason)
    return {**row.figures, "first_recommendation": fit.batch_size, "first_limit": fit.max_batch_size}


def measure(row: Row) -> dict[str, Any]:
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    with QuickWeights():
        job = build_model(row.workload)

    @cache
    def runs(batch_size: int) -> bool:
        return _runs_in_a_fork(row, job, batch_size)

    # Sizes are counted in strides, from an offset that makes the predicted limit one of them.
    stride = max(1, int(_BRACKET * row["first_limit"]))
    guess, offset = divmod(row["first_limit"], stride)
    strides = largest_passing(lambda count: runs(offset + count * stride), guess, _MOST_STRIDES)
    batch_fits = offset + strides * stride if strides else 0
    return {
        **row.figures,
        "batch_fits": batch_fits,
        "batch_fails": offset + (strides + 1) * stride,
        "first_recommendation_ran": runs(row["first_recommendation"]),
    }


def _runs_in_a_fork(row: Row, job: BuiltModel, batch_size: int) -> bool:
    receiver, sender = _FORK.Pipe(duplex=False)
    child = _FORK.Process(target=lambda: sender.send(_run_steps(row, job, batch_size)))
    child.start()
    sender.close()  # so that a child that dies ends the wait
    outcome = receiver.recv()
    child.join()
    if outcome not in (ProbeOutcome.FITS, ProbeOutcome.OOM, ProbeOutcome.SIZE_LIMIT):
        raise RuntimeError(f"batch {batch_size} ended as {outcome}")
    return outcome is ProbeOutcome.FITS


def _run_steps(row: Row, job: BuiltModel, batch_size: int) -> ProbeOutcome:
    request = ProbeRequest(
        workload=row.workload,
        batch_size=batch_size,
        steps=row["steps"],
        cap_bytes=row["cap_bytes"],
        reserve_bytes=0,
        context_bytes=0,
        capacity_bytes=torch.cuda.mem_get_info()[1],
    )
    torch._C._accelerator_setAllocatorSettings(row.workload.alloc_conf or "")
    run = Measurement(request)
    try:
        run.cap_allocator()
        loop = Loop(job, row.workload, batch_size)
        for _ in range(request.steps):
            with run.timing_a_step():
                loop.step()
    except RuntimeError as error:
        return run.after_failure(error).outcome
    return ProbeOutcome.FITS


def main() -> None:
    stages = {"predict": predict, "measure": measure}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("file", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="how many rows to work on at once")
    options = parser.parse_args()
    # Asking CUDA itself whether there is a GPU, as some imports do, would keep every later fork from using it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    failures = 0
    with ProcessPoolExecutor(options.jobs, mp_context=_FORK) as pool:
        rows = {pool.submit(stages[options.stage], row): row for row in read_set(options.file)}
        for future in as_completed(rows):
            if error := future.exception():
                print(f"{rows[future].name}: {error!r}", file=sys.stderr)
                failures += 1
            else:
                print(json.dumps(future.result(), separators=(",", ":")), flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
