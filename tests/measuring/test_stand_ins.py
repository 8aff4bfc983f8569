"""A probe never has more room than the card that it speaks for."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpu_catalog import GIB, MIB, load_catalog
from memplan import Workload
from memplan.cards.local_gpu import LocalGpu
from memplan.jobs import program_probes
from memplan.measuring import slurm
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe, ProbeOutcome
from memplan.virtual.guards import cap_memory_fraction


@pytest.mark.parametrize(("extra_bytes", "is_capped"), [(0, False), (3 * GIB, True)])
def test_a_roomier_card_on_a_node_is_capped(monkeypatch, extra_bytes, is_capped):
    card, sent = load_catalog().find("l40s"), []
    gpu = LocalGpu("RTX 6000 Ada", card.architecture, card.capacity_bytes + extra_bytes)
    passed = Probe(batch_size=8, outcome=ProbeOutcome.FITS)
    monkeypatch.setattr(slurm, "find_local_gpu", lambda: gpu)
    monkeypatch.setattr(slurm, "run_in_child", lambda request, *_: sent.append(request) or passed)
    sizes = {"cap_bytes": None, "reserve_bytes": 0, "context_bytes": 600 * MIB, "capacity_bytes": card.capacity_bytes}
    request = ProbeRequest(workload=Workload("alexnet"), batch_size=8, steps=30, **sizes)
    slurm.measure_on_node(request, card, 60)
    cap_bytes = card.capacity_bytes - 600 * MIB if is_capped else None
    assert sent == [replace(request, cap_bytes=cap_bytes, capacity_bytes=gpu.capacity_bytes)]


def test_a_jobs_own_fraction_cannot_raise_the_cap(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch._C, "_cuda_setMemoryFraction", lambda share, _: fractions.append(share), raising=False)
    monkeypatch.setattr(torch.cuda.memory, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    cap_memory_fraction(0.2)
    torch.cuda.set_per_process_memory_fraction(0.9)
    torch.cuda.set_per_process_memory_fraction(0.1)
    assert fractions == [0.2, 0.2, 0.1]


def test_under_wsl_a_black_box_is_measured_by_what_the_card_gains(monkeypatch):
    memory = SimpleNamespace(used=GIB, total=8 * GIB)
    nvml = SimpleNamespace(
        NVMLError=IndexError,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [],
        nvmlDeviceGetMemoryInfo=lambda gpu: memory,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(program_probes, "_start_nvml", lambda: None)
    monkeypatch.setattr(program_probes.platform, "release", lambda: "6.6.87-microsoft-standard-WSL2")
    meter = program_probes._Meter(8 * GIB)
    memory.used = 4 * GIB
    assert meter.look([]) and meter.peak_bytes == 3 * GIB
    memory.used = 8 * GIB
    assert not meter.look([])
