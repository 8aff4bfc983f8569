"""A program need not take a batch size."""

from dataclasses import replace

from memplan.errors import BadInputError
from memplan.records.command import PLACEHOLDER
from memplan.records.counts import checked_count
from memplan.records.results import Estimate
from memplan.records.workload import Workload


def batch_size_for(workload: Workload, batch_size: int | None) -> int:
    """A program that takes no batch size is traced as if at 1."""
    if workload.command is None:
        if batch_size is None:
            raise BadInputError("Give the batch size, with --batch-size or -b.")
        return checked_count("--batch-size", batch_size)
    if workload.command.takes_batch and batch_size is None:
        raise BadInputError(f"{workload.name} takes a batch size. Give one, or let `fit` find it.")
    if batch_size is not None and not workload.command.takes_batch:
        raise BadInputError(f"{workload.name} has no {PLACEHOLDER} for the batch size to go in.")
    return 1 if batch_size is None else checked_count("--batch-size", batch_size)


def without_batch(found: Estimate) -> Estimate:
    command = found.workload.command
    return replace(found, batch_size=None) if command and not command.takes_batch else found  # type: ignore[arg-type]
