"""Stands in for the body of a probe, in a real child process. FAKE_GPU says how the GPU behaves."""

import json
import os
import signal
import time

from memplan import BadInputError, Probe, ProbeOutcome
from memplan.child.server import report_progress


def measure(request):
    gpu = json.loads(os.environ["FAKE_GPU"])
    report_progress(0)
    size = request.batch_size if "limit_on" not in gpu else getattr(request.workload, gpu["limit_on"])
    fits = size <= gpu["limit"] and request.batch_size not in gpu.get("holes", ())
    outcome = "fits" if fits else gpu.get("beyond", "oom")
    outcome = gpu.get("at", {}).get(str(request.batch_size), outcome)
    if outcome == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if outcome == "timed_out":
        time.sleep(600)
    if outcome == "bug":
        raise BadInputError("a bug in the model")
    return Probe(
        batch_size=request.batch_size,
        outcome=ProbeOutcome(outcome),
        steps=request.steps if fits else 0,
        peak_reserved_bytes=request.cap_bytes,
        step_seconds=0.05,
        samples_per_second=request.batch_size / 0.05,
        detail=f"pid {os.getpid()}",
    )
