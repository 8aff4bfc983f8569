"""Will this PyTorch job fit on that GPU? Importing this package never imports torch."""

from memplan.command import Command
from memplan.errors import BadInputError
from memplan.planning.estimate import estimate
from memplan.planning.fit import fit
from memplan.planning.run import run
from memplan.planning.world_size import fewest_gpus
from memplan.results import Breakdown, Estimate, Fit, Probe, ProbeOutcome, Verdict
from memplan.workload import Task, Workload

__all__ = [
    "BadInputError",
    "Breakdown",
    "Command",
    "Estimate",
    "Fit",
    "Probe",
    "ProbeOutcome",
    "Task",
    "Verdict",
    "Workload",
    "estimate",
    "fewest_gpus",
    "fit",
    "run",
]
