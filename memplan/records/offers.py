"""The answer of `which`. The field names are the keys of `--json`."""

from dataclasses import dataclass, field
from typing import Any

from gpu_catalog import Instance
from memplan.findings import Findings, Reason
from memplan.records.results import SCHEMA, ReportedFinding, Verdict, plain
from memplan.records.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Offer:
    """So many of one card."""

    gpu: str
    gpu_name: str
    gpus: int
    verdict: Verdict
    capacity_bytes: int
    available_bytes: int
    peak_allocated_bytes: int | None = None
    instances: tuple[Instance, ...] = ()
    """The smallest of each cloud that have enough of them, or else the largest."""
    price: float | None = None
    """Of an hour, by the user's own prices."""
    priced_as: str | None = None
    needed_bytes: int | None = None
    headroom_bytes: int | None = None
    step_seconds: float | None = None
    """As in an estimate, as are the three fields that follow."""
    step_seconds_range: tuple[float, float] | None = None
    run_seconds_range: tuple[float, float] | None = None
    bound_by: str | None = None
    work_seconds: float | None = None
    """For `Offers.work`, which is the same on every card and on any number of them."""
    work_price: float | None = None


@dataclass(frozen=True)
class ShortList:
    """Each is the `gpu` of an offer that fits."""

    smallest: str | None = None
    fastest: str | None = None
    cheapest: str | None = None


@dataclass(frozen=True, kw_only=True)
class Offers:
    workload: Workload
    batch_size: int | None
    sample: str = ""
    verdict: Verdict
    """The best on any card."""
    cards: tuple[Offer, ...] = ()
    short_list: ShortList = ShortList()
    work: str = ""
    """What cards are compared on, such as "a million samples"."""
    reason: str = ""
    assumptions: tuple[str, ...] = ()
    findings: tuple[ReportedFinding, ...] = field(default=(), repr=False)
    grounds: Findings = field(default=(), repr=False)
    """`reason`, `assumptions` and `findings` are these in words."""

    @property
    def reasons(self) -> Findings:
        """Return the findings that are said with the answer, and not among the assumptions."""
        return tuple(finding for finding in self.grounds if finding.is_doubt or finding.kind is Reason.DEFAULT_LENGTH)

    def to_dict(self) -> dict[str, Any]:
        names = ("batch_size", "sample", "verdict", "reason", "assumptions", "findings", "short_list", "work", "cards")
        return {"schema": SCHEMA, "model": self.workload.name, **{name: plain(getattr(self, name)) for name in names}}
