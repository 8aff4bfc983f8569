"""What the parent asks of a probe, and what one that calibrates sends back."""

from dataclasses import dataclass

from memplan.records.results import Probe
from memplan.records.workload import Workload


@dataclass(frozen=True, kw_only=True)
class ProbeRequest:
    workload: Workload
    batch_size: int
    steps: int
    cap_bytes: int | None
    """For the allocator. Whatever it is, the probe never takes more than the card has free."""
    reserve_bytes: int
    """To be left for other processes, including those already running."""
    context_bytes: int
    """What the probe itself is expected to hold outside the allocator."""
    capacity_bytes: int
    """Of the GPU that the parent found, so that the child can tell if it was given another."""


@dataclass(frozen=True)
class ContextProbe:
    probe: Probe
    capacity_bytes: int
    context_bytes: int
    versions: str
