"""For a project's own tests: assert that its training step fits a card, with no GPU."""

from typing import Any

from gpu_catalog import Card
from memplan.api import Program, estimate, run
from memplan.errors import BadInputError
from memplan.records.results import Estimate
from memplan.records.workload import Workload
from memplan.reports.text.estimate import render_estimate


def assert_fits(
    job: Workload | Program, gpu: str | Card | None = None, *, batch_size: int | None = None, **options: Any
) -> Estimate:
    """Fail, with the whole report, unless the verdict is `fits`. The options are those of `estimate`."""
    __tracebackhide__ = True
    if not isinstance(job, Workload):
        found = run(job, gpu, batch_size=batch_size, **options)
    elif batch_size is None:
        raise BadInputError("A Workload needs a batch_size.")
    else:
        found = estimate(job, batch_size, gpu, **options)
    if not found.fits:
        raise AssertionError(render_estimate(found, 1))
    return found
