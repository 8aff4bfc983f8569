"""Stands in for the body of a probe with the virtual GPU, wherever the probe was sent.

Each probe leaves a note in the folder PROBE_NOTES, and a file `hold-BATCH` there keeps that batch waiting.
"""

import json
import os
import time
from pathlib import Path

import memplan
from memplan import Probe, ProbeOutcome


def _check_in(request):
    folder = Path(os.environ["PROBE_NOTES"])
    place = {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "job": os.environ.get("SLURM_JOB_ID")}
    with (folder / "started").open("a") as notes:
        notes.write(json.dumps({"batch": request.batch_size, **place}) + "\n")
    while (folder / f"hold-{request.batch_size}").exists():
        time.sleep(0.05)


def started(folder):
    notes = folder / "started"
    return [json.loads(line) for line in notes.read_text().splitlines()] if notes.exists() else []


def measure(request, card, timeout_s):
    _check_in(request)
    found = memplan.estimate(request.workload, request.batch_size, card, allocator_cap=request.cap_bytes, margin=0)
    outcome = ProbeOutcome.FITS if found.fits else ProbeOutcome.OOM
    return Probe(batch_size=request.batch_size, outcome=outcome, peak_reserved_bytes=found.peak_reserved_bytes)


def measure_quickly(request, *_):
    """With no tracing: every batch up to 180 fits, 13 and 13,000 crash, and fp16 is twice as fast."""
    _check_in(request)
    if request.batch_size in (13, 13_000):
        os._exit(1)
    seconds = 0.1 if request.workload.precision == "fp32" else 0.05
    return Probe(
        batch_size=request.batch_size,
        outcome=ProbeOutcome.FITS if request.batch_size <= 180 else ProbeOutcome.OOM,
        step_seconds=seconds,
        samples_per_second=request.batch_size / seconds,
    )
