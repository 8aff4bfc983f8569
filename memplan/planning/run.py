"""Will this program fit, as it is?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpu_catalog import Card
from memplan.errors import BadInputError
from memplan.planning.estimate import estimate
from memplan.records.command import PLACEHOLDER, Command
from memplan.records.results import Estimate
from memplan.records.workload import Workload

Program = Command | str | Sequence[Any] | Callable[..., Any]


def run(program: Program, gpu: str | Card | None = None, *, batch_size: int | None = None, **options: Any) -> Estimate:
    """Run a command line or a function on the virtual GPU, in a process of its own, and judge it on a card.

    A function that returns another is taken to return its training step, which is then called three times.
    `batch_size` is for a program that takes one. The other options are those of `estimate`.
    """
    workload = Workload(program if isinstance(program, Command) else Command(program))
    return without_batch(estimate(workload, batch_size_for(workload, batch_size), gpu, **options))


def batch_size_for(workload: Workload, batch_size: int | None) -> int:
    """A program that takes no batch size is traced as if at 1."""
    assert workload.command is not None
    if workload.command.takes_batch and batch_size is None:
        raise BadInputError(f"{workload.name} takes a batch size. Give one, or let `fit` find it.")
    if batch_size is not None and not workload.command.takes_batch:
        raise BadInputError(f"{workload.name} has no {PLACEHOLDER} for the batch size to go in.")
    return 1 if batch_size is None else batch_size


def without_batch(found: Estimate) -> Estimate:
    command = found.workload.command
    return replace(found, batch_size=None) if command and not command.takes_batch else found  # type: ignore[arg-type]
