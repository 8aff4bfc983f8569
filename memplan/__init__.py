"""Will this PyTorch job fit on that GPU? Importing this package never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from memplan.errors import BadInputError
from memplan.records.command import Command
from memplan.records.results import Breakdown, Estimate, Fit, Probe, ProbeOutcome, Verdict
from memplan.records.workload import Task, Workload

if TYPE_CHECKING:
    from memplan.advice.advise import advise
    from memplan.advice.options import Advice
    from memplan.diagnosis.explanation import Explanation, explain
    from memplan.planning.estimate import estimate
    from memplan.planning.fewest_gpus import fewest_gpus
    from memplan.planning.fit import fit
    from memplan.planning.run import run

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

# Loaded on first use, since every worker, probe and script imports this package and needs none of them.
_HOMES = {
    "Advice": "advice.options",
    "Explanation": "diagnosis.explanation",
    "advise": "advice.advise",
    "estimate": "planning.estimate",
    "explain": "diagnosis.explanation",
    "fewest_gpus": "planning.fewest_gpus",
    "fit": "planning.fit",
    "run": "planning.run",
}

if not TYPE_CHECKING:  # a type checker would accept any name at all

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'memplan' has no attribute {name!r}")
        return getattr(import_module(f"memplan.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
