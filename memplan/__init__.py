"""Will this PyTorch job fit on that GPU? Importing this package never imports torch."""

from memplan.advice.advise import advise
from memplan.advice.options import Advice
from memplan.command import Command
from memplan.diagnosis.explanation import Explanation, explain
from memplan.errors import BadInputError
from memplan.planning.estimate import estimate
from memplan.planning.fit import fit
from memplan.planning.run import run
from memplan.planning.world_size import fewest_gpus
from memplan.results import Breakdown, Estimate, Fit, Probe, ProbeOutcome, Verdict
from memplan.workload import Task, Workload

__all__ = [
    "Advice",
    "BadInputError",
    "Breakdown",
    "Command",
    "Estimate",
    "Explanation",
    "Fit",
    "Probe",
    "ProbeOutcome",
    "Task",
    "Verdict",
    "Workload",
    "advise",
    "estimate",
    "explain",
    "fewest_gpus",
    "fit",
    "run",
]
