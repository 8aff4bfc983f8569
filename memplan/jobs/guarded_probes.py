"""What a probe of the user's own code needs for being behind the guard."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from memplan.findings import Findings, doubts_among
from memplan.guard.blame import guards_share_in, with_aftermath
from memplan.records.attempt import Attempt
from memplan.records.permissions import Permissions
from memplan.records.results import Probe, ProbeOutcome


def wake_driver() -> None:
    """CUDA runs this setuid helper for its first use after a boot, which it cannot do from behind the guard."""
    if not Path("/dev/nvidia-uvm").exists() and shutil.which("nvidia-modprobe"):
        subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True)


def behind_guard(probe: Probe, permissions: Permissions, aftermath: Findings) -> Probe:
    guard = "python" if permissions.guard == "python" else "kernel"
    return replace(probe, guard=guard, findings=(*probe.findings, *aftermath))


def stopped_by_guard(batch_size: int, failure: Attempt, aftermath: Findings, last_line: str = "") -> Probe:
    """Return a probe that settles nothing if the guard may have caused this failure, or else raise the failure."""
    if not (failure.crash and guards_share_in(f"{failure.crash} {last_line}", aftermath)):
        failure.raise_if_failed()
    doubts = doubts_among(with_aftermath(failure, aftermath, last_line).obstacles)
    return Probe(batch_size=batch_size, outcome=ProbeOutcome.KILLED, detail="failed behind the guard", findings=doubts)
