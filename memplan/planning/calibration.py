"""Measures the local card, so that machines with no GPU can size jobs for it."""

import re
from dataclasses import dataclass, replace
from datetime import date

from gpu_catalog import GIB, MIB, Card, Evidence, load_catalog
from memplan.cards.local_gpu import LocalGpu, find_local_gpu
from memplan.child import Child, ChildDiedError
from memplan.errors import BadInputError, CouldNotTellError
from memplan.measuring.prober import DEFAULT_TIMEOUT_S, OnProgress
from memplan.planning.estimate import estimate
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Estimate, Probe, ProbeOutcome
from memplan.records.workload import Workload

ENTRY_POINT = "memplan.measuring.context:measure_with_context"
# Between them they load cuDNN, cuBLAS and attention, in both layouts and precisions. Each needs about 2 GiB.
_REFERENCES = (
    (Workload("resnet50", optimizer="sgd"), 16),
    (Workload("efficientnet_b0", precision="fp16", channels_last=True), 32),
    (Workload("vit_b_32", precision="fp16"), 24),
    (Workload("convnext_tiny", precision="fp16-true", mode="infer"), 128),
)
_STEPS = 4
# Other jobs may load more kernels than these few.
_CONTEXT_ALLOWANCE = 1.05


@dataclass(frozen=True)
class ContextProbe:
    probe: Probe
    capacity_bytes: int
    context_bytes: int
    versions: str


@dataclass(frozen=True)
class Calibration:
    card: Card
    before: Card
    """What memplan took the card for until now."""
    comparisons: tuple[tuple[Estimate, ContextProbe], ...]

    @property
    def worst_shortfall(self) -> float:
        """How far the prediction was under the allocated peak, at worst, as a share."""
        pairs = ((e.peak_allocated_bytes or 0, r.probe.peak_allocated_bytes or 1) for e, r in self.comparisons)
        return max(0.0, *(1 - predicted / measured for predicted, measured in pairs))


def calibrate(card_id: str | None, on_progress: OnProgress) -> Calibration:
    gpu = find_local_gpu()
    if gpu is None:
        raise BadInputError("calibrate measures the local GPU, and this machine has none.")
    before, readings = gpu.card_in(load_catalog()), {}
    for workload, batch_size in _REFERENCES:
        on_progress(f"Running {workload.name} on {gpu.name}: starting")
        if (reading := _read(gpu, before, workload, batch_size)).probe.outcome is ProbeOutcome.FITS:
            readings[workload] = reading
        elif reading.probe.outcome is not ProbeOutcome.OOM:
            raise CouldNotTellError(f"{gpu.name} could not be measured: {reading.probe.detail}")
    if not readings:
        raise CouldNotTellError(f"No reference workload fits on {gpu.name}. Are other processes using it?")
    card = _measured(before, gpu, list(readings.values()), card_id)
    comparisons = ((estimate(w, r.probe.batch_size, card), r) for w, r in readings.items())
    return Calibration(card, before, tuple(comparisons))


def _read(gpu: LocalGpu, card: Card, workload: Workload, batch_size: int) -> ContextProbe:
    request = ProbeRequest(
        workload=workload,
        batch_size=batch_size,
        steps=_STEPS,
        cap_bytes=None,
        reserve_bytes=0,
        context_bytes=card.overhead_bytes,
        capacity_bytes=gpu.capacity_bytes,
    )
    try:
        with Child({"PYTORCH_ALLOC_CONF": "", "PYTORCH_CUDA_ALLOC_CONF": ""}) as child:
            return child.call(ENTRY_POINT, request, timeout_s=DEFAULT_TIMEOUT_S)
    except (ChildDiedError, TimeoutError) as error:
        raise CouldNotTellError(f"The process that ran {workload.name} {error or 'took too long'}.") from None


def _measured(before: Card, gpu: LocalGpu, readings: list[ContextProbe], card_id: str | None) -> Card:
    context_bytes = _CONTEXT_ALLOWANCE * max(reading.context_bytes for reading in readings)
    capacity_bytes = readings[0].capacity_bytes // MIB * MIB
    own_id = re.sub(r"[^a-z0-9]+", "-", f"{gpu.name.lower()} {capacity_bytes / GIB:.0f}gib").strip("-")
    return replace(
        before,
        id=card_id or (own_id if before.id == "local" else before.id),
        capacity_bytes=capacity_bytes,
        overhead_bytes=int(-(-context_bytes // MIB)) * MIB,
        capacity_evidence=Evidence.MEASURED,
        overhead_evidence=Evidence.MEASURED,
        note=f"Calibrated on {date.today()} with {readings[0].versions}.",
    )
