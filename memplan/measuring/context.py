"""A probe that also reads what its process holds outside the allocator. It imports torch, and runs in the child."""

import os

import torch

from memplan.measuring.on_gpu import measure
from memplan.measuring.program_probes import bytes_by_process
from memplan.records.probe_request import ContextProbe, ProbeRequest
from memplan.records.results import ProbeOutcome


def measure_with_context(request: ProbeRequest) -> ContextProbe:
    probe = measure(request)
    if probe.outcome is not ProbeOutcome.FITS:
        return ContextProbe(probe, 0, 0, "")
    free_bytes, capacity_bytes = torch.cuda.mem_get_info()
    own_bytes = sum(on_gpu.get(os.getpid(), 0) for on_gpu in bytes_by_process())
    # Where the driver has no figure for this process, other processes count too, which errs on the safe side.
    held_bytes = own_bytes or capacity_bytes - free_bytes
    return ContextProbe(probe, capacity_bytes, held_bytes - torch.cuda.memory_reserved(), f"torch {torch.__version__}")
